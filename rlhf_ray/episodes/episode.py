"""One episode: its turns and limits, and how it waits for the engine's tokens.

Invariants:

- The engine's side gives it all tokens drawn so far, and it cuts them into turns by their stop ids and its limits. So
  asking twice is harmless, and the same code goes on with a live episode and plays a saved one again from its start.
- A turn's work is in proportion to that turn's tokens, however many came before.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..data.example import BrokenRow, Example, Messages
from ..data.responses.dialogue import Dialogue
from ..data.responses.replies import ModelReply
from ..data.syntax.tool_calls import Schemas
from ..data.templates.image_markup import image_inputs
from ..data.templates.image_parts import IMAGE_MARK, images_of
from ..engines.messages import EpisodeState, SamplingParams, StopStrings
from ..images.tokens import ImageInput
from ..settings import Generation
from ..util.redaction import redact
from .episode_tokens import EpisodeTokens
from .summary import MODEL_POSITIONS, REQUEST_LIMIT, EpisodeSummary

# Plays an episode from its start to its end.
EpisodePlayer = Callable[["Episode"], Awaitable[None]]


class EpisodeFailure(Exception):
    """A timeout, a crash or an outage. The episode ends, and its reward is missing."""


class EpisodeLimits(NamedTuple):
    """How far one episode may go. All but `turns` count tokens."""

    sampling: SamplingParams  # with the tokens that it may sample, and what ends a turn
    turns: int
    turn: int
    observation: int
    after_prompt: int  # all that follows the row's own prompt
    context: int

    @classmethod
    def of(cls, given: Generation, sampling: SamplingParams, context: int) -> "EpisodeLimits":
        return cls(
            sampling=sampling,
            turns=given.max_turns,
            turn=given.max_turn_tokens or given.max_new_tokens,
            observation=given.max_observation_tokens,
            after_prompt=given.episode_tokens,
            context=context,
        )


class SampledTurn(NamedTuple):
    """One turn of the model, as it was read."""

    reply: ModelReply
    token_count: int
    cut_by: str  # the limit that it reached before it ended itself, or empty


class Episode:
    """The meeting point of an engine, which calls `advance`, and a player, which shows messages and samples turns."""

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
        self.example = example
        self.key = key
        self.seed = seed
        self.dialogue = dialogue
        self.limits = limits
        self.tokens = EpisodeTokens(seen)
        self.summary = EpisodeSummary()
        self.full_limit = MODEL_POSITIONS  # the one that last left no room for what it was to read
        self.environment_copy = b""
        self.task: asyncio.Task | None = None
        self._last_shown: Messages = []
        self._images: tuple[ImageInput, ...] = ()  # that it has shown, but for its row's
        # Of the turn that is under way: how many more tokens it may draw, and its own stop strings.
        self._wanted_tokens = 0
        self._stop_strings: StopStrings | None = None
        self._has_new_tokens = asyncio.Event()
        self._waits_or_ended = asyncio.Event()

    async def advance(self, play: EpisodePlayer, drawn: np.ndarray) -> EpisodeState:
        """Takes all tokens drawn for it so far, and returns once it wants more or has ended. One call at a time."""
        if self.task is None:
            self.task = asyncio.create_task(self._play_to_end(play))
            await self._feed_tokens(drawn)
        elif len(drawn) > self.tokens.drawn_count and not self.task.done():
            await self._feed_tokens(drawn)

        row_prompt = self.example.sequences[0].ids
        if not self.task.done():
            state = self.tokens.to_state(self._wanted_tokens, row_prompt)
            return replace(state, stop_strings=self._stop_strings, images=self._images)
        # An error of our own is raised here.
        self.task.result()
        return replace(
            self.tokens.to_state(0, row_prompt),
            truncated=bool(self.summary.cut_by),
            summary=self.summary.to_json(),
            environment=self.environment_copy,
            images=self._images,
        )

    @property
    def exhausted(self) -> bool:
        """Whether it may have no further turn."""
        return bool(self.reached_limit)

    @property
    def reached_limit(self) -> str:
        """The key that allows it no further turn, or empty."""
        if self.tokens.sampled_count >= self.limits.sampling.max_new_tokens:
            return "max_new_tokens"
        if len(self.summary.texts) >= self.limits.turns:
            return "max_turns"
        return ""

    def add_reward(self, reward: float | None, turn: int = -1) -> None:
        """Pays it at that turn, by default the latest."""
        if reward is None:
            return
        summary = self.summary
        summary.reward = (summary.reward or 0.0) + reward
        if summary.turn_rewards:
            summary.turn_rewards[turn] = (summary.turn_rewards[turn] or 0.0) + reward

    def show_prompt(self, ids: Sequence[int], messages: Messages) -> None:
        """Adds what the model reads first. Raises EpisodeFailure if no room would be left."""
        if not self.show_messages(ids, messages):
            raise EpisodeFailure(
                f"Its first prompt has {len(ids):,} tokens, which leaves no room to answer. It must have some, and "
                "fit the model's positions and generation.max_episode_tokens."
            )

    def show_messages(self, ids: Sequence[int], messages: Messages, fresh: bool = False) -> bool:
        """Adds what the model reads next, after its context or as a `fresh` one. False if no room would be left."""
        if self._room_tokens(fresh) <= len(ids):
            self.full_limit = self._find_room_limit(fresh)
            return False
        if not ids and not self.tokens.ids:
            return False
        shown = image_inputs(self.dialogue.tokenizer, images_of(messages))
        new = tuple(image for image in shown if image not in (*self.example.images, *self._images))
        if new and self.dialogue.why_blind:
            raise EpisodeFailure(f"It has brought an image, but {self.dialogue.why_blind}.")
        self._images += new
        self.tokens.append_shown(ids, fresh)
        self._last_shown = messages
        for message in messages:
            if message["role"] == "assistant":
                message = message | {"weight": 0}
            self.summary.messages.append(message)
        if not self.summary.prompt_messages:
            self.summary.prompt_messages = len(messages)
        return True

    def shorten_observation(self, message: dict[str, Any]) -> dict[str, Any]:
        """Cuts its text to the limit on an observation's tokens, and keeps its images. One that is cut is counted."""
        texts = message["content"].split(IMAGE_MARK) if message.get("images") else [message["content"]]
        each_tokens = max(1, self.limits.observation // max(1, sum(map(bool, texts))))
        shortened = [self.dialogue.shortened(text, each_tokens) for text in texts]
        if shortened != texts:
            self.summary.observations_cut += 1
        return message | {"content": IMAGE_MARK.join(shortened)}

    async def sample_turn(
        self, tools: Schemas, max_tokens: int | None = None, stop: Sequence[str] = ()
    ) -> SampledTurn:
        """Waits for the model's next turn, which also ends at any of the texts in `stop`."""
        limits = self.limits
        # Of equal limits, the first is named.
        rooms = {
            "max_new_tokens": limits.sampling.max_new_tokens - self.tokens.sampled_count,
            self._find_room_limit(): self._room_tokens(),
            "max_turn_tokens": limits.turn,
            REQUEST_LIMIT: max_tokens or limits.turn,
        }
        tightest = min(rooms, key=rooms.__getitem__)
        self._stop_strings = None
        if stop:
            self._stop_strings = StopStrings(*self.dialogue.stop_finder.pieces(stop))
        turn, cut = await self._wait_for_turn(rooms[tightest])

        summary = self.summary
        reader = self.dialogue.reader
        start = reader.start_after(self.tokens.ids, self._last_shown)
        self.tokens.append_turn(turn)
        summary.turn_tokens.append(len(turn))
        summary.turn_rewards.append(None)
        reply = reader.read(turn, start, tools, name=f"{self.key}/{len(summary.texts)}", stop=stop)
        summary.texts.append(reply.transcript)
        summary.messages.append(reply.message)
        summary.tool_calls += len(reply.calls)
        for call in reply.calls:
            if call.problem:
                summary.add_tool_error(f"Error: {call.problem}")
        return SampledTurn(reply, len(turn), tightest if cut else "")

    async def _feed_tokens(self, drawn: np.ndarray) -> None:
        start = time.monotonic()
        self.tokens.set_drawn(drawn)
        self._waits_or_ended.clear()
        self._has_new_tokens.set()
        await self._waits_or_ended.wait()
        self.summary.wait_seconds += time.monotonic() - start

    async def _wait_for_turn(self, room: int) -> tuple[list[int], bool]:
        """The turn's tokens, and whether `room` has cut it."""
        while True:
            pending = self.tokens.pending_tokens()[:room]
            end = find_turn_end(pending, self.limits.sampling, self.tokens.sampled_count, self._stop_strings)
            turn = list(pending[:end])
            if self.tokens.give_up_if_diverged(turn):
                continue
            if end is not None or len(turn) == room:
                return turn, end is None
            self._wanted_tokens = room - len(turn)
            self._has_new_tokens.clear()
            self._waits_or_ended.set()
            await self._has_new_tokens.wait()

    async def _play_to_end(self, play: EpisodePlayer) -> None:
        try:
            await play(self)
        except EpisodeFailure as failure:
            self._record_failure(redact(str(failure)))
        except BrokenRow as error:
            self._record_failure(f"Its conversation cannot be encoded: {error}.")
        finally:
            self._waits_or_ended.set()

    def _record_failure(self, reason: str) -> None:
        self.summary.failure = reason
        self.summary.reward = None

    def _find_room_limit(self, fresh: bool = False) -> str:
        """The limit that leaves it the least room, in its context or a `fresh` one."""
        if self._room_tokens(fresh) < self._episode_room_tokens():
            return MODEL_POSITIONS
        return "max_episode_tokens"

    def _room_tokens(self, fresh: bool = False) -> int:
        """How many more tokens fit the episode, and its context or a `fresh` one."""
        context_tokens = 0 if fresh else len(self.tokens.context)
        return min(self._episode_room_tokens(), self.limits.context - context_tokens)

    def _episode_room_tokens(self) -> int:
        return len(self.example.sequences[0].ids) + self.limits.after_prompt - len(self.tokens.ids)


def find_turn_end(
    tokens: Sequence[int], sampling: SamplingParams, sampled_before: int, stop_strings: StopStrings | None
) -> int | None:
    """How many of these tokens an engine would draw before it stops, or None if it would go on after them."""
    for end in range(1, len(tokens) + 1):
        if sampling.stops(tokens, end, sampled_before, stop_strings):
            return end
    return None
