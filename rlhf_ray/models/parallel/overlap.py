"""The collectives of sequence parallelism, hidden behind the products next to them (Wang et al., ASPLOS 2023).

torch's fused operations cut a product by rank, and copy one rank's rows through symmetric memory while they multiply
another's. Each of the two is the other's backward pass. As in `collectives.py`, the rows are padded to divide by TP.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..ops.matmul import gradient_sum, weight_gradient
from .collectives import CommGroup


def gathered_linear(x: Tensor, weight: Tensor, group: CommGroup, tokens: int) -> Tensor:
    """[tokens, out], from this rank's rows of x. It equals `linear` after `gather_over_tp`."""
    return _GatheredLinear.apply(x, weight, group, tokens)


def scattered_linear(x: Tensor, weight: Tensor, group: CommGroup) -> Tensor:
    """This rank's rows of the sum over TP, from x [tokens, in]. It equals `reduce_over_tp` after `linear`."""
    return _ScatteredLinear.apply(x, weight, group)


def gather_and_multiply(x: Tensor, matrix: Tensor, group: CommGroup) -> tuple[Tensor, Tensor]:
    """All ranks' rows of x, and their product with `matrix`."""
    name = group.handle.group_name
    whole, (product,) = torch.ops.symm_mem.fused_all_gather_matmul(x.contiguous(), [matrix], 0, name)
    return whole, product


def multiply_and_scatter(x: Tensor, matrix: Tensor, group: CommGroup) -> Tensor:
    """This rank's rows of the sum of all ranks' products."""
    name = group.handle.group_name
    return torch.ops.symm_mem.fused_matmul_reduce_scatter(x.contiguous(), matrix, "sum", 0, name)


class _GatheredLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, group: CommGroup, tokens: int) -> Tensor:
        whole, product = gather_and_multiply(x, weight.T, group)
        ctx.save_for_backward(whole[:tokens] if ctx.needs_input_grad[1] else None, weight)
        ctx.group = group
        ctx.total = gradient_sum(weight)
        return product[:tokens]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        whole, weight = ctx.saved_tensors
        to_x = None
        if ctx.needs_input_grad[0]:
            to_x = multiply_and_scatter(_padded(grads[0], ctx.group), weight, ctx.group)
        return to_x, _weight_gradient(grads[0], whole, weight, ctx.total), None, None


class _ScatteredLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, group: CommGroup) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.group = group
        ctx.total = gradient_sum(weight)
        ctx.tokens = len(x)
        return multiply_and_scatter(_padded(x, group), weight.T, group)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        grad, to_x = gather_and_multiply(grads[0], weight, ctx.group)
        return to_x[: ctx.tokens], _weight_gradient(grad[: ctx.tokens], x, weight, ctx.total), None


def _weight_gradient(grad: Tensor, x: Tensor | None, weight: Tensor, total: Tensor | None) -> Tensor | None:
    """None for a frozen weight, whose `x` was not kept, and for one whose gradient goes into a `total`."""
    if x is None:
        return None
    found = weight_gradient(grad, x, weight, total)
    return found if total is None else None


def _padded(x: Tensor, group: CommGroup) -> Tensor:
    padding = -len(x) % group.size
    return functional.pad(x, (0, 0, 0, padding)) if padding else x
