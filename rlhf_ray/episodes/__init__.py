"""Rollouts of many turns, with tools, an environment or the user's own agent. docs/agents.md describes them."""
