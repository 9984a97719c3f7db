"""Which experts a token goes to, and with which gates."""

import torch
from torch import Tensor
from torch.nn import functional

from ..forward_constants import RoutingConfig
from ..parallel.collectives import CommGroup


def router_logits(x: Tensor, router: Tensor, bias: Tensor | None, in_float32: bool) -> Tensor:
    """Float32 [tokens, experts]."""
    if in_float32:
        return functional.linear(x.float(), router.float())
    return functional.linear(x, router, bias).float()


def choose_experts(scores: Tensor, active: int, how: RoutingConfig, correction: Tensor | None) -> Tensor:
    """[tokens, active]. Where experts are in groups, a token takes them from the groups with the best two."""
    scores = scores if correction is None else scores + correction
    if how.chosen_groups < how.groups:
        grouped = scores.unflatten(1, (how.groups, -1))
        merits = grouped.topk(2).values.sum(-1)
        barred = torch.full_like(merits, -torch.inf).scatter_(1, merits.topk(how.chosen_groups).indices, 0)
        scores = (grouped + barred[..., None]).flatten(1)
    return scores.topk(active).indices


def gates_of(scores: Tensor, chosen: Tensor, how: RoutingConfig) -> Tensor:
    gates = scores.gather(1, chosen)
    gates = gates / (gates.sum(-1, keepdim=True) + 1e-20) if how.normalize else gates
    return gates if how.scale == 1 else gates * how.scale


def balance_loss(scores: Tensor, chosen: Tensor, averages: Tensor, cp: CommGroup) -> Tensor:
    """The Switch Transformer's loss, 1 at perfect balance, for each sequence alone and then summed.

    Statistics over a micro-batch, as is usual, would make the loss depend on the plan. Each CP rank gives a term.
    """
    load = cp.sum_(averages @ torch.zeros_like(scores).scatter_(1, chosen, 1 / chosen.shape[1]))
    return (load * (averages @ (scores / scores.sum(-1, keepdim=True)))).sum() * scores.shape[1]


def z_loss(logits: Tensor, averages: Tensor) -> Tensor:
    """ST-MoE's penalty on large logits (arXiv 2202.08906), for each sequence alone and then summed."""
    return (averages @ logits.logsumexp(-1).square()).sum()
