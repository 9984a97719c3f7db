"""The parts that the built-in algorithms are made of, for writing your own.

Per-token tensors are [samples, tokens]. Column j is a sample's j-th response token, and `mask` is False in the padding.
"""

from .advantages import Baseline, gae, group_advantages, whiten
from .arguments import algorithm
from .kl import KlEstimator, kl_estimate, log_kl
from .losses import PolicyLoss, RatioLevel, Reduction, clipped_policy_loss, clipped_value_loss, sample_mean
from .policy_update import importance_cap_for, train_policy

__all__ = [
    "Baseline",
    "KlEstimator",
    "PolicyLoss",
    "RatioLevel",
    "Reduction",
    "algorithm",
    "clipped_policy_loss",
    "clipped_value_loss",
    "gae",
    "group_advantages",
    "importance_cap_for",
    "kl_estimate",
    "log_kl",
    "sample_mean",
    "train_policy",
    "whiten",
]
