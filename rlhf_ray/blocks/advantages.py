"""Advantage estimators, as pure functions on tensors."""

from typing import Literal

from ..util.lazy import Tensor, torch

Baseline = Literal["mean", "leave_one_out"]


def group_advantages(
    rewards: Tensor, baseline: Baseline = "mean", normalize_std: bool = True
) -> tuple[Tensor, bool]:
    """Each response's reward against the others of its prompt, as in GRPO. Use it in a map of scope "group".

    Args:
        rewards: [samples] of one prompt. NaN is a missing reward: it is left out, and its advantage is 0.
        baseline: The group's mean, or for each sample the mean of the others, as in RLOO.
        normalize_std: Whether to divide by the group's standard deviation plus 1e-4.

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
        advantages /= known.std() + 1e-4
    return advantages.nan_to_num(), False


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
