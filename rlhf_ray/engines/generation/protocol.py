"""What a generation engine does, whether it is the built-in one, transformers' loop or vLLM. Loads no torch."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np

from ..messages import Response, SamplingParams

FinishReason = Literal["stop", "length"] | None


@dataclass(frozen=True)
class GenerationRequest:
    """Samples of one prompt, each with an id that its tokens carry and a key that fixes its random draws."""

    prompt: np.ndarray
    ids: Sequence[int]
    keys: Sequence[int]  # unsigned, 64 bits
    sampling: SamplingParams


class SampledToken(NamedTuple):
    id: int
    token: int
    logprob: float
    kept: int  # as in Response; 0 when top-k and top-p are off
    finish: FinishReason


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


def run_to_end(engine: GenerationEngine, requests: Sequence[GenerationRequest]) -> Iterator[list[Response]]:
    """Runs requests to their end, and yields the responses that end together. An id becomes an `index`."""
    samplings = {id: request.sampling for request in requests for id in request.ids}
    for request in requests:
        if len(request.prompt) < engine.max_tokens and request.sampling.max_new_tokens > 0:
            engine.add(request)
        else:
            yield [_response(id, [], request.sampling) for id in request.ids]
    drawn: dict[int, list[SampledToken]] = defaultdict(list)
    while engine.busy:
        ended = []
        for token in engine.step():
            drawn[token.id].append(token)
            if token.finish:
                ended.append(_response(token.id, drawn.pop(token.id), samplings[token.id]))
        if ended:
            yield ended


def _response(index: int, tokens: Sequence[SampledToken], sampling: SamplingParams) -> Response:
    return Response(
        index,
        np.array([token.token for token in tokens], np.int32),
        np.array([token.logprob for token in tokens], np.float32),
        np.array([token.kept for token in tokens], np.int32) if sampling.truncates else None,
        truncated=not tokens or tokens[-1].finish == "length",
    )
