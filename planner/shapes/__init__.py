"""Models' shapes, from their configs."""
