"""Algorithms. Each returns a graph, and takes a job file's models, rewards, generation and algorithm options."""

from .dpo import dpo
from .generate import generate
from .grpo import grpo
from .ppo import ppo
from .remax import remax
from .reward_model import reward_model
from .sft import sft

__all__ = ["dpo", "generate", "grpo", "ppo", "remax", "reward_model", "sft"]
