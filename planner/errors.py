"""The planner's one exception."""


class PlanError(ValueError):
    """A graph, cluster or plan that cannot work. The message says why, and what to change."""
