"""RLHF training on Ray, on a searched execution plan with parameter reallocation.

Names load on first use, so that a reward's process, which imports this package, pays for neither torch nor Ray.
"""

import importlib
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import JobError, RunError

if TYPE_CHECKING:
    from planner.cluster import Cluster
    from planner.errors import PlanError
    from planner.plan import Plan

    from . import algorithms
    from .engines.messages import Outputs
    from .experiment import Experiment
    from .graph import Graph
    from .run import Run
    from .settings import Generation, Model, Reward
    from .summary import Step

__all__ = [
    "Cluster",
    "Experiment",
    "Generation",
    "Graph",
    "JobError",
    "Model",
    "Outputs",
    "Plan",
    "PlanError",
    "Reward",
    "Run",
    "RunError",
    "Step",
    "algorithms",
]

_MODULES = {
    "Cluster": "planner.cluster",
    "Experiment": ".experiment",
    "Generation": ".settings",
    "Graph": ".graph",
    "Model": ".settings",
    "Outputs": ".engines.messages",
    "Plan": "planner.plan",
    "PlanError": "planner.errors",
    "Reward": ".settings",
    "Run": ".run",
    "Step": ".summary",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _refuse_shadowed_planner()
    if name == "algorithms":
        return importlib.import_module(".algorithms", __name__)
    return getattr(importlib.import_module(_MODULES[name], __name__), name)


def _refuse_shadowed_planner() -> None:
    """`planner` is a common name. Ray's workers import from the working directory too, so that counts."""
    found = importlib.util.find_spec("planner")
    for path in map(
        Path, filter(None, [found.origin if found else None, "planner.py", "planner/__init__.py"])
    ):
        if path.exists() and not (path.name == "__init__.py" and path.with_name("shards.py").exists()):
            raise JobError(
                f"{path.resolve()} hides the package `planner`, which is part of rlhf-ray. Rename it, or run "
                "from another folder."
            )
