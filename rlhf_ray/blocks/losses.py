"""Losses of a policy and of a critic. Each gives its terms, and leaves their mean to `train`."""

from dataclasses import dataclass
from typing import Literal

from ..engines.messages import LossUnit, Outputs
from ..util.lazy import Tensor, torch
from .kl import kl_estimate

Reduction = Literal["token", "sample", "constant"]
RatioLevel = Literal["token", "sequence"]


def sample_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Takes values and a mask [samples, tokens], and returns each sample's mean over its tokens: [samples]."""
    return (values * mask).sum(1) / mask.sum(1).clamp(min=1)


def clipped_policy_loss(
    ratio: Tensor, advantages: Tensor, clip: float = 0.2, clip_high: float | None = None
) -> tuple[Tensor, Tensor]:
    """PPO's clipped surrogate (arXiv 1707.06347), as a loss.

    Args:
        ratio: [samples, tokens], the policy's probability of each token over the old policy's.
        advantages: [samples, tokens], or [samples] for one that all of a sample's tokens share.
        clip: The ratio earns nothing beyond 1 - clip and 1 + clip.
        clip_high: Takes the place of `clip` in the upper bound.

    Returns:
        The loss [samples, tokens], and where it was clipped, as bool [samples, tokens].
    """
    if advantages.ndim == 1:
        advantages = advantages[:, None]
    upper = 1 + (clip if clip_high is None else clip_high)
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - clip, upper)
    is_clipped = clipped > unclipped
    return torch.where(is_clipped, clipped, unclipped), is_clipped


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


@dataclass(frozen=True)
class PolicyLoss:
    """The whole loss of PPO, GRPO and ReMax, to pass to `train_policy`.

    Attributes:
        clip: As in `clipped_policy_loss`.
        clip_high: As in `clipped_policy_loss`.
        ratio: "sequence" gives all of a sample's tokens the geometric mean of their ratios, as in GSPO.
        reduction: "token" is the mean over all tokens, and "sample" the mean of each sample's mean. "constant"
            divides each sample's sum by `max_tokens`.
        max_tokens: For the reduction "constant".
        kl_coef: The weight of the k3 estimate, where the loss is given `ref`.
        importance_cap: If set, a token weighs the old policy's probability over the sampler's, up to this.
    """

    clip: float = 0.2
    clip_high: float | None = None
    ratio: RatioLevel = "token"
    reduction: Reduction = "token"
    max_tokens: int = 1
    kl_coef: float = 0.0
    importance_cap: float | None = None

    @property
    def unit(self) -> LossUnit:
        """What it gives a term for."""
        return "token" if self.reduction == "token" else "sample"

    def __call__(
        self,
        outputs: Outputs,
        advantages: Tensor,
        sampled: Tensor,
        old: Tensor | None = None,
        ref: Tensor | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss of a micro-batch.

        Args:
            outputs: The policy's.
            advantages: [samples] or [samples, tokens].
            sampled: [samples, tokens], the sampler's log-probs.
            old: [samples, tokens], the log-probs that the ratio is clipped around. By default, the present ones.
            ref: [samples, tokens], the reference model's log-probs.

        Returns:
            One term for each `unit`, and the metrics `entropy`, `ratio` and `clip_fraction`.
        """
        logprobs, mask = outputs.logprobs, outputs.mask
        assert logprobs is not None and outputs.entropy is not None
        old = logprobs.detach() if old is None else old
        log_ratio = logprobs - old
        if self.ratio == "sequence":
            log_ratio = sample_mean(log_ratio, mask)[:, None].expand_as(logprobs)
        ratio = log_ratio.exp()
        loss, is_clipped = clipped_policy_loss(ratio, advantages, self.clip, self.clip_high)
        if self.importance_cap is not None:
            loss = loss * (old - sampled).exp().clamp(max=self.importance_cap)
        if ref is not None:
            loss = loss + self.kl_coef * kl_estimate(logprobs, ref)
        metrics = {"entropy": outputs.entropy, "ratio": ratio, "clip_fraction": is_clipped.float()}
        if self.reduction == "token":
            return loss, metrics
        if self.reduction == "sample":
            return sample_mean(loss, mask), metrics
        return (loss * mask).sum(1) / self.max_tokens, metrics
