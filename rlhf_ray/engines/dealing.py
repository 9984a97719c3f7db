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
        inputs, sequences.groups, wanted=np.flatnonzero(wanted).tolist(), share=shape.splittable
    )
    if sequences.starts is not None:
        groups = [_unshared_if_restarted(group, sequences.starts) for group in groups]

    def cost(group: PrefixGroup) -> float:
        """In tokens. Attention matches a layer's matrices at a length of about 12 times the width."""
        return group.tokens(lengths) + group.tokens(lengths, power=2) / (12 * shape.hidden)

    ranks = replicas or range(placement.layout.dp)
    divisible = not whole_groups
    cut = batching.packed_batches if shape.splittable else batching.padded_batches
    shares = batching.deal_to_ranks(groups, cost, parts=len(ranks), divisible=divisible)
    batches = [
        cut(share, lengths, budget=placement.micro_batch_tokens, divisible=divisible) for share in shares
    ]
    most = max(map(len, batches)) if placement.lockstep else 0
    kinds: tuple[LossUnit, ...] = ("token", "sample", "group")
    units: dict[str, int] = {unit: count_units(sequences, unit) for unit in kinds}
    running = max(1, int(wanted.sum()))
    dealt = {}
    for rank, own in zip(ranks, batches, strict=True):
        dealt[rank] = DealtBatches(own, passes=max(most, len(own)), units=units, running_samples=running)
    return dealt


def count_units(sequences: TokenBatch, unit: LossUnit) -> int:
    """The trained tokens, the samples or the groups of the whole batch."""
    if sequences.dealt:
        return sequences.dealt.units[unit]
    if unit == "token":
        return sum(int(np.count_nonzero(mask)) for mask in sequences.mask)
    if unit == "sample":
        return len(sequences)
    return int(_group_numbers(sequences).max(initial=0))


def model_input(shape: ModelShape, sequences: TokenBatch, index: int) -> np.ndarray:
    """A language model need not see the last scored token, nor anything after it. A masked sample keeps one token."""
    tokens = sequences.tokens[index]
    mask = sequences.mask[index]
    if not len(tokens) or len(mask) != len(tokens) or mask[0]:
        raise ValueError("A sequence needs tokens, and a mask of their length that leaves out the first.")
    if shape.labels:
        return tokens
    return tokens[: np.flatnonzero(mask).max(initial=1)]


def _unshared_if_restarted(group: PrefixGroup, starts: Sequence[np.ndarray]) -> PrefixGroup:
    """A group shares nothing if one of its sequences has several contexts."""
    if any(len(starts[member]) for member in group.members):
        return PrefixGroup(group.members)
    return group


def _group_numbers(sequences: TokenBatch) -> np.ndarray:
    """Numbers the runs of equal group ids from 1."""
    groups = np.asarray(sequences.groups)
    return np.append(True, groups[1:] != groups[:-1])[: len(groups)].cumsum()
