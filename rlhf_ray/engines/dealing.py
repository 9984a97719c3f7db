"""A batch as each DP replica's micro-batches. The driver and any rank find the same answer."""

from collections.abc import Sequence

import numpy as np

from planner.geometry.layout import Placement
from planner.shapes.model import ModelShape

from . import batching
from .batching import PrefixGroup
from .messages import DealtBatches, LossUnit, TokenBatch


def deal_batch(
    shape: ModelShape,
    sequences: TokenBatch,
    placement: Placement,
    needed: np.ndarray | None = None,
    whole_groups: bool = False,
    replicas: Sequence[int] | None = None,
) -> dict[int, DealtBatches]:
    """By DP replica. `replicas` are those that share the work, if not all do."""
    inputs = [model_input(shape, sequences, index) for index in range(len(sequences))]
    lengths = [len(tokens) for tokens in inputs]
    wanted = np.ones(len(sequences), bool) if needed is None else np.asarray(needed, bool)
    if whole_groups:
        runs = _group_numbers(sequences)
        wanted = np.isin(runs, runs[wanted])
    groups = batching.prefix_groups(
        inputs, sequences.groups, np.flatnonzero(wanted).tolist(), shape.splittable
    )
    if (starts := sequences.starts) is not None:
        groups = [
            PrefixGroup(group.members) if any(len(starts[member]) for member in group.members) else group
            for group in groups
        ]

    def cost(prefix_group: PrefixGroup) -> float:
        """In tokens. Attention matches a layer's matrices at a length of about 12 times the width."""
        pairs = sum(lengths[member] ** 2 for member in prefix_group.members)
        pairs -= (len(prefix_group.members) - 1) * prefix_group.prefix**2
        return prefix_group.tokens(lengths) + pairs / (12 * shape.hidden)

    ranks = replicas or range(placement.layout.dp)
    cut = batching.packed_batches if shape.splittable else batching.padded_batches
    shares = batching.deal_to_ranks(groups, cost, len(ranks), not whole_groups)
    batches = [cut(share, lengths, placement.micro_batch_tokens, not whole_groups) for share in shares]
    most = max(map(len, batches)) if placement.lockstep else 0
    kinds: tuple[LossUnit, ...] = ("token", "sample", "group")
    units: dict[str, int] = {unit: count_units(sequences, unit) for unit in kinds}
    running = max(1, int(wanted.sum()))
    return {
        rank: DealtBatches(own, max(most, len(own)), units, running)
        for rank, own in zip(ranks, batches, strict=True)
    }


def count_units(sequences: TokenBatch, unit: LossUnit) -> int:
    """Of the whole batch."""
    if sequences.dealt:
        return sequences.dealt.units[unit]
    if unit == "token":
        return sum(int(np.count_nonzero(mask)) for mask in sequences.mask)
    return len(sequences) if unit == "sample" else int(_group_numbers(sequences).max(initial=0))


def model_input(shape: ModelShape, sequences: TokenBatch, index: int) -> np.ndarray:
    """A language model need not see the last scored token, nor anything after it."""
    tokens, mask = sequences.tokens[index], sequences.mask[index]
    if not len(tokens) or len(mask) != len(tokens) or mask[0]:
        raise ValueError("A sequence needs tokens, and a mask of their length that leaves out the first.")
    return tokens if shape.labels else tokens[: np.flatnonzero(mask).max(initial=1)]


def _group_numbers(sequences: TokenBatch) -> np.ndarray:
    """Numbers the runs of equal group ids from 1."""
    groups = np.asarray(sequences.groups)
    return np.append(True, groups[1:] != groups[:-1])[: len(groups)].cumsum()
