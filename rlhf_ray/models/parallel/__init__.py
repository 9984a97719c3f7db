"""Process groups, and the exchanges of tensor, context and expert parallelism."""
