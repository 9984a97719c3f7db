"""Products with weight matrices, through the fastest float32 kernel that this CPU has.

torch multiplies float32 with MKL, which leaves AVX-512 unused on AMD processors. oneDNN, which torch also
ships, uses it and is twice as fast there, at the same precision. On older AMD processors it gains only with few
rows, as in decoding. Everywhere else these are torch's own products.
"""

import os
from functools import cache
from math import inf
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from planner.layers import SMALL_WEIGHT

_FEW_ROWS = 128  # as in a decode step
_CACHED_KERNELS = 64


@cache
def onednn_rows() -> float:
    """The most rows for which oneDNN is the faster."""
    processor = Path("/proc/cpuinfo")
    amd = processor.is_file() and "AuthenticAMD" in processor.read_text()
    if not (amd and torch.backends.mkldnn.is_available()):
        return 0
    # Nearly every pack has a new row count, and so new kernels, which would pile up to 400 MB. oneDNN and
    # torch's wrapper of it each have a cache, and read its size at their first product.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(_CACHED_KERNELS))
    return {"AVX512": inf, "AVX2": 48}.get(torch.backends.cpu.get_cpu_capability(), 0)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `functional.linear`, for x [rows, in] and a weight [out, in]."""
    if not _suits(x, weight):
        return functional.linear(x, weight, bias)
    y = _Linear.apply(x, weight) if torch.is_grad_enabled() else _product(x, weight)
    return y if bias is None else y + bias


def input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    """[rows, in], from the gradient [rows, out] of `linear`'s result."""
    return _onednn(grad, weight.T) if _suits(grad, weight) else grad @ weight


def weight_gradient(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """[out, in], from the gradient [rows, out] of `linear`'s result."""
    if not _suits(x, weight):
        return grad.T @ x
    return torch.mkldnn_linear_backward_weights(grad.to_mkldnn(), x.to_mkldnn(), weight, False)[0]


def _suits(x: Tensor, weight: Tensor) -> bool:
    plain = x.is_cpu and x.dtype == weight.dtype == torch.float32
    return plain and weight.numel() >= SMALL_WEIGHT and 0 < len(x) <= onednn_rows()


def _product(x: Tensor, weight: Tensor) -> Tensor:
    rows = len(x)
    if rows > _FEW_ROWS:
        return _onednn(x, weight)
    # oneDNN repacks its second operand at every call, so that had better be the small one. Its rows then lie
    # along vectors, and filling those spares a new kernel each time that a sample ends.
    lanes = 16 if onednn_rows() == inf else 8
    if rows > 1 and rows % lanes:
        x = functional.pad(x, (0, 0, 0, -rows % lanes))
    return _onednn(weight, x.contiguous()).T[:rows].contiguous()


def _onednn(a: Tensor, b: Tensor) -> Tensor:
    """a @ b.T"""
    return torch.ops.mkldnn._linear_pointwise.default(a, b, None, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _product(x, weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        to_x = input_gradient(grads[0], weight) if ctx.needs_input_grad[0] else None
        return to_x, None if x is None else weight_gradient(grads[0], x, weight)
