"""A run's folder, and its trace."""
