"""`rlhf-ray train`: a job, run through the Python API into its folder."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from .checkpoint import DamagedCheckpointError
from .errors import JobError
from .hardware import local_cluster, ray_cluster
from .job import Job
from .run import Run
from .run_folder import RunFolder, identity
from .runtime import connection
from .trace import Trace

log = logging.getLogger(__name__)

Progress = Callable[[dict[str, float], int], None]  # a line of metrics, and the last step's number


def train(job: Job, progress: Progress) -> None:
    experiment = job.experiment()
    experiment._check()
    folder = RunFolder(Path(job.output))
    with ExitStack() as stack:
        if external := connection.is_external():
            stack.enter_context(connection.connected())
        kind = "cpu" if job.cluster.device == "cpu" else None
        plan = experiment.plan(
            job.cluster.resolve(lambda: ray_cluster(kind) if external else local_cluster()), job.plan
        )
        connection.refuse_beyond_this_machine(plan)
        stack.enter_context(folder.claimed(identity(job, experiment._train.fingerprint)))
        log.info(
            "Plan for %s, predicted %.3g s a step: %s",
            plan.cluster,
            plan.step_seconds,
            folder.path / "plan.json",
        )
        limits = {"wait_seconds": job.cluster.wait_seconds, "call_timeout": job.cluster.call_timeout}
        run = stack.enter_context(experiment.start(plan, **limits))
        _resume(run, folder)
        folder.write_job(job)
        folder.write_plan(run.plan)
        _run_steps(job, run, folder, progress)
        for role in experiment._program.trained:
            run.export(role, folder.path / "export" / role)
    log.info("Done: %s", folder.path)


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


def _run_steps(job: Job, run: Run, folder: RunFolder, progress: Progress) -> None:
    last, trace = run._last_step, Trace()

    def record(line: dict[str, float]) -> None:
        folder.append_metrics(line)
        progress(line, last)

    def due(step: int, every: int | None) -> bool:
        return step == last or bool(every and step % every == 0)

    if run.step == 0 and (before := run.evaluate()):
        record({"step": 0, **before})
    while run.step < last:
        # No task of a later step may overlap an evaluation or a save, where its time would go uncounted.
        pause = next(
            s for s in range(run.step + 1, last + 1) if due(s, job.eval_every) or due(s, job.checkpoint_every)
        )
        for step in run.steps(pause - run.step):
            trace.add(step._events)
            if step.samples is not None:
                folder.write_samples(step.number, step.samples)
            record(step.metrics | (run.evaluate() if due(step.number, job.eval_every) else {}))
        trace.write(folder.path / "trace.json")
        if due(run.step, job.checkpoint_every):
            run.save(folder.checkpoint(run.step))
            folder.prune(job.keep_checkpoints)
