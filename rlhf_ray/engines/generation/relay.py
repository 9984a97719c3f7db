"""Carries what a DP replica's first rank learns from outside to its other ranks.

Every rank asks at the same points, so each gets the same answers in the same order.
"""

import pickle
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..mesh import Mesh

News = TypeVar("News")

# The answers that the first rank may send before the others have taken one, so that a pipeline stays full.
_ANSWERS_AHEAD = 4


class ReplicaRelay:
    """One rank's end of the relay. Call `wait_for_sends` after the last answer."""

    def __init__(self, mesh: Mesh) -> None:
        layout = mesh.layout
        ranks = []
        for stage in range(layout.pp):
            ranks += [layout.rank(mesh.replica, tp, stage) for tp in range(layout.tp)]
        self._mesh = mesh
        self._first_rank = ranks[0]
        self._other_ranks = ranks[1:]
        # For each answer, its sends that may not have ended.
        self._sends: deque[list[Any]] = deque()

    def ask_first_rank(self, ask: Callable[[], News]) -> News:
        """Only the first rank calls `ask`, and all get its answer."""
        if self._mesh.rank != self._first_rank:
            return self._receive_answer()
        answer = ask()
        if self._other_ranks:
            self._send_answer(answer)
        return answer

    def wait_for_sends(self, answers_left: int = 0) -> None:
        while len(self._sends) > answers_left:
            for send in self._sends.popleft():
                send.wait()

    def _send_answer(self, answer: Any) -> None:
        self.wait_for_sends(answers_left=_ANSWERS_AHEAD)
        group = self._mesh.all.handle
        message = torch.frombuffer(bytearray(pickle.dumps(answer)), dtype=torch.uint8)
        size = torch.tensor([len(message)])
        sends = []
        for rank in self._other_ranks:
            sends.append(dist.isend(size, group=group, group_dst=rank))
            sends.append(dist.isend(message, group=group, group_dst=rank))
        self._sends.append(sends)

    def _receive_answer(self) -> Any:
        group = self._mesh.all.handle
        size = torch.zeros(1, dtype=torch.int64)
        dist.recv(size, group=group, group_src=self._first_rank)
        message = torch.empty(int(size), dtype=torch.uint8)
        dist.recv(message, group=group, group_src=self._first_rank)
        return pickle.loads(message.numpy().tobytes())
