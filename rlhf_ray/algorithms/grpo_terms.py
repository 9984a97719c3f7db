"""GRPO's credit assignment: the penalties on a reward, and its comparison with the others."""

import math
from typing import Any

from ..blocks import (
    Baseline,
    KlEstimator,
    group_advantages,
    group_baselines,
    kl_estimate,
    overlong_penalty,
    rank_failures_last,
    turn_terms,
)
from ..util.lazy import Tensor, torch


def compare_samples(
    rewards: Tensor, baseline: Baseline, normalize_std: bool, std_epsilon: float
) -> tuple[Tensor, bool, list[float], float]:
    """What `group_advantages` gives, and then what `group_baselines` does."""
    advantages, tied = group_advantages(rewards, baseline, normalize_std, std_epsilon)
    baselines, std = group_baselines(rewards, baseline)
    return advantages, tied, baselines.tolist(), std


def compare_turns(rewards: Tensor, turns: Tensor, mask: Tensor, failed: Tensor, **options: Any) -> tuple:
    """What `turn_advantages` gives, and then each sample's returns, baselines, deviations and advantages [turns]."""
    terms = turn_terms(rewards, turns, mask, failed, **options)
    counts = terms.reached.sum(1).tolist()
    by_sample = []
    for term in (terms.returns, terms.baselines, terms.stds, terms.advantages):
        by_sample.append(list(term[terms.reached].split(counts)))
    return terms.token_advantages, not terms.token_advantages.any(), *by_sample


def penalised(
    buffer_tokens: int | None, scale: float, reward: Tensor, failed: Tensor, lengths: Tensor, limits: Tensor
) -> tuple[Tensor, Tensor]:
    """A group's rewards with the penalty for overlong responses, and that penalty. All tensors are [samples]."""
    max_tokens = int(limits[0])
    penalty = overlong_penalty(lengths, max_tokens, buffer_tokens or max(1, max_tokens // 5), scale)
    return rank_failures_last(reward + penalty, failed), penalty


def sum_kl_penalty(
    coef: float, estimator: KlEstimator, clip: float | None, logprobs: Tensor, ref_logprobs: Tensor
) -> float:
    """Of one sample, from its log-probs [tokens]. It is negative where the policy has left the reference."""
    return -coef * kl_estimate(logprobs, ref_logprobs, estimator, clip).sum().item()


def add_penalty(reward: Tensor, failed: Tensor, penalty: Tensor) -> Tensor:
    """A group's rewards with a penalty. All tensors are [samples]."""
    return rank_failures_last(reward + penalty, failed)


def scale_by_batch(std_epsilon: float, advantages: Tensor, rewards: Tensor) -> tuple[Tensor, float]:
    """A step's advantages [samples] over the standard deviation of all its rewards, and that deviation."""
    known = rewards[rewards.isfinite()]
    std = known.std().item() if len(known) > 1 else 0.0
    return advantages / (std + std_epsilon), std


def standardise_over_tokens(
    advantages: Tensor, rewards: Tensor, lengths: Tensor
) -> tuple[Tensor, float, float]:
    """A step's advantages [samples] with a mean of 0 and a deviation of 1 over its tokens, and the two from before.

    A sample without a reward is left out, and its advantage stays 0.
    """
    is_known = rewards.isfinite()
    tokens = (lengths * is_known).double()
    if not tokens.any():
        return advantages, math.nan, math.nan
    mean = (advantages * tokens).sum() / tokens.sum()
    std = (((advantages - mean).square() * tokens).sum() / tokens.sum()).sqrt()
    standardised = torch.where(is_known, (advantages - mean) / (std + 1e-5), 0.0)
    return standardised.float(), mean.item(), std.item()
