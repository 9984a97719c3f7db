"""verl's built-in scores, as the reward `rlhf_ray.rewards.verl_scores:compute_score`.

verl needs an older transformers than we do, so it is installed with `pip install --no-deps verl`. Its scores need none
of its dependencies, but the packages around them import many. So those are left unrun.
"""

import importlib
import sys
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any


def _import_scores() -> ModuleType:
    for package in ("verl", "verl.utils"):
        if package in sys.modules:
            continue
        spec = find_spec(package)
        if spec is None:
            raise ModuleNotFoundError("This reward is verl's own code. Run `pip install --no-deps verl`.")
        sys.modules[package] = module_from_spec(spec)
    return importlib.import_module("verl.utils.reward_score")


_scores = _import_scores()


def compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None, **options: Any
) -> Any:
    """What verl's `default_compute_score` gives. `options` are its own, such as `sandbox_fusion_url`."""
    return _scores.default_compute_score(data_source, solution_str, ground_truth, extra_info, **options)
