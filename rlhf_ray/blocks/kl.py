"""Estimates of the KL divergence from a reference model."""

from typing import Literal, get_args

from ..graph.handles import Rollout
from ..graph.nodes import Value
from ..settings import unknown_name
from ..util.lazy import Tensor

KlEstimator = Literal["k1", "k2", "k3"]
KlPlace = Literal["loss", "reward"]


def kl_estimate(
    logprobs: Tensor, ref_logprobs: Tensor, estimator: KlEstimator = "k3", clip: float | None = None
) -> Tensor:
    """Schulman's estimates of KL(policy, reference), from tokens that the policy drew.

    Args:
        logprobs: [samples, tokens], under the policy.
        ref_logprobs: [samples, tokens], under the reference.
        estimator: "k1" is the log-ratio, and "k2" half its square. "k3" is unbiased and never negative.
        clip: If given, each estimate is clipped to ± this, and has no gradient beyond.

    Returns:
        The estimate at each token: [samples, tokens].

    Raises:
        ValueError: There is no such estimator.
    """
    if clip is not None:
        return kl_estimate(logprobs, ref_logprobs, estimator).clamp(-clip, clip)
    if estimator == "k1":
        return logprobs - ref_logprobs
    if estimator == "k2":
        return (logprobs - ref_logprobs).square() / 2
    if estimator != "k3":
        raise ValueError(unknown_name("KL estimator", estimator, get_args(KlEstimator)))
    log_ratio = (ref_logprobs - logprobs).clamp(max=20)
    return log_ratio.expm1() - log_ratio


def log_kl(rollout: Rollout, ref_logprobs: Value) -> None:
    """Adds the metric `kl`: the mean log-ratio of the sampler and the reference.

    Args:
        rollout: What the policy drew.
        ref_logprobs: The reference model's `infer` of it.
    """
    graph = rollout.model.graph
    graph.log("kl", graph.map(_log_ratio, rollout.logprobs, ref_logprobs, remote=True))


def _log_ratio(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    return kl_estimate(logprobs, ref_logprobs, "k1")
