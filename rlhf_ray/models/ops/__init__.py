"""The operations of a layer on plain tensors, each with its fast paths."""
