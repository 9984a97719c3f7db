"""Generation: the protocol that every engine implements, and the built-in engine's parts."""
