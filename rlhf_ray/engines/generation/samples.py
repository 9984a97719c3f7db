"""A request's samples while they are being generated."""

from dataclasses import dataclass, field

import numpy as np

from ..messages import SamplingParams
from .protocol import FinishReason, GenerationRequest, SampledToken


@dataclass(eq=False, slots=True)
class SharedPrompt:
    """Its full blocks are cached once, for as long as any of its samples runs."""

    tokens: np.ndarray
    blocks: list[int] = field(default_factory=list)
    holders: int = 0


@dataclass(eq=False, slots=True)
class SampleState:
    id: int
    key: int  # signed, as torch has no unsigned arithmetic
    request: GenerationRequest
    prompt: SharedPrompt
    limit: int  # on its new tokens; 0 once it is cancelled
    length: int  # of its prompt and its new tokens
    tokens: list[int] = field(default_factory=list)  # the new ones
    cached: int = 0  # with a prefix cache: its first tokens whose keys and values were there when it started
    blocks: list[int] = field(default_factory=list)  # while it runs: its prompt's, then its own
    seat: int = 0  # while it runs: its row of the block table

    @property
    def sampling(self) -> SamplingParams:
        return self.request.sampling

    @property
    def sequence(self) -> np.ndarray:
        return np.append(self.prompt.tokens, self.tokens) if self.tokens else self.prompt.tokens

    @property
    def step(self) -> int:
        """The place of its next token among all that it draws."""
        return self.request.sampled + len(self.tokens)

    def accept(
        self, token: float, logprob: float, kept: float, route: np.ndarray | None = None
    ) -> SampledToken:
        """Takes a row of what the sampler gives."""
        if logprob != logprob:
            raise FloatingPointError("The model's logits are not finite, so no token can be drawn.")
        self.tokens.append(drawn := int(token))
        self.length += 1
        finish: FinishReason = None
        if self.request.stops(self.tokens):
            finish = "stop"
        elif len(self.tokens) >= self.limit:
            finish = "length"
        return SampledToken(self.id, drawn, logprob, int(kept), finish, route)


def samples_of(request: GenerationRequest, max_tokens: int) -> list[SampleState]:
    prompt = SharedPrompt(request.prompt)
    keys = np.asarray(request.keys, np.uint64).view(np.int64).tolist()
    samples = []
    for id, key in zip(request.ids, keys, strict=True):
        tokens = request.earlier(id)
        limit = request.limit(id, max_tokens)
        samples.append(
            SampleState(int(id), key, request, prompt, limit, len(request.prompt) + len(tokens), tokens)
        )
    return samples
