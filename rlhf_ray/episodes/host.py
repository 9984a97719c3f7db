"""The episodes of one generate call on one node. They outlive its rounds, its replicas and its plan.

Invariants:

- An episode runs user code for a new turn only while it has a seat, so the seats bound the episodes that are under way.
- A paused episode gives up its seat, or those that a step needs might wait for ever. It keeps its processes, and
  the rollout buffer bounds how many do.
- An ended episode has no process, and keeps its result until it is released.
"""

import asyncio
import os
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..data.example import Example
from ..data.responses.dialogue import Dialogue
from ..engines.messages import EpisodeState, SamplingParams
from ..errors import RunError
from ..images.files import ImageFile, map_images
from ..rewards.replies import ScoreFailure
from ..settings import Generation
from ..util.redaction import known_secrets, redact, remember_secret
from .agent_endpoint import AgentEndpoint
from .environment_process import CLOSE_SECONDS
from .episode import Episode, EpisodeFailure, EpisodeLimits
from .results import AgentResult, EpisodeInterface
from .row_choices import interface_of_row
from .session_queue import SessionQueue
from .toolbox import Toolbox
from .turn_loop import TurnLoop

CONCURRENCY_PER_NODE = 256
# With tools alone, whose processes are light: fewer would leave the engines short of work.
TOOL_EPISODES_PER_NODE = 1024
# A harness of verifiers.v1 is a program of its own, which takes seconds to start.
TASKSET_EPISODES_PER_CORE = 4


@dataclass(frozen=True)
class EpisodeSpec:
    """All that a host needs to play the episodes of one generate call. It is sent to each node."""

    generation: Generation  # without its code
    code: bytes
    interface: EpisodeInterface
    tokenizer: Any
    sampling: SamplingParams
    max_context: int
    model: str  # the name that an agent is given
    has_reward_functions: bool
    why_blind: str = ""  # if its episodes must bring no images
    calls_tools: bool = True  # `check` gives stand-in results instead, unless it is asked
    secrets: dict[str, str] = field(default_factory=known_secrets, repr=False)  # as where it was made

    def dialogue(self) -> Dialogue:
        given = self.generation
        return Dialogue(
            self.tokenizer,
            self.sampling.stop_ids,
            given.tool_format,
            given.skip_special_tokens,
            self.why_blind,
        )


@dataclass
class _HostedEpisode:
    episode: Episode
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    seated: bool = False  # whether it counts towards the limit on concurrency


class EpisodeHost:
    """Plays episodes, as one of `hosts` that share the job's limit on concurrency. Make it in a running event loop."""

    def __init__(self, spec: EpisodeSpec, hosts: int = 1) -> None:
        for secret, stand_in in spec.secrets.items():
            remember_secret(secret, stand_in)
        given = spec.generation
        concurrency = max(1, given.concurrency // hosts) if given.concurrency else CONCURRENCY_PER_NODE
        self._dialogue = spec.dialogue()
        self._toolbox = Toolbox(given, spec.code, concurrency)
        starts_commands = any(server.is_command for server in self._toolbox.servers)
        self._seat_count = concurrency
        if not (given.concurrency or given.reward_source or starts_commands):
            self._seat_count = TOOL_EPISODES_PER_NODE
        if not given.concurrency and "taskset" in spec.interface.kinds:
            self._seat_count = min(concurrency, TASKSET_EPISODES_PER_CORE * (os.cpu_count() or 1))
        self._seats = asyncio.Semaphore(self._seat_count)
        self._episodes: dict[Hashable, _HostedEpisode] = {}
        self._closed = False
        self._spec = spec
        self._session_queues: defaultdict[Hashable, SessionQueue] = defaultdict(SessionQueue)
        self._endpoint: AgentEndpoint | None = None

    async def start(self) -> None:
        """Raises JobError if the job's code or servers are out of reach."""
        await self._toolbox.start()

    async def advance(
        self,
        name: str,
        key: int,
        example: Example,
        seed: int,
        limits: EpisodeLimits,
        drawn: np.ndarray,
        seen: np.ndarray | None,
        pause: bool,
    ) -> EpisodeState:
        """As `EpisodeSource.advance`. `name` tells apart two uses of one key."""
        # `clear` may replace them meanwhile.
        seats = self._seats
        if self._closed:
            raise RunError("The run has been closed.")
        if (name, key) not in self._episodes:
            example = replace(example, source=map_images(example.source, ImageFile.within_reach))
            episode = Episode(example, key, seed, self._dialogue, limits, seen)
            self._episodes[name, key] = _HostedEpisode(episode)
        hosted = self._episodes[name, key]
        async with hosted.lock:
            if not hosted.seated:
                hosted.seated = await seats.acquire()
            state = await hosted.episode.advance(self._play, drawn)
            if hosted.seated and (pause or not state.room):
                hosted.seated = False
                seats.release()
        return state

    async def score_group(self, example: Example, states: list[str]) -> list[AgentResult] | ScoreFailure:
        """The reward and the metrics of each of a row's episodes, from a rubric that compares them.

        `states` are their `group_state`s. They may have been played on any host, or before a resume.
        """
        try:
            async with self._toolbox.call_slots, self._toolbox.processes.lease() as process:
                seconds = self._spec.generation.timeout * len(states)
                return await process.call(
                    "The rubric", seconds, "score_group", example.source, states, example.row
                )
        except EpisodeFailure as failure:
            # No one episode is to blame.
            return ScoreFailure(redact(str(failure)), outage=True)

    def release(self, name: str, key: int) -> None:
        """Forgets an ended episode."""
        self._episodes.pop((name, key), None)

    async def clear(self) -> None:
        """Ends every episode, and closes its environment."""
        tasks = [hosted.episode.task for hosted in self._episodes.values() if hosted.episode.task]
        self._episodes = {}
        self._seats = asyncio.Semaphore(self._seat_count)
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=CLOSE_SECONDS)

    async def close(self) -> None:
        self._closed = True
        await self.clear()
        if self._endpoint:
            await self._endpoint.close()
        await self._toolbox.close()

    async def _play(self, episode: Episode) -> None:
        spec = self._spec
        given = spec.generation
        row = episode.example.source
        interface = interface_of_row(spec.interface, row)
        if given.agent or interface.has_own_loop:
            if self._endpoint is None:
                processes = self._toolbox.processes
                self._endpoint = AgentEndpoint(processes, spec.model, given.timeout, bool(given.agent))
            await self._endpoint(episode)
            return
        loop = TurnLoop(
            self._toolbox,
            interface,
            given.timeout,
            self._session_queues[row.get(spec.interface.column)],
            copies_environment=spec.has_reward_functions,
            calls_tools=spec.calls_tools,
        )
        await loop(episode)
