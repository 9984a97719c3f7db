"""Process groups, and the differentiable collectives of tensor, context and expert parallelism.

Each backward pass here is the exact adjoint of its forward pass. So where several ranks hold a copy of an
activation or a weight, each gets a part of its gradient, and the parts add up to the whole. That one rule
covers norms, biases, routers, adapters, replicated KV heads and tied embeddings.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# torch 2.13 renamed these two.
all_gather_into = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_into = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@dataclass(frozen=True)
class CommGroup:
    """Ranks that communicate. A group of one has no handle, and its collectives do nothing."""

    size: int = 1
    rank: int = 0
    handle: Any = None

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, group=self.handle)
        return tensor

    def gather(self, tensor: Tensor) -> Tensor:
        """[rows, ...] on each rank gives [size * rows, ...]."""
        if self.size == 1:
            return tensor
        gathered = tensor.new_empty(self.size * len(tensor), *tensor.shape[1:])
        all_gather_into(gathered, tensor.contiguous(), group=self.handle)
        return gathered

    def sum_scatter(self, tensor: Tensor) -> Tensor:
        """[size * rows, ...] on each rank gives this rank's [rows, ...] of their sum."""
        mine = tensor.new_empty(len(tensor) // self.size, *tensor.shape[1:])
        reduce_scatter_into(mine, tensor.contiguous(), group=self.handle)
        return mine

    def exchange(self, tensor: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """An all-to-all: each rank in turn gets `sent[rank]` of these rows, and gives `received[rank]`."""
        arrived = tensor.new_empty(sum(received), *tensor.shape[1:])
        dist.all_to_all_single(arrived, tensor.contiguous(), received, sent, group=self.handle)
        return arrived

    def gather_objects(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.handle)
        return values


def reduce_over_tp(term: Tensor, group: CommGroup, sequence_parallel: bool) -> Tensor:
    """Add up the ranks' [tokens, hidden]. Under sequence parallelism a rank keeps only its share of tokens."""
    if group.size == 1:
        return term
    if sequence_parallel:
        if padding := -len(term) % group.size:
            term = torch.nn.functional.pad(term, (0, 0, 0, padding))
        return _Collective.apply(term, group.sum_scatter, group.gather)
    if not term.requires_grad:
        return group.sum_(term.contiguous())

    def total(tensor: Tensor) -> Tensor:
        return group.sum_(tensor.clone(memory_format=torch.contiguous_format))

    return _Collective.apply(term, total, total)


def gather_over_tp(hidden: Tensor, group: CommGroup, sequence_parallel: bool, tokens: int) -> Tensor:
    """Every token's [tokens, hidden], from what `combine` left on this rank."""
    if group.size == 1 or not sequence_parallel:
        return hidden
    return _Collective.apply(hidden, group.gather, group.sum_scatter)[:tokens]


def all_to_all(tensor: Tensor, group: CommGroup, sent: list[int], received: list[int]) -> Tensor:
    """As `CommGroup.exchange`."""
    there, back = (
        partial(group.exchange, sent=a, received=b) for a, b in ((sent, received), (received, sent))
    )
    return _Collective.apply(tensor, there, back)


class _Collective(torch.autograd.Function):
    """A linear map, given with its adjoint."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, function: Callable, adjoint: Callable) -> Tensor:
        ctx.adjoint = adjoint
        return function(tensor)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return ctx.adjoint(grads[0]), None, None
