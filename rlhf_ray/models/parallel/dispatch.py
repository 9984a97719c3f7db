"""Expert parallelism: each token goes to the ranks of its experts and back. None is dropped."""

from collections.abc import Callable

import torch
from torch import Tensor

from planner.geometry.shards import even_split

from ..ops.attention import RepeatRows
from .collectives import CommGroup, all_to_all


def mix_across_ranks(
    x: Tensor,
    gates: Tensor,
    chosen: Tensor,
    mix: Callable[[Tensor, Tensor, Tensor], Tensor],
    experts: int,
    ep: CommGroup,
) -> Tensor:
    """Every rank of `ep` calls this, with any number of tokens. `mix` runs its own experts, counted from 0."""
    held = [len(even_split(experts, ep.size, rank)) for rank in range(ep.size)]
    mine, active = held[ep.rank], chosen.shape[1]
    ids, order = chosen.flatten().sort(stable=True)
    leaving = torch.searchsorted(ids, torch.arange(experts + 1, device=x.device)).diff()
    arriving = ep.exchange(leaving, held, [mine] * ep.size)  # by sender, and then by expert
    sent, received = rows_by_rank(leaving, arriving, held, len(ids))
    rows = all_to_all(RepeatRows.apply(x, order // active), ep, sent, received)
    local = (
        torch.arange(mine, device=x.device).repeat(ep.size).repeat_interleave(arriving, output_size=len(rows))
    )
    # The gates go along, so that no rank has to keep what comes back for their gradient.
    row_gates = all_to_all(gates.reshape(-1, 1).index_select(0, order), ep, sent, received)
    results = all_to_all(mix(rows, row_gates, local[:, None]), ep, received, sent)
    return results.index_select(0, order.argsort()).view(len(x), active, x.shape[1]).sum(1)


def rows_by_rank(
    leaving: Tensor, arriving: Tensor, held: list[int], rows: int
) -> tuple[list[int], list[int]]:
    """How many go to each rank, and come from it. This is a layer's one wait for the device."""
    counts = torch.cat([leaving, arriving]).cpu()
    sent = torch.stack([part.sum() for part in counts[: len(leaving)].split(held)])
    return sent.tolist(), counts[len(leaving) :].view(len(held), -1).sum(1).tolist()
