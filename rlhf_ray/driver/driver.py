"""The step loop of a started experiment, and what can be done between its steps.

Between two steps every trained model is exactly as the last one left it, and the rollout buffer can say what a
checkpoint needs of that moment, however far generation has run ahead.
"""

import math
import os
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from planner.dataflow.tasks import END
from planner.engines.rollouts import UNLIMITED
from planner.plan import Plan

from ..buffer.policy import BatchPolicy
from ..buffer.rollout_buffer import RolloutBuffer
from ..cluster import connection
from ..cluster.discovery import ray_cluster
from ..data import Dataset
from ..errors import JobError, RunError, StepError
from ..experiment.setup import ExperimentSetup
from ..graph.nodes import BATCH, MapNode
from ..settings import HOST_TIMEOUT
from . import checkpoint, summary
from .buffer_files import BufferFiles
from .deployed import DeployedModels
from .dispatch import Dispatcher
from .episode_replay import EpisodeReplayer
from .episode_runners import EpisodeRunners
from .evaluation import Evaluation, EvaluationResult, joined_results
from .failures import EvaluationFailures, FailureWatch
from .helpers import HelperPool
from .manifest import (
    ForkChanges,
    foreign_content,
    read_manifest,
    refuse_lost_states,
    refuse_rescaled_adapters,
)
from .pool import WorkerPool
from .record import EndedStep
from .rounds import RoundDispatcher
from .scheduler import TaskScheduler
from .source_metrics import source_metrics
from .step_samples import StepSamples
from .summary import Step
from .update_watch import UpdateWatch

_JOIN_SECONDS = 10.0


class StepInterrupted(StepError):
    """The user does not want to wait for the step, or the evaluation, to end."""


