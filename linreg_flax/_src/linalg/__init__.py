"""Moments, their factorization, iterative refinement and implicit differentiation."""
