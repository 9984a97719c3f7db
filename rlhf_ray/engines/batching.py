"""Who computes what: DP shares and micro-batches. Pure, so every rank finds the same answer by itself."""

import heapq
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from planner.dataflow.workload import WORTH_SHARING

_WORTH_SPLITTING = 0.95  # groups are cut between ranks only to take more than 5% off the slowest


class PrefixGroup(NamedTuple):
    """Sequences that run together, their first `prefix` tokens once."""

    members: tuple[int, ...]
    prefix: int = 0

    def tokens(self, lengths: Sequence[int] | Mapping[int, int]) -> int:
        return self.prefix + sum(lengths[member] - self.prefix for member in self.members)

    def part(self, members: Sequence[int]) -> "PrefixGroup":
        return PrefixGroup(tuple(members), self.prefix if len(members) > 1 else 0)


def prefix_groups(
    tokens: Sequence[np.ndarray], groups: np.ndarray, wanted: Sequence[int], share: bool
) -> list[PrefixGroup]:
    """The wanted sequences by group, each with its longest common prefix."""
    found = []
    for _, run in groupby(wanted, key=lambda index: groups[index]):
        members = tuple(run)
        prefix = 0
        if share and len(members) > 1:
            prefix = _common_length([tokens[member] for member in members])
            prefix = prefix if prefix * WORTH_SHARING >= max(len(tokens[member]) for member in members) else 0
        found.append(PrefixGroup(members, prefix))
    return found


def common_prefix_length(tokens: Sequence[np.ndarray], items: Sequence[PrefixGroup]) -> int:
    """How many first tokens the groups of one pass compute once for all of them."""
    lengths = {member: len(tokens[member]) for item in items for member in item.members}
    common = _common_length([tokens[member] for member in lengths])
    copies = sum(1 if item.prefix else len(item.members) for item in items)
    return (
        common if (copies - 1) * common * WORTH_SHARING >= sum(item.tokens(lengths) for item in items) else 0
    )


def deal_to_ranks(
    items: Sequence[PrefixGroup], cost: Callable[[PrefixGroup], float], parts: int, divisible: bool
) -> list[list[PrefixGroup]]:
    """Balance groups over ranks, whole if that is about as good."""
    best = _spread(items, cost, parts)
    if divisible and parts > 1 and items:
        slowest = max(sum(map(cost, share)) for share in best) * _WORTH_SPLITTING
        singles = [item.part([member]) for item in items for member in item.members]
        for other in (_cut(items, cost, parts), _spread(singles, cost, parts)):
            if (seconds := max(sum(map(cost, share)) for share in other)) < slowest:
                best, slowest = other, seconds * _WORTH_SPLITTING
    return best


def packed_batches(
    items: Sequence[PrefixGroup], lengths: Sequence[int], budget: int, divisible: bool
) -> list[list[PrefixGroup]]:
    """Few and even micro-batches of at most `budget` tokens. What cannot be divided further runs alone."""

    def size(prefix_group: PrefixGroup) -> int:
        return prefix_group.tokens(lengths)

    if divisible:
        items = [part for item in items for part in _within(item, lengths, budget)]
    alone = [[item] for item in items if size(item) > budget]
    rest = [item for item in items if size(item) <= budget]
    count = -(-sum(map(size, rest)) // budget)
    while any(sum(map(size, batch)) > budget for batch in _spread(rest, size, count)):
        count += 1 + count // 16
    return alone + [batch for batch in _spread(rest, size, count) if batch]


def padded_batches(
    items: Sequence[PrefixGroup], lengths: Sequence[int], budget: int, divisible: bool
) -> list[list[PrefixGroup]]:
    """As `packed`, for a model that pads each sequence to the longest of its micro-batch."""

    def longest(prefix_group: PrefixGroup) -> int:
        return max(lengths[member] for member in prefix_group.members)

    if divisible:
        items = [PrefixGroup((member,)) for item in items for member in item.members]
    batches: list[list[PrefixGroup]] = []
    rows = 0
    for item in sorted(items, key=longest, reverse=True):
        rows += len(item.members)
        if not batches or rows * longest(batches[-1][0]) > budget:
            batches.append([])
            rows = len(item.members)
        batches[-1].append(item)
    return [sorted(batch) for batch in batches]


def _common_length(tokens: Sequence[np.ndarray]) -> int:
    shortest = min(map(len, tokens))
    starts = np.stack([each[:shortest] for each in tokens])
    return int(np.append((starts != starts[0]).any(0), True).argmax())


def _spread(
    items: Sequence[PrefixGroup], cost: Callable[[PrefixGroup], float], parts: int
) -> list[list[PrefixGroup]]:
    """The dearest first, each to the part with the least so far."""
    found: list[list[PrefixGroup]] = [[] for _ in range(parts)]
    loads = [(0.0, part) for part in range(parts)]
    for price, item in sorted(((cost(item), item) for item in items), key=lambda pair: -pair[0]):
        load, part = loads[0]
        found[part].append(item)
        heapq.heapreplace(loads, (load + price, part))
    return [sorted(share) for share in found]


def _cut(
    items: Sequence[PrefixGroup], cost: Callable[[PrefixGroup], float], parts: int
) -> list[list[PrefixGroup]]:
    """Runs of equal cost in the given order, which divides at most `parts - 1` groups."""
    found: list[list[PrefixGroup]] = [[] for _ in range(parts)]
    total, before = sum(map(cost, items)), 0.0
    for item in items:
        weights = np.array([cost(item.part([member])) for member in item.members], float)
        weights *= cost(item) / weights.sum()
        owners = ((before + weights.cumsum() - weights / 2) / total * parts).astype(int)
        for owner in np.unique(owners):
            found[owner].append(item.part(np.array(item.members)[owners == owner].tolist()))
        before += cost(item)
    return found


def _within(item: PrefixGroup, lengths: Sequence[int], budget: int) -> list[PrefixGroup]:
    """Parts of a prefix group that fit the budget, each with its own copy of the prefix."""
    runs: list[list[int]] = []
    size = 0
    for member in item.members:
        size += lengths[member] - item.prefix
        if not runs or size > budget:
            runs.append([])
            size = lengths[member]
        runs[-1].append(member)
    return [item.part(run) for run in runs]
