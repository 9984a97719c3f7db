"""Images on one rank: the tower that encodes them, and their rows in a forward pass."""
