"""Streams, groups, rolling windows and recursive least squares."""
