"""Rewards that are not placed on devices: Python functions and HTTP endpoints."""

from .functions import FunctionReward
from .http import HttpReward
from .models import classifier_ids
from .scores import Reward, Sample, Scores, combine

__all__ = ["FunctionReward", "HttpReward", "Reward", "Sample", "Scores", "classifier_ids", "combine"]
