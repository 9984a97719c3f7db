"""Who computes what: DP shares and micro-batches.

- Every function is pure, so each rank finds the same answer by itself.
- Each sequence runs exactly once. A group stays in one micro-batch unless it is `divisible`.
- A sequence may end inside its group's prefix, as a masked sample does. It then adds no tokens.
"""

import heapq
import math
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

    def tokens(self, lengths: Sequence[int] | Mapping[int, int], power: int = 1) -> int:
        """How many tokens run. With `power=2` it counts the pairs of tokens that attention sees, twice over."""
        sizes = [lengths[member] ** power for member in self.members]
        shared = min(self.prefix**power, max(sizes))
        return shared + sum(size - shared for size in sizes if size > shared)

    def part(self, members: Sequence[int]) -> "PrefixGroup":
        return PrefixGroup(tuple(members), self.prefix if len(members) > 1 else 0)


def prefix_groups(
    tokens: Sequence[np.ndarray], groups: np.ndarray, wanted: Sequence[int], share: bool
) -> list[PrefixGroup]:
    """The wanted sequences by group, each with its longest common prefix."""
    found = []
    for _, run in groupby(wanted, key=lambda index: groups[index]):
        members = tuple(run)
        sequences = [tokens[member] for member in members]
        prefix = _shared_length(sequences) if share else 0
        if prefix * WORTH_SHARING < max(map(len, sequences)):
            prefix = 0
        found.append(PrefixGroup(members, prefix))
    return found


def common_prefix_length(
    tokens: Sequence[np.ndarray], items: Sequence[PrefixGroup], allow_shorter: bool = False
) -> int:
    """How many first tokens the groups of one pass compute once for all of them.

    With `allow_shorter`, a sequence may end inside those tokens.
    """
    lengths = {member: len(tokens[member]) for item in items for member in item.members}
    common = _shared_length([tokens[member] for member in lengths])
    if not allow_shorter:
        common = min(common, *lengths.values())
    copies = 0
    for item in items:
        whole = sum(lengths[member] >= common for member in item.members)
        copies += min(whole, 1) if item.prefix else whole
    saved = (copies - 1) * common
    total = sum(item.tokens(lengths) for item in items)
    return common if saved * WORTH_SHARING >= total else 0


def deal_to_ranks(
    items: Sequence[PrefixGroup], cost: Callable[[PrefixGroup], float], parts: int, divisible: bool
) -> list[list[PrefixGroup]]:
    """Balance groups over ranks, whole if that is about as good."""
    best = _spread_groups(items, cost, parts)
    if divisible and parts > 1 and items:
        slowest = max(sum(map(cost, share)) for share in best) * _WORTH_SPLITTING
        singles = [item.part([member]) for item in items for member in item.members]
        for other in (_cut_groups(items, cost, parts), _spread_groups(singles, cost, parts)):
            dearest = max(sum(map(cost, share)) for share in other)
            if dearest < slowest:
                best = other
                slowest = dearest * _WORTH_SPLITTING
    return best


def packed_batches(
    items: Sequence[PrefixGroup], lengths: Sequence[int], budget: int, divisible: bool
) -> list[list[PrefixGroup]]:
    """Few and even micro-batches of at most `budget` tokens. What cannot be divided further runs alone."""

    def size(prefix_group: PrefixGroup) -> int:
        return prefix_group.tokens(lengths)

    if divisible:
        items = [part for item in items for part in _split_to_budget(item, lengths, budget)]
    alone = [[item] for item in items if size(item) > budget]
    rest = [item for item in items if size(item) <= budget]
    count = math.ceil(sum(map(size, rest)) / budget)
    while any(sum(map(size, batch)) > budget for batch in _spread_groups(rest, size, count)):
        count += 1 + count // 16
    return alone + [batch for batch in _spread_groups(rest, size, count) if batch]


def padded_batches(
    items: Sequence[PrefixGroup], lengths: Sequence[int], budget: int, divisible: bool
) -> list[list[PrefixGroup]]:
    """As `packed_batches`, for a model that pads each sequence to the longest of its micro-batch."""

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


def _shared_length(tokens: Sequence[np.ndarray]) -> int:
    """How many first tokens at least two sequences have, and no sequence differs in."""
    *others, longest = sorted(tokens, key=len)
    if not others:
        return 0
    shared = len(others[-1])
    for other in others:
        compared = min(shared, len(other))
        differences = np.flatnonzero(other[:compared] != longest[:compared])
        if len(differences):
            shared = int(differences[0])
    return shared


def _spread_groups(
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


def _cut_groups(
    items: Sequence[PrefixGroup], cost: Callable[[PrefixGroup], float], parts: int
) -> list[list[PrefixGroup]]:
    """Runs of equal cost in the given order, which divides at most `parts - 1` groups."""
    found: list[list[PrefixGroup]] = [[] for _ in range(parts)]
    total = sum(map(cost, items))
    before = 0.0
    for item in items:
        weights = np.array([cost(item.part([member])) for member in item.members], float)
        weights *= cost(item) / weights.sum()
        owners = ((before + weights.cumsum() - weights / 2) / total * parts).astype(int)
        for owner in np.unique(owners):
            found[owner].append(item.part(np.array(item.members)[owners == owner].tolist()))
        before += cost(item)
    return found


def _split_to_budget(item: PrefixGroup, lengths: Sequence[int], budget: int) -> list[PrefixGroup]:
    """Parts of a prefix group that fit the budget, each with its own copy of the prefix."""
    runs: list[list[int]] = []
    shared = 0  # the tokens of the prefix that the last run has
    own = 0  # and those after it
    for member in item.members:
        in_prefix = min(lengths[member], item.prefix)
        shared = max(shared, in_prefix)
        own += lengths[member] - in_prefix
        if not runs or shared + own > budget:
            runs.append([])
            shared = in_prefix
            own = lengths[member] - in_prefix
        runs[-1].append(member)
    return [item.part(run) for run in runs]
