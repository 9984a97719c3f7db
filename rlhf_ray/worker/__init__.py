"""The actor on each device: its calls, its transfers of weights, and its state files."""
