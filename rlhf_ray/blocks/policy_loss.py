"""A policy's whole loss, put together from the terms in `losses`."""

from dataclasses import dataclass
from typing import Literal

from ..engines.messages import LossUnit, Outputs
from ..errors import JobError
from ..util.lazy import Tensor, torch
from .kl import KlEstimator, kl_estimate
from .losses import (
    MAX_LOG_RATIO,
    OutsideBounds,
    RatioLevel,
    cispo_loss,
    clipped_policy_loss,
    dppo_loss,
    gmpo_loss,
    importance_weights,
    sample_mean,
    sapo_loss,
)

Reduction = Literal["token", "sample", "constant", "sum"]
Surrogate = Literal["ppo", "cispo", "sapo", "gmpo", "dppo"]


@dataclass(frozen=True)
class PolicyLoss:
    """The whole loss of PPO, GRPO and ReMax, to pass to `train_policy`.

    Attributes:
        clip: As in `clipped_policy_loss`.
        clip_high: As in `clipped_policy_loss`.
        ratio: "sequence" gives all of a sample's tokens the geometric mean of their ratios, as in GSPO.
        reduction: "token" is the mean over all tokens, and "sample" the mean of each sample's mean. "constant"
            divides each sample's sum by `max_tokens`, and "sum" by nothing.
        max_tokens: For the reduction "constant".
        kl_coef: The weight of the KL estimate, where the loss is given `ref`.
        importance_cap: A token weighs the old policy's probability over the sampler's, up to this. With 0 it weighs 1.
            Outside float32, `train_policy` gives a loss that has none a cap of 2.
        importance_floor: As `floor` in `importance_weights`.
        importance_level: As `level` there.
        kl_estimator: As in `kl_estimate`.
        surrogate: "ppo" is `clipped_policy_loss`, and the others are the losses of their names.
        dual_clip: For "ppo". For "dppo" it is `max_ratio`.
        sapo_tau: For "sapo".
        entropy_coef: The weight of a bonus for each token's entropy.
        kl_clip: As `clip` in `kl_estimate`.
        kl_by_ratio: Whether each token's KL estimate is multiplied by its ratio, which makes its gradient unbiased.
        importance_outside: As `outside` in `importance_weights`.
    """

    clip: float = 0.2
    clip_high: float | None = None
    ratio: RatioLevel = "token"
    reduction: Reduction = "token"
    max_tokens: int = 1
    kl_coef: float = 0.0
    importance_cap: float | None = None
    importance_floor: float | None = None
    importance_level: RatioLevel = "token"
    kl_estimator: KlEstimator = "k3"
    surrogate: Surrogate = "ppo"
    dual_clip: float | None = None
    sapo_tau: tuple[float, float] = (1.0, 1.05)
    entropy_coef: float = 0.0
    kl_clip: float | None = None
    kl_by_ratio: bool = False
    importance_outside: OutsideBounds = "mask"

    def __post_init__(self) -> None:
        if self.dual_clip is not None and self.surrogate not in ("ppo", "dppo"):
            raise JobError(f"algorithm.dual_clip is for the surrogate ppo, but that is {self.surrogate}.")
        if self.ratio == "sequence" and self.surrogate in ("gmpo", "dppo"):
            raise JobError(f"algorithm.ratio must be token, since {self.surrogate} bounds each token.")
        if not self.importance_cap and (
            self.importance_floor is not None or self.importance_level != "token"
        ):
            raise JobError("algorithm.importance_floor and importance_level need an importance_cap.")
        if self.importance_cap and (self.importance_floor or 0) >= self.importance_cap:
            raise JobError("algorithm.importance_floor must be below importance_cap.")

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
            if advantages.ndim > 1:
                # GSPO-token: the same ratio, but each token's advantage moves that token alone.
                log_ratio = log_ratio.detach() + (logprobs - logprobs.detach())
        ratio = log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
        if self.surrogate == "sapo":
            loss, is_clipped = sapo_loss(ratio, advantages, self.sapo_tau), torch.zeros_like(mask)
        elif self.surrogate == "cispo":
            loss, is_clipped = cispo_loss(logprobs, ratio, advantages, self.clip, self.clip_high)
        elif self.surrogate == "gmpo":
            loss, is_clipped = gmpo_loss(log_ratio, mask, advantages, self.clip, self.clip_high)
        elif self.surrogate == "dppo":
            loss, is_clipped = dppo_loss(logprobs, old, advantages, self.clip, self.clip_high, self.dual_clip)
        else:
            loss, is_clipped = clipped_policy_loss(
                ratio, advantages, self.clip, self.clip_high, self.dual_clip
            )
        if cap := self.importance_cap:
            loss = loss * importance_weights(
                old - sampled,
                mask,
                cap,
                self.importance_floor,
                self.importance_level,
                self.importance_outside,
            )
        if ref is not None:
            kl = kl_estimate(logprobs, ref, self.kl_estimator, self.kl_clip)
            if self.kl_by_ratio:
                kl = kl * (logprobs - old).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
            loss = loss + self.kl_coef * kl
        if self.entropy_coef:
            loss = loss - self.entropy_coef * outputs.entropy
        metrics = {"entropy": outputs.entropy, "ratio": ratio, "clip_fraction": is_clipped.float()}
        if self.reduction == "token":
            return loss, metrics
        if self.reduction == "sample":
            return sample_mean(loss, mask), metrics
        divisor = self.max_tokens if self.reduction == "constant" else 1
        return (loss * mask).sum(1) / divisor, metrics
