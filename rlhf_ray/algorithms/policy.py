"""The clipped policy-gradient update that PPO, GRPO and ReMax share."""

from dataclasses import dataclass
from typing import Any, Literal

from ..engines.messages import Outputs, Unit
from ..graph import Rollout
from ..lazy import Tensor, torch
from ..nodes import Value
from .maths import kl_estimate, sample_mean

Reduction = Literal["token", "sample", "constant"]
Level = Literal["token", "sequence"]

STALE_IMPORTANCE_CAP = 2.0  # for stale samples, where the job sets no cap of its own


@dataclass(frozen=True)
class PolicyLoss:
    clip: float = 0.2
    clip_high: float | None = None
    ratio: Level = "token"
    reduction: Reduction = "token"
    max_tokens: int = 1  # what the "constant" reduction divides by
    kl_coef: float = 0.0
    importance_cap: float | None = None

    @property
    def unit(self) -> Unit:
        return "token" if self.reduction == "token" else "sample"

    def __call__(
        self,
        outputs: Outputs,
        advantages: Tensor,
        sampled: Tensor,
        old: Tensor | None = None,
        ref: Tensor | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """`sampled` are the sampler's log-probs, and `old` those that the ratio is clipped around."""
        logprobs, mask = outputs.logprobs, outputs.mask
        assert logprobs is not None and outputs.entropy is not None
        old = logprobs.detach() if old is None else old
        advantages = advantages if advantages.ndim == 2 else advantages[:, None]
        log_ratio = logprobs - old
        if self.ratio == "sequence":
            log_ratio = sample_mean(log_ratio, mask)[:, None].expand_as(logprobs)
        ratio = log_ratio.exp()
        high = self.clip if self.clip_high is None else self.clip_high
        plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - self.clip, 1 + high)
        loss = torch.where(clipped > plain, clipped, plain)
        if self.importance_cap is not None:
            loss = loss * (old - sampled).exp().clamp(max=self.importance_cap)
        if ref is not None:
            loss = loss + self.kl_coef * kl_estimate(logprobs, ref)
        metrics = {"entropy": outputs.entropy, "ratio": ratio, "clip_fraction": (clipped > plain).float()}
        if self.reduction == "token":
            return loss, metrics
        if self.reduction == "sample":
            return sample_mean(loss, mask), metrics
        return (loss * mask).sum(1) / self.max_tokens, metrics


def importance_cap_for(cap: float | None, max_staleness: int) -> float | None:
    return STALE_IMPORTANCE_CAP if cap is None and max_staleness else cap


def train_policy(
    rollout: Rollout, loss: PolicyLoss, advantages: Value, *, minibatches: int, epochs: int, **options: Any
) -> None:
    """Adds `actor_train`, with the cheapest source of old log-probs that is exact.

    With one update a step, they are the trainer's own, so the ratio is 1. With more, the sampler's serve,
    unless importance weights must tell the two apart: only that takes a pass of its own, `actor_inf`.
    """
    if minibatches * epochs > 1:
        options["old"] = rollout.logprobs if loss.importance_cap is None else rollout.model.infer(rollout)
    rollout.model.train(
        loss,
        rollout,
        unit=loss.unit,
        minibatches=minibatches,
        epochs=epochs,
        advantages=advantages,
        sampled=rollout.logprobs,
        **options,
    )


def log_kl(rollout: Rollout, ref: Value) -> None:
    graph = rollout.model.graph
    graph.log("kl", graph.map(log_ratio, rollout.logprobs, ref, scope="batch"))


def log_ratio(logprobs: Tensor, ref: Tensor) -> Tensor:
    return logprobs - ref
