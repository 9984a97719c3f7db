"""What a DP replica's first rank learns from outside, it tells the other ranks."""

import pickle
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..mesh import Mesh

News = TypeVar("News")
_AHEAD = (
    4  # answers that the first rank may send before the others have taken one, so that a pipeline stays full
)


class ReplicaRelay:
    def __init__(self, mesh: Mesh) -> None:
        layout, self._mesh = mesh.layout, mesh
        self._ranks = [
            layout.rank(mesh.replica, tp, pp) for pp in range(layout.pp) for tp in range(layout.tp)
        ]
        self._sent: deque[list[Any]] = deque()

    def agree(self, ask: Callable[[], News]) -> News:
        """Only the first rank calls `ask`, and all get its answer."""
        group, (first, *others) = self._mesh.all.handle, self._ranks
        if self._mesh.rank != first:
            dist.recv(size := torch.zeros(1, dtype=torch.int64), group=group, group_src=first)
            dist.recv(message := torch.empty(int(size), dtype=torch.uint8), group=group, group_src=first)
            return pickle.loads(message.numpy().tobytes())
        answer = ask()
        if others:
            self.drain(_AHEAD)
            message = torch.frombuffer(bytearray(pickle.dumps(answer)), dtype=torch.uint8)
            parts = torch.tensor([len(message)]), message
            self._sent.append(
                [dist.isend(part, group=group, group_dst=rank) for rank in others for part in parts]
            )
        return answer

    def drain(self, left: int = 0) -> None:
        while len(self._sent) > left:
            for send in self._sent.popleft():
                send.wait()
