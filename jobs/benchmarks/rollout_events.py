"""Generation, simulated sample by sample: the independent answer to the planner's fluid model.

It shares with the planner the time of one decode step or prefill, and with the runtime its rules for the queue and
for partial rollouts. Lengths are drawn at random, and each replica keeps a paged cache as the engines do: samples
start in their order while there is room, and the youngest is preempted when there is none.
"""

import heapq
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from statistics import NormalDist

import numpy as np

from planner.dataflow.graph import CallWorkload
from planner.engines.rollouts import QueueSizes

STRIDE = 64  # the most decode steps that are priced as one


def draw_lengths(work: CallWorkload, groups: int, rng: np.random.Generator) -> np.ndarray:
    """[groups, samples], from the workload's quantiles and correlation."""
    shares, tokens = zip(*work.quantiles, strict=True)
    knots, logs = np.array([NormalDist().inv_cdf(share) for share in shares]), np.log(tokens)
    slopes = np.diff(logs) / np.diff(knots)
    knots = np.r_[knots[0] - 9, knots, knots[-1] + 9]
    logs = np.r_[logs[0] - 9 * slopes[0], logs, logs[-1] + 9 * slopes[-1]]
    scores = work.correlation**0.5 * rng.standard_normal((groups, 1))
    scores = scores + (1 - work.correlation) ** 0.5 * rng.standard_normal((groups, work.group_size))
    return np.clip(np.exp(np.interp(scores, knots, logs)).round(), 1, work.max_response_tokens).astype(int)


@dataclass(eq=False)
class Sample:
    row: int
    drawn: int
    goal: int
    ended: float | None = None  # seconds


@dataclass
class Prices:
    prompt: int
    cache_tokens: int
    step: Callable[[int, int], float]  # by batch and mean context
    prefill: Callable[[int], float]  # by length

    def __post_init__(self) -> None:
        self.step, self.prefill = cache(self.step), cache(self.prefill)


@dataclass
class Replica:
    prices: Prices
    waiting: deque[Sample] = field(default_factory=deque)
    running: list[Sample] = field(default_factory=list)
    now: float = 0.0

    def advance(self) -> int:
        """Runs until a sample ends, or for a stride. Gives how many ended."""
        prices, rows = self.prices, {sample.row for sample in self.running}
        used = sum(sample.drawn for sample in self.running) + len(rows) * prices.prompt
        while self.waiting:
            new = self.waiting[0].drawn + prices.prompt * (self.waiting[0].row not in rows)
            if self.running and used + new + 4 * STRIDE * (len(self.running) + 1) > prices.cache_tokens:
                break
            self.now += prices.prefill(new) if new else 0.0
            self.running.append(self.waiting.popleft())
            rows.add(self.running[-1].row)
            used += new
        steps = min(STRIDE, *(sample.goal - sample.drawn for sample in self.running))
        while len(self.running) > 1 and used + steps * len(self.running) > prices.cache_tokens:
            self.waiting.appendleft(self.running.pop())
            used -= self.waiting[0].drawn
        context = prices.prompt + sum(sample.drawn for sample in self.running) / len(self.running) + steps / 2
        self.now += steps * prices.step(len(self.running), round(context / 32) * 32)
        for sample in self.running:
            sample.drawn += steps
            if sample.drawn == sample.goal:
                sample.ended = self.now
        before, self.running = len(self.running), [sample for sample in self.running if sample.ended is None]
        return before - len(self.running)


def run_round(
    samples: Sequence[Sample],
    prices: Prices,
    replicas: int,
    queue: QueueSizes | None,
    start: float = 0.0,
    leave: int = 0,
) -> float:
    """Gives when all but `leave` samples have ended. Without a `queue`, whole groups are dealt out in turn."""
    by_row: dict[int, list[Sample]] = {}
    for sample in samples:
        by_row.setdefault(sample.row, []).append(sample)
    size = queue.piece if queue else len(samples)
    pieces = deque(group[at : at + size] for group in by_row.values() for at in range(0, len(group), size))
    engines, dealt = [Replica(prices, now=start) for _ in range(replicas)], 0
    while pieces and (queue is None or dealt < queue.first * replicas):
        dealt += len(pieces[0])
        min(engines, key=lambda engine: len(engine.waiting)).waiting.extend(pieces.popleft())
    clocks, unfinished = [(start, number) for number in range(replicas)], len(samples)
    while clocks and unfinished > leave:
        engine = engines[number := heapq.heappop(clocks)[1]]
        while queue and pieces and len(engine.waiting) + len(engine.running) < queue.refill:
            engine.waiting.extend(pieces.popleft())
        if engine.waiting or engine.running:
            unfinished -= engine.advance()
            heapq.heappush(clocks, (engine.now, number))
    return max(engine.now for engine in engines)
