"""Continuous batching: which samples each forward pass takes. Loads no torch, and needs no clock.

So every rank of a replica runs a scheduler of its own, and they all decide alike.
"""

from collections import deque
from collections.abc import Sequence
from itertools import chain, takewhile
from math import ceil
from typing import Any, NamedTuple

from planner.engines.paging import BLOCK_TOKENS, LOOKAHEAD_TOKENS, blocks_for

from .blocks import BlockAllocator
from .protocol import SampledToken
from .samples import SampleState

_WORTH_A_PREFILL = 4  # part of a group starts alone only if it adds one sample to this many running ones


class ScheduledBatch(NamedTuple):
    """A forward pass that gives each of its samples a token. A prefill runs all their tokens so far.

    With a prefix cache there is no such prefill. The last `joining` samples run the tokens that it lacks, and the
    others decode in the same pass.
    """

    samples: list[SampleState]
    prefill: bool
    joining: int = 0


class BatchScheduler:
    """Samples start in the order that they came, while the cache has room for them to grow a little.

    When it runs out, the youngest is preempted: it gives up its blocks, and resumes later with a prefill.

    A lane is the running samples that cross the pipeline as one batch. There is one for each stage, so that all
    stages work at once. `schedule` and `finish` take turns on each lane.

    After a small pass that starts samples, a lane decodes for `steps_between_joins` before it starts more. So the
    turns of episodes, which come one by one, share such passes.
    """

    def __init__(
        self, allocator: BlockAllocator, lanes: int, prefill_tokens: int, steps_between_joins: int = 0
    ) -> None:
        self.allocator, self.prefill_tokens = allocator, prefill_tokens
        self._steps_between_joins = steps_between_joins
        self._steps_until_join = [0] * lanes
        self.lanes: list[list[SampleState]] = [[] for _ in range(lanes)]  # each with its youngest last
        self.waiting: deque[SampleState] = deque()
        self.preemptions = 0
        self._lookahead = LOOKAHEAD_TOKENS  # rises with preemptions, and falls as samples stop
        self._full = False  # nothing more can start until something changes

    @property
    def busy(self) -> bool:
        return bool(self.waiting) or any(self.lanes)

    def add(self, samples: Sequence[SampleState]) -> None:
        if samples and samples[0].request.sampled:  # an episode goes on before others can take its blocks
            self.waiting.extendleft(samples)
        else:
            self.waiting += samples
        self._full = False

    def cancel(self, id: int) -> None:
        self.waiting = deque(sample for sample in self.waiting if sample.id != id)
        self._full = False
        for sample in chain(*self.lanes):
            if sample.id == id:
                sample.limit = 0  # a pass may be under way, so it leaves at its lane's next turn

    def schedule(self, number: int) -> ScheduledBatch | None:
        lane = self.lanes[number]
        self._remove(lane, [sample for sample in lane if not sample.limit])
        if self.allocator.reuses:
            self._grow(lane)
        if lane and self._steps_until_join[number]:
            self._steps_until_join[number] -= 1
        elif self.waiting and not self._full:
            started = self._start(lane)
            self._steps_until_join[number] = self._steps_after_starting(started)
            if started and self.allocator.reuses:
                return ScheduledBatch(list(lane), prefill=False, joining=len(started))
            if started:
                return ScheduledBatch(started, prefill=True)
            self._full = True
        self._grow(lane)
        return ScheduledBatch(list(lane), prefill=False) if lane else None

    def finish(self, number: int, done: ScheduledBatch, draws: Sequence[Sequence[Any]]) -> list[SampledToken]:
        """Takes what the sampler gave for a lane's pass."""
        tokens = [sample.accept(*values) for sample, values in zip(done.samples, draws, strict=True)]
        ended = [sample for sample, token in zip(done.samples, tokens, strict=True) if token.finish]
        self._remove(self.lanes[number], ended)
        for sample in ended:
            if len(sample.tokens) < sample.limit:  # it stopped by itself, so the others may too
                self._lookahead = max(LOOKAHEAD_TOKENS, self._lookahead * 7 // 8)
        return tokens

    def _steps_after_starting(self, started: list[SampleState]) -> int:
        """None after a pass that was nearly full, since waiting could not make the next one any fuller."""
        tokens = sum(sample.length - sample.cached for sample in started)
        if started and 2 * tokens < self.prefill_tokens:
            return self._steps_between_joins
        return 0

    def _remove(self, lane: list[SampleState], samples: list[SampleState]) -> None:
        for sample in samples:
            lane.remove(sample)
            self.allocator.release(sample)
            self._full = False

    def _grow(self, lane: list[SampleState]) -> None:
        """Finds a slot for each sample's newest token."""
        allocator, before = self.allocator, len(lane)
        for sample in [sample for sample in lane if sample.length > len(sample.blocks) * BLOCK_TOKENS]:
            while sample.blocks and not allocator.free_blocks:
                self.waiting.appendleft(lane[-1])
                self._remove(lane, lane[-1:])
            if sample.blocks:
                allocator.grow(sample)
        if len(lane) < before:
            self.preemptions += before - len(lane)
            self._lookahead = min(2 * self._lookahead, allocator.table.shape[1] * BLOCK_TOKENS)

    def _start(self, lane: list[SampleState]) -> list[SampleState]:
        """Moves waiting samples into a lane. Those of one prompt go together, as each part costs a prefill."""
        allocator, running = self.allocator, [sample for each in self.lanes for sample in each]
        spare = allocator.free_blocks - sum(self._wanted(sample) - len(sample.blocks) for sample in running)
        # This lane leaves an equal part to each that has no more samples than it.
        parts = sum(len(other) <= len(lane) for other in self.lanes)
        seats = ceil(min(allocator.free_seats, len(self.waiting)) / parts)
        left_for_others, budget = spare - ceil(spare / parts), self.prefill_tokens
        started: list[SampleState] = []
        while self.waiting and len(started) < seats and (not started or spare > left_for_others):
            prompt = self.waiting[0].prompt
            group = list(takewhile(lambda sample: sample.prompt is prompt, self.waiting))  # noqa: B023
            shared = len(prompt.tokens) // BLOCK_TOKENS
            blocks, count = 0 if prompt.holders else shared, 0
            tokens = len(prompt.tokens) - allocator.cached_tokens(group[0])
            for sample in group[: min(seats, allocator.free_seats)]:
                own = self._wanted(sample) - shared
                if blocks + own > spare or (count and sample.tokens and tokens + len(sample.tokens) > budget):
                    break
                blocks, tokens, count = blocks + own, tokens + len(sample.tokens), count + 1
            worthwhile = count == len(group) or count * _WORTH_A_PREFILL >= len(lane)
            if not count or not worthwhile or (started and tokens > budget):
                break
            for sample in group[:count]:
                allocator.place(self.waiting.popleft())
                lane.append(sample)
                started.append(sample)
            spare, budget = spare - blocks, budget - tokens
        return started

    def _wanted(self, sample: SampleState) -> int:
        """The blocks that it will hold when it has grown by the lookahead, or as far as it is sure to."""
        sure = sample.sampling.min_new_tokens if sample.sampling.stop_ids else sample.limit
        drawn = len(sample.tokens)
        new = max(drawn, min(sample.limit - 1, max(sure, drawn + self._lookahead)))
        return blocks_for(sample.length - drawn + new)
