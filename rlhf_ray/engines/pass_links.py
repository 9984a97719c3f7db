"""How the passes of inference and training reach each other across a pipeline's stages."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from planner.geometry import schedule
from planner.geometry.schedule import StagePass

from .mesh import Mesh
from .pipeline import PipelineChannel

MessageSize = Callable[[StagePass], tuple[int, int]]  # of the activations or gradients that a pass receives


class PassLinks(Protocol):
    def passes(self) -> Iterator[tuple[StagePass, Tensor | None]]:
        """This stage's passes in order, each with the activations or the gradient that it receives, if any."""

    def send(self, step: StagePass, result: Tensor) -> None:
        """Hands on the result of the pass that is under way. Only one that feeds another may call it."""


def pass_links(mesh: Mesh, count: int, trains: bool, size: MessageSize, dtype: torch.dtype) -> PassLinks:
    """For `count` micro-batches. Unless it `trains`, they only go forward."""
    links = RingLinks if mesh.layout.vpp > 1 else ChainLinks
    return links(mesh, count, trains, size, dtype)


class ChainLinks:
    """Each group's messages flow one way along the stages, so they can never wait for each other in a circle."""

    def __init__(self, mesh: Mesh, count: int, trains: bool, size: MessageSize, dtype: torch.dtype) -> None:
        self._mesh = mesh
        self._size = size
        self._dtype = dtype
        self._steps = schedule.stage_passes(mesh.layout, mesh.pp.rank, count, trains)
        self._channel = PipelineChannel(mesh)

    def passes(self) -> Iterator[tuple[StagePass, Tensor | None]]:
        for step in self._steps:
            yield step, self._receive(step)
        self._channel.drain()

    def send(self, step: StagePass, result: Tensor) -> None:
        self._channel.send(result, self._mesh.pp.rank + (1 if step.is_forward else -1))

    def _receive(self, step: StagePass) -> Tensor | None:
        source = schedule.feeding_pass(self._mesh.layout, self._mesh.pp.rank, step)
        if source is None:
            return None
        return self._channel.receive(self._size(step), self._dtype, source[0])


@dataclass
class _Exchange:
    """A stage's messages of one tick in one direction. They are issued together, and keep their tensors alive."""

    tick: int
    messages: list[dist.P2POp] = field(default_factory=list)
    works: list[Any] = field(default_factory=list)

    def wait(self) -> None:
        while self.works:
            self.works.pop().wait()
        self.messages.clear()


class RingLinks:
    """For an interleaved pipeline, whose last stage also feeds its first.

    NCCL runs a group's operations in order, and a send ends only with its receive. So a ring on which every stage
    sends first would hang. Here each message has a tick: that at which its sender's pass ends on the timeline, which
    all stages work out alike. Both ends issue their messages by tick, so the earliest can always end.
    """

    def __init__(self, mesh: Mesh, count: int, trains: bool, size: MessageSize, dtype: torch.dtype) -> None:
        self._mesh = mesh
        self._size = size
        self._dtype = dtype
        self._timeline = schedule.pipeline_timeline(mesh.layout, count, trains)[mesh.pp.rank]
        arrivals = [(timed.arrival, timed.step) for timed in self._timeline if timed.arrival is not None]
        self._expected = deque(sorted(arrivals))
        self._received: dict[StagePass, tuple[_Exchange, Tensor]] = {}
        self._issued: deque[_Exchange] = deque()
        self._sent: tuple[StagePass, Tensor] | None = None

    def passes(self) -> Iterator[tuple[StagePass, Tensor | None]]:
        for step, end, _ in self._timeline:
            start = end - step.ticks
            self._issue_until(end - 1)
            # Older messages have had the time of two passes to end. Waiting for them frees what was sent.
            while (
                self._issued
                and self._issued[0].tick < start - schedule.FORWARD_TICKS - schedule.BACKWARD_TICKS
            ):
                self._issued.popleft().wait()
            yield step, self._take(step)
            self._issue_until(end)
        while self._issued:
            self._issued.popleft().wait()

    def send(self, step: StagePass, result: Tensor) -> None:
        self._sent = step, result.detach().contiguous()

    def _take(self, step: StagePass) -> Tensor | None:
        if step not in self._received:
            return None
        exchange, tensor = self._received.pop(step)
        exchange.wait()
        return tensor

    def _issue_until(self, last_tick: int) -> None:
        """The receives up to that tick, and the send of a pass that has just ended."""
        exchanges: dict[tuple[int, bool], _Exchange] = {}
        while self._expected and self._expected[0][0] <= last_tick:
            tick, step = self._expected.popleft()
            tensor = torch.empty(self._size(step), dtype=self._dtype, device=self._mesh.device)
            exchange = exchanges.setdefault((tick, step.is_forward), _Exchange(tick))
            exchange.messages.append(self._message(step, tensor, sends=False))
            self._received[step] = exchange, tensor
        if self._sent:
            step, tensor = self._sent
            self._sent = None
            exchange = exchanges.setdefault((last_tick, step.is_forward), _Exchange(last_tick))
            exchange.messages.append(self._message(step, tensor, sends=True))
        for _, exchange in sorted(exchanges.items()):
            exchange.works = dist.batch_isend_irecv(exchange.messages)
            self._issued.append(exchange)

    def _message(self, step: StagePass, tensor: Tensor, sends: bool) -> dist.P2POp:
        group = self._mesh.pp if step.is_forward else self._mesh.back
        offset = 1 if step.is_forward == sends else -1
        peer = (group.rank + offset) % group.size
        return dist.P2POp(dist.isend if sends else dist.irecv, tensor, group=group.handle, group_peer=peer)
