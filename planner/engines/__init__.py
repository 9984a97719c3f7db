"""What each generation engine can run, and the sizes that it works with."""
