"""Variable-length flash attention on CUDA, through torch's own kernel, once it has passed a check."""

import logging
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .attention import Repeat, Segment, TiledAttention
from .families import Attention

log = logging.getLogger(__name__)


def kernel(q: Tensor, k: Tensor, v: Tensor, *bounds: Any, how: Attention, **extra: Any) -> Any:
    """Causal, with the last query of a sequence at its last key."""
    from torch.nn.attention import varlen

    window = (-1 if how.window is None else how.window - 1, 0)
    return varlen.varlen_attn(q, k, v, *bounds, scale=how.scale, window_size=window, enable_gqa=True, **extra)


class FlashAttention:
    """As TiledAttention, in one launch. A shared prefix's keys and values are repeated for each segment."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        counts = [[len(segment.own) for segment in segments], [segment.key_count for segment in segments]]
        starts = [torch.as_tensor(np.cumsum([0, *one]), dtype=torch.int32, device=device) for one in counts]
        self.bounds = (*starts, *map(max, counts))
        self.keys = None
        if any(segment.before for segment in segments):
            self.keys = torch.as_tensor(np.concatenate([segment.keys for segment in segments]), device=device)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, how: Attention) -> Tensor:
        if self.keys is not None:
            k, v = Repeat.apply(k, self.keys), Repeat.apply(v, self.keys)
        return kernel(q.contiguous(), k.contiguous(), v.contiguous(), *self.bounds, how=how)


class FlashDecoding:
    """One query for each slot of a cache, which reads only the slot's first `positions + 1` tokens."""

    def __init__(self, positions: Tensor, capacity: int) -> None:
        steps = torch.arange(len(positions) + 1, dtype=torch.int32, device=positions.device)
        self.bounds = (steps, steps * capacity, 1, capacity)
        self.used = (positions + 1).int()

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, how: Attention) -> Tensor:
        """q is [slots, heads, width]; k and v are contiguous, [slots, capacity, KV heads, width]."""
        k, v = k.flatten(0, 1), v.flatten(0, 1)
        return kernel(q.contiguous(), k, v, *self.bounds, how=how, seqused_k=self.used)


@cache
def usable(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """The kernel's arguments and backends vary with torch and the GPU, so it is tried before it is trusted."""
    if device.type != "cuda" or dtype == torch.float32:
        return False
    try:
        check(device, dtype, head_dim)
    except (ImportError, AssertionError, RuntimeError, TypeError, ValueError) as error:
        log.warning("Flash attention failed its check, so plain attention runs instead: %s", error)
        return False
    return True


@torch.enable_grad()
def check(device: torch.device, dtype: torch.dtype, head_dim: int) -> None:
    """Compare outputs and gradients with the plain path: shared prefix, window, grouped heads, cache."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(24, heads, head_dim, generator=generator).to(device, dtype) for heads in (4, 2, 2)]
    q, k, v = (x.requires_grad_() for x in inputs)
    segments = [Segment(range(9)), Segment(range(9, 12), range(9)), Segment(range(12, 24), range(9))]
    for window in (None, 5):
        how = Attention(head_dim**-0.5, window)
        results = []
        for attention in (FlashAttention(segments, device), TiledAttention(segments, device)):
            output = attention(q, k, v, how)
            results.append([output, *torch.autograd.grad(output, inputs, q.detach())])
        torch.testing.assert_close(*results, atol=0.1, rtol=0.05)
        with torch.no_grad():
            positions = torch.tensor([7, 11], device=device)
            keys, values = (torch.stack([x[:16], x[:16]]) for x in (k, v))
            decoded = FlashDecoding(positions, 16)(q[positions], keys, values, how)
            torch.testing.assert_close(decoded, results[1][0][positions], atol=0.1, rtol=0.05)
