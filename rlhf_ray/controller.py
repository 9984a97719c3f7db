"""One attempt at a job: from its folder's last checkpoint to its last step, through the Python API."""

import logging
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from planner.plan import Plan

from . import recovery
from .checkpoint import DamagedCheckpointError
from .errors import JobError
from .experiment import Experiment
from .job import Job
from .link import Progress
from .models.spec import ModelSpec
from .monitoring import Monitor
from .replanning import Replanner
from .run import Run
from .run_folder import RunFolder
from .runtime.pool import Pool
from .trace import Trace
from .trackers import Trackers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Orders:
    """All that the launcher has worked out, so that no attempt tokenizes or searches again."""

    job: Job
    known: dict[str, Any]  # attributes of the job's experiment
    specs: dict[str, ModelSpec]  # by role, with their weights checked
    plan: Plan
    name: str  # begins the name of every actor and placement group of every attempt

    @classmethod
    def of(cls, job: Job, experiment: Experiment, plan: Plan) -> Self:
        """From an experiment that has been checked."""
        known = {name: getattr(experiment, name) for name in ("_train", "_eval", "_engines")}
        return cls(job, known, experiment._program.specs, plan, f"rlhf-ray-{uuid.uuid4().hex[:6]}")


def control(
    orders: Orders,
    progress: Progress,
    should_stop: Callable[[], bool] = lambda: False,
    restarts: int = 0,
    pool: Pool | None = None,
    experiment: Experiment | None = None,
) -> None:
    """Runs in a claimed folder, on `pool` or on workers of its own. After a WorkerLostError, call it again.

    The process that gave the orders has their `experiment` already.
    """
    job, folder = orders.job, RunFolder(Path(orders.job.output))
    limits = job.cluster.wait_seconds, job.cluster.call_timeout
    if experiment is None:
        experiment = job.experiment()
        vars(experiment).update(orders.known)
        experiment._program.trust(orders.specs)
    with ExitStack() as stack:
        if pool is None:
            recovery.remove_placement_groups(orders.name)
            pool = stack.enter_context(closing(Pool(*limits, name=f"{orders.name}.{restarts}")))
        with recovery.diagnosed(pool, lambda: orders.plan):
            job, plan = _start_workers(orders, experiment, pool, restarts)
            recovery.refuse_unshared(pool, folder.path)
        with recovery.diagnosed(pool, lambda: plan):
            run = stack.enter_context(Run(experiment, plan, *limits, pool))
        with recovery.diagnosed(pool, lambda: run.plan):
            _resume(run, folder)
            folder.write_job(orders.job)
            folder.write_plan(run.plan)
            trackers = stack.enter_context(closing(Trackers(job, folder, run.step, strict=not restarts)))

            def record(line: dict[str, float]) -> None:
                folder.append_metrics(line)
                trackers.log(line)
                progress(line, run._last_step)

            _run_steps(job, run, folder, Monitor(folder.path.name, pool, restarts), record, should_stop)
            if run.step < run._last_step:
                log.info("Stopped after step %d. The same command resumes.", run.step)
                return
            for role in experiment._program.trained:
                run.export(role, folder.path / "export" / role)
    log.info("Done: %s", folder.path)


def _start_workers(orders: Orders, experiment: Experiment, pool: Pool, restarts: int) -> tuple[Job, Plan]:
    """Returns the job and the plan as they can run. The tokenizers load meanwhile, as both take seconds."""
    with ThreadPoolExecutor(1) as background:
        checked = background.submit(experiment._check)
        try:
            pool.grow(orders.plan.calls, orders.plan.cluster)
        except JobError as shortage:
            if not restarts:
                raise
            checked.result()
            return recovery.start_on_the_rest(orders.job, experiment, orders.plan, pool, shortage)
        checked.result()
    return orders.job, orders.plan


def _resume(run: Run, folder: RunFolder) -> None:
    checkpoints = folder.checkpoints()
    for path in checkpoints:
        try:
            run.restore(path)
        except DamagedCheckpointError as error:
            if path == checkpoints[-1]:
                raise JobError(
                    f"{error} No earlier one is left. To start again, choose another output."
                ) from None
            log.warning("%s Trying the one before it.", error)
        else:
            log.info("Resuming after step %d.", run.step)
            break
    folder.rewind(run.step)


def _run_steps(
    job: Job,
    run: Run,
    folder: RunFolder,
    monitor: Monitor,
    record: Callable[[dict[str, float]], None],
    should_stop: Callable[[], bool],
) -> None:
    last, stopping = run._last_step, should_stop()

    def due(step: int, every: int | None) -> bool:
        return step == last or bool(every and step % every == 0)

    if run.step == 0 and not stopping and (before := run.evaluate()):
        record({"step": 0, **before})
    trace = Trace(folder.path / "trace.json", run.step)
    searched = job.plan == "search" or isinstance(job.plan, dict)
    replanner = Replanner(run, job.plan, job.streaming, last) if job.replan and searched else None
    while run.step < last and not stopping:
        # No task of a later step may overlap an evaluation or a save, where its time would go uncounted.
        pause = next(
            s for s in range(run.step + 1, last + 1) if due(s, job.eval_every) or due(s, job.checkpoint_every)
        )
        for step in run.steps(pause - run.step):
            trace.add(step._events)
            if step.samples is not None:
                folder.write_samples(step.number, step.samples)
            line = step.metrics | (run.evaluate() if due(step.number, job.eval_every) else {})
            record(line)
            monitor.publish(line, step._events, run.plan)
            if stopping := should_stop():
                break
            if replanner and replanner.observe(step):
                folder.write_plan(run.plan)
        if stopping or due(run.step, job.checkpoint_every):
            trace.write()
            folder.save(run.step, run.save, job.keep_checkpoints)
            stopping = should_stop()
