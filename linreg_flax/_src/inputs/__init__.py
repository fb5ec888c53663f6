"""Reading and validating arrays, data frames and labels, and the errors for bad input."""
