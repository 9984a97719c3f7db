"""The fork server: killable processes for the user's tools, environments, agents and reward functions."""
