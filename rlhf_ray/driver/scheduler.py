"""Follows the task graph from step to step. It decides when a task starts, and knows nothing of how."""

import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

import networkx as nx

from planner.dataflow.tasks import END, Task
from planner.engines.rollouts import UNLIMITED

from ..errors import JobError, StepError

_WATCH_SECONDS = 0.2


class DrawAgain(Exception):
    """A filter's wait raises this, to have all the calls that it needs run again in the same step."""


WaitForTask = Callable[[], None]
DispatchTask = Callable[[int, Task], WaitForTask]


class TaskScheduler:
    """Dispatches each task as soon as its predecessors have ended.

    `dispatch(step, task)` submits a task without blocking, and returns a function that waits for it. All
    submissions come from one thread, so every worker sees a projection of one global order, and collectives
    over overlapping devices cannot deadlock.
    """

    def __init__(self, tasks: nx.MultiDiGraph, dispatch: DispatchTask, done: Mapping[str, int]) -> None:
        """`done` gives the last step that has ended, under END, and any calls that have run further."""
        self._tasks: dict[str, Task] = dict(tasks.nodes(data="task"))
        self._dispatch = dispatch
        self._needs = {
            name: [(source, lag) for source, _, lag in tasks.in_edges(name, data="lag")] for name in tasks
        }
        same_step = nx.DiGraph((source, target) for source, target, lag in tasks.edges(data="lag") if not lag)
        self.done = dict.fromkeys(tasks, done[END])
        self.lead = dict.fromkeys(tasks, 0)  # steps by which a task must keep ahead of the end of a step
        for name, task in self._tasks.items():
            if task.call:
                self.done[name] = done.get(task.call.name, done[END])
                for needed in nx.ancestors(same_step, name) | {name}:
                    self.lead[needed] = max(self.lead[needed], task.call.staleness)
        for name, task in self._tasks.items():
            if task.kind == "reallocate" and task.target:
                self.done[name] = min(self.done.get(reader, done[END]) for reader in task.target.calls)
        self._filter = next(
            (name for name, task in self._tasks.items() if task.call and task.call.filters), None
        )
        needed = {self._filter, *nx.ancestors(same_step, self._filter)} if self._filter else set()
        self._redrawn = [name for name in needed if self._tasks[name].call]
        self._drawing_again = False
        self._running: dict[str, threading.Thread] = {}
        self._finished: queue.SimpleQueue[tuple[str, BaseException | None]] = queue.SimpleQueue()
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
            if self._ready(END):
                self.done[END] += 1
                return self.ended
            self._collect(_WATCH_SECONDS)

    def settle(self) -> None:
        """Waits until the workers are idle, and every call that lags has used the weights that it must."""
        self._dispatch_ready(self.ended)
        while self._running and not self._abandoned:
            self._collect()
            self._dispatch_ready(self.ended)

    def end_step_despite_failure(self) -> int:
        """Ends the step under way after a later one has failed, and returns its number. Raises if it cannot."""
        step = self.ended + 1
        failure = self._failure
        assert failure is not None
        horizon = UNLIMITED  # of the steps for which a task waits
        while not self._ready(END, horizon):
            if any(self.done[name] < step for name in self._failed):
                raise failure
            for name in self._tasks:
                due = self.done[name] < min(step + self.lead[name], horizon)
                if name != END and name not in self._failed and due and self._ready(name, horizon):
                    self._start(name)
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
                if name not in self._failed and self._ready(name):
                    self._start(name)
            blocked = self._failed.intersection(needed) and not self._running.keys() & needed
            if not needed or not self._running or blocked:
                return min((self.done[name] for name in needed), default=UNLIMITED)
            self._collect_despite_failures()

    def threads(self) -> Iterator[threading.Thread]:
        return iter(list(self._running.values()))

    def _ready(self, name: str, horizon: int = UNLIMITED) -> bool:
        step = self.done[name] + 1
        needs = self._needs[name]
        return name not in self._running and all(
            self.done[need] >= min(step - lag, horizon) for need, lag in needs
        )

    def _dispatch_ready(self, last: int) -> None:
        if self._abandoned:
            return
        if self._failure:
            raise self._failure
        ready = [name for name in self._tasks if name != END and self._ready(name)]
        # A transfer goes first: it is short, and other devices wait for it.
        for name in sorted(ready, key=lambda name: (self._tasks[name].target is None, self.done[name])):
            step = self.done[name] + 1
            task = self._tasks[name]
            begun = (task.chunk and task.chunk.number) or (name in self._redrawn and self._has_drawn(step))
            if step <= last + self.lead[name] or begun:  # what has begun, ends
                self._start(name)

    def _start(self, name: str) -> None:
        finish = self._dispatch(self.done[name] + 1, self._tasks[name])
        self._running[name] = threading.Thread(target=self._wait, args=(name, finish), daemon=True)
        self._running[name].start()

    def _has_drawn(self, step: int) -> bool:
        """Whether dynamic sampling has used that step's weights. It must end before they can change."""
        placed = (name for name in self._redrawn if self._tasks[name].devices)
        return self._drawing_again or any(self.done[name] >= step for name in placed)

    def _wait(self, name: str, finish: WaitForTask) -> None:
        try:
            finish()
        except BaseException as error:
            self._finished.put((name, error))
        else:
            self._finished.put((name, None))

    def _collect_despite_failures(self) -> None:
        """A worker's failure is still raised."""
        with suppress(StepError, JobError):
            self._collect()

    def _collect(self, seconds: float | None = None) -> None:
        assert self._running, f"no task can start after {self.done}"
        try:
            name, self._failure = self._finished.get(timeout=seconds)  # bounded, as every task's own wait is
        except queue.Empty:
            return
        del self._running[name]
        if name == self._filter:
            self._drawing_again = isinstance(self._failure, DrawAgain)
        if isinstance(self._failure, DrawAgain):
            self._failure = None
            self.done.update(dict.fromkeys(self._redrawn, self.done[name]))
            return
        if self._failure:
            self._failed.add(name)
            raise self._failure
        self.done[name] += 1
