"""Continuous batching: which samples each forward pass takes. Loads no torch.

Invariants:

- It needs no clock. So every rank of a replica runs a scheduler of its own, and they all decide alike.
- Samples start in the order that they came, while the cache has room for them to grow a little.
- When the cache runs out, the youngest is preempted: it gives up its blocks, and resumes later with a prefill.
"""

from collections import deque
from collections.abc import Sequence
from itertools import chain
from math import ceil
from typing import Any, NamedTuple

from planner.engines.paging import BLOCK_TOKENS, LOOKAHEAD_TOKENS, blocks_for

from .blocks import BlockAllocator
from .protocol import SampledToken
from .samples import SampleState

# Part of a group starts alone only if it adds one sample to this many running ones.
_WORTH_A_PREFILL = 4


class ScheduledBatch(NamedTuple):
    """A forward pass that gives each of its samples a token. A prefill runs all their tokens so far.

    With an allocator that reuses blocks there is no such prefill. The last `joining` samples run the tokens that the
    cache lacks, and the others decode in the same pass.

    In a pass that only decodes, each sample may have `drafts`, whose rows follow its own.
    """

    samples: list[SampleState]
    prefill: bool
    joining: int = 0
    drafts: Sequence[Sequence[int]] = ()

    @property
    def only_decodes(self) -> bool:
        return not self.prefill and not self.joining

    @property
    def row_count(self) -> int:
        """Of the pass's draws."""
        return len(self.samples) + sum(map(len, self.drafts))


class _Admission(NamedTuple):
    """The first so many samples of a group, and what it takes to start them."""

    samples: int
    blocks: int
    tokens: int  # that go through the model


