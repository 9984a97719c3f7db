"""What a generation engine does, whether it is the built-in one, transformers' loop or vLLM. Loads no torch.

Whatever the engine, a sample is only its tokens, their log-probs and its key. So any engine can go on with one that
another has paused.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import numpy as np

from ...images.tokens import ImageInput
from ..messages import SamplingParams, StopStrings

# Of one stop string, whose 256 characters have at most that many bytes.
MAX_STOP_TOKENS = 1024

FinishReason = Literal["stop", "length"] | None


class TokenGuide(Protocol):
    """Constrains the tokens of one sample."""

    def allowed_tokens(self, drawn: Sequence[int]) -> np.ndarray:
        """bool [vocab], true for at least one token: those that may follow all that the sample has `drawn`."""


class TokenScores(NamedTuple):
    """The model's own log-probs at one place, before the temperature, top-k, top-p and any guide."""

    token: int  # that was drawn
    logprob: float
    likeliest: list[tuple[int, float]]  # tokens with their log-probs, from the likeliest down


@dataclass(frozen=True)
class GenerationRequest:
    """Samples of one prompt, each with an id that its tokens carry and a key that fixes its random draws."""

    prompt: np.ndarray
    ids: Sequence[int]
    # Unsigned, 64 bits.
    keys: Sequence[int]
    sampling: SamplingParams
    # By id, the tokens of a sample that resumes.
    drawn: Mapping[int, np.ndarray] = field(default_factory=dict)
    # By id, the most tokens that a sample may draw now. One that is not listed runs to its end.
    budgets: Mapping[int, int] = field(default_factory=dict)
    # If it is cancelled, every token that it has drawn is wanted.
    interruptible: bool = False
    # In an episode: how many of the prompt's tokens it drew. Its draws count on from there.
    sampled: int = 0
    # A client's own, which hold whatever `min_new_tokens` is.
    stop_strings: StopStrings | None = None
    # The end of the prompt, if that is a paused turn: a stop string may start there.
    begun: Sequence[int] = ()
    # By id. This and `alternatives` are for serving, on the built-in or the stock engine.
    guides: Mapping[int, TokenGuide] = field(default_factory=dict)
    # If it is set, each token has its `scores`, with this many of the likeliest.
    alternatives: int | None = None
    # Those of its prompt, and perhaps others.
    images: Sequence[ImageInput] = ()

    def stops(self, tokens: Sequence[int]) -> bool:
        """Whether a response ends with the last of these tokens, which are all that it has."""
        earlier = self.sampled
        if self.begun and len(tokens) < MAX_STOP_TOKENS:
            tokens = [*self.begun, *tokens]
            earlier -= len(self.begun)
        return self.sampling.stops(tokens, len(tokens), earlier, self.stop_strings)

    def earlier(self, id: int) -> list[int]:
        """The tokens with which a sample resumes."""
        return self.drawn[id].tolist() if id in self.drawn else []

    def room(self, max_tokens: int) -> int:
        """The most tokens that a response may have."""
        total_tokens = min(max_tokens, self.sampling.max_total_tokens or max_tokens)
        return min(self.sampling.max_new_tokens, total_tokens - len(self.prompt))

    def limit(self, id: int, max_tokens: int) -> int:
        """The length at which a response stops for now."""
        room = self.room(max_tokens)
        return min(room, len(self.drawn.get(id, ())) + self.budgets.get(id, room))


class SampledToken(NamedTuple):
    """One token of the sample with this `id`."""

    id: int
    token: int
    logprob: float
    kept: int  # as in Response; 0 when top-k and top-p are off
    finish: FinishReason
    route: np.ndarray | None = None  # a row of a Response's routes
    scores: TokenScores | None = None


class GenerationEngine(Protocol):
    """An engine that requests may join at any time. A sample also ends when it has `max_tokens` with its prompt."""

    max_tokens: int

    @property
    def busy(self) -> bool:
        """Whether any sample has yet to end."""

    def add(self, request: GenerationRequest) -> None:
        """Queues its samples. Raises ValueError if they cannot be drawn."""

    def step(self) -> list[SampledToken]:
        """Does some work. A sample's tokens come in order, but may come many steps after they were drawn."""

    def cancel(self, id: int) -> None:
        """Ends a sample early. It gives at most one more token."""


def check_request(request: GenerationRequest, max_tokens: int) -> None:
    """Raises ValueError unless it has a prompt, and room for a token."""
    if not 0 < len(request.prompt) < max_tokens or request.sampling.max_new_tokens < 1:
        raise ValueError(
            f"A request needs 1 to {max_tokens - 1} prompt tokens and at least 1 new token, "
            f"but has {len(request.prompt)} and {request.sampling.max_new_tokens}."
        )
