"""Takes a run's steps, and records, evaluates, exports and saves between them."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ..driver.draft_tuning import DraftTuner
from ..driver.driver import Driver, StepInterrupted
from ..driver.replanning import Replanner
from ..driver.summary import Step
from ..errors import JobError, RunError, StepError
from ..jobfile import Job
from ..output.run_folder import RunFolder, step_of
from ..output.trace import ChromeTrace
from ..settings import unknown_name
from ..util.waiting import waiting_for
from . import recovery
from .link import Progress
from .monitoring import RayGauges
from .trackers import Trackers

log = logging.getLogger(__name__)


@dataclass
class StepLoop:
    """The loop of one attempt. `driver` has been restored, and `folder` holds nothing of the steps after its own."""

    job: Job
    driver: Driver
    folder: RunFolder
    gauges: RayGauges
    trackers: Trackers
    progress: Progress
    should_stop: Callable[[], bool]  # asked between steps
    _saved_at: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self._recorded_step = self.driver.step
        self._saved_step = self.driver.step
        # A step, and the wait for its samples' file.
        self._writing: tuple[int, Callable[[], None]] | None = None
        self._trace = ChromeTrace(self.folder.path / "trace.json", self.driver.step)

    def run(self) -> bool:
        """Returns whether the run has reached its end. If it stops or its rewards fail, it saves first."""
        try:
            self._evaluate_at_start()
            self._take_steps()
            self._wait_for_samples()
        except StepInterrupted:
            self._save_last_whole_step()
            return False
        except (StepError, JobError):
            self._save_last_whole_step()
            raise
        return self.driver.step >= self.driver.last_step

    def export(self, role: str, step: int | None = None) -> None:
        """Writes a model as that step's export, or as the run's last."""
        path = self.folder.make_way_for_export(role, step)
        with recovery.explaining_a_full_disk(f"The export of {role}", self.folder.path):
            self.driver.export(role, path)

    def _evaluate_at_start(self) -> None:
        step = self.driver.step
        if not self.driver.setup.eval_sets or self.should_stop():
            return
        if not step:
            with waiting_for("Evaluating before the first step"):
                metrics = self._evaluate()
            if metrics:
                self._record_metrics({"step": 0, **metrics})
        elif not self.folder.checkpoints():
            # After `resume_from`, it evaluates only to tell whether `keep_best` is a metric.
            if self.job.keep_best:
                with waiting_for("Evaluating before the first step"):
                    self._evaluate(keeps_samples=False)
        elif self._is_due(self.job.eval_every) and self.folder.lacks_evaluation(step):
            with waiting_for(f"Evaluating step {step}"):
                metrics = self._evaluate()
            self.folder.add_to_metrics(step, metrics)
            self.trackers.log({"step": step, **metrics})
            self._export_if_due()

    def _take_steps(self) -> None:
        job = self.job
        driver = self.driver
        tuner = DraftTuner(driver)
        replanner = None
        if job.replan and (job.plan == "search" or isinstance(job.plan, dict)):
            replanner = Replanner(driver, tuner, job.plan, job.streaming, driver.last_step)
        stopping = self.should_stop()
        if driver.step < driver.last_step and not stopping:
            seconds = driver.plan.step_seconds
            log.info("Running step %d, which is predicted to take %.3g s...", driver.step + 1, seconds)
        while driver.step < driver.last_step and not stopping:
            for step in driver.steps(self._next_pause() - driver.step):
                self._record_step(step)
                stopping = self.should_stop()
                if stopping or driver.step >= driver.last_step:
                    break
                if job.replan:
                    tuner.observe(step)
                if replanner and replanner.observe(step):
                    self.folder.write_plan(driver.plan)
                    self.folder.note_event(driver.step, "plan")
                if self._is_time_to_save():
                    break
            self._export_if_due()
            stopping = stopping or self.should_stop()
            if stopping or self._is_best() or self._is_due(job.checkpoint_every) or self._is_time_to_save():
                self._save_checkpoint()
                stopping = stopping or self.should_stop()

    def _export_if_due(self) -> None:
        if self.job.export_every and self.driver.step % self.job.export_every == 0:
            for role in self.driver.setup.resolved.trained:
                self.export(role, self.driver.step)

    def _next_pause(self) -> int:
        """No task of a later step may overlap an evaluation or a save, where its time would go uncounted."""
        pause = self.driver.last_step
        for every in (self.job.eval_every, self.job.checkpoint_every, self.job.export_every):
            if every:
                pause = min(pause, (self.driver.step // every + 1) * every)
        return pause

    def _record_step(self, step: Step) -> None:
        """A step whose evaluation fails is recorded without it. A resume makes up for that."""
        self._trace.add(step.events)
        line = dict(step.metrics)
        try:
            if self._is_due(self.job.eval_every):
                line |= self._evaluate()
        except (StepError, JobError):
            self._write_step(step, line)
            raise
        self._write_step(step, line)
        self.gauges.publish(line, step.events, self.driver.plan)

    def _write_step(self, step: Step, line: dict[str, float]) -> None:
        """A large run writes the samples while its next step runs, and waits for them before it saves."""
        self._wait_for_samples()
        with recovery.explaining_a_full_disk(f"The record of step {step.number}", self.folder.path):
            if step.pending_samples:
                file = self.folder.samples_file(step.number)
                self._writing = (step.number, step.pending_samples.start_writing(file))
            self._record_metrics(line)
        self._recorded_step = step.number

    def _wait_for_samples(self) -> None:
        if self._writing is None:
            return
        number, wait_for_file = self._writing
        with recovery.explaining_a_full_disk(f"The record of step {number}", self.folder.path):
            wait_for_file()
        self._writing = None

    def _record_metrics(self, line: dict[str, float]) -> None:
        self.folder.append_metrics(line)
        self.trackers.log(line)
        self.progress(line, self.driver.last_step)

    def _evaluate(self, keeps_samples: bool = True) -> dict[str, float]:
        metrics, samples = self.driver.evaluate()
        if self.job.keep_best and self.job.keep_best not in metrics:
            raise JobError(f"keep_best: {unknown_name('metric', self.job.keep_best, metrics)}")
        if samples is not None and keeps_samples:
            with recovery.explaining_a_full_disk(
                f"The evaluation of step {self.driver.step}", self.folder.path
            ):
                self.folder.write_samples(self.driver.step, samples, "eval")
        return metrics

    def _is_due(self, every: int | None) -> bool:
        return self.driver.step >= self.driver.last_step or bool(every and self.driver.step % every == 0)

    def _is_time_to_save(self) -> bool:
        minutes = self.job.checkpoint_minutes
        return minutes > 0 and time.monotonic() - self._saved_at >= 60 * minutes

    def _is_best(self) -> bool:
        if not self.job.keep_best:
            return False
        candidates = {self.driver.step, *map(step_of, self.folder.checkpoints())}
        return self.folder.best_step(self.job.keep_best, candidates) == self.driver.step

    def _save_checkpoint(self) -> None:
        step = self.driver.step
        self._wait_for_samples()
        with recovery.explaining_a_full_disk(f"The checkpoint of step {step}", self.folder.path):
            self._trace.write()
            self.folder.save(step, self.driver.save, self.job.keep_checkpoints, self.job.keep_best)
        self._saved_step = step
        self._saved_at = time.monotonic()

    def _save_last_whole_step(self) -> None:
        """Its own failure must not hide the one for which the run stops."""
        step = self.driver.step
        if step == self._saved_step or step != self._recorded_step:
            return
        try:
            with waiting_for(f"Saving step {step}, once {_work_before_a_save(self.driver)}"):
                if self.driver.abandon_step():
                    self._save_checkpoint()
                    log.info("Step %d is saved. The same command resumes.", step)
                else:
                    log.warning("Step %d cannot be saved, since the next update has begun.", step)
        except RunError as error:
            log.warning("Step %d could not be saved. %s", step, error)


def _work_before_a_save(driver: Driver) -> str:
    """A checkpoint holds the steps that were drawn ahead, since their weights will be gone."""
    resolved = driver.setup.resolved
    rewards = [name for name in resolved.graph.reward_functions if name in resolved.loop]
    if rewards and any(node.staleness for node in resolved.samplers):
        return f"the steps that run ahead have been drawn, and scored by {' and '.join(rewards)}"
    return "the devices have ended their calls"
