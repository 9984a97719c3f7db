"""The step loop of a started experiment, and what can be done between its steps."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from planner.dataflow.tasks import END
from planner.plan import Plan

from ..cluster import connection
from ..cluster.discovery import ray_cluster
from ..data import Dataset
from ..errors import JobError, RunError, StepError
from ..experiment.scorers import started_scorers
from ..experiment.setup import ExperimentSetup
from ..graph.nodes import BATCH, TrainNode
from ..settings import HOST_TIMEOUT
from . import checkpoint, summary
from .deployed import DeployedModels
from .dispatch import Dispatcher
from .dynamic_sampling import GroupFilter
from .episode_runners import EpisodeRunners
from .evaluation import Evaluation, EvaluationResult, joined_results
from .failures import EvaluationFailures, FailureWatch
from .manifest import (
    MOVED_ROWS,
    ForkChanges,
    foreign_content,
    moved_rows,
    read_manifest,
    refuse_lost_states,
    refuse_rescaled_adapters,
)
from .pool import WorkerPool
from .record import CarriedRows, StepRecord
from .rollouts import RolloutDispatcher
from .sample_table import step_samples
from .scheduler import TaskScheduler
from .summary import Step

log = logging.getLogger(__name__)

MAX_NONFINITE_STEPS = 3  # in a row
MAX_LOGPROB_GAP = 0.1  # that rounding explains
WRONG_WEIGHTS_GAP = 1.0  # that only other weights, or another architecture, explain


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
        self.setup, self._resolved = setup, setup.resolved
        self.interrupted: Callable[[], bool] = lambda: False
        self._later_failure: StepError | None = None
        self._schedulers: list[TaskScheduler] = []
        with ExitStack() as stack:
            setup.check()
            if plan or not connection.is_external():
                plan = setup.plan(how=plan or "search")
                connection.refuse_beyond_this_machine(plan.cluster, plan.devices[-1])
            rewards = stack.enter_context(started_scorers(setup))
            stack.enter_context(connection.connected())
            plan = plan or setup.plan(ray_cluster())
            stack.callback(self._join_threads)
            if pool is None:
                pool = WorkerPool(wait_seconds, call_timeout, host_timeout=host_timeout)
                stack.callback(pool.close)
            self._runners = EpisodeRunners(setup)
            stack.callback(self._runners.close)
            if setup.episode_specs:
                self._runners.launch(pool.find_nodes(plan.calls, plan.cluster).values())
            self.deployed = DeployedModels(pool, self._resolved, setup.dataflow, plan, setup.dtype)
            self._runners.wait()
            self._states: dict[str, Any] = {BATCH: {"position": 0}}  # as the last step left them
            self._carried: CarriedRows | None = None  # likewise
            self._dispatcher = Dispatcher(
                resolved=self._resolved,
                nodes=self._resolved.nodes,
                take=setup.take,
                learning_rate=setup.learning_rate,
                deployed=self.deployed,
                rollouts=RolloutDispatcher(
                    setup,
                    self.deployed,
                    self._runners,
                    f"{self._resolved.seed}/train",
                    self._resolved.samplings,
                ),
                rewards=rewards,
                states=dict(self._states),
                failures=FailureWatch(self._resolved),
                groups=GroupFilter(setup) if self._resolved.graph.max_sampling_batches else None,
            )
            self._schedule({END: 0})
            self._nonfinite_steps, self._since, self._closed = 0, time.monotonic(), False
            self._gap_checked = False
            self._stack = stack.pop_all()

    @property
    def plan(self) -> Plan:
        """The plan in force."""
        return self.deployed.plan

    @property
    def step(self) -> int:
        """The number of steps that have ended."""
        return self._scheduler.ended

    def steps(self, count: int | None = None) -> Iterator[Step]:
        """Runs `count` more steps; by default, up to the experiment's `steps` or `epochs`."""
        last = self.last_step if count is None else self.step + count
        self._since = time.monotonic()
        while self.step < (
            last := self.last_step if count is None else last
        ):  # with dynamic sampling, epochs end sooner
            self._check_open()
            number = self._end_next_step(last)
            now = time.monotonic()
            seconds, self._since = now - self._since, now
            record = self._dispatcher.records.pop(number)
            self._states, self._carried = record.states, record.carried
            self._dispatcher.rollouts.observe(record)
            times = {
                "step": number,
                "step_seconds": seconds,
                "predicted_step_seconds": self.plan.step_seconds,
            }
            metrics = times | summary.step_metrics(self._resolved, record)
            self._stop_if_diverged(metrics)
            if not self._gap_checked:
                self._check_gap(record)
            samplers = self._resolved.samplers
            samples = step_samples(self._resolved, samplers[0], record, number) if samplers else None
            yield Step(number, metrics, samples, record.events, summary.episode_waits(self._resolved, record))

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

    def _raise_later_failure(self) -> None:
        if self._later_failure:
            raise self._later_failure

    def evaluate(self) -> EvaluationResult:
        """On all rows of each set."""
        if self.setup.eval_sets:
            self._raise_later_failure()
        results, tasks = {}, self.deployed.uncut_tasks()
        for name, rows in self.setup.eval_sets.items():
            if (evaluation := Evaluation(self._resolved, tasks, name, self.step)).tasks is not None:
                with self.paused():
                    self._evaluate(evaluation, name, rows)
                results[name] = evaluation.result()
        if results:  # a replica filled for the next step has been used, so fill it again
            self._schedule(self._scheduler.done)
        return joined_results(results)

    def _evaluate(self, evaluation: Evaluation, name: str, rows: Dataset) -> None:
        """In batches of as many samples as a step has."""
        resolved, samples = self._resolved, self.setup.batch_size
        if resolved.samplers:
            samples *= max(node.generation.samples_per_prompt for node in resolved.samplers)
        size = max(1, samples // resolved.evaluation.samples_per_prompt) if resolved.samplers else samples
        stream, batches = f"{resolved.seed}/eval" + f"/{name}" * bool(name), -(-len(rows) // size)
        failures = EvaluationFailures(resolved, self._dispatcher.failures.announced)
        dispatcher = Dispatcher(
            resolved=resolved,
            nodes=evaluation.nodes,
            take=lambda position: rows.take(range(position, min(position + size, len(rows)))),
            learning_rate=self.setup.learning_rate,
            deployed=self.deployed,
            rollouts=RolloutDispatcher(
                self.setup, self.deployed, self._runners, stream, resolved.eval_samplings
            ),
            rewards=self._dispatcher.rewards,
            states=self._states | {BATCH: {"position": 0}},
            failures=failures,
            evaluated_step=self.step,
        )
        scheduler = TaskScheduler(evaluation.tasks, dispatcher, {END: 0})
        self._schedulers = [self._scheduler, scheduler]
        for _ in range(batches):
            evaluation.add(dispatcher.records.pop(scheduler.advance(batches, self._stop_if_interrupted)))
        failures.check_set()

    def export(self, role: str, path: str | os.PathLike) -> None:
        """Writes a trained model as a folder that plain transformers loads."""
        with self.paused():
            self.deployed.export(role, Path(path).resolve())

    def save(self, path: str | os.PathLike) -> None:
        """Writes a checkpoint, which `restore` reads under any plan. The workers must share its folder."""
        folder = Path(path).resolve()
        if reason := foreign_content(folder):
            raise JobError(f"{folder} is left as it is: {reason}. Save to a new or empty folder.")
        states = dict(self._states)
        if self.setup.moved_rows:
            states[MOVED_ROWS] = {"places": sorted(self.setup.moved_rows.items())}
        with self.paused():
            checkpoint.save_checkpoint(
                folder, self.deployed, self._dispatcher, self.step, states, self._carried
            )

    def abandon_step(self) -> bool:
        """After a StepError: whether the last step that ended can still be saved. No further one can be taken."""
        if not self._has_whole_step():
            return False
        drawn = max(self._scheduler.abandon(), self.step)
        for number in [number for number in self._dispatcher.records if number > drawn]:
            del self._dispatcher.records[number]  # a resume draws these again
        return True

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
            self.setup.moved_rows = moved_rows(manifest)
            step, self._states, done = checkpoint.restore_checkpoint(
                folder, manifest, self.deployed, self._dispatcher
            )
            self._carried = self._dispatcher.rollouts.carried
            self._runners.clear()
            self._later_failure = None
            self._schedule({END: step, **done})

    def close(self) -> None:
        """Ends the workers and reward processes, and the embedded Ray if the run started one."""
        self._closed = True
        self._stack.close()

    @property
    def last_step(self) -> int:
        last = self.setup.last_step(self.step, self._states[BATCH]["position"])
        if last is None:
            raise JobError("Say how far to go: run.steps(count), or the experiment's `steps` or `epochs`.")
        return last

    def apply(self, plan: Plan) -> None:
        """Moves to a plan that has been estimated for this experiment."""
        self._raise_later_failure()
        with self.paused():
            self.deployed.apply(self.setup.dataflow, plan)
            self._schedule(self._scheduler.done)

    def _schedule(self, done: dict[str, int]) -> None:
        self._dispatcher.versions = dict.fromkeys(self._resolved.trained, done[END])
        for record in self._dispatcher.records.values():
            record.parts.clear()  # the next plan may stream in other chunks, or not at all
        self._scheduler = TaskScheduler(self.deployed.tasks, self._dispatcher, done)
        self._schedulers = [self._scheduler]

    @contextmanager
    def paused(self, settle: bool = True) -> Iterator[None]:
        """Lets the tasks in flight end. The block's own time counts towards no step."""
        self._check_open()
        if settle:
            self._scheduler.settle()
        start = time.monotonic()
        yield
        self._since += time.monotonic() - start

    def _has_whole_step(self) -> bool:
        """Whether no update of the next step has been sent."""
        return all(self._dispatcher.versions[role] == self.step for role in self._resolved.trained)

    def _stop_if_interrupted(self) -> None:
        if self.interrupted() and self._has_whole_step():
            raise StepInterrupted

    def _check_open(self) -> None:
        if self._closed:
            raise RunError("This run is closed. Use it inside its `with` block.")

    def _join_threads(self) -> None:
        """A thread still waiting on Ray when it shuts down can crash the process."""
        deadline = time.monotonic() + 10
        for scheduler in self._schedulers:
            for thread in scheduler.threads():
                thread.join(max(0.0, deadline - time.monotonic()))

    def _check_gap(self, record: StepRecord) -> None:
        """At a run's first step that trains on samples of the very weights that it has."""
        replicas = self.deployed.deployment.replicas
        for name, node in self._resolved.nodes.items():
            if not isinstance(node, TrainNode) or not node.sampled_logprobs:
                continue
            sampler = node.sampled_logprobs.node
            if record.metrics.get(sampler, {}).get("weight_version") != self.step - 1:
                continue
            gap, self._gap_checked = record.metrics.get(name, {}).get("logprob_gap", 0), True
            if gap > WRONG_WEIGHTS_GAP and replicas[sampler].engine == "vllm":
                raise RunError(
                    f"The log-probs of {sampler} differ from the trainer's by {gap:.2g} a token, so the weights "
                    "did not arrive in vLLM, or it builds this model differently. Use generation.engine=builtin."
                )
            if gap > MAX_LOGPROB_GAP and not self.deployed.flow.call(sampler).fp8_cache:
                log.warning(
                    "The sampler's log-probs differ from the trainer's by %.2g, which is more than rounding. "
                    "If the engine is vLLM, try generation.engine=builtin.",
                    gap,
                )

    def _stop_if_diverged(self, metrics: dict[str, float]) -> None:
        failing = [name for name, count in metrics.items() if name.endswith("nonfinite_updates") and count]
        self._nonfinite_steps = self._nonfinite_steps + 1 if failing else 0
        if self._nonfinite_steps >= MAX_NONFINITE_STEPS:
            role = failing[0].removesuffix("nonfinite_updates").rstrip("_") or self._resolved.lead
            raise RunError(
                f"The gradient of {role} was not finite in {self._nonfinite_steps} steps running, up to step "
                f"{self.step}. Those updates were skipped. Lower its lr, or check the loss and the rewards."
            )
