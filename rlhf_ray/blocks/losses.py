"""Losses of a policy and of a critic. Each gives its terms, and leaves their mean to `train`."""

from typing import Literal

from ..util.lazy import Tensor, torch

RatioLevel = Literal["token", "sequence"]
OutsideBounds = Literal["mask", "clamp"]

MAX_LOG_RATIO = 20.0  # beyond which a ratio is not taken further, so that it stays finite


def sample_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Takes values and a mask [samples, tokens], and returns each sample's mean over its tokens: [samples]."""
    return (values * mask).sum(1) / mask.sum(1).clamp(min=1)


def clipped_policy_loss(
    ratio: Tensor,
    advantages: Tensor,
    clip: float = 0.2,
    clip_high: float | None = None,
    dual_clip: float | None = None,
) -> tuple[Tensor, Tensor]:
    """PPO's clipped surrogate (arXiv 1707.06347), as a loss.

    Args:
        ratio: [samples, tokens], the policy's probability of each token over the old policy's.
        advantages: [samples, tokens], or [samples] for one that all of a sample's tokens share.
        clip: The ratio earns nothing beyond 1 - clip and 1 + clip.
        clip_high: Takes the place of `clip` in the upper bound.
        dual_clip: Where the advantage is negative, a ratio above this costs no more (arXiv 1912.09729).

    Returns:
        The loss [samples, tokens], and where it was clipped, as bool [samples, tokens].
    """
    advantages = _by_token(advantages)
    upper = 1 + (clip if clip_high is None else clip_high)
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - clip, upper)
    is_clipped = clipped > unclipped
    loss = torch.where(is_clipped, clipped, unclipped)
    if dual_clip is None:
        return loss, is_clipped
    is_excessive = (advantages < 0) & (ratio > dual_clip)
    return torch.where(is_excessive, -advantages * dual_clip, loss), is_clipped | is_excessive


def cispo_loss(
    logprobs: Tensor, ratio: Tensor, advantages: Tensor, clip: float = 0.2, clip_high: float | None = None
) -> tuple[Tensor, Tensor]:
    """CISPO (arXiv 2506.13585): the clipped ratio only weights a token, so none loses its gradient.

    Args:
        logprobs: [samples, tokens], under the policy.
        ratio: As in `clipped_policy_loss`, and so are the others.
        advantages: [samples, tokens] or [samples].
        clip: The weight stays within 1 - clip and 1 + clip.
        clip_high: Takes the place of `clip` in the upper bound.

    Returns:
        The loss [samples, tokens], and where the weight was clipped.
    """
    weight = ratio.detach().clamp(1 - clip, 1 + (clip if clip_high is None else clip_high))
    return -weight * _by_token(advantages) * logprobs, weight != ratio


def sapo_loss(ratio: Tensor, advantages: Tensor, tau: tuple[float, float] = (1.0, 1.05)) -> Tensor:
    """SAPO (arXiv 2511.20347): a sigmoid of the ratio takes the place of the clip.

    Args:
        ratio: [samples, tokens].
        advantages: [samples, tokens] or [samples].
        tau: How steep the sigmoid is where the advantage is positive, and where it is negative.

    Returns:
        The loss [samples, tokens].
    """
    advantages = _by_token(advantages)
    steepness = torch.where(advantages > 0, *tau)
    return -advantages * torch.sigmoid(steepness * (ratio - 1)) * 4 / steepness


def gmpo_loss(
    log_ratio: Tensor, mask: Tensor, advantages: Tensor, clip: float = 0.4, clip_high: float | None = None
) -> tuple[Tensor, Tensor]:
    """GMPO (arXiv 2507.20673): a sample's ratio is the geometric mean of its tokens' clipped ratios.

    Args:
        log_ratio: [samples, tokens], the policy's log-probs less the old policy's.
        mask: bool [samples, tokens].
        advantages: [samples, tokens] or [samples].
        clip: A token's log-ratio earns nothing beyond -clip and clip.
        clip_high: Takes the place of `clip` in the upper bound.

    Returns:
        The loss [samples, tokens], and where a token was clipped.
    """
    advantages = _by_token(advantages)
    upper = clip if clip_high is None else clip_high
    clipped = torch.where(advantages > 0, log_ratio.clamp(max=upper), log_ratio.clamp(min=-clip))
    ratio = sample_mean(clipped, mask).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    return (-advantages * ratio[:, None]).expand_as(log_ratio), clipped != log_ratio


def dppo_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    clip: float = 0.2,
    clip_high: float | None = None,
    max_ratio: float | None = None,
) -> tuple[Tensor, Tensor]:
    """DPPO with the binary total variation (arXiv 2602.04879): the bound is on a token's probability, not its ratio.

    Args:
        logprobs: [samples, tokens], under the policy.
        old_logprobs: [samples, tokens], under the old policy.
        advantages: [samples, tokens] or [samples].
        clip: A token has no gradient once its probability has moved this far in the direction of its advantage.
        clip_high: Takes the place of `clip` where it has risen.
        max_ratio: The most that a token's ratio weighs.

    Returns:
        The loss [samples, tokens], and where a token has no gradient.
    """
    advantages = _by_token(advantages)
    rise = (logprobs.exp() - old_logprobs.exp()).detach()
    is_clipped = torch.where(advantages > 0, rise > (clip if clip_high is None else clip_high), rise < -clip)
    weight = (logprobs - old_logprobs).detach().clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    if max_ratio is not None:
        weight = weight.clamp(max=max_ratio)
    return -advantages * weight * logprobs * ~is_clipped, is_clipped


def importance_weights(
    log_ratio: Tensor,
    mask: Tensor,
    cap: float,
    floor: float | None = None,
    level: RatioLevel = "token",
    outside: OutsideBounds = "mask",
) -> Tensor:
    """Corrects for tokens that another distribution drew than the one that is trained.

    Args:
        log_ratio: [samples, tokens], the trainer's log-probs less the sampler's.
        mask: bool [samples, tokens].
        cap: A larger weight becomes this.
        floor: If given, a weight below it or above `cap` becomes 0 instead.
        level: With "sequence", each token weighs the product of its sample's ratios.
        outside: With "clamp", a weight below `floor` or above `cap` becomes that bound, and not 0.

    Returns:
        The weights [samples, tokens], without a gradient.
    """
    if level == "sequence":
        log_ratio = (log_ratio * mask).sum(1, keepdim=True).expand_as(mask)
    weights = log_ratio.detach().clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    if floor is None or outside == "clamp":
        return weights.clamp(min=floor, max=cap)
    return weights * ((weights >= floor) & (weights <= cap))


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float = 0.2) -> Tensor:
    """Half the squared error of a critic, which gains nothing by moving further than `clip` from its old values.

    Args:
        values: [samples, tokens], as the critic gives them now.
        old_values: [samples, tokens], as it gave them before this step's updates.
        returns: [samples, tokens], its targets.
        clip: In the units of the values.

    Returns:
        The loss [samples, tokens].
    """
    clipped = values.clamp(old_values - clip, old_values + clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)


def _by_token(advantages: Tensor) -> Tensor:
    return advantages[:, None] if advantages.ndim == 1 else advantages