class Driver:
    """What `Run` shows to users. It works on `pool`, or on workers of its own."""

    def __init__(
        self,
        setup: ExperimentSetup,
        plan: Plan | None,
        wait_seconds: float,
        call_timeout: float,
        pool: WorkerPool | None = None,
        host_timeout: float = HOST_TIMEOUT,
    ) -> None:
        self.setup = setup
        self.interrupted: Callable[[], bool] = lambda: False
        self._resolved = setup.resolved
        self._later_failure: StepError | None = None
        self._schedulers: list[TaskScheduler] = []
        self._states: dict[str, Any] = {BATCH: {"position": 0}}  # as the last step left them
        self._last_drawn = UNLIMITED  # once a step is abandoned: the last for which lagging calls have ended
        self._unread_samples: weakref.WeakSet[StepSamples] = weakref.WeakSet()
        self._closed = False
        with ExitStack() as stack:
            setup.check()
            if plan or not connection.is_external():
                plan = setup.plan(how=plan or "search")
                connection.refuse_beyond_this_machine(plan.cluster, plan.devices[-1])
            self._runners = EpisodeRunners(setup)
            self._helpers = HelperPool(setup, call_timeout, self._runners.score_groups)
            stack.callback(self._helpers.close_own_scorers)
            stack.enter_context(connection.connected())
            plan = plan or setup.plan(ray_cluster())
            stack.callback(self._join_threads)
            if pool is None:
                pool = WorkerPool(wait_seconds, call_timeout, host_timeout=host_timeout)
                stack.callback(pool.close)
            stack.callback(lambda: self._runners.close(pool.lost_hosts))
            stack.callback(self._helpers.close)
            self._start_processes(pool, plan)
            self._start_dispatching()
            self._since = time.monotonic()
            self._stack = stack.pop_all()

    @property
    def plan(self) -> Plan:
        """The plan in force."""
        return self.deployed.plan

    @property
    def step(self) -> int:
        """The number of steps that have ended."""
        return self._scheduler.ended

    @property
    def last_step(self) -> int:
        """With dynamic sampling, a run of some epochs ends sooner as rows are dropped."""
        last = self.setup.last_step(self.step, self._states[BATCH]["position"])
        if last is None:
            raise JobError("Say how far to go: run.steps(count), or the experiment's `steps` or `epochs`.")
        return last

    def steps(self, count: int | None = None) -> Iterator[Step]:
        """Runs `count` more steps; by default, up to the experiment's `steps` or `epochs`."""
        last = self.last_step if count is None else self.step + count
        self._since = time.monotonic()
        while self.step < last:
            self._refuse_if_closed()
            number = self._end_next_step(last)
            now = time.monotonic()
            seconds = now - self._since
            self._since = now
            yield self._sum_up_step(self._dispatcher.end_step(number), seconds)
            if count is None:
                last = self.last_step

    def evaluate(self) -> EvaluationResult:
        """On all rows of each set."""
        if self.setup.eval_sets:
            self._raise_later_failure()
        tasks = self.deployed.tasks_without_selection()
        evaluations = {}
        for name, rows in self.setup.eval_sets.items():
            evaluation = Evaluation(self._resolved, tasks, self._helpers, name, self.step)
            if evaluation.tasks is not None:
                with self.paused():
                    self._evaluate_set(evaluation, name, rows)
                evaluations[name] = evaluation
        if evaluations:  # a replica filled for the next step has been used, so fill it again
            self._start_scheduler(self._scheduler.done)
        return joined_results(evaluations, self._resolved.evaluation.pass_on)

    def export(self, role: str, path: str | os.PathLike) -> None:
        """Writes a trained model as a folder that plain transformers loads."""
        with self.paused():
            self.deployed.export(role, Path(path).resolve())

    def save(self, path: str | os.PathLike) -> None:
        """Writes a checkpoint, which `restore` reads under any plan. The workers must share its folder."""
        folder = Path(path).resolve()
        reason = foreign_content(folder)
        if reason:
            raise JobError(f"{folder} is left as it is: {reason}. Save to a new or empty folder.")
        with self.paused():
            lag = max((node.staleness for node in self._resolved.samplers), default=0)
            batches = self._dispatcher.buffer.state_dict(self.step, min(self.step + lag, self._last_drawn))
            save_buffer = partial(self._buffer_files.save_buffer, batches, self._dispatcher.records)
            failures = self._dispatcher.failures.state_dict()
            checkpoint.save_checkpoint(
                folder, self._resolved, self.deployed, self.step, self._states, failures, save_buffer
            )

    def restore(self, path: str | os.PathLike, changes: ForkChanges | None = None) -> None:
        """Goes on from a checkpoint of this experiment, as if it had never stopped."""
        folder = Path(path).absolute()
        manifest = read_manifest(folder)
        if changes:
            manifest = changes.applied_to(manifest)
        else:
            refuse_lost_states(folder, manifest, self._resolved.nodes)
        refuse_rescaled_adapters(folder, manifest, self._resolved.specs)
        with self.paused(settle=self.step > 0):
            checkpoint.verify_checkpoint(folder, manifest, self.deployed)
            self._buffer_files.refuse_other_sizes(folder, manifest["buffer"])
            checkpoint.restore_models(folder, manifest, self.deployed)
            restored = self._buffer_files.load_buffer(folder, manifest["buffer"])
            self._runners.clear_episodes()
            self._states = {}
            for name, state in manifest["states"].items():
                node = self._resolved.nodes.get(name)
                self._states[name] = {**node.state, **state} if isinstance(node, MapNode) else state
            self._dispatcher.buffer.load_state_dict(restored.batches)
            self._dispatcher.records = restored.records
            self._dispatcher.states = dict(self._states)
            for record in restored.records.values():  # the loop's maps have run ahead
                self._dispatcher.states |= record.states
            self._dispatcher.failures.load_state_dict(manifest.get("failures"))
            self._later_failure = None
            self._last_drawn = UNLIMITED
            self._start_scheduler({END: manifest["step"], **restored.done})

    def apply(self, plan: Plan) -> None:
        """Moves to a plan that has been estimated for this experiment."""
        self._raise_later_failure()
        with self.paused():
            self.deployed.apply(self.setup.dataflow, plan)
            self._start_scheduler(self._scheduler.done)

    def abandon_step(self) -> bool:
        """After a StepError: whether the last step that ended can still be saved. No further one can be taken."""
        if not self._has_whole_step():
            return False
        self._last_drawn = max(self._scheduler.abandon(), self.step)  # a resume draws later steps again
        return True

    @contextmanager
    def paused(self, settle: bool = True) -> Iterator[None]:
        """Lets the tasks in flight end. The block's own time counts towards no step."""
        self._refuse_if_closed()
        if settle:
            self._scheduler.settle()
        start = time.monotonic()
        yield
        self._since += time.monotonic() - start

    def close(self) -> None:
        """Ends the workers and reward processes, and the embedded Ray if the run started one."""
        self._closed = True
        with self._stack, suppress(RunError):  # a run that has failed may have lost them
            for samples in list(self._unread_samples):  # the user still holds their steps
                if not samples.is_written:
                    samples.fetch_table()
        self._unread_samples.clear()

    def _start_processes(self, pool: WorkerPool, plan: Plan) -> None:
        """Episode runners and helpers start beside the workers."""
        nodes = pool.find_nodes(plan.calls, plan.cluster).values()
        self._runners.launch(nodes)
        self._helpers.launch(pool, nodes)
        self.deployed = DeployedModels(pool, self.setup.prepared, self.setup.dataflow, plan, self.setup.dtype)
        self._runners.wait_until_started()
        self._helpers.wait_until_started()

    def _start_dispatching(self) -> None:
        setup = self.setup
        resolved = self._resolved
        stream = f"{resolved.seed}/train"
        buffer = RolloutBuffer(
            policy=setup.batch_policy,
            examples_at=setup.examples_at,
            samplers=resolved.samplers,
            loop=resolved.loop,
            group_filter=resolved.graph.group_filter,
        )
        self._dispatcher = Dispatcher(
            resolved=resolved,
            nodes=resolved.nodes,
            buffer=buffer,
            rounds=RoundDispatcher(
                buffer, self.deployed, self._runners, stream, self.setup.prepared.samplings
            ),
            deployed=self.deployed,
            helpers=self._helpers,
            failures=FailureWatch(self.setup.prepared),
            learning_rate=setup.learning_rate,
        )
        self._buffer_files = BufferFiles(setup, self._helpers, EpisodeReplayer(setup, self._runners, stream))
        self._updates = UpdateWatch(resolved, self.deployed)
        self._start_scheduler({END: 0})

    def _start_scheduler(self, done: dict[str, int]) -> None:
        self._dispatcher.versions = dict.fromkeys(self._resolved.trained, done[END])
        self._scheduler = TaskScheduler(self.deployed.tasks, self._dispatcher, done)
        self._schedulers = [self._scheduler]

    def _end_next_step(self, last: int) -> int:
        """With a lag, a later step may fail while this one updates. That is raised once this one has ended."""
        self._raise_later_failure()
        try:
            return self._scheduler.advance(last, self._stop_if_interrupted)
        except StepError as failure:
            if self._has_whole_step():
                raise
            self._later_failure = failure
        number = self._scheduler.end_step_despite_failure()
        self.abandon_step()
        return number

    def _sum_up_step(self, ended: EndedStep, seconds: float) -> Step:
        resolved = self._resolved
        number = ended.batch.step
        self._states = {BATCH: {"position": ended.batch.state.consumed}, **ended.record.states}
        times = {"step": number, "step_seconds": seconds, "predicted_step_seconds": self.plan.step_seconds}
        metrics = times | summary.step_metrics(resolved, ended)
        metrics |= source_metrics(resolved, ended, self.setup.train.data_sources)
        self._updates.check_step(ended, metrics)
        if not resolved.samplers:
            return Step(number, metrics, None, ended.record.events)
        for node in resolved.samplers:
            self._dispatcher.rounds.learn_lengths(node, ended)
        sampler = resolved.samplers[0]
        samples = StepSamples(resolved.graph, sampler, ended, number, self._helpers)
        if self._helpers.is_remote:
            self._unread_samples.add(samples)
        else:
            samples.fetch_table()
        return Step(
            number=number,
            metrics=metrics,
            samples=samples,
            events=ended.record.events,
            waits=summary.episode_waits(sampler, ended),
            lengths=summary.step_lengths(sampler, ended),
            drafts=ended.record.drafts,
        )

    def _evaluate_set(self, evaluation: Evaluation, name: str, rows: Dataset) -> None:
        """In batches of as many samples as a step has."""
        resolved = self._resolved
        size = self.setup.batch_size
        if resolved.samplers:
            step_samples = size * max(node.generation.samples_per_prompt for node in resolved.samplers)
            size = max(1, step_samples // resolved.evaluation.samples_per_prompt)
        stream = f"{resolved.seed}/eval/{name}" if name else f"{resolved.seed}/eval"
        buffer = RolloutBuffer(BatchPolicy(size, end=len(rows)), rows.take, resolved.eval_samplers)
        failures = EvaluationFailures(self.setup.prepared, self._dispatcher.failures.announced)
        dispatcher = Dispatcher(
            resolved=resolved,
            nodes=evaluation.nodes,
            buffer=buffer,
            rounds=RoundDispatcher(
                buffer, self.deployed, self._runners, stream, self.setup.prepared.eval_samplings
            ),
            deployed=self.deployed,
            helpers=self._helpers,
            failures=failures,
            learning_rate=self.setup.learning_rate,
            states=dict(self._states),
            versions=dict.fromkeys(resolved.trained, self.step),
            evaluated_step=self.step,
        )
        scheduler = TaskScheduler(evaluation.tasks, dispatcher, {END: 0})
        self._schedulers = [self._scheduler, scheduler]
        batches = math.ceil(len(rows) / size)
        for _ in range(batches):
            number = scheduler.advance(batches, self._stop_if_interrupted)
            evaluation.add_batch(dispatcher.end_step(number))
        failures.check_set()

    def _raise_later_failure(self) -> None:
        if self._later_failure:
            raise self._later_failure

    def _has_whole_step(self) -> bool:
        """Whether no update of the next step has been sent."""
        return all(self._dispatcher.versions[role] == self.step for role in self._resolved.trained)

    def _stop_if_interrupted(self) -> None:
        if self.interrupted() and self._has_whole_step():
            raise StepInterrupted

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise RunError("This run is closed. Use it inside its `with` block.")

    def _join_threads(self) -> None:
        """A thread still waiting on Ray when it shuts down can crash the process."""
        deadline = time.monotonic() + _JOIN_SECONDS
        for scheduler in self._schedulers:
            for thread in scheduler.threads():
                thread.join(max(0.0, deadline - time.monotonic()))
