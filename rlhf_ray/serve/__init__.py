"""Serves a policy or a reward model over HTTP. Only `hosting` knows of Ray."""
