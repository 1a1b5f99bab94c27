"""The training loop, and all that `fit` does around it: validation, logs and resuming."""
