"""Products with weight matrices: on a GPU into float32 where that matters, on a CPU through its fastest kernel.

torch multiplies float32 with MKL, which leaves AVX-512 unused on AMD processors. oneDNN, which torch also
ships, uses it and is twice as fast there, at the same precision. On older AMD processors it gains only with very
few rows. With the rows of a decode step, either library is up to three times as fast when the weight comes first.
Off x86 these are torch's own products.

While a weight has a `gradient_sum`, its gradient is added to that inside the product, and never stored by itself.
"""

import os
from collections.abc import Iterable
from functools import cache
from math import inf
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from planner.engines.builtin import SMALL_WEIGHT

from ..kernels.fast_path import FastPath

_FEW_ROWS = 128  # as in a decode step
_STREAMED_ROWS = 3  # up to here, MKL reads the weight once, where it lies
_PACKED_FOR_ROWS = 16  # a hint: the copy serves any number
_CACHED_KERNELS = 64
_WIDENED_ELEMENTS = 2**24  # of a weight, converted to float32 at a time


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
    return {"AVX512": inf, "AVX2": 16}.get(torch.backends.cpu.get_cpu_capability(), 0)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `functional.linear`, for x [rows, in] and a weight [out, in]. The result may lie transposed in memory."""
    if not _tuned(x, weight) and gradient_sum(weight) is None:
        return functional.linear(x, weight, bias)
    y = _Linear.apply(x, weight) if torch.is_grad_enabled() else _product(x, weight)
    return y if bias is None else y + bias


def float32_linear(x: Tensor, weight: Tensor) -> Tensor:
    """As `linear` without autograd, giving the float32 sums as they are. bfloat16 moves a large logit by 0.1."""
    if x.dtype == torch.float32:
        return _product(x, weight)
    if FLOAT32_PRODUCTS.usable(x.device):
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    wide, parts = x.float(), weight.split(max(1, _WIDENED_ELEMENTS // weight.shape[1]))
    return torch.cat([_product(wide, part.float()) for part in parts], 1)


def embedding(tokens: Tensor, weight: Tensor, frozen: int | None) -> Tensor:
    """As `functional.embedding`. The row `frozen` gets no gradient."""
    if gradient_sum(weight) is None:
        return functional.embedding(tokens, weight, frozen)
    return _Embedding.apply(tokens, weight, frozen)


def set_packing(weights: Iterable[Tensor], on: bool) -> None:
    """While it is on, a CPU keeps a copy of each weight in the order in which oneDNN reads it.

    That spares a repacking in every product, which with few rows is half of its time. Weights may not change.
    """
    for weight in weights:
        vars(weight).pop("packed", None)
        if on and torch.backends.mkldnn.is_available():
            vars(weight)["packed"] = []  # filled by its first product


def gradient_sum(weight: Tensor | None) -> Tensor | None:
    return getattr(weight, "gradient_sum", None)


def input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    """[rows, in], from the gradient [rows, out] of `linear`'s result."""
    return _onednn(grad, weight.T) if _suits_onednn(grad, weight) else grad @ weight


def weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, total: Tensor | None) -> Tensor:
    """[out, in], from the gradient [rows, out] of `linear`'s result. With a `total`, it is added to that."""
    if _suits_onednn(x, weight):
        part = torch.mkldnn_linear_backward_weights(grad.to_mkldnn(), x.to_mkldnn(), weight, False)[0]
    elif total is not None and total.dtype == x.dtype:
        return total.addmm_(grad.T, x)
    elif total is not None and FLOAT32_PRODUCTS.usable(x.device):
        return torch.addmm(total, grad.T, x, out_dtype=torch.float32, out=total)
    else:
        part = grad.T @ x
    return part if total is None else total.add_(part)


def _tuned(x: Tensor, weight: Tensor) -> bool:
    plain = x.is_cpu and x.dtype == weight.dtype == torch.float32
    return plain and weight.numel() >= SMALL_WEIGHT and len(x) > 0 and torch.backends.mkl.is_available()


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return _tuned(x, weight) and len(x) <= onednn_rows()


def _product(x: Tensor, weight: Tensor) -> Tensor:
    """Both libraries repack their second operand at every call, so that had better be the small one."""
    rows, packed = len(x), getattr(weight, "packed", None)
    if packed is not None and rows <= _FEW_ROWS and _tuned(x, weight):
        if not packed:
            packed.append(torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _PACKED_FOR_ROWS))
        return _onednn(x.contiguous(), packed[0])
    if not _suits_onednn(x, weight):
        if not (_STREAMED_ROWS < rows <= _FEW_ROWS and _tuned(x, weight)):
            return x @ weight.T
        # MKL wants the rows side by side on Intel processors, and is a tenth slower with that on AMD's.
        return (weight @ (x.T if onednn_rows() else x.T.contiguous())).T
    if rows > _FEW_ROWS:
        return _onednn(x, weight)
    # Its rows then lie along vectors, and filling those spares a new kernel each time that a sample ends.
    lanes = 16 if onednn_rows() == inf else 8
    if rows > 1 and rows % lanes:
        x = functional.pad(x, (0, 0, 0, -rows % lanes))
    dense = rows > 1 and x.T.is_contiguous()
    return _onednn(weight, x if dense else x.contiguous()).T[:rows]


def _onednn(a: Tensor, b: Tensor) -> Tensor:
    """a @ b.T"""
    return torch.ops.mkldnn._linear_pointwise.default(a, b, None, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.total = gradient_sum(weight)
        return _product(x, weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        to_x = input_gradient(grads[0], weight) if ctx.needs_input_grad[0] else None
        to_weight = None if x is None else weight_gradient(grads[0], x, weight, ctx.total)
        return to_x, to_weight if ctx.total is None else None


class _Embedding(torch.autograd.Function):
    """Adds to the rows of a `gradient_sum` that it read, where autograd would make a whole table of zeros."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, frozen: int | None) -> Tensor:
        ctx.tokens, ctx.total, ctx.frozen = tokens, gradient_sum(weight), frozen
        return weight.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, None, None]:
        grad = grads[0].float()
        if ctx.frozen is not None:
            grad = grad * (ctx.tokens != ctx.frozen)[:, None]
        ctx.total.index_add_(0, ctx.tokens, grad)
        return None, None, None


def _check(device: torch.device) -> None:
    """Sums of small whole numbers, which float32 holds exactly and bfloat16 does not."""
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(64, (32, 32), generator=generator).float() for _ in range(2))
    x, weight = a.to(device, torch.bfloat16), b.to(device, torch.bfloat16)
    total = torch.ones(32, 32, device=device)
    weight_gradient(x, weight, weight, total)
    found = float32_linear(x, weight).cpu(), total.cpu()
    torch.testing.assert_close(found, (a @ b.T, a.T @ b + 1), atol=0.5, rtol=0)


FLOAT32_PRODUCTS = FastPath("float32_products", _check)
