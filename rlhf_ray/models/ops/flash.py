"""Variable-length flash attention on a GPU, through torch's own kernel."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..devices import upload
from ..forward_constants import AttentionConfig
from ..kernels.compiling import compiled
from ..kernels.fast_path import FastPath
from .attention import AttentionSegment, RepeatRows, TiledAttention


def varlen_attention(q: Tensor, k: Tensor, v: Tensor, *bounds: Any, how: AttentionConfig) -> Tensor:
    """Causal, with the last query of a sequence at its last key."""
    from torch.nn.attention import varlen

    if q.is_cuda:
        _choose_kernels(FLASH_ATTENTION_3.usable(q.device))
    if how.sinks is not None:
        return _AttentionWithSinks.apply(q, k, v, how.sinks, bounds, how._replace(sinks=None))
    return _with_grouped_heads(varlen.varlen_attn)(
        q, k, v, *bounds, scale=how.scale, window_size=_window(how)
    )


def _choose_kernels(third: bool) -> None:
    """torch has one choice for the process. It follows the verdict, which another rank's failure may change."""
    if third == (torch.nn.attention.current_flash_attention_impl() == "FA3"):
        return
    if third:
        with warnings.catch_warnings(action="ignore"):  # that it overrides torch's own kernels
            torch.nn.attention.activate_flash_attention_impl("FA3")
    else:
        torch.nn.attention.restore_flash_attention_impl()


def _window(how: AttentionConfig) -> tuple[int, int]:
    return -1 if how.window is None else how.window - 1, 0


class _AttentionWithSinks(torch.autograd.Function):
    """A sink is one more score in each softmax, with a value of zero. It scales the output, and adds to the mass.

    The backward kernel rebuilds the weights from the scores and the log of that mass, and takes the rest from the
    output. Given both with the sinks in them, it gives the exact gradients.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, bounds: tuple, how: AttentionConfig
    ) -> Tensor:
        from torch.nn.attention import varlen

        output, log_mass = _with_grouped_heads(varlen.varlen_attn)(
            q,
            k,
            v,
            *bounds,
            scale=how.scale,
            window_size=_window(how),
            return_aux=varlen.AuxRequest(lse=True),
        )
        output, log_mass = _add_sinks(output, log_mass.T, sinks)
        ctx.save_for_backward(q, k, v, sinks, output, log_mass)
        ctx.bounds = bounds
        ctx.how = how
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, output, log_mass = ctx.saved_tensors
        how = ctx.how
        grad = grads[0].contiguous()
        tensors = (grad, q, k, v, output, log_mass.T.contiguous())
        is_causal = how.window is None  # torch's word for a mask without a window
        no_dropout = q.new_zeros(2, dtype=torch.uint64)
        to_q, to_k, to_v = torch.ops.torch_attn._varlen_attn_backward(  # noqa: SLF001
            *tensors, *ctx.bounds, is_causal, no_dropout, how.scale, list(_window(how))
        )
        return to_q, to_k, to_v, _sinks_gradient(grad, output, log_mass, sinks), None, None


@compiled
def _add_sinks(output: Tensor, log_mass: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """Of an output [tokens, heads, width], and the log-sum-exp [tokens, heads] of its scores."""
    total = torch.logaddexp(log_mass, sinks.float())
    return (output * (log_mass - total).exp()[..., None]).to(output.dtype), total


@compiled
def _sinks_gradient(grad: Tensor, output: Tensor, log_mass: Tensor, sinks: Tensor) -> Tensor:
    weights = (sinks.float() - log_mass).exp()
    return -(weights * (grad.float() * output).sum(-1)).sum(0).to(sinks.dtype)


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


def check(
    device: torch.device, dtype: torch.dtype = torch.bfloat16, head_dim: int = 128, with_sinks: bool = False
) -> None:
    """Compares outputs and gradients with the plain path: shared prefix, window and grouped heads."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(24, heads, head_dim, generator=generator).to(device, dtype) for heads in (4, 2, 2)]
    q, k, v = (x.requires_grad_() for x in inputs)
    segments = [
        AttentionSegment(range(9)),
        AttentionSegment(range(9, 12), range(9)),
        AttentionSegment(range(12, 24), range(9)),
    ]
    sinks = None
    if with_sinks:
        sinks = torch.tensor([-1.0, 0.5, 2.0, 3.0], dtype=dtype, device=device, requires_grad=True)
        inputs.append(sinks)
    for window in (None, 5):
        how = AttentionConfig(head_dim**-0.5, window, sinks=sinks)
        results = []
        for attention in (FlashAttention(segments, device), TiledAttention(segments, device)):
            output = attention(q, k, v, how)
            results.append([output, *torch.autograd.grad(output, inputs, q.detach())])
        torch.testing.assert_close(*results, atol=0.1, rtol=0.05)


def _check_third(device: torch.device) -> None:
    try:
        check(device)
    except Exception:
        _choose_kernels(third=False)
        raise


FLASH_ATTENTION = FastPath("flash_attention", check)
FLASH_ATTENTION_3 = FastPath("flash_attention_3", _check_third, module="flash_attn_interface")
FUSED_SINKS = FastPath("fused_sinks", partial(check, head_dim=64, with_sinks=True))
