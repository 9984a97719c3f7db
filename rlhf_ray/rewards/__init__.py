"""Rewards apart from devices: Python functions, HTTP endpoints, and the two ends of a reward model."""

from .functions import FunctionReward
from .http import HttpReward
from .judge import JudgeReward
from .models import classifier_ids, classifier_scores
from .scores import RewardSample, RewardScorer, Scores

__all__ = [
    "FunctionReward",
    "HttpReward",
    "JudgeReward",
    "RewardSample",
    "RewardScorer",
    "Scores",
    "classifier_ids",
    "classifier_scores",
]
