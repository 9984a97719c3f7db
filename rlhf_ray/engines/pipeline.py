"""Messages between the stages of a pipeline."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .mesh import Mesh


class PipelineChannel:
    """Sends do not block until `depth` of them wait in one direction. No shapes are sent: all ranks know them."""

    def __init__(self, mesh: Mesh, depth: int = 1) -> None:
        self.mesh, self.depth = mesh, depth
        self._pending: dict[bool, deque[tuple[Any, Tensor]]] = {True: deque(), False: deque()}

    def send(self, tensor: Tensor, stage: int) -> None:
        onwards = stage > self.mesh.pp.rank
        pending, group = self._pending[onwards], self.mesh.pp if onwards else self.mesh.back
        if len(pending) == self.depth:
            pending.popleft()[0].wait()
        tensor = tensor.detach().contiguous()
        pending.append((dist.isend(tensor, group=group.handle, group_dst=stage), tensor))

    def receive(self, size: Sequence[int], dtype: torch.dtype, stage: int) -> Tensor:
        tensor = torch.empty(size, dtype=dtype, device=self.mesh.device)
        group = self.mesh.pp if stage < self.mesh.pp.rank else self.mesh.back
        dist.recv(tensor, group=group.handle, group_src=stage)
        return tensor

    def drain(self) -> None:
        for pending in self._pending.values():
            while pending:
                pending.popleft()[0].wait()
