"""One episode's tokens, and how it waits for the engine's.

The engine's side gives it all tokens drawn so far, and it cuts them into turns by their stop ids and its limits. So
the same code goes on with a live episode, and plays a saved one again from its start.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..data.example import BrokenRow, Example, Messages
from ..data.responses.dialogue import Dialogue
from ..data.responses.replies import ModelReply
from ..data.syntax.tool_calls import Schemas
from ..engines.messages import EpisodeState, SamplingParams, StopStrings
from ..settings import Generation
from ..util.redaction import redact
from .summary import EpisodeSummary


class EpisodeFailure(Exception):
    """A timeout, a crash or an outage. The episode ends, and its reward is missing."""


class EpisodeLimits(NamedTuple):
    sampling: SamplingParams  # with the tokens that it may sample, and what ends a turn
    turns: int
    turn: int  # tokens, as are the others
    observation: int
    after_prompt: int  # all that follows the row's own prompt
    context: int

    @classmethod
    def of(cls, given: Generation, sampling: SamplingParams, context: int) -> "EpisodeLimits":
        turn = given.max_turn_tokens or given.max_new_tokens
        return cls(
            sampling, given.max_turns, turn, given.max_observation_tokens, given.episode_tokens, context
        )


class SampledTurn(NamedTuple):
    reply: ModelReply
    tokens: int
    cut: bool  # by a limit, before it ended itself


class Episode:
    def __init__(
        self,
        example: Example,
        key: int,
        seed: int,
        dialogue: Dialogue,
        limits: EpisodeLimits,
        seen: np.ndarray | None = None,
    ) -> None:
        """`key` is its own, and `seed` its group's. `seen` are its tokens as a checkpoint has them."""
        self.example, self.key, self.seed, self.dialogue, self.limits = example, key, seed, dialogue, limits
        self.summary, self.truncated, self.environment = EpisodeSummary(), False, b""
        self._seen = [] if seen is None else seen.tolist()
        self._tokens: list[int] = []
        self._trained: list[bool] = []
        self._starts: list[int] = []
        self._shown: Messages = []  # since the last turn
        self._drawn: list[int] = []
        self._standing: list[bool] = []  # for each drawn token that a turn has taken
        self._saved = 0  # of the drawn tokens, those that came before this play
        self._wanted = 0
        self._stop_strings: StopStrings | None = None  # of the turn that is under way
        self._fed, self._settled = asyncio.Event(), asyncio.Event()
        self.task: asyncio.Task | None = None

    async def advance(self, play: Callable[["Episode"], Awaitable[None]], drawn: np.ndarray) -> EpisodeState:
        """Returns once it wants more tokens, or has ended. One call at a time."""
        if self.task is None or (len(drawn) > len(self._drawn) and not self.task.done()):
            self._drawn, start = drawn.tolist(), time.monotonic()
            self._settled.clear()
            self._fed.set()
            if self.task is None:
                self._saved, self.task = len(drawn), asyncio.create_task(self._play(play))
            await self._settled.wait()
            self.summary.wait_seconds += time.monotonic() - start
        if self.task.done():
            self.task.result()
        return self._state(self.task.done())

    @property
    def context(self) -> list[int]:
        return self._tokens[self._starts[-1] if self._starts else 0 :]

    @property
    def exhausted(self) -> bool:
        """Whether it may have no further turn."""
        return (
            len(self.summary.texts) >= self.limits.turns
            or sum(self._standing) >= self.limits.sampling.max_new_tokens
        )

    def add_reward(self, reward: float | None) -> None:
        if reward is not None:
            self.summary.reward = (self.summary.reward or 0.0) + reward

    def show(self, ids: Sequence[int], messages: Messages, fresh: bool = False) -> bool:
        """Adds what the model reads next, after its context or as a `fresh` one. False if no room would be left."""
        if self._room(len(ids), fresh) < 1 or not (ids or self._tokens):
            return False
        if fresh and self._tokens:
            self._starts.append(len(self._tokens))
        self._shown = messages
        self._tokens += ids
        self._trained += [False] * len(ids)
        self.summary.messages += [
            one | {"weight": 0} if one["role"] == "assistant" else one for one in messages
        ]
        self.summary.prompt_messages = self.summary.prompt_messages or len(messages)
        return True

    def begin(self, ids: Sequence[int], messages: Messages) -> None:
        if not self.show(ids, messages):
            raise EpisodeFailure(
                f"Its first prompt has {len(ids):,} tokens, which leaves no room to answer. It must have some, and "
                "fit the model's positions and generation.max_episode_tokens."
            )

    def shortened(self, observation: str) -> str:
        """Within the limit on an observation's tokens. One that has to be cut is counted."""
        text = self.dialogue.shortened(observation, self.limits.observation)
        self.summary.observations_cut += text != observation
        return text

    async def sample(
        self, tools: Schemas, max_tokens: int | None = None, stop: Sequence[str] = ()
    ) -> SampledTurn:
        """The model's next turn, which also ends at any of the texts in `stop`."""
        limits = self.limits
        summary = self.summary
        sampled = sum(self._standing)
        room = min(
            self._room(), limits.turn, limits.sampling.max_new_tokens - sampled, max_tokens or limits.turn
        )
        own = StopStrings(*self.dialogue.stop_finder.pieces(stop)) if stop else None
        self._stop_strings = own
        while True:
            taken = len(self._standing)
            turn = self._drawn[taken : taken + room]
            ends = (at for at in range(1, len(turn) + 1) if limits.sampling.stops(turn, at, sampled, own))
            end = next(ends, None)
            turn = turn[:end]
            if taken < self._saved and not self._agrees(self._tokens + turn):
                self._standing += [False] * (self._saved - taken)  # they were drawn in another context
            elif end is not None or len(turn) == room:
                break
            else:
                self._wanted = room - len(turn)
                self._fed.clear()
                self._settled.set()
                await self._fed.wait()
        reader = self.dialogue.reader
        start = reader.start_after(self._tokens, self._shown)
        self._standing += [True] * len(turn)
        self._tokens += turn
        self._trained += [True] * len(turn)
        reply = reader.read(turn, start, tools, f"{self.key}/{len(summary.texts)}", stop)
        summary.texts.append(reply.transcript)
        summary.messages.append(reply.message)
        summary.tool_calls += len(reply.calls)
        summary.tool_errors += sum(bool(call.problem) for call in reply.calls)
        return SampledTurn(reply, len(turn), end is None)

    async def _play(self, play: Callable[["Episode"], Awaitable[None]]) -> None:
        try:
            await play(self)
        except EpisodeFailure as failure:
            self.summary.failure, self.summary.reward = redact(str(failure)), None
        except BrokenRow as error:
            self.summary.failure, self.summary.reward = f"Its conversation cannot be encoded: {error}.", None
        finally:
            self._settled.set()

    def _room(self, added: int = 0, fresh: bool = False) -> int:
        total = len(self.example.sequences[0].ids) + self.limits.after_prompt - len(self._tokens)
        return min(total, self.limits.context - (0 if fresh else len(self.context))) - added

    def _agrees(self, tokens: list[int]) -> bool:
        """A turn that had not ended was saved as far as it had come."""
        return self._seen[: len(tokens)] == tokens[: len(self._seen)]

    def _state(self, ended: bool) -> EpisodeState:
        pending = self._drawn[len(self._standing) :]
        standing = np.array(self._standing + [not ended] * len(pending), bool)
        begun = [] if ended else pending
        tokens = np.array((self._tokens + begun) or self.example.sequences[0].ids, np.int32)
        trained = np.zeros(len(tokens), bool)
        trained[: len(self._trained) + len(begun)] = self._trained + [True] * len(begun)
        starts = np.array(self._starts, np.int32)
        if not ended:
            return EpisodeState(
                tokens,
                trained,
                starts,
                standing,
                self._wanted,
                stop_strings=self._stop_strings,
                begun=len(begun),
            )
        summary = self.summary.to_json()
        return EpisodeState(tokens, trained, starts, standing, 0, self.truncated, summary, self.environment)
