"""Advantage estimators, as pure functions on tensors."""

import math
from dataclasses import dataclass
from typing import Literal

from ..util.lazy import Tensor, torch

Baseline = Literal["mean", "leave_one_out"]

STD_EPSILON = 1e-4
# Two sums in float32 that differ by less than this share of their terms are equal but for rounding.
_ROUNDING = 1e-6


@dataclass(frozen=True)
class TurnTerms:
    """How the turns of a group compare. All but the first are [samples, turns], and count only where `reached`."""

    token_advantages: Tensor  # [samples, tokens]
    reached: Tensor  # bool
    returns: Tensor  # as they are compared: the whole reward, at a turn that no other episode has reached
    baselines: Tensor
    stds: Tensor
    advantages: Tensor


def group_advantages(
    rewards: Tensor, baseline: Baseline = "mean", normalize_std: bool = True, std_epsilon: float = STD_EPSILON
) -> tuple[Tensor, bool]:
    """Each response's reward against the others of its prompt, as in GRPO. Use it in a map of scope "group".

    Args:
        rewards: [samples] of one prompt. NaN is a missing reward: it is left out, and its advantage is 0.
        baseline: The group's mean, or for each sample the mean of the others, as in RLOO.
        normalize_std: Whether to divide by the group's standard deviation plus `std_epsilon`.
        std_epsilon: It keeps a group that is almost tied from getting large advantages.

    Returns:
        The advantages [samples], and whether the group is tied. A tied group's advantages are exactly 0.
    """
    known = rewards[rewards.isfinite()]
    if len(known) < 2 or known.min() == known.max():
        return torch.zeros_like(rewards), True
    advantages = rewards - known.mean()
    if baseline == "leave_one_out":
        advantages *= len(known) / (len(known) - 1)
    if normalize_std:
        advantages /= known.std() + std_epsilon
    return advantages.nan_to_num(), False


def group_baselines(rewards: Tensor, baseline: Baseline = "mean") -> tuple[Tensor, float]:
    """What `group_advantages` subtracts from each reward, and the standard deviation that it may divide by.

    Args:
        rewards: [samples] of one prompt. NaN is a missing reward, which is left out.
        baseline: As in `group_advantages`.

    Returns:
        The baselines [samples], and the group's standard deviation. In a tied group they are the rewards, and 0.
    """
    # In plain numbers, since the driver does this for each group, and they are faster than such small tensors.
    known = [reward for reward in rewards.tolist() if math.isfinite(reward)]
    if len(set(known)) < 2:
        return rewards, 0.0
    mean = sum(known) / len(known)
    std = math.sqrt(sum((reward - mean) ** 2 for reward in known) / (len(known) - 1))
    if baseline == "leave_one_out":
        return mean + (mean - rewards) / (len(known) - 1), std
    return torch.full_like(rewards, mean), std


def turn_advantages(
    rewards: Tensor,
    turns: Tensor,
    mask: Tensor,
    failed: Tensor | None = None,
    baseline: Baseline = "mean",
    normalize_std: bool = True,
    gamma: float = 1.0,
    std_epsilon: float = STD_EPSILON,
) -> tuple[Tensor, bool]:
    """Each turn's return against that of the same turn in the other episodes. Use it in a map of scope "group".

    A turn's return is what was paid at it and after it. A turn that no other episode has reached gets the advantage
    of its episode's whole reward.

    Args:
        rewards: [samples, tokens] of one prompt, from `graph.token_rewards`. A sample with NaN is left out, and its
            advantages are 0.
        turns: [samples, tokens], which is `rollout.turn`.
        mask: bool [samples, tokens].
        failed: [samples], from `graph.failed`. At no turn does such a sample outrank another.
        baseline: As in `group_advantages`.
        normalize_std: As in `group_advantages`. Each turn has its own standard deviation.
        gamma: The discount from one turn to the next.
        std_epsilon: As in `group_advantages`.

    Returns:
        The advantages [samples, tokens], with 0 in the padding, and whether all of them are 0.
    """
    terms = turn_terms(rewards, turns, mask, failed, baseline, normalize_std, gamma, std_epsilon)
    return terms.token_advantages, not terms.token_advantages.any()


