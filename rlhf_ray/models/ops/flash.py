"""Variable-length flash attention on a GPU, through torch's own kernel."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..devices import upload
from ..forward_constants import AttentionConfig
from ..kernels.fast_path import FastPath
from .attention import AttentionSegment, RepeatRows, TiledAttention


def varlen_attention(q: Tensor, k: Tensor, v: Tensor, *bounds: Any, how: AttentionConfig) -> Tensor:
    """Causal, with the last query of a sequence at its last key."""
    from torch.nn.attention import varlen

    window = (-1 if how.window is None else how.window - 1, 0)
    return _with_grouped_heads(varlen.varlen_attn)(q, k, v, *bounds, scale=how.scale, window_size=window)


@cache
def _with_grouped_heads(varlen_attn: Callable) -> Callable:
    """The kernel always takes fewer KV heads than query heads. Releases of torch after 2.11 must be told."""
    asks = "enable_gqa" in inspect.signature(varlen_attn).parameters
    return partial(varlen_attn, enable_gqa=True) if asks else varlen_attn


class FlashAttention:
    """As TiledAttention, in one launch. A shared prefix's keys and values are repeated for each segment."""

    def __init__(self, segments: Sequence[AttentionSegment], device: torch.device) -> None:
        counts = [[len(segment.own) for segment in segments], [segment.key_count for segment in segments]]
        starts = [upload(np.cumsum([0, *one]), device, torch.int32) for one in counts]
        self.bounds = (*starts, *map(max, counts))
        self.keys = None
        if any(segment.before for segment in segments):
            self.keys = upload(np.concatenate([segment.keys for segment in segments]), device)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, how: AttentionConfig) -> Tensor:
        if self.keys is not None:
            k, v = RepeatRows.apply(k, self.keys), RepeatRows.apply(v, self.keys)
        return varlen_attention(q.contiguous(), k.contiguous(), v.contiguous(), *self.bounds, how=how)


def check(device: torch.device, dtype: torch.dtype = torch.bfloat16, head_dim: int = 128) -> None:
    """Compares outputs and gradients with the plain path: shared prefix, window and grouped heads."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(24, heads, head_dim, generator=generator).to(device, dtype) for heads in (4, 2, 2)]
    q, k, v = (x.requires_grad_() for x in inputs)
    segments = [
        AttentionSegment(range(9)),
        AttentionSegment(range(9, 12), range(9)),
        AttentionSegment(range(12, 24), range(9)),
    ]
    for window in (None, 5):
        how = AttentionConfig(head_dim**-0.5, window)
        results = []
        for attention in (FlashAttention(segments, device), TiledAttention(segments, device)):
            output = attention(q, k, v, how)
            results.append([output, *torch.autograd.grad(output, inputs, q.detach())])
        torch.testing.assert_close(*results, atol=0.1, rtol=0.05)


FLASH_ATTENTION = FastPath("flash_attention", check)
