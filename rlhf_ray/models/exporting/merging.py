"""Adds LoRA's adapters into the weights that they adapt, for an export.

An update in RL is mostly far below the spacing of bfloat16, so rounding to the nearest value would give the frozen
weight back. Each sum is rounded up or down at random instead, which keeps the update on average.
"""

import zlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from planner.geometry.shards import tensor_specs

from ..checkpoint.naming import fused_parts, split_name
from ..spec import ModelSpec

_ADAPTER = ("lora_a", "lora_b")
_DROPPED_BITS = 16  # of a float32, in a bfloat16


class MergedWeights(NamedTuple):
    tensors: dict[str, Tensor]
    # Sums of squares: of what the adapters add, and of what rounding has added beside it.
    update_square: float
    error_square: float


def merge_adapters(spec: ModelSpec, tensors: Mapping[str, Tensor]) -> MergedWeights:
    """Whole logical tensors on the CPU, with their adapters, which must be among them, added in and left out."""
    merged = {}
    update_square = 0.0
    error_square = 0.0
    for name, weight in tensors.items():
        if name.endswith(_ADAPTER):
            continue
        merged[name] = weight
        adapters = {stem: rows for stem, rows in _adapters(spec, name).items() if f"{stem}lora_a" in tensors}
        if not (spec.lora and adapters):
            continue
        total = torch.zeros(weight.shape)
        for stem, rows in adapters.items():
            a, b = (tensors[stem + ending].float() for ending in _ADAPTER)
            total[rows].addmm_(b, a, alpha=spec.lora.scale)
        update_square += total.norm().item() ** 2
        total += weight
        merged[name] = _round_at_random(total, name) if weight.dtype == torch.bfloat16 else total
        error_square += (total - merged[name]).norm().item() ** 2
    return MergedWeights(merged, update_square, error_square)


def _round_at_random(exact: Tensor, name: str) -> Tensor:
    """To bfloat16. The noise follows from the tensor's name, so every plan writes the same export."""
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    noise = generator.integers(1 << _DROPPED_BITS, size=tuple(exact.shape), dtype=np.int32)
    bits = torch.from_numpy(noise).add_(exact.view(torch.int32))
    bits &= -(1 << _DROPPED_BITS)
    return bits.view(torch.float32).to(torch.bfloat16)


def _adapters(spec: ModelSpec, tensor: str) -> dict[str, slice]:
    """The start of the names of a weight's possible adapters, and the rows that each adds to."""
    if not spec.shape.splittable:
        return {tensor.removesuffix("weight"): slice(None)}
    if not tensor_specs(spec.shape)[tensor].adaptable:
        return {}
    layer, _ = split_name(tensor)
    stacked = {
        f"{layer}{part}_": slice(rows.start, rows.stop)
        for part, rows in fused_parts(spec.shape, tensor).items()
    }
    return stacked or {f"{tensor}_": slice(None)}
