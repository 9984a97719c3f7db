"""What vLLM is told about a drafter."""

import json
from typing import Any

from planner.engines.drafting import DraftSchedule, longest_draft
from planner.engines.paging import kv_bytes_per_token
from planner.geometry.layout import Layout
from planner.geometry.rank_sizes import rank_sizes
from planner.shapes.model import ModelShape

from ...models.checkpoint.files import weight_files
from ...models.draft_heads import head_method, layer_config
from ...models.drafter import DrafterSpec

OWN_HEAD_FORMAT = "rlhf_ray_mtp"
# The CPU build's suffixes need another package. Its n-grams look in the sample's own tokens alone.
_NGRAMS = {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 5}


def speculative_config(
    drafter: DrafterSpec, schedule: DraftSchedule, *, gpu: bool, replaced: bool
) -> dict[str, Any]:
    """`replaced` says that vLLM does not read the target's files."""
    config: dict[str, Any] = {
        "num_speculative_tokens": longest_draft(schedule),
        "num_speculative_tokens_per_batch_size": _batch_ranges(schedule),
    }
    if drafter.kind == "suffix":
        return config | ({"method": "suffix"} if gpu else _NGRAMS)
    # By default drafts are greedy, and so fewer are right at a temperature.
    config["draft_sample_method"] = "probabilistic"
    # By default a drafter is loaded as its target is, which is with random weights.
    config["draft_load_config"] = {"load_format": "auto", "use_tqdm_on_load": False}
    if drafter.kind == "mtp":
        if replaced:
            config["draft_load_config"]["load_format"] = OWN_HEAD_FORMAT
        return config | {"method": "mtp"}
    method = "draft_model" if drafter.model else head_method(json.loads(drafter.config_json))
    folder = weight_files(drafter.path, drafter.commit)[0].parent.resolve()
    return config | {"method": method, "model": str(folder)}


def drafter_cache_bytes(
    drafter: DrafterSpec, target: ModelShape, tp: int, element_bytes: int, longest: int
) -> float:
    """On one rank, for each token. A drafter's layers take their blocks from the target's cache."""
    if drafter.kind == "suffix":
        return 0.0
    if drafter.kind == "mtp":
        return element_bytes * max(layer.cached for layer in rank_sizes(target, Layout(tp=tp)).layers)
    if drafter.model:
        shape = drafter.model.shape
    else:
        shape = ModelShape.from_config(layer_config(json.loads(drafter.config_json)))
    return kv_bytes_per_token(rank_sizes(shape, Layout(tp=tp)).stages[0], element_bytes, longest)


def _batch_ranges(schedule: DraftSchedule) -> list[tuple[int, int, int]]:
    """vLLM carries the last length on to larger batches, so that is 0."""
    ranges = []
    first = 1
    for last, length in schedule:
        ranges.append((first, last, length))
        first = last + 1
    return [*ranges, (first, first, 0)]
