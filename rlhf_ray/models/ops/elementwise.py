"""The steps between matrix products. Each is one fused function forward and one backward, and keeps little."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..kernels.compiling import COMPILE, compiled


class RmsNormConfig(NamedTuple):
    """An RMS norm's constants. It multiplies by its weight plus `offset`, which is 1 in Gemma."""

    eps: float
    offset: float = 0.0


def swiglu(x: Tensor) -> Tensor:
    """silu(gate) * up, from x [rows, gate and up]."""
    return _SwiGLU.apply(x) if x.requires_grad else _swiglu(x)


def clamped_swiglu(alpha: float, limit: float, x: Tensor) -> Tensor:
    """gpt-oss's, from x [rows, gate and up], in which those alternate."""
    return _ClampedSwiGLU.apply(x, alpha, limit) if x.requires_grad else _clamped_swiglu(x, alpha, limit)


def rms_norm(x: Tensor, weight: Tensor, norm: RmsNormConfig) -> Tensor:
    """Over the last dimension, in float32."""
    return _RmsNorm.apply(x, weight, norm) if torch.is_grad_enabled() else _rms_norm(x, weight, *norm)


def add_rms_norm(x: Tensor, update: Tensor, weight: Tensor, norm: RmsNormConfig) -> tuple[Tensor, Tensor]:
    """The residual stream `x + update`, and its norm."""
    if torch.is_grad_enabled():
        return _AddRmsNorm.apply(x, update, weight, norm)
    return _add_rms_norm(x, update, weight, *norm)


