"""Scores samples in parallel calls, and finds the samples at fault when a call fails."""

import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from numbers import Real
from statistics import fmean
from typing import Any

import numpy as np

from ..errors import JobError, RunError, StepError
from ..util.redaction import redact
from .conventions import RewardInput
from .replies import ScoreFailure, ScoreReply
from .scores import RewardSample, Scores

TIMEOUT_SECONDS = 120.0
MAX_FAILURE_RATE = 0.25

# It takes samples, and whether this is their first try.
ScoreAttempt = Callable[[list[RewardInput], bool], ScoreReply | ScoreFailure]

_PARTS = 8  # a failed call is tried again in this many; each round may cost a timeout
_LEAST_HOPELESS_CALLS = 16
_HOPELESS_CHANCE = 1e-9


class RetryingScorer:
    """Calls one reward. Whether too many samples fail is judged for a whole step, in `driver/failures.py`.

    It gives up sooner only when its first calls of a step all fail. On a chunk of a step, whose samples may be alike,
    that must be through an outage, or have taken longer than the timeout.
    """

    def __init__(self, name: str, timeout: float, chunk_size: int | None, max_failure_rate: float) -> None:
        if not timeout > 0:
            raise JobError(f"Reward {name}: timeout is {timeout}; give a positive number of seconds.")
        if chunk_size is not None and chunk_size < 1:
            raise JobError(f"Reward {name}: chunk_size is {chunk_size}; it must be at least 1.")
        if not 0 <= max_failure_rate <= 1:
            raise JobError(
                f"Reward {name}: max_failure_rate is {max_failure_rate}; give a share from 0 to 1."
            )
        self._name = name
        self._timeout = timeout
        self._max_rate = max_failure_rate
        self._hopeless_calls = _hopeless_calls(max_failure_rate)
        self._working_step: int | None = None  # the last in which it scored a sample

    def score(
        self,
        samples: Sequence[RewardSample],
        attempt: ScoreAttempt,
        chunk_size: int | None,
        threads: int,
        whole_step: bool = True,
        step: int = 0,
    ) -> Scores:
        has_worked = not whole_step and self._working_step == step
        tally = _Tally(samples)
        calls = [RewardInput.of(sample) for sample in samples]
        pending = _cut(range(len(samples)), chunk_size or len(samples) or 1)
        first = True
        pool = ThreadPoolExecutor(threads, thread_name_prefix="reward")
        try:
            while pending:
                random.Random(0).shuffle(pending)  # so that the first results speak for all rows
                futures = {pool.submit(attempt, [calls[i] for i in part], first): part for part in pending}
                suspects = []
                for future in as_completed(futures):
                    part = futures[future]
                    result = future.result()
                    if isinstance(result, ScoreFailure) and result.divisible and len(part) > 1:
                        suspects.append(part)
                    else:
                        tally.record(part, result)
                        if not has_worked:
                            self._stop_if_hopeless(tally, threads, whole_step)
                # When no part works either, single samples tell soonest whether any can.
                narrow = first or tally.succeeded > 0
                pending = []
                for part in suspects:
                    size = -(-len(part) // _PARTS) if narrow else 1
                    pending += _cut(part, size)
                first = False
        except RunError as error:
            raise StepError(f"Reward {self._name} {error}") from None
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if tally.succeeded:
            self._working_step = step
        return tally.scores()

    def _stop_if_hopeless(self, tally: "_Tally", threads: int, whole_step: bool) -> None:
        # Failures are often quick, so the calls that are still running may be those that succeed.
        if tally.succeeded or tally.calls < self._hopeless_calls + threads - 1:
            return
        failed = {index: failure for index, failure in enumerate(tally.failures) if failure}
        slow = time.monotonic() - tally.started > self._timeout
        if not (whole_step or slow or all(failure.outage for failure in failed.values())):
            return
        sample = tally.samples[min(failed)]
        raise RunError(
            f"failed on all of the first {len(failed)} samples, more than its max_failure_rate of "
            f"{self._max_rate:g}.\nFor row {sample.example.row} ({sample.example.where}) "
            f"and the response {sample.response!r:.200}:\n{failed[min(failed)].reason}"
        )


def _hopeless_calls(max_rate: float) -> float:
    """So many calls of a reward that keeps within its rate practically never fail in a row."""
    if max_rate >= 1:
        return math.inf
    needed = math.log(_HOPELESS_CHANCE) / math.log(max_rate) if max_rate else 0
    return max(_LEAST_HOPELESS_CALLS, needed)


class _Tally:
    """The results so far of one call to `score`."""

    def __init__(self, samples: Sequence[RewardSample]) -> None:
        self.samples = samples
        self.values = np.full(len(samples), np.nan)
        self.failures: list[ScoreFailure | None] = [None] * len(samples)
        self.succeeded = 0
        self.calls = 0
        self.started = time.monotonic()
        self._extras: list[dict[str, Any]] = [{} for _ in samples]
        self._metrics: defaultdict[str, list[float]] = defaultdict(list)

    def record(self, part: range, result: ScoreReply | ScoreFailure) -> None:
        self.calls += 1
        reply = result if isinstance(result, ScoreReply) else ScoreReply([result] * len(part))
        for index, score in zip(part, reply.scores, strict=True):
            if isinstance(score, ScoreFailure):
                self.failures[index] = replace(score, reason=redact(score.reason))
            else:
                self.values[index] = np.nan if score is None else score
                self.succeeded += 1
        by_sample = defaultdict(list)
        for place, name, extra in reply.extras:
            self._extras[part[place]][name] = redact(extra) if isinstance(extra, str) else extra
            if isinstance(extra, Real):
                by_sample[name].append(float(extra))
        by_call = defaultdict(list)
        for name, value in reply.metrics:
            by_call[name].append(value)
        for name, values in by_call.items():  # a number of the whole call counts once for each of its samples
            self._metrics[name] += by_sample.get(name) or [fmean(values)] * len(part)

    def scores(self) -> Scores:
        names = sorted(self._metrics)
        return Scores(
            values=self.values,
            failures=self.failures,
            metrics={name: fmean(self._metrics[name]) for name in names},
            metric_counts={name: len(self._metrics[name]) for name in names},
            extras=self._extras,
        )


def _cut(indices: range, size: int) -> list[range]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]
