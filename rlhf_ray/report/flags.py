"""The signs of trouble that an engineer would look for in a run. All are pure functions.

Each compares the latest steps with an earlier stretch. A change must be large, and also beyond the curve's noise.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from .curves import format_number
from .metrics import Series

LEAST_STRETCH = 5  # steps
MAX_STRETCH = 50
STANDARD_ERRORS = 4.0

COLLAPSED_ENTROPY = 0.1
COLLAPSED_SHARE = 0.2  # of the entropy's highest level
TRUNCATION_RISE = 0.1
WIDE_GAP = 0.03
GAP_FACTOR = 2.0
LENGTH_FACTOR = 1.2
LEAST_CORRELATION = 0.3
EXPLAINED_SHARE = 0.7  # of the rise in reward


@dataclass(frozen=True)
class Flag:
    title: str
    evidence: str
    advice: str
    metrics: tuple[str, ...]


@dataclass(frozen=True)
class LevelChange:
    """The medians of an earlier stretch of a curve and of its latest."""

    before: float
    now: float
    before_step: int  # where the earlier stretch starts

    def __str__(self) -> str:
        return f"from {format_number(self.before)} at step {self.before_step:,} to {format_number(self.now)}"


@dataclass(frozen=True)
class ScoredLengths:
    """Samples of one step. Each array is [samples]."""

    step: int
    prompts: np.ndarray  # equal within a group
    lengths: np.ndarray  # in any unit
    rewards: np.ndarray


def find_flags(
    series: Mapping[str, Series], read_lengths: Callable[[], Sequence[ScoredLengths]]
) -> list[Flag]:
    """`read_lengths` gives samples from across the run. It is called only if reward and length have both risen."""
    flags = [
        flag_length_reward(series, read_lengths),
        flag_entropy_collapse(series),
        flag_truncation(series),
        flag_logprob_gap(series),
    ]
    return [flag for flag in flags if flag]


def flag_entropy_collapse(series: Mapping[str, Series]) -> Flag | None:
    change = _find_change(series.get("entropy"), since="highest")
    if not change or change.now > min(COLLAPSED_ENTROPY, COLLAPSED_SHARE * change.before):
        return None
    return Flag(
        "Entropy has collapsed",
        f"It fell {change}, so the model now hardly explores.",
        "Unless the task is solved, lower lr or raise kl_coef.",
        ("entropy",),
    )


def flag_truncation(series: Mapping[str, Series]) -> Flag | None:
    change = _find_change(series.get("truncation_rate"), since="lowest")
    if not change or change.now < change.before + TRUNCATION_RISE:
        return None
    return Flag(
        "Truncation is growing",
        f"The share of responses that are cut at a limit rose {change}.",
        "Read the truncated samples. Raise the limit if they are sound, and penalise length if they ramble.",
        ("truncation_rate",),
    )


def flag_logprob_gap(series: Mapping[str, Series]) -> Flag | None:
    change = _find_change(series.get("logprob_gap"), since="lowest")
    if not change or change.now < max(WIDE_GAP, GAP_FACTOR * change.before):
        return None
    return Flag(
        "The log-prob gap is widening",
        f"The difference between the sampler's and the trainer's log-probs rose {change}.",
        "The updates are drifting off-policy. See the log-probs in docs/gpu.md.",
        ("logprob_gap",),
    )


def flag_length_reward(
    series: Mapping[str, Series], read_lengths: Callable[[], Sequence[ScoredLengths]]
) -> Flag | None:
    """Reward and length also rise together when a model learns to reason, so the curves alone prove nothing.

    The samples tell what a token earns among responses to one prompt. The flag is raised if at that rate the added
    tokens account for most of the added reward.
    """
    reward = _find_change(series.get("reward"), since="first")
    length = _find_change(series.get("response_tokens"), since="first")
    if not reward or not length or reward.now < reward.before or length.now < LENGTH_FACTOR * length.before:
        return None
    correlation, reward_per_token = _fit_reward_to_length(read_lengths(), series["response_tokens"])
    explained = reward_per_token * (length.now - length.before) / (reward.now - reward.before)
    if correlation < LEAST_CORRELATION or explained < EXPLAINED_SHARE:
        return None
    return Flag(
        "Reward rises with length alone",
        f"Reward rose {reward}, and the tokens of a response {length}. Within a step the longer responses "
        f"score higher (correlation {correlation:.2f}), which accounts for {min(explained, 1):.0%} of the rise.",
        "Read the longest samples, and check that the reward does not pay for length itself.",
        ("reward", "response_tokens"),
    )


def _find_change(points: Series | None, since: Literal["first", "lowest", "highest"]) -> LevelChange | None:
    """From that one of the earlier stretches to the latest. None if the curve is short, or noise could explain it."""
    if points is None or len(points) < 2 * LEAST_STRETCH:
        return None
    values = points[:, 1]
    size = int(np.clip(len(values) // 5, LEAST_STRETCH, MAX_STRETCH))
    count = len(values) // size - 1
    levels = np.median(values[: count * size].reshape(count, size), axis=1)
    chosen = {"first": 0, "lowest": int(levels.argmin()), "highest": int(levels.argmax())}[since]
    before = float(levels[chosen])
    now = float(np.median(values[-size:]))

    # Differences of neighbours leave a trend out, and have the spread of a difference between two steps.
    # A median's error is 1.25 times that of a mean.
    error = 1.25 * np.diff(values).std() / np.sqrt(size)
    if abs(now - before) <= STANDARD_ERRORS * error:
        return None
    return LevelChange(before, now, int(points[chosen * size, 0]))


def _fit_reward_to_length(steps: Sequence[ScoredLengths], mean_tokens: Series) -> tuple[float, float]:
    """The correlation and the slope within groups. Both are 0 if chance could explain them."""
    extra_tokens: list[float] = []
    extra_rewards: list[float] = []
    for step in steps:
        if not step.lengths.any():
            continue
        tokens = step.lengths / step.lengths.mean() * np.interp(step.step, *mean_tokens.T)
        _, groups = np.unique(step.prompts, return_inverse=True)
        if groups.max() + 1 > len(groups) / 2:
            # With one response to a prompt, as in PPO, the step is the only group.
            groups = np.zeros_like(groups)
        extra_tokens.extend(_less_group_mean(tokens, groups))
        extra_rewards.extend(_less_group_mean(step.rewards, groups))
    if not np.any(extra_tokens) or not np.any(extra_rewards):
        return 0.0, 0.0
    correlation = float(np.corrcoef(extra_tokens, extra_rewards)[0, 1])
    if abs(correlation) * np.sqrt(len(extra_tokens)) < STANDARD_ERRORS:
        return 0.0, 0.0
    return correlation, correlation * float(np.std(extra_rewards) / np.std(extra_tokens))


def _less_group_mean(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    means = np.bincount(groups, values) / np.bincount(groups)
    return values - means[groups]
