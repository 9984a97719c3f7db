"""Scores samples in parallel calls, finds the samples at fault, and stops a run whose reward is broken."""

import random
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from statistics import fmean
from typing import Any

import numpy as np

from ..errors import JobError, RunError
from .conventions import RewardInput
from .replies import ScoreFailure, ScoreReply
from .scores import RewardSample, Scores

TIMEOUT_SECONDS = 120.0
MAX_FAILURE_RATE = 0.25

ScoreAttempt = Callable[
    [list[RewardInput], bool], ScoreReply | ScoreFailure
]  # (samples, whether this is their first try)

_PARTS = 8  # a failed call is tried again in this many; each round may cost a timeout
_HOPELESS = 16  # calls that fail for good, before any succeeds, to conclude that all will
_ENOUGH_ROWS = 4  # fewer say little, since one bad row fails its whole group
_HISTORY = 256


class FailureHistory:
    """Judges whether so many samples fail that the run must stop."""

    def __init__(self, max_rate: float) -> None:
        self.max_rate = max_rate
        self.recent: deque[bool] = deque(maxlen=_HISTORY)  # whether each recent sample failed

    def too_many(self, failures: int, count: int, rows: int) -> bool:
        overall = failures + sum(self.recent) > self.max_rate * (count + len(self.recent))
        return failures > self.max_rate * count and (rows >= _ENOUGH_ROWS or overall)


class RetryingScorer:
    """The failure policy of one reward."""

    def __init__(self, name: str, timeout: float, chunk_size: int | None, max_failure_rate: float) -> None:
        if not timeout > 0:
            raise JobError(f"Reward {name}: timeout is {timeout}; give a positive number of seconds.")
        if chunk_size is not None and chunk_size < 1:
            raise JobError(f"Reward {name}: chunk_size is {chunk_size}; it must be at least 1.")
        if not 0 <= max_failure_rate <= 1:
            raise JobError(
                f"Reward {name}: max_failure_rate is {max_failure_rate}; give a share from 0 to 1."
            )
        self._name, self._max_rate = name, max_failure_rate
        self._history = FailureHistory(max_failure_rate)

    def score(
        self, samples: Sequence[RewardSample], attempt: ScoreAttempt, chunk_size: int | None, threads: int
    ) -> Scores:
        tally = _Tally(samples)
        calls = [RewardInput.of(sample) for sample in samples]
        pending, first = _cut(range(len(samples)), chunk_size or len(samples) or 1), True
        pool = ThreadPoolExecutor(threads, thread_name_prefix="reward")
        try:
            while pending:
                random.Random(0).shuffle(pending)  # so that the first results speak for all rows
                futures = {pool.submit(attempt, [calls[i] for i in part], first): part for part in pending}
                suspects = []
                for future in as_completed(futures):
                    part, result = futures[future], future.result()
                    if isinstance(result, ScoreFailure) and result.divisible and len(part) > 1:
                        suspects.append(part)
                    else:
                        tally.record(part, result)
                        self._check(tally)
                # When no part works either, single samples tell soonest whether any can.
                narrow = first or tally.succeeded > 0
                pending = []
                for part in suspects:
                    size = -(-len(part) // _PARTS) if narrow else 1
                    pending += _cut(part, size)
                first = False
        except RunError as error:
            raise RunError(f"Reward {self._name} {error}") from None
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        self._history.recent.extend(tally.failed.tolist())
        metrics = sorted(tally.metrics.items())
        return Scores(tally.values, tally.failed, {name: fmean(each) for name, each in metrics}, tally.extras)

    def _check(self, tally: "_Tally") -> None:
        failures, count = len(tally.reasons), len(tally.samples)
        if tally.calls >= _HOPELESS and not tally.succeeded and self._max_rate < 1:
            how_many = f"all of the first {failures} samples"
        elif self._history.too_many(failures, count, tally.rows):
            how_many = f"at least {failures} of {count} samples"
        else:
            return
        index = min(tally.reasons)
        sample = tally.samples[index]
        raise RunError(
            f"failed on {how_many}, more than its max_failure_rate of {self._max_rate:g}.\n"
            f"For row {sample.example.row} ({sample.example.where}) "
            f"and the response {sample.response!r:.200}:\n"
            f"{tally.reasons[index]}"
        )


class _Tally:
    """The results so far of one call to `score`."""

    def __init__(self, samples: Sequence[RewardSample]) -> None:
        self.samples = samples
        self.rows = len({sample.example.row for sample in samples})
        self.values = np.full(len(samples), np.nan)
        self.failed = np.zeros(len(samples), dtype=np.bool_)
        self.succeeded = self.calls = 0
        self.extras: list[dict[str, Any]] = [{} for _ in samples]
        self.reasons: dict[int, str] = {}
        self.metrics: defaultdict[str, list[float]] = defaultdict(list)

    def record(self, part: range, result: ScoreReply | ScoreFailure) -> None:
        self.calls += 1
        reply = result if isinstance(result, ScoreReply) else ScoreReply([result] * len(part))
        for index, score in zip(part, reply.scores, strict=True):
            if isinstance(score, ScoreFailure):
                self.failed[index], self.reasons[index] = True, score.reason
            else:
                self.values[index] = np.nan if score is None else score
                self.succeeded += 1
        for place, name, extra in reply.extras:
            self.extras[part[place]][name] = extra
        by_name = defaultdict(list)
        for name, value in reply.metrics:
            by_name[name].append(value)
        for name, values in by_name.items():  # a call counts once for each of its samples
            self.metrics[name] += [fmean(values)] * len(part)


def _cut(indices: range, size: int) -> list[range]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]
