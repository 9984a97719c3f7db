"""Plans, explained in the terminal and on a page."""
