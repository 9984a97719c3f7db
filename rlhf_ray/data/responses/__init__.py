"""From sampled tokens back to text and messages, and on to the next turn."""
