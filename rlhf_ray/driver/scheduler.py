"""Follows the task graph from step to step. It decides when a task starts, and knows nothing of how.

All submissions come from one thread, so every worker sees a projection of one global order, and collectives over
overlapping devices cannot deadlock. That holds for the further rounds of a step's loop too.
"""

import enum
import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import networkx as nx

from planner.dataflow.graph import SELECT
from planner.dataflow.tasks import END, Task
from planner.engines.rollouts import UNLIMITED

from ..errors import JobError, StepError

_WATCH_SECONDS = 0.2


class TaskOutcome(enum.Enum):
    """What a task's wait may return, beside None."""

    ANOTHER_ROUND = enum.auto()  # the step's batch is not full, so its loop is to run again


WaitForTask = Callable[[], TaskOutcome | None]
DispatchTask = Callable[[int, Task], WaitForTask]


class _EndedTask(NamedTuple):
    name: str
    outcome: TaskOutcome | None
    failure: BaseException | None


class TaskScheduler:
    """Dispatches each task as soon as its predecessors have ended.

    `dispatch(step, task)` submits a task without blocking, and returns a function that waits for it.
    """

    def __init__(self, tasks: nx.MultiDiGraph, dispatch: DispatchTask, done: Mapping[str, int]) -> None:
        """`done` gives the last step that has ended, under END, and any calls that have run further."""
        self._tasks: dict[str, Task] = dict(tasks.nodes(data="task"))
        self._dispatch = dispatch
        self._needs: dict[str, list[tuple[str, int]]] = {}  # by task, each predecessor with its lag
        for name in tasks:
            self._needs[name] = [(source, lag) for source, _, lag in tasks.in_edges(name, data="lag")]
        same_step = nx.DiGraph((source, target) for source, target, lag in tasks.edges(data="lag") if not lag)
        self.done = dict.fromkeys(tasks, done[END])  # by task, the last step for which it has ended
        self.lead = dict.fromkeys(tasks, 0)  # steps by which a task must keep ahead of the end of a step
        for name, task in self._tasks.items():
            if task.call:
                self.done[name] = done.get(task.call.name, done[END])
                for needed in nx.ancestors(same_step, name) | {name}:
                    self.lead[needed] = max(self.lead[needed], task.call.staleness)
        for name, task in self._tasks.items():
            if task.kind == "reallocate" and task.target:
                self.done[name] = min(self.done.get(reader, done[END]) for reader in task.target.calls)
        self._loop = [name for name, task in self._tasks.items() if task.repeats]
        self._in_further_round = False
        self._running: dict[str, threading.Thread] = {}
        self._ended_tasks: queue.SimpleQueue[_EndedTask] = queue.SimpleQueue()
        self._failure: BaseException | None = None
        self._failed: set[str] = set()
        self._abandoned = False

    @property
    def ended(self) -> int:
        return self.done[END]

    def advance(self, last: int, watch: Callable[[], None] = lambda: None) -> int:
        """Runs until one more step has ended, and returns its number. Later steps, up to `last`, may start.

        It calls `watch` several times a second, which may raise to end the wait.
        """
        while True:
            watch()
            self._dispatch_ready(last)
            if self._is_ready(END):
                self.done[END] += 1
                return self.ended
            self._collect_task(_WATCH_SECONDS)

    def settle(self) -> None:
        """Waits until the workers are idle, and every call that lags has used the weights that it must."""
        self._dispatch_ready(self.ended)
        while self._running and not self._abandoned:
            self._collect_task()
            self._dispatch_ready(self.ended)

    def end_step_despite_failure(self) -> int:
        """Ends the step under way after a later one has failed, and returns its number. Raises if it cannot."""
        step = self.ended + 1
        failure = self._failure
        assert failure is not None
        horizon = UNLIMITED  # of the steps for which a task waits
        while not self._is_ready(END, horizon):
            if any(self.done[name] < step for name in self._failed):
                raise failure
            for name in self._tasks:
                due = self.done[name] < min(step + self.lead[name], horizon)
                if name != END and name not in self._failed and due and self._is_ready(name, horizon):
                    self._start_task(name)
            if self._running:
                self._collect_despite_failures()
            elif horizon == step:
                raise failure
            else:  # what is left waits for calls that would have read the old weights, and never will
                horizon = step
        self.done[END] = step
        return step

    def abandon(self) -> int:
        """Gives up the steps that have begun, but lets the calls that lag draw what a checkpoint holds of them.

        Returns the last step for which all of those have ended. Afterwards, nothing more is dispatched.
        """
        self._abandoned = True
        while True:
            needed = [name for name in self._tasks if self.done[name] < self.ended + self.lead[name]]
            for name in needed:
                if name not in self._failed and self._is_ready(name):
                    self._start_task(name)
            blocked = self._failed.intersection(needed) and not self._running.keys() & needed
            if not needed or not self._running or blocked:
                return min((self.done[name] for name in needed), default=UNLIMITED)
            self._collect_despite_failures()

    def threads(self) -> Iterator[threading.Thread]:
        return iter(list(self._running.values()))

    def _is_ready(self, name: str, horizon: int = UNLIMITED) -> bool:
        if name in self._running:
            return False
        step = self.done[name] + 1
        return all(self.done[need] >= min(step - lag, horizon) for need, lag in self._needs[name])

    def _dispatch_ready(self, last: int) -> None:
        if self._abandoned:
            return
        if self._failure:
            raise self._failure
        ready = [name for name in self._tasks if name != END and self._is_ready(name)]
        # A transfer goes first: it is short, and other devices wait for it.
        ready.sort(key=lambda name: (self._tasks[name].target is None, self.done[name]))
        for name in ready:
            step = self.done[name] + 1
            if step <= last + self.lead[name] or self._has_begun(self._tasks[name], step):
                self._start_task(name)

    def _has_begun(self, task: Task, step: int) -> bool:
        """Whether it goes on with a call, or with a loop that has used that step's weights. Those must end."""
        if task.chunk and task.chunk.number:
            return True
        if not task.repeats:
            return False
        placed = [name for name in self._loop if self._tasks[name].devices]
        return self._in_further_round or any(self.done[name] >= step for name in placed)

    def _start_task(self, name: str) -> None:
        wait_for_task = self._dispatch(self.done[name] + 1, self._tasks[name])
        self._running[name] = threading.Thread(
            target=self._wait_in_thread, args=(name, wait_for_task), daemon=True
        )
        self._running[name].start()

    def _wait_in_thread(self, name: str, wait_for_task: WaitForTask) -> None:
        try:
            self._ended_tasks.put(_EndedTask(name, wait_for_task(), None))
        except BaseException as error:
            self._ended_tasks.put(_EndedTask(name, None, error))

    def _collect_despite_failures(self) -> None:
        """A worker's failure is still raised."""
        with suppress(StepError, JobError):
            self._collect_task()

    def _collect_task(self, seconds: float | None = None) -> None:
        assert self._running, f"no task can start after {self.done}"
        try:
            name, outcome, self._failure = self._ended_tasks.get(
                timeout=seconds
            )  # bounded, as every task's wait is
        except queue.Empty:
            return
        del self._running[name]
        if self._failure:
            self._failed.add(name)
            raise self._failure
        if name == SELECT:
            self._in_further_round = outcome is TaskOutcome.ANOTHER_ROUND
        if outcome is TaskOutcome.ANOTHER_ROUND:
            self.done.update(dict.fromkeys(self._loop, self.done[name]))
        else:
            self.done[name] += 1
