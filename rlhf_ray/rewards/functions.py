"""A Python function as a reward."""

import os
import pickle
import weakref
from collections.abc import Callable, Mapping, Sequence
from queue import LifoQueue
from typing import Any

import cloudpickle

from ..errors import JobError
from ..util.capped_output import CappedOutput
from ..util.code_digests import code_digests
from .conventions import RewardInput
from .process import RewardProcess
from .replies import ScoreFailure, ScoreReply
from .scores import RewardSample, Scores
from .scoring import MAX_FAILURE_RATE, TIMEOUT_SECONDS, RetryingScorer

_MAX_DEFAULT_PROCESSES = 8
_ASYNC_CHUNK = 32  # samples that one process awaits together
_ASYNC_GRACE_SECONDS = 1.0  # lets an async function's own timeout name the sample before we kill it


class FunctionReward:
    """Runs a function in TRL's, verl's or OpenRLHF's convention in processes of its own.

    `target` is "path/file.py:name", "package.module:name" or a callable; `columns` are the data's other
    columns; `max_steps` is for TRL's `trainer_state`. docs/rewards.md describes the other options.
    """

    def __init__(
        self,
        target: str | Callable[..., Any],
        columns: Sequence[str],
        *,
        name: str | None = None,
        timeout: float = TIMEOUT_SECONDS,
        chunk_size: int | None = None,
        processes: int | None = None,
        max_failure_rate: float = MAX_FAILURE_RATE,
        kwargs: Mapping[str, Any] | None = None,
        max_steps: int | None = None,
        interactive: bool = False,
    ) -> None:
        self.name = name or _default_name(target)
        self.chunked = chunk_size is not None
        if processes is not None and processes < 1:
            raise JobError(f"Reward {self.name}: processes is {processes}; it must be at least 1.")
        self._scorer = RetryingScorer(self.name, timeout, chunk_size, max_failure_rate)
        self._target, self._settings = target, (tuple(columns), dict(kwargs or {}), timeout, max_steps)
        self._timeout, self._chunk_size, self._wanted = timeout, chunk_size, 1 if interactive else processes
        self._interactive = interactive
        self._processes: list[RewardProcess] = []
        self._output: CappedOutput | None = None
        self._grace_seconds = 0.0
        self._code = self._read_code()

    def start(self) -> None:
        if self._processes:
            return
        weakref.finalize(self, _close_all, self._processes)
        if not self._interactive:
            self._output = CappedOutput(f"The processes of the reward {self.name}")
        try:
            setup = self._setup()
            ((per_sample, is_async),) = self._add_processes(setup, 1)
            if per_sample:
                self.chunked = True
                self._chunk_size = self._chunk_size or (_ASYNC_CHUNK if is_async else 1)
                self._grace_seconds = _ASYNC_GRACE_SECONDS if is_async else 0.0
            default = min(_cores(), _MAX_DEFAULT_PROCESSES) if self.chunked else 1
            self._add_processes(setup, (self._wanted or default) - 1)
        except BaseException as error:
            self.close()
            if isinstance(error, JobError):
                raise JobError(f"Reward {self.name}: {error}") from None
            raise

    def score(self, samples: Sequence[RewardSample], step: int, whole_step: bool = True) -> Scores:
        self.start()
        idle: LifoQueue[RewardProcess] = LifoQueue()
        for process in self._processes:
            idle.put(process)

        def attempt(calls: list[RewardInput], _first: bool) -> ScoreReply | ScoreFailure:
            process = idle.get()  # never waits: there are as many threads as processes
            try:
                return process.call(calls, step, self._timeout + self._grace_seconds)
            finally:
                idle.put(process)

        try:
            return self._scorer.score(
                samples, attempt, self._chunk_size, len(self._processes), whole_step, step
            )
        except BaseException:
            self.close()  # other calls may still be running
            raise

    def close(self) -> None:
        _close_all(self._processes)
        output, self._output = self._output, None
        if output:
            output.close()

    def _add_processes(self, setup: bytes, count: int) -> list[tuple[bool, bool]]:
        output = self._output.file.fileno() if self._output else None
        added = [RewardProcess(setup, output, self._is_edited) for _ in range(count)]
        self._processes += added
        for process in added:
            process.launch()
        return [process.loaded() for process in added]

    def _read_code(self) -> dict[str, str]:
        return code_digests(self._target) if isinstance(self._target, str) else {}

    def _is_edited(self) -> bool:
        return self._read_code() != self._code

    def _setup(self) -> bytes:
        try:
            return cloudpickle.dumps((self._interactive, self._target, *self._settings))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise JobError(
                f"it cannot be sent to another process ({error}). Put it in a file and give FILE.py:name."
            ) from None


def _close_all(processes: list[RewardProcess]) -> None:
    closing, processes[:] = list(processes), []
    for process in closing:
        process.close()


def _default_name(target: Any) -> str:
    if isinstance(target, str):
        return target.rpartition(":")[2]
    function = getattr(target, "func", target)  # functools.partial
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
