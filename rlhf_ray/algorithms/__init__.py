"""Algorithms. Each returns a graph, and takes a job file's models, rewards, generation and algorithm options."""

from .distill import distill
from .dpo import dpo
from .generate import generate
from .grpo import grpo
from .kto import kto
from .ppo import ppo
from .remax import remax
from .reward_model import reward_model
from .sft import sft
from .variants import dapo, dr_grpo, gspo, ipo, rloo

__all__ = [
    "dapo",
    "distill",
    "dpo",
    "dr_grpo",
    "generate",
    "grpo",
    "gspo",
    "ipo",
    "kto",
    "ppo",
    "remax",
    "reward_model",
    "rloo",
    "sft",
]
