"""The steps between matrix products, with backward passes that keep less than autograd's own would."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def swiglu(x: Tensor) -> Tensor:
    """silu(gate) * up, from x [rows, gate and up]."""
    return _SwiGLU.apply(x) if x.requires_grad else _swiglu(x)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """torch fuses this on CUDA. On the CPU it would keep two more copies of x for the backward pass."""
    if not x.is_cpu or x.dtype != torch.float32:
        return functional.rms_norm(x, weight.shape, weight, eps)
    if torch.is_grad_enabled():
        return _RmsNorm.apply(x, weight, eps)
    return (x * _inverse_rms(x, eps)).mul_(weight)


def _swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return functional.silu(gate).mul_(up)


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return (x * x).mean(-1, keepdim=True).add_(eps).rsqrt_()


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _swiglu(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        to_x = torch.empty_like(x)
        (gate, up), (to_gate, to_up) = x.chunk(2, -1), to_x.chunk(2, -1)
        torch.ops.aten.silu_backward.grad_input(grads[0] * up, gate, grad_input=to_gate)
        torch.mul(functional.silu(gate), grads[0], out=to_up)
        return to_x


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = _inverse_rms(x, eps)
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        unit = x * scale
        both = grads[0] * unit
        to_weight = both.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        along = (both @ weight)[..., None] / -len(weight)  # the part along x, which the norm takes away
        return unit.mul_(along).addcmul_(grads[0], weight).mul_(scale), to_weight, None
