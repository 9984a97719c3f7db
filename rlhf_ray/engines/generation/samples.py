"""A request's samples while they are being generated.

A sample's draws depend on its key and its `step` alone, so it may be preempted or moved without changing its tokens.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...images.tokens import ImageIndex, PlacedImage, position_shift
from ..messages import SamplingParams
from .protocol import FinishReason, GenerationRequest, SampledToken, TokenScores
from .suffixes import SuffixIndex


@dataclass(eq=False, slots=True)
class RequestPrompt:
    """The prompt of one request. Its samples all have this one object, by which a prefill knows them as a group."""

    tokens: np.ndarray
    block_names: list[bytes] | None = None  # of its full blocks, once the allocator has hashed them
    responses: list[list[int]] = field(default_factory=list)  # the `tokens` of each of its samples
    suffixes: SuffixIndex | None = None  # of those and itself, once one of its samples has had drafts
    images: Sequence[PlacedImage] = ()
    rotary_shift: int = 0  # what its images add to the rotary positions of all that follows


@dataclass(eq=False, slots=True)
class SampleState:
    """One sample in an engine, whether it waits or runs."""

    id: int
    key: int  # signed, as torch has no unsigned arithmetic
    request: GenerationRequest
    prompt: RequestPrompt
    limit: int  # on its new tokens; 0 once it is cancelled
    length: int  # of its prompt and its new tokens
    tokens: list[int] = field(default_factory=list)  # the new ones
    cached: int = 0  # its first tokens that skipped the model when it started, as the cache had them
    blocks: list[int] = field(default_factory=list)  # while it runs
    seat: int = 0  # while it runs: its row of the block table
    scores: TokenScores | None = None  # of its latest draw, if its request asks for them
    number: int = 0  # among the samples of its request
    verdicts: Sequence[bool] = ()  # on the drafts of its latest round, up to the first that was wrong
    drafter_cached: int = 0  # while it runs: its first tokens that are in the cache of a model that drafts

    @property
    def sampling(self) -> SamplingParams:
        return self.request.sampling

    @property
    def sequence(self) -> np.ndarray:
        """Its prompt and its new tokens."""
        if not self.tokens:
            return self.prompt.tokens
        return np.append(self.prompt.tokens, self.tokens)

    @property
    def step(self) -> int:
        """The place of its next token among all that it draws."""
        return self.request.sampled + len(self.tokens)

    def accept_draw(
        self, token: float, logprob: float, kept: float, route: np.ndarray | None = None
    ) -> SampledToken:
        """Takes a row of what the sampler gives. Raises FloatingPointError if the logits were not finite."""
        if math.isnan(logprob):
            raise FloatingPointError("The model's logits are not finite, so no token can be drawn.")
        drawn = int(token)
        self.tokens.append(drawn)
        self.length += 1
        finish: FinishReason = None
        if self.request.stops(self.tokens):
            finish = "stop"
        elif len(self.tokens) >= self.limit:
            finish = "length"
        return SampledToken(self.id, drawn, logprob, int(kept), finish, route, self.scores)

    def accept_round(self, draws: Sequence[Sequence[Any]], drafts: Sequence[int]) -> list[SampledToken]:
        """Takes the draws of its row and of its drafts' rows, as far as those followed the right tokens."""
        tokens = [self.accept_draw(*draws[0])]
        self.verdicts = []
        for draft, draw in zip(drafts, draws[1:], strict=True):
            self.verdicts.append(tokens[-1].token == draft)
            if tokens[-1].finish or not self.verdicts[-1]:
                break
            tokens.append(self.accept_draw(*draw))
        # What a drafter has cached beyond that is of wrong drafts.
        self.drafter_cached = min(self.drafter_cached, self.length - 1)
        return tokens


def samples_of(request: GenerationRequest, max_tokens: int) -> list[SampleState]:
    """Its samples, for an engine whose sequences have up to `max_tokens`."""
    images = ImageIndex(request.images).locate(request.prompt)
    shift = sum(position_shift(image) for image, _ in images)
    prompt = RequestPrompt(request.prompt, images=images, rotary_shift=shift)
    keys = np.asarray(request.keys, np.uint64).view(np.int64).tolist()
    samples: list[SampleState] = []
    for id, key in zip(request.ids, keys, strict=True):
        tokens = request.earlier(id)
        sample = SampleState(
            id=int(id),
            key=key,
            request=request,
            prompt=prompt,
            limit=request.limit(id, max_tokens),
            length=len(request.prompt) + len(tokens),
            tokens=tokens,
            number=len(samples),
        )
        prompt.responses.append(tokens)
        samples.append(sample)
    return samples
