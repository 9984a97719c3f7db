"""The estimator: a plan's time and memory, without running it."""
