"""Rewards apart from devices: Python functions, HTTP endpoints, and the two ends of a reward model.

It imports none of its modules, since a worker reads `replies` and `scores` where the scorers' packages may be missing.
"""
