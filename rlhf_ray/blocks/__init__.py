"""The parts that the built-in algorithms are made of, for writing your own.

Per-token tensors are [samples, tokens]. Column j is a sample's j-th response token, and `mask` is False in the padding.
"""

from .advantages import (
    Baseline,
    TurnTerms,
    gae,
    group_advantages,
    group_baselines,
    overlong_penalty,
    rank_failures_last,
    turn_advantages,
    turn_terms,
    whiten,
)
from .arguments import algorithm, with_defaults
from .kl import KlEstimator, KlPlace, kl_estimate, log_kl
from .losses import (
    OutsideBounds,
    RatioLevel,
    cispo_loss,
    clipped_policy_loss,
    clipped_value_loss,
    dppo_loss,
    gmpo_loss,
    importance_weights,
    sample_mean,
    sapo_loss,
)
from .policy_loss import PolicyLoss, Reduction, Surrogate
from .policy_update import importance_cap_for, train_policy

__all__ = [
    "Baseline",
    "KlEstimator",
    "KlPlace",
    "OutsideBounds",
    "PolicyLoss",
    "RatioLevel",
    "Reduction",
    "Surrogate",
    "TurnTerms",
    "algorithm",
    "cispo_loss",
    "clipped_policy_loss",
    "clipped_value_loss",
    "dppo_loss",
    "gae",
    "gmpo_loss",
    "group_advantages",
    "group_baselines",
    "importance_cap_for",
    "importance_weights",
    "kl_estimate",
    "log_kl",
    "overlong_penalty",
    "rank_failures_last",
    "sample_mean",
    "sapo_loss",
    "train_policy",
    "turn_advantages",
    "turn_terms",
    "whiten",
    "with_defaults",
]
