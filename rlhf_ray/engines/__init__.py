"""Engines generate, infer and train on one rank of a layout. They know nothing of Ray."""
