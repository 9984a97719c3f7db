"""What a reward is given and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ..data import Example


@dataclass(frozen=True)
class ScoredEpisode:
    """What a reward may see of an episode, beside the model's own words."""

    messages: list[dict[str, Any]]  # after the prompt
    tool_rewards: list[float]  # that verl's tools gave
    environment: bytes  # a pickled copy, if it is written for TRL
    failed: bool


@dataclass(frozen=True, eq=False)
class RewardSample:
    """One response to one example."""

    example: Example
    response_ids: NDArray[Any]  # [tokens]
    response: str  # by default without special tokens
    response_with_specials: str
    message: dict[str, Any] | None = None  # the response as its tokenizer parses it, if that can
    episode: ScoredEpisode | None = None


@dataclass(frozen=True, eq=False)
class Scores:
    values: NDArray[np.float64]  # [samples]; NaN where the reward returned None or failed
    failed: NDArray[np.bool_]  # [samples]
    metrics: dict[str, float]  # means of whatever else the reward reported
    extras: list[dict[str, Any]]  # [samples]: the numbers and texts that it gave for each


class RewardScorer(Protocol):
    name: str
    chunked: bool  # whether it may be called on part of a step; final once started

    def start(self) -> None:
        """Load and check the reward. Raises JobError if it cannot work on this data."""

    def score(self, samples: Sequence[RewardSample], step: int) -> Scores:
        """Score samples, one call at a time from any thread. Raises RunError if too many fail."""

    def close(self) -> None:
        """Release everything. Safe at any time, also twice and during `score`."""


def combine_scores(
    scores: Sequence[NDArray[Any]], failed: Sequence[NDArray[np.bool_]], weights: Sequence[float]
) -> NDArray[np.float64]:
    """The weighted sum of several rewards, each [samples].

    NaN without a failure means that a reward does not apply, and adds nothing. A sample for which any
    reward failed, or none applied, is NaN: a partial sum would rank it below its group for no reason.
    """
    values = np.array(scores, dtype=np.float64)  # [rewards, samples]
    total = np.nansum(values * np.array(weights, dtype=np.float64).reshape(len(values), 1), axis=0)
    unknown = np.any(failed, axis=0) | np.isnan(values).all(axis=0) | ~np.isfinite(total)
    return np.where(unknown, np.nan, total)
