"""`rlhf-ray train`: the launcher, the controller, and recovery from faults."""
