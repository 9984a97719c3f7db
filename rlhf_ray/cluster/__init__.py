"""The Ray cluster: connecting to it, finding its devices, and reserving them."""
