"""An evaluation's metrics, from all the samples of a set. So the size of its batches changes none of them."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..data.rows.dataset import MAX_DATA_SOURCES
from ..experiment.run_lengths import StepLengths
from ..graph.columns import mean_of_known
from ..rewards.account import (
    RewardAccount,
    logged_accuracies,
    named_numbers,
    values_of_reward,
)
from ..settings import EvaluationSettings

EPISODE_COLUMNS = ("turns", "tool_calls", "tool_errors")  # whose means are reported
_ROUNDING = 1e-6  # by which a sum of weights may fall short of the mark, as 0.7 + 0.2 + 0.1 does


@dataclass(frozen=True)
class ScoredSet:
    """A set's rewards. The samples of a row are adjacent."""

    name: str
    rewards: NDArray[np.float64]  # [samples]
    accounts: Sequence[RewardAccount]  # [samples], or empty if the reward is not that of `graph.reward`
    sources: Sequence[str | None]  # [rows]


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, taken without replacement, have one that passed (arXiv 2107.03374)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def set_suffix(name: str) -> str:
    return f"/{name}" if name else ""


def length_metrics(samples: pa.Table, name: str) -> dict[str, float]:
    sampled_tokens = StepLengths.of_table(samples).sampled_tokens
    return {
        f"eval_response_tokens{set_suffix(name)}": sampled_tokens / len(samples),
        f"eval_truncation_rate{set_suffix(name)}": mean_of_known(samples["truncated"].to_pylist()),
    }


def episode_metrics(samples: pa.Table, name: str) -> dict[str, float]:
    """Means for an episode. A set without episodes has none."""
    if "messages" not in samples.column_names or samples["messages"].null_count == len(samples):
        return {}
    found = {}
    for column in EPISODE_COLUMNS:
        found[f"eval_{column}{set_suffix(name)}"] = mean_of_known(samples[column].to_pylist())
    return found


def reward_metrics(
    scored: ScoredSet, settings: EvaluationSettings, sets: Collection[str]
) -> dict[str, float]:
    """The metrics of the set, of each of its rewards, and of each source. `sets` are the names of all sets."""
    suffix = set_suffix(scored.name)
    passed = _passes(scored, settings).reshape(len(scored.sources), -1)
    rewards = scored.rewards.reshape(passed.shape)
    found = _row_metrics(rewards, passed, settings.pass_at, suffix)
    taken = set() if scored.name else set(sets)
    if scored.accounts:
        found[f"eval_reward_failures{suffix}"] = sum(bool(account.failures) for account in scored.accounts)
        for name, mean in logged_accuracies(scored.accounts, settings.pass_on).items():
            found[f"eval_reward{suffix}/{name}"] = mean
        names = list(scored.accounts[0].scores)
        if len(names) > 1:
            for name in names:
                values = values_of_reward(scored.accounts, name)
                label = f"reward/{name}" if name in taken else name
                found[f"eval_reward{suffix}/{label}"] = mean_of_known(values)
            taken.update(names)
    rows = defaultdict(list)
    for row, source in enumerate(scored.sources):
        if source is not None:
            rows[source].append(row)
    if len(rows) > MAX_DATA_SOURCES:
        return found
    for source, members in rows.items():
        label = f"source/{source}" if source in taken else source
        found |= _row_metrics(rewards[members], passed[members], settings.pass_at, f"{suffix}/{label}")
    return found


def _passes(scored: ScoredSet, settings: EvaluationSettings) -> NDArray[np.float64]:
    """For each sample 1 or 0, or NaN if that is not known."""
    values = scored.rewards
    if settings.pass_on:
        values = np.array(named_numbers(scored.accounts, settings.pass_on))
    mark = 1.0 if settings.pass_reward is None else settings.pass_reward
    passed = np.where(np.isnan(values), np.nan, values >= mark - _ROUNDING * max(1.0, abs(mark)))
    if scored.accounts:
        passed[[account.at_fault for account in scored.accounts]] = 0
    return passed


def _row_metrics(
    rewards: NDArray[np.float64], passed: NDArray[np.float64], ks: Sequence[int], suffix: str
) -> dict[str, float]:
    """The mean reward and pass@k of some rows. Both arrays are [rows, samples].

    A sample whose reward is missing is not counted, nor a row with fewer than k others.
    """
    found = {f"eval_reward{suffix}": mean_of_known(rewards)}
    known_counts = (~np.isnan(passed)).sum(axis=1)
    pass_counts = (passed == 1).sum(axis=1)
    for k in ks:
        chances = []
        for known, passes in zip(known_counts, pass_counts, strict=True):
            chances.append(pass_at_k(known, passes, k) if known >= k else math.nan)
        found[f"eval_pass@{k}{suffix}"] = mean_of_known(chances)
    return found
