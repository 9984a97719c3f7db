"""An evaluation's metrics, from its samples."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ..graph.columns import mean_of_known
from ..settings import EvaluationSettings

MAX_SOURCES = 256  # beyond which `data_source` is some kind of id, and gets no metrics of its own


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, taken without replacement, have one that passed (arXiv 2107.03374)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def sample_metrics(
    samples: pa.Table, sources: Sequence[str | None], name: str, settings: EvaluationSettings, scored: bool
) -> dict[str, float]:
    """Of the set with that name, and of each of its rows' `sources`. A group's samples are adjacent."""
    suffix = f"/{name}" if name else ""
    masks = samples["loss_mask"].to_pylist() if "loss_mask" in samples.column_names else None
    lengths = map(sum, masks) if masks else map(len, samples["response_ids"].to_pylist())
    found = {
        f"eval_response_tokens{suffix}": mean_of_known(lengths),
        f"eval_truncation_rate{suffix}": mean_of_known(samples["truncated"].to_pylist()),
    }
    if not scored:
        return found
    rewards = np.array(samples["reward"].to_pylist(), np.float64).reshape(len(sources), -1)
    rows = defaultdict(list)
    for row, source in enumerate(sources):
        if source is not None:
            rows[f"{suffix}/{source}"].append(row)
    parts = {ending: rewards[members] for ending, members in rows.items() if len(rows) <= MAX_SOURCES}
    for ending, part in {suffix: rewards, **parts}.items():
        found[f"eval_reward{ending}"] = mean_of_known(part)
        # A sample without a reward is not counted, nor a row with fewer than k others.
        counts = list(zip((~np.isnan(part)).sum(1), (part >= settings.pass_reward).sum(1), strict=True))
        for k in settings.pass_at:
            found[f"eval_pass@{k}{ending}"] = mean_of_known(
                pass_at_k(known, passed, k) for known, passed in counts if known >= k
            )
    return found
