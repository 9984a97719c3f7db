"""Finds a user's module that would be imported in place of our package `planner`."""

import importlib.util
from pathlib import Path

from ..errors import JobError


def refuse_shadowed_planner() -> None:
    """`planner` is a common name. Ray's workers import from the working directory too, so that counts."""
    found = importlib.util.find_spec("planner")
    candidates = [Path("planner.py"), Path("planner/__init__.py")]
    if found and found.origin:
        candidates.insert(0, Path(found.origin))
    for path in candidates:
        is_ours = path.name == "__init__.py" and (path.parent / "geometry/shards.py").exists()
        if path.exists() and not is_ours:
            raise JobError(
                f"{path.resolve()} hides the package `planner`, which is part of rlhf-ray. Rename it, or run "
                "from another folder."
            )
