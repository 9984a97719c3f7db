"""A mixture of experts. Every TP rank routes every token, and computes what its own experts add."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

Activation = Callable[[Tensor], Tensor]


def route(x: Tensor, router: Tensor, active: int, normalize: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Probabilities [tokens, experts], and the gates and ids [tokens, active] of the chosen experts."""
    probabilities = functional.linear(x, router).float().softmax(-1)
    gates, chosen = probabilities.topk(active)
    if normalize:
        gates = gates / gates.sum(-1, keepdim=True)
    return probabilities, gates.to(x.dtype), chosen


def imbalance(probabilities: Tensor, chosen: Tensor, averages: Tensor) -> Tensor:
    """The Switch Transformer's loss, 1 at perfect balance, for each sequence alone and then summed.

    Statistics over a micro-batch, as is usual, would make the loss depend on the plan.
    """
    load = torch.zeros_like(probabilities).scatter_(1, chosen, 1 / chosen.shape[1])
    return ((averages @ load) * (averages @ probabilities)).sum() * probabilities.shape[1]


def mix(x: Tensor, gates: Tensor, chosen: Tensor, up: Tensor, down: Tensor, act: Activation) -> Tensor:
    """`chosen` counts from this rank's first expert, so ids outside `up` [experts, ...] are other ranks'."""
    ids = chosen.flatten()
    mine = ((ids >= 0) & (ids < len(up))).nonzero()[:, 0]
    order = mine[ids[mine].argsort(stable=True)]
    tokens, counts = order // chosen.shape[1], ids[mine].bincount(minlength=len(up))
    inputs = x.index_select(0, tokens)
    if len(order) and can_group(down):
        ends = counts.cumsum(0).int()
        inner = act(functional.grouped_mm(inputs, up.mT, offs=ends))
        outputs = functional.grouped_mm(inner, down.mT, offs=ends)
    else:  # an expert without tokens runs too, so that every weight has a gradient
        experts = zip(inputs.split(counts.tolist()), up.unbind(), down.unbind(), strict=True)
        outputs = torch.cat([act(part @ first.T) @ second.T for part, first, second in experts])
    return torch.zeros_like(x).index_add(0, tokens, outputs * gates.flatten()[order, None])


def mix_static(x: Tensor, gates: Tensor, chosen: Tensor, up: Tensor, down: Tensor, act: Activation) -> Tensor:
    """As `mix` with fixed shapes, for CUDA graphs: every expert runs on every token.

    A decode step is bound by reading the weights, and a batch of some size reads nearly all experts anyway.
    """
    ids = torch.arange(len(up), device=x.device)[:, None, None]
    weights = ((chosen == ids) * gates).sum(-1, keepdim=True)  # [experts, tokens, 1]
    return (torch.bmm(act(torch.bmm(x.expand(len(up), -1, -1), up.mT)), down.mT) * weights).sum(0)


def can_group(down: Tensor) -> bool:
    """The grouped kernel needs bfloat16, Hopper or later, and rows of a multiple of 16 bytes."""
    aligned = down.dtype == torch.bfloat16 and down.shape[1] % 8 == down.shape[2] % 8 == 0
    return down.is_cuda and aligned and torch.cuda.get_device_capability(down.device) >= (9, 0)
