"""Training on one rank: gradients and the optimizer's update."""
