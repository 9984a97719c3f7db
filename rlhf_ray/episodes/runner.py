"""The Ray actor that hosts episodes on one node, and how a worker reaches those of all nodes."""

import asyncio
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import ray

from ..engines.messages import EpisodeState
from ..errors import JobError, RunError, WorkerLostError

if TYPE_CHECKING:
    from .host import EpisodeHost, EpisodeSpec

_KEPT_BATCHES = 8


class EpisodeRunner:
    def __init__(self) -> None:
        self._hosts: dict[str, EpisodeHost] = {}  # by generate call
        self._batches: dict[str, asyncio.Future] = {}

    async def start(self, specs: Mapping[str, "EpisodeSpec"], runners: int) -> str:
        """Returns why it cannot, if it cannot."""
        from .host import EpisodeHost  # workers import this module, and need none of that

        try:
            for call, spec in specs.items():
                self._hosts[call] = EpisodeHost(spec, runners)
                await self._hosts[call].start()
        except JobError as error:
            return str(error)
        return ""

    async def advance(
        self, call: str, name: str, batch: list[ray.ObjectRef], row: int, key: int, *rest: Any
    ) -> EpisodeState:
        if (id := batch[0].hex()) not in self._batches:
            self._batches = dict(list(self._batches.items())[-_KEPT_BATCHES:])
            self._batches[id] = asyncio.wrap_future(batch[0].future())
        example, seed, limits = (await self._batches[id])[row]
        return await self._hosts[call].advance(name, key, example, seed, limits, *rest)

    async def release(self, call: str, name: str, key: int) -> None:
        self._hosts[call].release(name, key)

    async def clear(self) -> None:
        await asyncio.gather(*(host.clear() for host in self._hosts.values()))

    async def close(self) -> None:
        await asyncio.gather(*(host.close() for host in self._hosts.values()))


@dataclass(frozen=True)
class RemoteEpisodes:
    """An `EpisodeSource`. An episode's key says which runner has it."""

    runners: Sequence[Any]
    call: str
    name: str  # tells apart two uses of one key, such as two evaluations
    batch: ray.ObjectRef  # by row, its example, its group's seed and its limits

    def advance(
        self, row: int, key: int, drawn: np.ndarray, seen: np.ndarray | None, pause: bool
    ) -> Future[EpisodeState]:
        answer: Future[EpisodeState] = Future()

        def settle(done: Future) -> None:
            if isinstance(error := done.exception(), ray.exceptions.RayTaskError):
                answer.set_exception(RunError(f"An episode could not be played:\n{error}"))
            elif error:
                answer.set_exception(WorkerLostError(f"A process that plays episodes was lost.\n{error}"))
            else:
                answer.set_result(done.result())

        asked = self._runner(key).advance.remote(
            self.call, self.name, [self.batch], row, key, drawn, seen, pause
        )
        asked.future().add_done_callback(settle)
        return answer

    def release(self, key: int) -> None:
        self._runner(key).release.remote(self.call, self.name, key)

    def _runner(self, key: int) -> Any:
        return self.runners[key % len(self.runners)]
