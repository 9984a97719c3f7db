"""One attempt at a job: from its folder's last checkpoint to its last step, on the driver."""

import logging
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from planner.plan import Plan

from ..driver.checkpoint import DamagedCheckpointError
from ..driver.driver import Driver
from ..driver.pool import WorkerPool
from ..driver.replanning import Replanner
from ..errors import JobError
from ..experiment.setup import CheckedInputs, ExperimentSetup
from ..jobfile import Job
from ..output.run_folder import RunFolder
from ..output.trace import ChromeTrace
from . import recovery
from .link import Progress
from .monitoring import RayGauges
from .trackers import Trackers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LaunchSpec:
    """All that the launcher has worked out, so that no attempt tokenizes or searches again."""

    job: Job
    inputs: CheckedInputs
    plan: Plan
    name: str  # begins the name of every actor and placement group of every attempt

    @classmethod
    def of(cls, job: Job, setup: ExperimentSetup, plan: Plan) -> Self:
        """From an experiment that has been checked."""
        return cls(job, setup.checked_inputs(), plan, f"rlhf-ray-{uuid.uuid4().hex[:6]}")


def run_attempt(
    launch_spec: LaunchSpec,
    progress: Progress,
    should_stop: Callable[[], bool] = lambda: False,
    restarts: int = 0,
    pool: WorkerPool | None = None,
    setup: ExperimentSetup | None = None,
) -> None:
    """Runs in a claimed folder, on `pool` or on workers of its own. After a WorkerLostError, call it again.

    The launcher itself has the `setup` already.
    """
    job, folder = launch_spec.job, RunFolder(Path(launch_spec.job.output))
    limits = job.cluster.wait_seconds, job.cluster.call_timeout
    if setup is None:
        setup = job.experiment().setup
        setup.adopt(launch_spec.inputs)
    with ExitStack() as stack:
        if pool is None:
            recovery.remove_placement_groups(launch_spec.name)
            pool = stack.enter_context(closing(WorkerPool(*limits, name=f"{launch_spec.name}.{restarts}")))
        with recovery.diagnosing_failures(pool, lambda: launch_spec.plan):
            job, plan = _start_workers(launch_spec, setup, pool, restarts)
            recovery.refuse_unshared(pool, folder.path)
        with recovery.diagnosing_failures(pool, lambda: plan):
            driver = stack.enter_context(closing(Driver(setup, plan, *limits, pool)))
        with recovery.diagnosing_failures(pool, lambda: driver.plan):
            _resume(driver, folder)
            folder.write_job(launch_spec.job)
            folder.write_plan(driver.plan)
            trackers = stack.enter_context(closing(Trackers(job, folder, driver.step, strict=not restarts)))

            def record(line: dict[str, float]) -> None:
                folder.append_metrics(line)
                trackers.log(line)
                progress(line, driver.last_step)

            _run_steps(job, driver, folder, RayGauges(folder.path.name, pool, restarts), record, should_stop)
            if driver.step < driver.last_step:
                log.info("Stopped after step %d. The same command resumes.", driver.step)
                return
            for role in setup.resolved.trained:
                driver.export(role, folder.path / "export" / role)
    log.info("Done: %s", folder.path)


def _start_workers(
    launch_spec: LaunchSpec, setup: ExperimentSetup, pool: WorkerPool, restarts: int
) -> tuple[Job, Plan]:
    """Returns the job and the plan as they can run. The tokenizers load meanwhile, as both take seconds."""
    with ThreadPoolExecutor(1) as background:
        checked = background.submit(setup.check)
        try:
            pool.grow(launch_spec.plan.calls, launch_spec.plan.cluster)
        except JobError as shortage:
            if not restarts:
                raise
            checked.result()
            return recovery.start_on_the_rest(launch_spec.job, setup, launch_spec.plan, pool, shortage)
        checked.result()
    return launch_spec.job, launch_spec.plan


def _resume(driver: Driver, folder: RunFolder) -> None:
    checkpoints = folder.checkpoints()
    for path in checkpoints:
        try:
            driver.restore(path)
        except DamagedCheckpointError as error:
            if path == checkpoints[-1]:
                raise JobError(
                    f"{error} No earlier one is left. To start again, choose another output."
                ) from None
            log.warning("%s Trying the one before it.", error)
        else:
            log.info("Resuming after step %d.", driver.step)
            break
    folder.rewind(driver.step)


def _run_steps(
    job: Job,
    driver: Driver,
    folder: RunFolder,
    monitor: RayGauges,
    record: Callable[[dict[str, float]], None],
    should_stop: Callable[[], bool],
) -> None:
    last, stopping = driver.last_step, should_stop()

    def due(step: int, every: int | None) -> bool:
        return step == last or bool(every and step % every == 0)

    if driver.step == 0 and not stopping and (before := driver.evaluate()):
        record({"step": 0, **before})
    trace = ChromeTrace(folder.path / "trace.json", driver.step)
    searched = job.plan == "search" or isinstance(job.plan, dict)
    replanner = Replanner(driver, job.plan, job.streaming, last) if job.replan and searched else None
    while driver.step < last and not stopping:
        # No task of a later step may overlap an evaluation or a save, where its time would go uncounted.
        pause = next(
            s
            for s in range(driver.step + 1, last + 1)
            if due(s, job.eval_every) or due(s, job.checkpoint_every)
        )
        for step in driver.steps(pause - driver.step):
            trace.add(step.events)
            if step.samples is not None:
                folder.write_samples(step.number, step.samples)
            line = step.metrics | (driver.evaluate() if due(step.number, job.eval_every) else {})
            record(line)
            monitor.publish(line, step.events, driver.plan)
            if stopping := should_stop():
                break
            if replanner and replanner.observe(step):
                folder.write_plan(driver.plan)
        if stopping or due(driver.step, job.checkpoint_every):
            trace.write()
            folder.save(driver.step, driver.save, job.keep_checkpoints)
            stopping = should_stop()
