"""On a cluster, runs the controller as the one worker of a Ray Train run, which restarts it after a loss.

Ray Train's own processes import this module, so it imports neither torch nor the job.
"""

import logging
import tempfile
import traceback
import warnings
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray import train

from planner.errors import PlanError

from ..cluster import ray_internals
from ..errors import JobError, RunError, WorkerLostError
from ..util.redaction import redact
from . import link
from .restarts import StopSignals, gave_up

if TYPE_CHECKING:
    from .controller import LaunchSpec

log = logging.getLogger(__name__)

# To record a run, Ray Train uses an option that Ray Data has deprecated, and the user would see the warning.
warnings.filterwarnings("ignore", "`ExecutionOptions.exclude_resources` is deprecated")

TRAIN_SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",  # how soon it hears that the controller has ended
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # a process that would watch the controller's node alone
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


def supervise(launch_spec: "LaunchSpec", environment: dict[str, str], progress: link.Progress) -> None:
    """Returns when the run is done or was stopped by SIGTERM, and raises what the controller raised."""
    from ..cluster.connection import environment_with

    limit, failure = launch_spec.job.max_restarts, None
    # This lists the run and its attempts in the dashboard's Train API.
    variables = TRAIN_SETTINGS | {"RAY_TRAIN_ENABLE_STATE_TRACKING": str(int(ray_internals.has_dashboard()))}
    # Ray's own sockets are in this folder, so its processes see it even from another container.
    with tempfile.TemporaryDirectory(prefix="rlhf-", dir=ray.get_runtime_context().get_temp_dir()) as folder:

        def show(metrics: dict[str, float], last: int) -> None:
            signals.has_progress = True
            progress(metrics, last)

        launcher = link.LauncherLink(Path(folder), environment, launch_spec, show, limit)
        signals = StopSignals(launcher.ask_to_stop, launcher.interrupt)
        with closing(launcher), signals.handled(), environment_with(variables):
            try:
                _trainer(Path(folder), Path(launch_spec.job.output).name, limit, signals).fit()
            except SystemExit:  # how Ray Train ends a run that it has aborted on Ctrl-C
                raise KeyboardInterrupt from None
            except (train.TrainingFailedError, ray.exceptions.RayError) as error:
                failure = error
    if launcher.finished:
        return
    if launcher.error and not isinstance(launcher.error, WorkerLostError):
        raise launcher.error
    raise gave_up(max(0, launcher.starts - 1), limit, launcher.error or f"The controller died: {failure}")


def _trainer(folder: Path, name: str, max_restarts: int, signals: StopSignals) -> Any:
    # The controller stays beside the launcher, where the job's files are. It claims no core, since a head node
    # often offers none. It never calls `ray.train.report`, which blocks: the run folder is the record.
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return ray_internals.data_parallel_trainer(signals.takes_ctrl_c)(
        partial(_run_controller, folder),
        scaling_config=train.ScalingConfig(
            num_workers=1, resources_per_worker={"memory": 2**20}, label_selector=here
        ),
        run_config=train.RunConfig(
            name=name,
            storage_path=str(folder / "train"),
            failure_config=train.FailureConfig(
                max_failures=max_restarts, controller_failure_limit=3, max_preemption_failures=max_restarts
            ),
            callbacks=[_RetryOnlyLosses(folder)],
            logging_config=train.LoggingConfig(log_level="CRITICAL"),
        ),
    )


class _RetryOnlyLosses(train.UserCallback):
    """Ray Train retries whatever its worker raises, but never what a callback raises."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        if link.failed_for_good(self._folder):
            raise RunError(str(worker_exceptions[0]))


def _run_controller(folder: Path) -> None:
    launcher = link.ControllerLink(folder)
    logger = logging.getLogger("rlhf_ray")
    logger.addHandler(launcher)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        launch_spec = launcher.launch_spec()
        from .controller import run_attempt

        run_attempt(
            launch_spec,
            launcher.progress,
            launcher.should_stop,
            launcher.restarts,
            interrupted=launcher.interrupted,
        )
    except (JobError, PlanError, RunError, OSError) as error:
        launcher.end(error)
        raise RunError(redact(str(error))) from None  # Ray Train's record of the run shows this
    except Exception:
        failure = RunError(f"The controller failed:\n{redact(traceback.format_exc())}")
        launcher.end(failure)
        raise failure from None
    launcher.end(None)
