"""Speculative decoding on the built-in engine: when to draft, and what that has brought. Loads no torch.

A draft is one more row of a decode step, with its sample's blocks and the next position. It stands if it is the token
that the row before it draws. So drafts change how many tokens a pass gives, and never which.

Every rank of a replica must come to the same drafts, so none depends on a clock.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import Protocol

import numpy as np

from planner.engines.drafting import DraftSchedule, DraftTally, draft_length

from .samples import SampleState
from .scheduler import BatchScheduler, ScheduledBatch
from .suffixes import SuffixIndex

# Of so many rounds that could have drafts, one has none, which tells what drafts cost.
ROUNDS_PER_PROBE = 32


class TokenDrafter(Protocol):
    def draft_tokens(
        self, samples: Sequence[SampleState], counts: Sequence[int], table: np.ndarray
    ) -> list[list[int]]:
        """For each running sample, up to that many of its next tokens. `table` has the blocks for them."""

    def close(self) -> None:
        """Frees its memory."""


class SuffixDrafter:
    """Drafts what followed a sample's last tokens in its prompt, in itself, and in the others of its request."""

    def draft_tokens(
        self, samples: Sequence[SampleState], counts: Sequence[int], table: np.ndarray
    ) -> list[list[int]]:
        drafts = []
        for sample, count in zip(samples, counts, strict=True):
            prompt = sample.prompt
            if prompt.suffixes is None:
                prompt.suffixes = SuffixIndex(prompt.tokens, prompt.responses)
            guesses = prompt.suffixes.guess_tokens(sample.number, count)
            # An image's ids are negative, and are never drawn.
            drafts.append(list(takewhile(lambda token: token >= 0, guesses)) if prompt.images else guesses)
        return drafts

    def close(self) -> None:
        """An index goes with its prompt."""


class Speculation:
    """Adds drafts to an engine's decode steps, as the schedule has them for the number of running samples."""

    def __init__(self, drafter: TokenDrafter, schedule: DraftSchedule, tally: DraftTally) -> None:
        self.drafter = drafter
        self._schedule = schedule
        self._tally = tally
        self._passes = 0

    def add_drafts(self, batch: ScheduledBatch, scheduler: BatchScheduler) -> ScheduledBatch:
        length = draft_length(self._schedule, scheduler.running_count)
        if not length or not batch.only_decodes:
            return batch
        self._passes += 1
        # A round is one pass of each lane.
        if self._passes // len(scheduler.lanes) % ROUNDS_PER_PROBE == ROUNDS_PER_PROBE - 1:
            return batch
        counts = [scheduler.make_room_for_drafts(sample, length) for sample in batch.samples]
        drafts = self.drafter.draft_tokens(batch.samples, counts, scheduler.allocator.table)
        # The planner expects drafts for every sample, so to find none counts as a wrong one.
        self._tally.tried += sum(count > 0 and not own for count, own in zip(counts, drafts, strict=True))
        return batch._replace(drafts=drafts)

    def count_verdicts(self, batch: ScheduledBatch) -> None:
        """Call it once the pass's samples have their new tokens."""
        for sample in batch.samples:
            self._tally.accepted += sum(sample.verdicts)
            self._tally.tried += len(sample.verdicts)

    def count_pass(self, batch: ScheduledBatch, scheduler: BatchScheduler, seconds: float) -> None:
        """`seconds` are those of one lane. The tally has a round of all lanes, as the schedule does."""
        if batch.drafts and not any(batch.drafts):
            # It has looked for drafts in vain, and so is of neither kind.
            return
        lanes = max(1, sum(map(bool, scheduler.lanes)))
        self._tally.add_pass(
            rows=lanes * len(batch.samples),
            drafts=lanes * (batch.row_count - len(batch.samples)),
            context_tokens=lanes * sum(sample.length for sample in batch.samples),
            seconds=lanes * seconds,
        )
