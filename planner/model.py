"""The shape of a model: all that geometry and costs need to know of it."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ModelShape:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int  # of one expert, where there are experts
    vocab: int
    gated: bool = True  # three FFN matrices rather than two
    tied: bool = False
    labels: int = 0  # outputs of a scalar head; 0 means a language-model head
    max_positions: int = 0  # the longest sequence that it takes; 0 means not known
    experts: int = 0
    active_experts: int = 0
    lora_rank: int = 0
    splittable: bool = True  # False: it runs on its stock forward pass, and only data-parallel
