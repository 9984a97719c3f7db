"""The Ray actor that hosts episodes on one node, and how a worker reaches those of all nodes.

An episode's key says which runner has it, so any replica of any plan finds it there.
"""

import asyncio
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import ray

from ..engines.messages import EpisodeState
from ..errors import JobError, RunError, WorkerLostError
from ..images.remote import read_other_hosts
from ..util.signals import end_at_sigterm

if TYPE_CHECKING:
    from ..data import Example
    from .episode import EpisodeLimits
    from .host import EpisodeHost, EpisodeSpec

_KEPT_BATCHES = 8


class EpisodeRow(NamedTuple):
    """What the episodes of one group start from."""

    host: str  # the key of their spec
    example: "Example"
    seed: int
    limits: "EpisodeLimits"


class EpisodeRunner:
    """An async actor with an `EpisodeHost` for each generate call and domain."""

    def __init__(self) -> None:
        end_at_sigterm()
        read_other_hosts()
        # By the key of its spec.
        self._hosts: dict[str, EpisodeHost] = {}
        # The newest batches of rows by their object's id, so that each is fetched once.
        self._batches: dict[str, asyncio.Future] = {}

    async def start(self, specs: Mapping[str, "EpisodeSpec"], runners: int) -> str:
        """Loads the code of each spec, as one of so many `runners`. Returns why it cannot, or an empty text."""
        # Workers import this module, and need none of that.
        from .host import EpisodeHost

        for key, spec in specs.items():
            try:
                self._hosts[key] = EpisodeHost(spec, runners)
                await self._hosts[key].start()
            except JobError as error:
                return f"{key}: {error}"
        return ""

    async def advance(
        self,
        *,
        name: str,
        batch: list[ray.ObjectRef],
        row: int,
        key: int,
        drawn: np.ndarray,
        seen: np.ndarray | None,
        pause: bool,
    ) -> EpisodeState:
        """As `EpisodeSource.advance`. The one `batch` is in a list, or Ray would unpickle it for each call."""
        rows = await self._fetch_batch(batch[0])
        host, example, seed, limits = rows[row]
        return await self._hosts[host].advance(name, key, example, seed, limits, drawn, seen, pause)

    async def score_group(self, host: str, example: "Example", states: list[str]) -> Any:
        return await self._hosts[host].score_group(example, states)

    async def release(self, name: str, key: int) -> None:
        for host in self._hosts.values():
            host.release(name, key)

    async def clear(self) -> None:
        await asyncio.gather(*(host.clear() for host in self._hosts.values()))

    async def close(self) -> None:
        await asyncio.gather(*(host.close() for host in self._hosts.values()))

    def _fetch_batch(self, batch: ray.ObjectRef) -> asyncio.Future:
        id = batch.hex()
        if id not in self._batches:
            if len(self._batches) > _KEPT_BATCHES:
                oldest = next(iter(self._batches))
                del self._batches[oldest]
            self._batches[id] = asyncio.wrap_future(batch.future())
        return self._batches[id]


@dataclass(frozen=True)
class RemoteEpisodes:
    """The `EpisodeSource` that is the runners of all nodes."""

    runners: Sequence[Any]
    name: str  # tells apart two uses of one key, such as two evaluations
    batch: ray.ObjectRef  # an `EpisodeRow` by row

    def advance(
        self, row: int, key: int, drawn: np.ndarray, seen: np.ndarray | None, pause: bool
    ) -> Future[EpisodeState]:
        asked = self._runner_of(key).advance.remote(
            name=self.name,
            batch=[self.batch],
            row=row,
            key=key,
            drawn=drawn,
            seen=seen,
            pause=pause,
        )
        answer: Future[EpisodeState] = Future()
        asked.future().add_done_callback(partial(_settle_answer, answer))
        return answer

    def release(self, key: int) -> None:
        self._runner_of(key).release.remote(self.name, key)

    def _runner_of(self, key: int) -> Any:
        return self.runners[key % len(self.runners)]


def _settle_answer(answer: Future[EpisodeState], done: Future) -> None:
    """Passes on a runner's result, with our errors in the place of Ray's."""
    error = done.exception()
    if error is None:
        answer.set_result(done.result())
    elif isinstance(error, ray.exceptions.RayTaskError):
        answer.set_exception(RunError(f"An episode could not be played:\n{error}"))
    else:
        answer.set_exception(WorkerLostError(f"A process that plays episodes was lost.\n{error}"))
