"""What `fit_sgd` adds to the training loop."""