def turn_terms(
    rewards: Tensor,
    turns: Tensor,
    mask: Tensor,
    failed: Tensor | None = None,
    baseline: Baseline = "mean",
    normalize_std: bool = True,
    gamma: float = 1.0,
    std_epsilon: float = STD_EPSILON,
) -> TurnTerms:
    """As `turn_advantages`, with the numbers from which each turn's advantage follows."""
    known = mask & rewards.isfinite().all(1, keepdim=True)
    if not known.any():
        empty = torch.zeros(len(rewards), 0)
        return TurnTerms(torch.zeros_like(rewards), empty.bool(), empty, empty, empty, empty)
    at_fault = torch.zeros(len(rewards)) if failed is None else failed
    # These are [samples, turns].
    zeros = torch.zeros(len(rewards), int(turns.max()) + 1, dtype=torch.float64)
    paid = zeros.scatter_add(1, turns, rewards.double().where(known, 0.0))
    reached = zeros.scatter_add(1, turns, known.double()) > 0
    returns = gae(paid, zeros, reached, gamma)
    tolerance = _ROUNDING * paid.abs().sum(1).max()

    def compare(values: Tensor, among: Tensor) -> Tensor:
        """[4, samples]: the values as they are compared, their baselines, their deviation and their advantages."""
        values = rank_failures_last(values.where(among, torch.nan), at_fault)
        if values[among].max() - values[among].min() <= tolerance:
            return torch.stack([values, values, torch.zeros_like(values), torch.zeros_like(values)])
        baselines, std = group_baselines(values, baseline)
        advantages, _ = group_advantages(values, baseline, normalize_std, std_epsilon)
        return torch.stack([values, baselines, torch.full_like(values, std), advantages])

    whole = compare(paid.sum(1), reached.any(1))
    by_turn = []
    for turn, among in enumerate(reached.T):
        by_turn.append(compare(returns[:, turn], among) if among.sum() > 1 else whole)
    compared, baselines, stds, advantages = torch.stack(by_turn, 2)
    token_advantages = advantages.gather(1, turns).where(known, 0.0).to(rewards.dtype)
    return TurnTerms(token_advantages, reached, compared, baselines, stds, advantages)


def rank_failures_last(rewards: Tensor, failed: Tensor) -> Tensor:
    """Keeps a sample that made a reward fail from outranking any other, once the rewards have been shaped.

    Args:
        rewards: [samples] that are compared with each other. NaN is a missing reward.
        failed: [samples], from `graph.failed`.

    Returns:
        [samples], in which no failed sample has more than the lowest of the others.
    """
    failed = failed.bool()
    scored = rewards[~failed & rewards.isfinite()]
    return torch.where(failed, rewards.clamp(max=scored.min()), rewards) if len(scored) else rewards


def overlong_penalty(lengths: Tensor, max_tokens: int, buffer_tokens: int, scale: float = 1.0) -> Tensor:
    """DAPO's soft limit on length (arXiv 2503.14476), to add to the rewards.

    Args:
        lengths: [samples], in tokens.
        max_tokens: The length at which the penalty is whole.
        buffer_tokens: It grows from 0 over this many tokens before that.
        scale: The whole penalty.

    Returns:
        [samples], from -`scale` to 0.
    """
    return -scale * ((lengths - (max_tokens - buffer_tokens)) / buffer_tokens).clamp(min=0)


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float = 1.0, lam: float = 1.0) -> Tensor:
    """Generalised advantage estimates (arXiv 1506.02438). The episode ends with the response, cut short or not.

    Args:
        rewards: [samples, tokens].
        values: [samples, tokens], of the state before each token.
        mask: bool [samples, tokens].
        gamma: The discount.
        lam: GAE's lambda. With 1, an advantage is the discounted return less the value.

    Returns:
        The advantages [samples, tokens], with 0 in the padding. Add `values` for the returns.
    """
    values = values * mask
    next_values = torch.nn.functional.pad(values[:, 1:], (0, 1))
    deltas = (rewards + gamma * next_values - values) * mask
    advantages = deltas.T.contiguous()
    # A scan by doubling: log2(tokens) tensor operations, where the textbook loop takes one per token.
    reach = 1
    while reach < len(advantages):
        advantages[:-reach] += (gamma * lam) ** reach * advantages[reach:]
        reach *= 2
    return advantages.T


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    """Standardises values over all the tokens of a batch.

    Args:
        values: [samples, tokens].
        mask: bool [samples, tokens].

    Returns:
        [samples, tokens], with mean 0 and variance 1 under the mask, and 0 elsewhere.
    """
    if not mask.any():
        return torch.zeros_like(values)
    variance, mean = torch.var_mean(values[mask].double(), correction=0)
    return ((values - mean) / (variance.sqrt() + 1e-5)).float() * mask
