"""What a generation engine does, whether it is the built-in one, transformers' loop or vLLM. Loads no torch."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import numpy as np

from ..messages import Response, SamplingParams, StopStrings

MAX_STOP_TOKENS = 1024  # of one stop string, whose 256 characters have at most that many bytes

FinishReason = Literal["stop", "length"] | None


@dataclass(frozen=True)
class GenerationRequest:
    """Samples of one prompt, each with an id that its tokens carry and a key that fixes its random draws."""

    prompt: np.ndarray
    ids: Sequence[int]
    keys: Sequence[int]  # unsigned, 64 bits
    sampling: SamplingParams
    drawn: Mapping[int, np.ndarray] = field(
        default_factory=dict
    )  # by id, the tokens of a sample that resumes
    budgets: Mapping[int, int] = field(default_factory=dict)  # by id, the most tokens that it may draw now
    interruptible: bool = False  # if it is cancelled, every token that it has drawn is wanted
    sampled: int = 0  # in an episode: how many of the prompt's tokens it drew. Its draws count on from there.
    stop_strings: StopStrings | None = None  # a client's own, which hold whatever `min_new_tokens` is
    # The end of the prompt, if that is a paused turn: a stop string may start there.
    begun: Sequence[int] = ()

    def stops(self, tokens: Sequence[int]) -> bool:
        """Whether a response ends with the last of these tokens, which are all that it has."""
        earlier = self.sampled
        if self.begun and len(tokens) < MAX_STOP_TOKENS:
            tokens = [*self.begun, *tokens]
            earlier -= len(self.begun)
        return self.sampling.stops(tokens, len(tokens), earlier, self.stop_strings)

    def earlier(self, id: int) -> list[int]:
        return self.drawn[id].tolist() if id in self.drawn else []

    def room(self, max_tokens: int) -> int:
        """The most tokens that a response may have."""
        return min(self.sampling.max_new_tokens, max_tokens - len(self.prompt))

    def limit(self, id: int, max_tokens: int) -> int:
        """The length at which a response stops for now."""
        room = self.room(max_tokens)
        return min(room, len(self.drawn.get(id, ())) + self.budgets.get(id, room))


class SampledToken(NamedTuple):
    id: int
    token: int
    logprob: float
    kept: int  # as in Response; 0 when top-k and top-p are off
    finish: FinishReason
    route: np.ndarray | None = None  # a row of a Response's routes


class GenerationEngine(Protocol):
    """Requests may join at any time. A sample also ends when it has `max_tokens` with its prompt."""

    max_tokens: int

    @property
    def busy(self) -> bool:
        """Whether any sample has yet to end."""

    def add(self, request: GenerationRequest) -> None: ...

    def step(self) -> list[SampledToken]:
        """Does some work. A sample's tokens come in order, but may come many steps after they were drawn."""

    def cancel(self, id: int) -> None:
        """Ends a sample early. It gives at most one more token."""


def check_request(request: GenerationRequest, max_tokens: int) -> None:
    if not 0 < len(request.prompt) < max_tokens or request.sampling.max_new_tokens < 1:
        raise ValueError(
            f"A request needs 1 to {max_tokens - 1} prompt tokens and at least 1 new token, "
            f"but has {len(request.prompt)} and {request.sampling.max_new_tokens}."
        )


class EngineSession:
    """Turns an engine's tokens into responses. An id becomes an `index`."""

    def __init__(self, engine: GenerationEngine) -> None:
        self._engine = engine
        self._requests: dict[int, GenerationRequest] = {}  # of the samples that the engine has
        self._tokens: dict[int, list[SampledToken]] = defaultdict(list)

    def turn(self, requests: Sequence[GenerationRequest], steps: int, eager: bool = False) -> list[Response]:
        """Adds requests, and gives the responses that end or use up their budget within that many steps.

        If it is `eager`, it returns as soon as there is one.
        """
        engine, ended = self._engine, list[Response]()
        for request in requests:
            self._requests |= dict.fromkeys(request.ids, request)
            if request.room(engine.max_tokens) > 0:
                engine.add(request)
            else:
                ended += map(self._response, request.ids)
        for _ in range(steps):
            if not engine.busy or (eager and ended):
                break
            for token in engine.step():
                self._tokens[token.id].append(token)
                if token.finish:
                    ended.append(self._response(token.id))
        return ended

    def withdraw(self) -> list[Response]:
        """Pauses every sample, and gives what each has drawn."""
        for id in self._requests:
            self._engine.cancel(id)
        ended = []
        while self._engine.busy:
            ended += self.turn([], 1)
        return ended + [self._response(id) for id in list(self._requests)]

    def _response(self, id: int) -> Response:
        request, tokens = self._requests.pop(id), self._tokens.pop(id, [])
        stopped = bool(tokens) and tokens[-1].finish == "stop"
        full = len(request.drawn.get(id, ())) + len(tokens) >= request.room(self._engine.max_tokens)
        return Response(
            id,
            np.array([token.token for token in tokens], np.int32),
            np.array([token.logprob for token in tokens], np.float32),
            np.array([token.kept for token in tokens], np.int32) if request.sampling.truncates else None,
            truncated=full and not stopped,
            finished=full or stopped,
            routes=np.array([token.route for token in tokens], np.int16)
            if request.sampling.records_routes
            else None,
        )
