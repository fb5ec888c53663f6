"""The closed form, cross-validation, the lasso and gradient descent."""
