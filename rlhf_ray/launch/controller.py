"""One attempt at a job: from its folder's last checkpoint to its last step, on the driver."""

import logging
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Literal, Self

from planner.errors import PlanError
from planner.plan import Plan

from ..driver.driver import Driver
from ..driver.manifest import DamagedCheckpointError
from ..driver.pool import WorkerPool
from ..errors import JobError
from ..experiment.setup import CheckedInputs, ExperimentSetup
from ..jobfile import Job
from ..output.forking import fork_changes, source_checkpoint
from ..output.run_folder import RunFolder
from ..settings.secrets import remember_secrets
from ..util.waiting import waiting_for
from . import recovery
from .elasticity import ElasticPlan
from .link import Progress
from .monitoring import RayGauges
from .step_loop import StepLoop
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
    interrupted: Callable[[], bool] = lambda: False,
) -> None:
    """Runs in a claimed folder, on `pool` or on workers of its own. After a WorkerLostError, call it again.

    The launcher itself has the `setup` already. With `should_stop` it ends its step and saves. If it is `interrupted`
    too, it saves the step before instead.
    """
    remember_secrets(launch_spec.job.as_written())
    if setup is None:
        setup = launch_spec.job.experiment().setup.with_checked_inputs(launch_spec.inputs)
    elastic = ElasticPlan(launch_spec.job, setup, launch_spec.plan)
    limits = launch_spec.job.cluster
    for growths in count():
        with ExitStack() as stack:
            workers = pool
            if workers is None:
                recovery.remove_placement_groups(launch_spec.name)
                name = f"{launch_spec.name}.{restarts}"
                if growths:
                    name += f"+{growths}"
                workers = WorkerPool(limits.wait_seconds, limits.call_timeout, name, limits.host_timeout)
                stack.callback(workers.close)
            with recovery.diagnosing_failures(workers, lambda: elastic.plan):
                if restarts or growths:
                    RunFolder(Path(launch_spec.job.output)).refuse_edited_code(launch_spec.job)
                    elastic.start_again(workers)
                    setup.check()
                else:
                    _start_workers(setup, launch_spec.plan, workers)
            job = launch_spec.job
            if _run_on(workers, job, setup, elastic, progress, should_stop, interrupted, restarts) != "grown":
                return


def _start_workers(setup: ExperimentSetup, plan: Plan, pool: WorkerPool) -> None:
    """The tokenizers load meanwhile, as both take seconds."""
    with (
        ThreadPoolExecutor(1) as background,
        waiting_for(
            f"Starting the workers of {len(plan.devices)} devices"
            if len(plan.devices) > 1
            else "Starting the worker"
        ),
    ):
        checked = background.submit(setup.check)
        pool.grow(plan.calls, plan.cluster)
        checked.result()


def _run_on(
    pool: WorkerPool,
    job: Job,
    setup: ExperimentSetup,
    elastic: ElasticPlan,
    progress: Progress,
    should_stop: Callable[[], bool],
    interrupted: Callable[[], bool],
    restarts: int,
) -> Literal["done", "stopped", "grown"]:
    folder = RunFolder(Path(job.output))
    limits = job.cluster
    with ExitStack() as stack:
        with recovery.diagnosing_failures(pool, lambda: elastic.plan):
            with recovery.explaining_a_full_disk("A new file", folder.path):
                recovery.refuse_unshared(pool, folder.path)
            with waiting_for("Loading the models"):
                driver = Driver(setup, elastic.plan, limits.wait_seconds, limits.call_timeout, pool)
            stack.callback(driver.close)
        stack.enter_context(recovery.diagnosing_failures(pool, lambda: driver.plan))
        with recovery.explaining_a_full_disk("The run's record", folder.path):
            _resume(driver, folder, job)
            if restarts or folder.metrics():
                folder.note_event(driver.step, "restart")
                with suppress(PlanError):
                    if Plan.load(folder.path / "plan.json").calls != driver.plan.calls:
                        folder.note_event(driver.step, "plan")
            folder.write_job(job)
            folder.write_plan(driver.plan)
        trackers = stack.enter_context(Trackers(job, folder, driver.step, strict=not restarts))
        first = driver.step

        def pauses() -> bool:
            return should_stop() or (first < driver.step < driver.last_step and elastic.grows())

        gauges = stack.enter_context(closing(RayGauges(folder.path.name, pool, restarts)))
        loop = StepLoop(elastic.job, driver, folder, gauges, trackers, progress, pauses)
        driver.interrupted = interrupted
        with elastic.watching():
            finished = loop.run()
        if not finished:
            trackers.outcome = "stopped"
            if not should_stop():
                return "grown"
            log.info("Stopped after step %d. The same command resumes.", driver.step)
            return "stopped"
        for role in setup.resolved.trained:
            loop.export(role)
    log.info("Done: %s", folder.path)
    return "done"


def _resume(driver: Driver, folder: RunFolder, job: Job) -> None:
    source = source_checkpoint(job)
    if source:
        with waiting_for(f"Reading {source}"):
            driver.restore(source, fork_changes(job, driver.setup, source))
    checkpoints = folder.checkpoints()
    for path in checkpoints:
        try:
            with waiting_for(f"Reading {path}", quiet_seconds=8):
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
