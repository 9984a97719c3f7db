"""The episodes of one generate call on one node. They outlive its rounds, its replicas and its plan."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..data.example import Example
from ..data.responses.dialogue import Dialogue
from ..engines.messages import EpisodeState, SamplingParams
from ..errors import RunError
from ..settings import Generation
from ..util.redaction import known_secrets, remember_secret
from .agent_endpoint import AgentEndpoint
from .episode import Episode, EpisodeLimits
from .results import EpisodeInterface
from .toolbox import Toolbox
from .turn_loop import CLOSE_SECONDS, TurnLoop

CONCURRENCY_PER_NODE = 256
# With tools alone, whose processes are light: fewer would leave the engines short of work.
TOOL_EPISODES_PER_NODE = 1024


@dataclass(frozen=True)
class EpisodeSpec:
    generation: Generation  # without its code
    code: bytes
    interface: EpisodeInterface
    tokenizer: Any
    sampling: SamplingParams
    max_context: int
    model: str  # the name that an agent is given
    has_reward_functions: bool
    calls_tools: bool = True  # `check` gives stand-in results instead, unless it is asked
    secrets: dict[str, str] = field(default_factory=known_secrets, repr=False)  # as where it was made

    def dialogue(self) -> Dialogue:
        given = self.generation
        return Dialogue(self.tokenizer, self.sampling.stop_ids, given.tool_format, given.skip_special_tokens)


@dataclass
class _Hosted:
    episode: Episode
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    seated: bool = False  # whether it counts towards the limit on concurrency


class EpisodeHost:
    """Make it inside a running event loop. It is one of `hosts` that share the job's limit on concurrency."""

    def __init__(self, spec: EpisodeSpec, hosts: int = 1) -> None:
        for secret, stand_in in spec.secrets.items():
            remember_secret(secret, stand_in)
        given = spec.generation
        self._concurrency = max(1, given.concurrency // hosts) if given.concurrency else CONCURRENCY_PER_NODE
        self._spec = spec
        self._dialogue = spec.dialogue()
        self._toolbox = Toolbox(given, spec.code, self._concurrency)
        starts_commands = any(server.is_command for server in self._toolbox.servers)
        self._seat_count = self._concurrency
        if not (given.concurrency or given.reward_source or starts_commands):
            self._seat_count = TOOL_EPISODES_PER_NODE
        self._seats = asyncio.Semaphore(self._seat_count)
        self._episodes: dict[Hashable, _Hosted] = {}
        self._closed = False
        self._play: Callable[[Episode], Awaitable[None]]
        if given.agent:
            self._play = AgentEndpoint(self._toolbox.processes, spec.model, given.timeout)
        else:
            self._play = TurnLoop(
                self._toolbox,
                spec.interface,
                given.timeout,
                copies_environment=spec.has_reward_functions,
                calls_tools=spec.calls_tools,
            )

    async def start(self) -> None:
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
        """As `EpisodeSource.advance`. A paused episode gives up its seat, or those that a step needs might wait."""
        seats = self._seats
        if self._closed:
            raise RunError("The run has been closed.")
        if (name, key) not in self._episodes:
            episode = Episode(example, key, seed, self._dialogue, limits, seen)
            self._episodes[name, key] = _Hosted(episode)
        hosted = self._episodes[name, key]
        async with hosted.lock:
            if not hosted.seated:
                hosted.seated = await seats.acquire()
            state = await hosted.episode.advance(self._play, drawn)
            if hosted.seated and (pause or not state.room):
                hosted.seated = False
                seats.release()
        return state

    def release(self, name: str, key: int) -> None:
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
        if isinstance(self._play, AgentEndpoint):
            await self._play.close()
        await self._toolbox.close()
