"""The tensors that no checkpoint has: LoRA's adapters, and a new scalar head."""

import zlib

import torch
from torch import Tensor

from planner.shapes.model import Dims

from ..spec import ModelSpec


def is_fresh(spec: ModelSpec, tensor: str) -> bool:
    return tensor.endswith(("lora_a", "lora_b")) or (spec.fresh_head and tensor in ("head", "score.weight"))


def fresh_tensor(spec: ModelSpec, tensor: str, dims: Dims) -> Tensor:
    """A whole new tensor that depends on the seed and its name alone."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{spec.seed} {tensor}".encode()))
    if tensor.endswith("lora_b"):
        return torch.zeros(dims)
    if tensor.endswith("lora_a"):  # Kaiming uniform, as in PEFT
        return torch.empty(dims).uniform_(-(dims[1] ** -0.5), dims[1] ** -0.5, generator=generator)
    return torch.randn(dims, generator=generator) / (dims[1] + 1)  # a head whose first values are near 0
