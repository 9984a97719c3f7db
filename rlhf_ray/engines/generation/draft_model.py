"""A small model that drafts for the built-in engine.

It draws with the very noise that its target will use at each position, so the two agree about as often as their
distributions overlap. It runs on a replica's first rank alone, which tells the others. Its cache is a second one under
the target's block table, and is filled only once a sample gets drafts.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..mesh import Mesh
from ..messages import SamplingParams
from ..replica import Replica
from .relay import ReplicaRelay
from .runner import ModelRunner
from .samples import SampleState
from .scheduler import ScheduledBatch

# The most tokens that the cache may lack of a sample for them to be rows of a decode step. More take a prefill.
_MOST_ROWS = 4


class ModelDrafter:
    """A `TokenDrafter`. Each rank of the replica's `mesh` makes one, and the first has the `small` model."""

    def __init__(self, mesh: Mesh, small: "SmallModel | None") -> None:
        self._relay = ReplicaRelay(mesh)
        self._small = small

    def draft_tokens(
        self, samples: Sequence[SampleState], counts: Sequence[int], table: np.ndarray
    ) -> list[list[int]]:
        def draft() -> list[list[int]]:
            assert self._small
            return self._small.draft_tokens(samples, counts, table)

        return self._relay.ask_first_rank(draft)

    def close(self) -> None:
        self._relay.wait_for_sends()
        if self._small:
            self._small.close()


class SmallModel:
    """Runs on one device. Its passes take *shadows*: copies of samples, with its own drafts appended."""

    def __init__(
        self,
        replica: Replica,
        sampling: SamplingParams,
        *,
        target_vocab: int,
        blocks: int,
        seats: int,
        max_tokens: int,
        prefill_tokens: int,
    ) -> None:
        shape = replica.spec.shape
        self._vocab = shape.vocab
        self._max_positions = shape.max_positions or max_tokens
        self._prefill_tokens = prefill_tokens
        sampling = replace(sampling, records_routes=False, vocab=sampling.vocab or target_vocab)
        self._runner = ModelRunner(replica, blocks, seats, max_tokens, sampling)

    def draft_tokens(
        self, samples: Sequence[SampleState], counts: Sequence[int], table: np.ndarray
    ) -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in samples]
        wanted = {}
        for number, (sample, count) in enumerate(zip(samples, counts, strict=True)):
            count = min(count, self._max_positions - sample.length)
            if count > 0 and self._can_read(sample):
                wanted[number] = count
        self._prefill([samples[number] for number in wanted], table)

        while wanted:
            drafting = [samples[number] for number in wanted]
            tokens = self._draw_next(drafting, [drafts[number] for number in wanted], table)
            for number, token in zip(list(wanted), tokens, strict=True):
                drafts[number].append(token)
                if len(drafts[number]) == wanted[number]:
                    del wanted[number]
        return drafts

    def close(self) -> None:
        self._runner.close()

    def _can_read(self, sample: SampleState) -> bool:
        """Its target may have a few tokens more. It is shown no images."""
        if sample.prompt.images:
            return False
        if not sample.drafter_cached:
            return bool(sample.sequence.max() < self._vocab)
        lacking = sample.length - sample.drafter_cached
        return max(sample.tokens[-lacking:]) < self._vocab

    def _prefill(self, samples: Sequence[SampleState], table: np.ndarray) -> None:
        """Caches all but the last token of the samples that are far ahead."""
        joining: list[SampleState] = []
        tokens = 0
        for sample in samples:
            lacking = sample.length - sample.drafter_cached
            if lacking <= min(_MOST_ROWS, len(sample.tokens)):
                continue
            if joining and tokens + lacking > self._prefill_tokens:
                self._run_joining(joining, table)
                joining = []
                tokens = 0
            shadow = replace(
                sample, tokens=sample.tokens[:-1], length=sample.length - 1, cached=sample.drafter_cached
            )
            joining.append(shadow)
            tokens += lacking
            sample.drafter_cached = shadow.length
        if joining:
            self._run_joining(joining, table)

    def _run_joining(self, shadows: list[SampleState], table: np.ndarray) -> None:
        self._runner.launch(ScheduledBatch(shadows, prefill=False, joining=len(shadows)), table)

    def _draw_next(
        self, samples: Sequence[SampleState], drafts: Sequence[list[int]], table: np.ndarray
    ) -> list[int]:
        """One more draft of each. The tokens that the cache lacks go through the model as a round's drafts do."""
        shadows = []
        following = []
        for sample, own in zip(samples, drafts, strict=True):
            length = sample.length + len(own)
            lacking = length - sample.drafter_cached
            first, *rest = [*sample.tokens[-lacking:], *own][-lacking:]
            shadows.append(_shadow_ending_in(sample, first, sample.drafter_cached + 1))
            following.append(rest)
            sample.drafter_cached = length
        batch = ScheduledBatch(shadows, prefill=False, drafts=following)
        draws = self._runner.collect(batch, self._runner.launch(batch, table))
        last_rows = np.cumsum([1 + len(rest) for rest in following]) - 1
        return [int(draws[row][0]) for row in last_rows]


def _shadow_ending_in(sample: SampleState, token: int, length: int) -> SampleState:
    """All that a decode step reads of a sample of that `length`: its last token, and its place."""
    drawn_before = sample.step + length - sample.length - 1
    return replace(
        sample, tokens=[token], length=length, request=replace(sample.request, sampled=drawn_before)
    )
