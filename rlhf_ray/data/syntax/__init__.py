"""How models write tool calls and reasoning, and where a stop string cuts a text."""
