"""Standard errors, tests and the summary table."""
