"""A graph resolved against its models and data, and its plans."""
