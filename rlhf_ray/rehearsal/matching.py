"""Whether the ranks' collectives meet: a simulation of NCCL's order, on their logs. Loads no torch.

Each rank has a queue for each group. An operation starts once it is first in the queue of every rank that takes
part, a send does not end before its receive, and a wait holds back all that the rank would issue after it.
"""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class OperationPart(NamedTuple):
    """A collective, or one message to or from `peer`."""

    kind: str
    what: str  # its tensor's size and type
    peer: int | None = None

    def __str__(self) -> str:
        peer = "" if self.peer is None else f" {'to' if self.kind == 'send' else 'from'} rank {self.peer}"
        return f"{self.kind}{f' of {self.what}' if self.what else ''}{peer}"


class Operation(NamedTuple):
    task: str
    group: str  # torch's name for it
    members: tuple[int, ...]
    parts: tuple[OperationPart, ...]  # one collective, or a batch of messages


@dataclass
class CollectiveLog:
    groups: list[tuple[tuple[int, ...], str]] = field(default_factory=list)  # members and backend, as created
    events: list[Operation | int] = field(default_factory=list)  # a number waits for the event at that index


def find_mismatch(logs: Mapping[int, CollectiveLog]) -> str | None:
    """What would hang or go wrong first, if anything. A rank without a log is taken to do its part."""
    first = min(logs)
    for number, log in logs.items():
        if log.groups != logs[first].groups:
            return f"Ranks {first} and {number} do not create the same groups in the same order."
    ranks = {rank: _Rank(log) for rank, log in logs.items()}
    while True:
        moved = [rank.issue() for rank in ranks.values()]
        for number, rank in ranks.items():
            for group in list(rank.queues):
                try:
                    moved.append(_complete(ranks, number, group))
                except _MismatchError as error:
                    return str(error)
        if not any(moved):
            return _stuck(ranks)


class _MismatchError(Exception):
    pass


@dataclass
class _Pending:
    index: int
    operation: Operation
    parts: list[OperationPart]  # that have yet to end


class _Rank:
    def __init__(self, log: CollectiveLog) -> None:
        self.events, self.issued = log.events, 0
        self.queues: dict[str, deque[_Pending]] = defaultdict(deque)
        self.ended: set[int] = set()

    def issue(self) -> bool:
        """Goes on to its next wait, and says whether it moved."""
        before = self.issued
        while self.issued < len(self.events):
            event = self.events[self.issued]
            if isinstance(event, Operation):
                self.queues[event.group].append(_Pending(self.issued, event, list(event.parts)))
            elif event not in self.ended:
                break
            self.issued += 1
        return self.issued > before

    def head(self, group: str) -> _Pending | None:
        return self.queues[group][0] if group in self.queues else None

    def end(self, group: str, part: OperationPart) -> None:
        queue = self.queues[group]
        queue[0].parts.remove(part)
        if not queue[0].parts:
            self.ended.add(queue.popleft().index)
        if not queue:
            del self.queues[group]


def _complete(ranks: Mapping[int, _Rank], number: int, group: str) -> bool:
    """Ends what can end of a rank's first operation on a group."""
    head, moved = ranks[number].head(group), False
    if head is None:
        return False
    for part in list(head.parts):
        others = head.operation.members if part.peer is None else (part.peer,)
        theirs = {}
        traced_others = [other for other in others if other != number and other in ranks]
        for other in traced_others:
            if (found := _counterpart(ranks[other].head(group), part, number)) is None:
                break
            if found.what != part.what or (part.peer is None and found != part):
                raise _MismatchError(
                    f"In {head.operation.task}, the {part} on rank {number} meets the {found} on rank {other}."
                )
            theirs[other] = found
        else:
            for other, found in (theirs | {number: part}).items():
                ranks[other].end(group, found)
            moved = True
    return moved


def _counterpart(head: _Pending | None, part: OperationPart, rank: int) -> OperationPart | None:
    """Messages between two ranks meet in their order."""
    if head is None or part.peer is None:
        return head.parts[0] if head else None
    return next((other for other in head.parts if other.peer == rank and other.kind != part.kind), None)


def _stuck(ranks: Mapping[int, _Rank]) -> str | None:
    waits: dict[str, list[int]] = defaultdict(list)
    for number, rank in ranks.items():
        for head, *_ in rank.queues.values():
            size = len(head.operation.members)
            waits[f"in {head.operation.task} for the {head.parts[0]}, in a group of {size}"].append(number)
    lines = []
    for what, (first, *others) in list(waits.items())[:4]:
        more = f" and {len(others)} more" if others else ""
        lines.append(f"rank {first}{more} {what}")
    return f"These would wait forever: {'; '.join(lines)}." if lines else None
