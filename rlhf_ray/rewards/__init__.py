"""Rewards apart from devices: Python functions, HTTP endpoints, and the two ends of a reward model."""

from .functions import FunctionReward
from .http import HttpReward
from .models import classifier_ids, classifier_scores
from .scores import Reward, Sample, Scores, combine

__all__ = [
    "FunctionReward",
    "HttpReward",
    "Reward",
    "Sample",
    "Scores",
    "classifier_ids",
    "classifier_scores",
    "combine",
]
