"""What goes into and comes out of an engine. Importing this loads no torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from ..images.tokens import ImageInput
from .batching import PrefixGroup

if TYPE_CHECKING:
    from torch import Tensor

InferOutput = Literal["logprobs", "values", "scores"]
LossUnit = Literal["token", "sample", "group"]


@dataclass(frozen=True)
class StopStrings:
    """Finds texts in tokens without a tokenizer. `pieces` has the bytes of each token that can be part of one."""

    strings: tuple[bytes, ...]
    pieces: Mapping[int, bytes] = field(compare=False, repr=False)

    def end_at(self, tokens: Sequence[int], end: int) -> bool:
        """Whether the token before `end` completes one of them."""
        if (last := self.pieces.get(tokens[end - 1])) is None:
            return False
        before, at, longest = b"", end - 2, max(map(len, self.strings))
        while at >= 0 and len(before) < longest and tokens[at] in self.pieces:
            before, at = self.pieces[tokens[at]] + before, at - 1
        return any(each in before[max(0, len(before) + 1 - len(each)) :] + last for each in self.strings)


@dataclass(frozen=True)
class SamplingParams:
    """The distribution that tokens are drawn from. Inference and training score them under the same one.

    Two are equal if they differ only in where a response ends, so one engine takes requests of both.
    """

    max_new_tokens: int = field(default=256, compare=False)
    min_new_tokens: int = 0  # stop ids are masked until a response has this many tokens
    temperature: float = 1.0  # 0 is greedy, with log-probs at temperature 1
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    stop_ids: tuple[int, ...] = ()
    vocab: int | None = None  # the tokenizer's size: embedding rows beyond it are never drawn
    stop_strings: StopStrings | None = field(default=None, compare=False)
    placeholder_ids: tuple[int, ...] = ()  # the tokens that stand for an image, which are never drawn
    max_total_tokens: int | None = field(default=None, compare=False)  # of a prompt and its response
    records_routes: bool = False  # responses say which experts each token's position took

    def stops(
        self, tokens: Sequence[int], end: int, earlier: int = 0, own: StopStrings | None = None
    ) -> bool:
        """Whether a response ends with `tokens[:end]`.

        An episode has drawn that many tokens in `earlier` turns. `own` are the stop strings of this one request.
        """
        if tokens[end - 1] in self.stop_ids or (own is not None and own.end_at(tokens, end)):
            return True
        return (
            self.stop_strings is not None
            and earlier + end > self.min_new_tokens
            and self.stop_strings.end_at(tokens, end)
        )

    @property
    def truncates(self) -> bool:
        return self.top_k > 0 or self.top_p < 1


@dataclass(frozen=True)
class EpisodeState:
    """An episode that wants tokens, or has ended."""

    tokens: np.ndarray  # int32 [length]: prompt, turns and observations, with the turn that is under way
    trained: np.ndarray  # bool [length], True where a token was sampled
    starts: np.ndarray  # int32: as in TokenBatch
    standing: np.ndarray  # bool [all tokens ever drawn for it]; False where a replay has given one up
    room: int  # the most tokens that its turn may still draw; 0 once it has ended
    truncated: bool = False
    summary: str = ""  # once it has ended: its EpisodeSummary as JSON
    environment: bytes = b""  # a pickled copy, for rewards that ask for one
    stop_strings: StopStrings | None = None  # of its turn, beside the job's
    begun: int = 0  # the last of its tokens, which its turn has drawn already
    images: tuple[ImageInput, ...] = ()  # among its tokens, but for those of its row

    @property
    def context(self) -> np.ndarray:
        """What the model sees now."""
        return self.tokens[self.starts.max(initial=0) :]


@dataclass(frozen=True)
class Response:
    index: int  # prompt index * samples per prompt + sample index
    tokens: np.ndarray  # int32 [new], with its stop id if it drew one; without those it was resumed from
    logprobs: np.ndarray  # float32 [new]
    kept: np.ndarray | None  # int32 [new], how many tokens top-k and top-p left; None when both are off
    truncated: bool
    finished: bool = True  # otherwise it was paused, and any engine can go on with it
    episode: EpisodeState | None = None
    routes: np.ndarray | None = (
        None  # int16 [new, expert layers x active], at the position that gave each token
    )


class DealtBatches(NamedTuple):
    """One DP replica's part of a batch, and what it must know of the whole."""

    micro_batches: list[list[PrefixGroup]]
    passes: int  # with the fillers that keep it in step with other replicas
    units: dict[str, int]  # of the whole batch, by LossUnit
    running_samples: int  # of the whole batch: those that are needed


@dataclass(frozen=True)
class TokenBatch:
    """Ragged token sequences. Those of one group are adjacent, and usually start with the same prompt."""

    tokens: Sequence[np.ndarray]  # int32 [length]
    mask: Sequence[np.ndarray]  # bool [length], True where a token is scored or trained; never at 0
    groups: np.ndarray  # int [sequences]
    sampling: SamplingParams | None = None  # None scores under the model's plain distribution
    kept: Sequence[np.ndarray] | None = None  # as in Response: the support is the top `kept` plus the token
    # For each sequence, the positions after 0 at which a fresh context starts. It sees nothing before it.
    starts: Sequence[np.ndarray] | None = None
    routes: Sequence[np.ndarray] | None = (
        None  # as in Response, flattened: the experts that those positions take
    )
    dealt: DealtBatches | None = None  # where these sequences are one replica's part
    images: Sequence[ImageInput] = ()  # that any of them has

    def __len__(self) -> int:
        return len(self.tokens)


class Outputs(NamedTuple):
    """A model's outputs for some samples. Column j is a sample's j-th trained token; padding is 0."""

    mask: Tensor  # bool [samples, tokens]
    logprobs: Tensor | None = None  # [samples, tokens], from a language model
    entropy: Tensor | None = None  # [samples, tokens], of the distribution that tokens are drawn from
    values: Tensor | None = None  # [samples, tokens], from a scalar head, at the state before each token
    scores: Tensor | None = None  # [samples], from a scalar head, at the last token


@dataclass(frozen=True)
class Objective:
    """A loss whose value does not depend on how a mini-batch is split.

    `terms(indices, outputs)` gives, for the sequences at `indices`, the loss and any metrics. The loss has
    one term per `unit`: [samples, tokens], [samples] or [groups], and the engine divides its sum by the
    count of units in the whole mini-batch. With the unit "group", a group is never split. A metric is
    averaged over the trained tokens if it has two dimensions, else over its elements.
    """

    terms: Callable[[np.ndarray, Outputs], tuple[Tensor, Mapping[str, Tensor]]]
    unit: LossUnit = "token"
    needed: np.ndarray | None = None  # bool [sequences]; the rest have no gradient, so count but do not run
    skip: Callable[[Mapping[str, float]], bool] | None = None  # vetoes the update, given the metrics


@dataclass(frozen=True)
class AdamWConfig:
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0  # on matrices alone, as in transformers
    max_grad_norm: float | None = 1.0