def split_heads(
    qkv: Tensor,
    kv_heads: int,
    rotation: tuple[Tensor, Tensor],
    weights: tuple[Tensor | None, Tensor | None],
    norm: RmsNormConfig,
) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each [tokens, its heads, width], ready for attention.

    Args:
        qkv: [tokens, heads + 2 * KV heads, width].
        rotation: cos and sin [tokens, 1, rotated width]. The first half of sin is negated.
        weights: those of the norms that queries and keys go through before they rotate, if the model has them.
    """
    if torch.is_grad_enabled():
        return _SplitHeads.apply(qkv, *weights, *rotation, kv_heads, norm)
    return _split_heads(qkv, *weights, *rotation, kv_heads, *norm)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _swiglu(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return (_swiglu_backward if COMPILE.usable(x.device) else _swiglu_backward_in_place)(grads[0], x)


class _ClampedSwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, alpha: float, limit: float) -> Tensor:
        ctx.save_for_backward(x)
        ctx.constants = alpha, limit
        return _clamped_swiglu(x, alpha, limit)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return _clamped_swiglu_backward(grads[0], *ctx.saved_tensors, *ctx.constants), None, None


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, norm: RmsNormConfig) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.norm = norm
        return _rms_norm(x, weight, *norm)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        to_x, to_weight = _rms_norm_backward(grads[0], None, *ctx.saved_tensors, *ctx.norm)
        return to_x, to_weight, None


class _AddRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, update: Tensor, weight: Tensor, norm: RmsNormConfig
    ) -> tuple[Tensor, Tensor]:
        total, normed = _add_rms_norm(x, update, weight, *norm)
        ctx.save_for_backward(total, weight)
        ctx.norm = norm
        return total, normed

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        to_total, to_weight = _rms_norm_backward(grads[1], grads[0], *ctx.saved_tensors, *ctx.norm)
        return to_total, to_total, to_weight, None


class _SplitHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
        q_weight, k_weight, cos, sin, kv_heads, ctx.norm = rest
        ctx.save_for_backward(None if q_weight is None else qkv, q_weight, k_weight, cos, sin)
        return _split_heads(qkv, q_weight, k_weight, cos, sin, kv_heads, *ctx.norm)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        arguments: tuple[Any, ...] = (*grads, *ctx.saved_tensors, *ctx.norm)
        return *_split_heads_backward(*arguments), None, None, None, None


@compiled
def _swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return functional.silu(gate).mul_(up)


@compiled
def _swiglu_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return torch.cat([torch.ops.aten.silu_backward(grad * up, gate), functional.silu(gate) * grad], -1)


def _swiglu_backward_in_place(grad: Tensor, x: Tensor) -> Tensor:
    """Spares the copy of a `cat`, with `out=` arguments that the compiler does not take."""
    to_x = torch.empty_like(x)
    (gate, up), (to_gate, to_up) = x.chunk(2, -1), to_x.chunk(2, -1)
    torch.ops.aten.silu_backward.grad_input(grad * up, gate, grad_input=to_gate)
    torch.mul(functional.silu(gate), grad, out=to_up)
    return to_x


@compiled
def _clamped_swiglu(x: Tensor, alpha: float, limit: float) -> Tensor:
    gate = x[..., ::2].clamp(max=limit)
    up = x[..., 1::2].clamp(-limit, limit)
    return (up + 1) * gate * torch.sigmoid(gate * alpha)


@compiled
def _clamped_swiglu_backward(grad: Tensor, x: Tensor, alpha: float, limit: float) -> Tensor:
    gate = x[..., ::2].clamp(max=limit)
    up = x[..., 1::2].clamp(-limit, limit)
    opening = torch.sigmoid(gate * alpha)
    to_gate = grad * (up + 1) * opening * (1 + alpha * gate * (1 - opening))
    to_up = grad * gate * opening
    unclamped = [to_gate * (x[..., ::2] <= limit), to_up * (x[..., 1::2].abs() <= limit)]
    return torch.stack(unclamped, -1).flatten(-2)


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return (x * x).mean(-1, keepdim=True).add_(eps).rsqrt_()


def _gain(weight: Tensor, offset: float) -> Tensor:
    return weight.float() + offset if offset else weight


def _normed(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    exact = x.float()
    return (exact * _inverse_rms(exact, eps)).mul_(_gain(weight, offset)).to(x.dtype)


def _normed_backward(
    grad: Tensor, through: Tensor | None, x: Tensor, weight: Tensor, eps: float, offset: float
) -> tuple[Tensor, Tensor]:
    """The gradients of x and of the weight. `through` is a gradient that reaches x around the norm."""
    exact, gain = x.float(), _gain(weight, offset).float()
    scale = _inverse_rms(exact, eps)
    unit = exact * scale
    both = grad * unit
    to_weight = both.flatten(0, -2).sum(0)
    along = both.mul_(gain).mean(-1, keepdim=True)  # the part along x, which the norm takes away
    to_x = unit.mul_(-along).addcmul_(grad, gain).mul_(scale)
    if through is not None:
        to_x.add_(through)
    return to_x.to(x.dtype), to_weight.to(weight.dtype)


_rms_norm, _rms_norm_backward = compiled(_normed), compiled(_normed_backward)


@compiled
def _add_rms_norm(
    x: Tensor, update: Tensor, weight: Tensor, eps: float, offset: float
) -> tuple[Tensor, Tensor]:
    total = x + update
    return total, _normed(total, weight, eps, offset)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    """Rotary positions on the first `cos.shape[-1]` features. The direction -1 gives the backward pass."""
    width = cos.shape[-1]
    if width < x.shape[-1]:
        return torch.cat([rotated(x[..., :width], cos, sin, direction), x[..., width:]], -1)
    return (x * cos).addcmul_(x.roll(width // 2, -1), sin, value=direction)


@compiled
def _split_heads(
    qkv: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    kv_heads: int,
    eps: float,
    offset: float,
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    if q_weight is not None and k_weight is not None:
        q, k = _normed(q, q_weight, eps, offset), _normed(k, k_weight, eps, offset)
    return rotated(q, cos, sin, 1), rotated(k, cos, sin, 1), v.clone()


@compiled
def _split_heads_backward(
    to_q: Tensor,
    to_k: Tensor,
    to_v: Tensor,
    qkv: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    offset: float,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    to_q, to_k = rotated(to_q, cos, sin, -1), rotated(to_k, cos, sin, -1)
    to_q_weight = to_k_weight = None
    if qkv is not None and q_weight is not None and k_weight is not None:
        q, k, _ = qkv.split([to_q.shape[1], to_k.shape[1], to_v.shape[1]], 1)
        to_q, to_q_weight = _normed_backward(to_q, None, q, q_weight, eps, offset)
        to_k, to_k_weight = _normed_backward(to_k, None, k, k_weight, eps, offset)
    return torch.cat([to_q, to_k, to_v], 1), to_q_weight, to_k_weight
