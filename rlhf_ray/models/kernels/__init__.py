"""What runs differently on a GPU: compiled functions, the paged attention kernel, and their checks."""
