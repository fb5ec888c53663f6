"""The lasso: an active-set method on a root of the moments."""
