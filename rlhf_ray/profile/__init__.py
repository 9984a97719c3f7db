"""Measures the cluster at hand, and keeps the result for the planner. Importing this loads no torch."""