class BatchScheduler:
    """Deals waiting samples into lanes, and lanes into passes.

    A lane is the running samples that cross the pipeline as one batch. There is one for each stage, so that all
    stages work at once. `schedule_pass` and `finish_pass` take turns on each lane.

    After a small pass that starts samples, a lane decodes for `steps_between_joins` before it starts more. So the
    turns of episodes, which come one by one, share such passes.
    """

    def __init__(
        self, allocator: BlockAllocator, lanes: int, prefill_tokens: int, steps_between_joins: int = 0
    ) -> None:
        self.allocator = allocator
        self.prefill_tokens = prefill_tokens
        # Each has its youngest sample last.
        self.lanes: list[list[SampleState]] = [[] for _ in range(lanes)]
        self.waiting: deque[SampleState] = deque()
        self.preemptions = 0
        self._steps_between_joins = steps_between_joins
        self._steps_until_join = [0] * lanes
        # It rises with preemptions, and falls as samples stop.
        self._lookahead_tokens = LOOKAHEAD_TOKENS
        # Nothing more can start until something changes.
        self._is_full = False

    @property
    def busy(self) -> bool:
        return bool(self.waiting) or any(self.lanes)

    @property
    def running_count(self) -> int:
        return sum(map(len, self.lanes))

    def add_samples(self, samples: Sequence[SampleState]) -> None:
        if samples and samples[0].request.sampled:
            # An episode goes on before others can take its blocks.
            self.waiting.extendleft(samples)
        else:
            self.waiting += samples
        self._is_full = False

    def cancel_sample(self, id: int) -> None:
        self.waiting = deque(sample for sample in self.waiting if sample.id != id)
        self._is_full = False
        for sample in chain(*self.lanes):
            if sample.id == id:
                # A pass may be under way, so it leaves at its lane's next turn.
                sample.limit = 0

    def schedule_pass(self, lane_number: int) -> ScheduledBatch | None:
        """The next pass of a lane, or None if it has nothing to run."""
        lane = self.lanes[lane_number]
        cancelled = [sample for sample in lane if not sample.limit]
        self._remove_samples(lane, cancelled)
        if self.allocator.reuses:
            # Running samples decode even in a pass that starts others.
            self._grow_samples(lane)
        if lane and self._steps_until_join[lane_number]:
            self._steps_until_join[lane_number] -= 1
        elif self.waiting and not self._is_full:
            started = self._start_samples(lane)
            self._steps_until_join[lane_number] = self._steps_after_starting(started)
            if started and self.allocator.reuses:
                return ScheduledBatch(list(lane), prefill=False, joining=len(started))
            if started:
                return ScheduledBatch(started, prefill=True)
            self._is_full = True
        self._grow_samples(lane)
        return ScheduledBatch(list(lane), prefill=False) if lane else None

    def make_room_for_drafts(self, sample: SampleState, count: int) -> int:
        """Gives how many of that many drafts a running sample can have. They preempt no other sample."""
        count = min(count, sample.limit - len(sample.tokens) - 1)
        while sample.length + count > len(sample.blocks) * BLOCK_TOKENS and self.allocator.free_blocks:
            self.allocator.grow_sample(sample)
        return min(count, len(sample.blocks) * BLOCK_TOKENS - sample.length)

    def finish_pass(
        self, lane_number: int, batch: ScheduledBatch, draws: Sequence[Sequence[Any]]
    ) -> list[SampledToken]:
        """Takes what the sampler gave for a lane's pass, and releases the samples that it ends."""
        tokens = []
        ended = []
        row = 0
        for number, sample in enumerate(batch.samples):
            if batch.drafts:
                drafts = batch.drafts[number]
                tokens += sample.accept_round(draws[row : row + 1 + len(drafts)], drafts)
                row += 1 + len(drafts)
            else:
                tokens.append(sample.accept_draw(*draws[number]))
            if tokens[-1].finish:
                ended.append(sample)
        self._remove_samples(self.lanes[lane_number], ended)
        for sample in ended:
            if len(sample.tokens) < sample.limit:
                # It stopped by itself, so the others may too.
                self._lookahead_tokens = max(LOOKAHEAD_TOKENS, self._lookahead_tokens * 7 // 8)
        return tokens

    def _steps_after_starting(self, started: list[SampleState]) -> int:
        """It is 0 after a pass that was nearly full, since waiting could not make the next one any fuller."""
        tokens = sum(sample.length - sample.cached for sample in started)
        if started and 2 * tokens < self.prefill_tokens:
            return self._steps_between_joins
        return 0

    def _remove_samples(self, lane: list[SampleState], samples: list[SampleState]) -> None:
        for sample in samples:
            lane.remove(sample)
            self.allocator.release_sample(sample)
            self._is_full = False

    def _grow_samples(self, lane: list[SampleState]) -> None:
        """Finds a slot for each sample's newest token, and preempts as many as that takes."""
        allocator = self.allocator
        count_before = len(lane)
        growing = [sample for sample in lane if sample.length > len(sample.blocks) * BLOCK_TOKENS]
        for sample in growing:
            # A sample without blocks has itself been preempted.
            while sample.blocks and not allocator.free_blocks:
                youngest = lane[-1]
                self.waiting.appendleft(youngest)
                self._remove_samples(lane, [youngest])
            if sample.blocks:
                allocator.grow_sample(sample)
        if len(lane) < count_before:
            self.preemptions += count_before - len(lane)
            max_tokens = allocator.table.shape[1] * BLOCK_TOKENS
            self._lookahead_tokens = min(2 * self._lookahead_tokens, max_tokens)

    def _start_samples(self, lane: list[SampleState]) -> list[SampleState]:
        """Moves waiting samples into a lane. Those of one prompt go together, as each part costs a prefill."""
        allocator = self.allocator
        promised_blocks = sum(
            self._wanted_blocks(sample) - len(sample.blocks) for sample in chain(*self.lanes)
        )
        spare_blocks = allocator.free_blocks - promised_blocks
        # This lane leaves an equal part to each that has no more samples than it.
        parts = sum(len(other) <= len(lane) for other in self.lanes)
        seats = ceil(min(allocator.free_seats, len(self.waiting)) / parts)
        blocks_for_others = spare_blocks - ceil(spare_blocks / parts)
        spare_tokens = self.prefill_tokens

        started: list[SampleState] = []
        while self.waiting and len(started) < seats:
            if started and spare_blocks <= blocks_for_others:
                break
            group = self._next_group()
            admission = self._admit_group(group, min(seats, allocator.free_seats), spare_blocks, spare_tokens)
            is_worthwhile = admission.samples == len(group) or admission.samples * _WORTH_A_PREFILL >= len(
                lane
            )
            if not admission.samples or not is_worthwhile:
                break
            if started and admission.tokens > spare_tokens:
                break
            for _ in range(admission.samples):
                sample = self.waiting.popleft()
                allocator.place_sample(sample)
                lane.append(sample)
                started.append(sample)
            spare_blocks -= admission.blocks
            spare_tokens -= admission.tokens
        return started

    def _next_group(self) -> list[SampleState]:
        """The first waiting sample, and those right behind it that have its prompt."""
        prompt = self.waiting[0].prompt
        group = []
        for sample in self.waiting:
            if sample.prompt is not prompt:
                break
            group.append(sample)
        return group

    def _admit_group(
        self, group: list[SampleState], seats: int, spare_blocks: int, spare_tokens: int
    ) -> _Admission:
        """As many of a group as fit. Its first sample may exceed `spare_tokens`."""
        prompt = group[0].prompt
        shared_blocks = self.allocator.count_shared_blocks(prompt)
        count = 0
        blocks = shared_blocks - self.allocator.count_held_blocks(prompt)
        tokens = len(prompt.tokens) - self.allocator.count_cached_tokens(group[0])
        for sample in group[:seats]:
            own_blocks = self._wanted_blocks(sample) - shared_blocks
            if blocks + own_blocks > spare_blocks:
                break
            if count and sample.tokens and tokens + len(sample.tokens) > spare_tokens:
                break
            count += 1
            blocks += own_blocks
            tokens += len(sample.tokens)
        return _Admission(count, blocks, tokens)

    def _wanted_blocks(self, sample: SampleState) -> int:
        """The blocks that it will hold when it has grown by the lookahead, or as far as it is sure to."""
        drawn = len(sample.tokens)
        sure = sample.sampling.min_new_tokens if sample.sampling.stop_ids else sample.limit
        expected = max(sure, drawn + self._lookahead_tokens)
        # Its last token is never cached.
        cached = max(drawn, min(sample.limit - 1, expected))
        return blocks_for(sample.length - drawn + cached)
