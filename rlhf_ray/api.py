"""The public faces of an experiment and of its run."""

import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from planner.hardware.cluster import Cluster
from planner.plan import Plan

from . import settings
from .experiment.resolved_graph import ResolvedGraph
from .experiment.setup import ExperimentSetup, PlanRequest
from .graph.builder import Graph

if TYPE_CHECKING:
    from .driver.pool import WorkerPool
    from .driver.summary import Step


class Experiment:
    """Everything that decides a run's result. A plan then decides only its speed.

    Args:
        graph: What one step computes.
        data: A path, a list of paths or of rows, or a dict as under `data` in a job file.
        batch_size: Rows of data in a step.
        steps: Where a learning-rate schedule ends, and how far `run.steps()` goes by default.
        epochs: The same, in passes over the data. With both, the earlier end counts.
        whole_batches: Whether an epoch is as many steps as the data has whole batches.
        seed: Of the row order, sampling, fresh heads and the search.
        dtype: "auto" is float32 on a CPU, and bfloat16 with float32 master weights on a GPU.
        workload: Lengths to plan for, as in a job file, so that planning reads no data.
        evaluation: Held-out sets and how to sample on them, as in a job file.

    Raises:
        JobError: An argument is wrong, or the graph calls no model.
    """

    def __init__(
        self,
        graph: Graph,
        data: Any = None,
        *,
        batch_size: int = 16,
        steps: int | None = None,
        epochs: int | None = None,
        whole_batches: bool = False,
        seed: int = 0,
        dtype: settings.Dtype = "auto",
        workload: Mapping[str, Any] | settings.WorkloadSettings | None = None,
        evaluation: Mapping[str, Any] | settings.EvaluationSettings | None = None,
    ) -> None:
        data = settings.parse_settings(settings.DataSettings, data, "data")
        evaluated = settings.parse_settings(settings.EvaluationSettings, evaluation or {}, "evaluation")
        # It is for the other layers of this package.
        self.setup = ExperimentSetup(
            data=data,
            batch_size=settings.parse_settings(settings.BatchSize, batch_size, "batch_size"),
            steps=settings.parse_settings(settings.Steps | None, steps, "steps"),
            epochs=settings.parse_settings(settings.Steps | None, epochs, "epochs"),
            whole_batches=settings.parse_settings(bool, whole_batches, "whole_batches"),
            dtype=settings.parse_settings(settings.Dtype, dtype, "dtype"),
            workload=settings.parse_settings(settings.WorkloadSettings, workload or {}, "workload"),
            resolved=ResolvedGraph(
                graph.definition, seed, data.chat_template, evaluated, data.max_image_pixels
            ),
        )

    def plan(
        self, cluster: Cluster | None = None, how: PlanRequest = "search", *, streaming: bool | None = None
    ) -> Plan:
        """Finds the fastest plan that fits. It needs no Ray, GPU or weights.

        Args:
            cluster: The devices to plan for; by default, this machine's. A profile that `rlhf-ray profile` has
                cached for the hardware is used.
            how: "search", "symmetric", "colocated", a dict that pins some calls, or a plan or plan file to
                estimate again.
            streaming: Whether responses go on to later calls in chunks; by default, where that gains.

        Returns:
            The plan, with its predicted time and memory.

        Raises:
            PlanError: No plan fits, or a pinned call cannot run as given.
            JobError: A model's config or the data cannot be read.
        """
        return self.setup.plan(cluster, how, streaming)

    def start(
        self,
        plan: Plan | None = None,
        *,
        wait_seconds: float = 30,
        call_timeout: float = 1800,
        host_timeout: float = settings.HOST_TIMEOUT,
    ) -> "Run":
        """Starts workers and loads the models, on the Ray cluster at hand or else on an embedded one.

        Args:
            plan: By default, one that is searched for the cluster.
            wait_seconds: How long to wait for the plan's devices.
            call_timeout: Seconds without progress on any device, after which a task counts as hung.
            host_timeout: Seconds after which a host that does not answer counts as lost.

        Returns:
            The run. Use it in a `with` block, or close it.

        Raises:
            JobError: The data, a model or a reward is wrong, or the devices do not come.
            RunError: A worker fails to start.
        """
        return Run(self, plan, wait_seconds, call_timeout, host_timeout=host_timeout)


class Run:
    """Made by `Experiment.start`. Between steps, every trained model is exactly as the last step left it.

    Every method raises RunError if a worker fails, or if the run is closed.
    """

    def __init__(
        self,
        experiment: Experiment,
        plan: Plan | None,
        wait_seconds: float,
        call_timeout: float,
        pool: "WorkerPool | None" = None,
        host_timeout: float = settings.HOST_TIMEOUT,
    ) -> None:
        from .driver.driver import Driver  # it loads Ray and torch, which planning does without

        # Like an experiment's `setup`, it is for the other layers of this package.
        self.driver = Driver(experiment.setup, plan, wait_seconds, call_timeout, pool, host_timeout)

    @property
    def plan(self) -> Plan:
        """The plan in force."""
        return self.driver.plan

    @property
    def step(self) -> int:
        """The number of steps that have ended."""
        return self.driver.step

    def steps(self, count: int | None = None) -> Iterator["Step"]:
        """Runs steps, and yields each as it ends.

        Args:
            count: How many more; by default, up to the experiment's `steps` or `epochs`.

        Raises:
            JobError: Neither `count` nor the experiment says how far to go.
        """
        return self.driver.steps(count)

    def evaluate(self) -> dict[str, float]:
        """Returns `eval_reward`, or `eval_loss` and the loss's metrics, over all rows of each held-out set."""
        return self.driver.evaluate().metrics

    def apply(self, plan: Plan) -> None:
        """Moves weights and optimizer state to another plan, on these devices or on more or fewer.

        Raises:
            PlanError: The plan is for another job, or does not fit.
        """
        self.driver.apply(self.driver.setup.plan(how=plan))

    def export(self, role: str, path: str | os.PathLike) -> None:
        """Writes a trained model as a folder that plain transformers loads.

        Raises:
            JobError: `role` is not trained, or `path` holds anything but an earlier export, unchanged.
        """
        self.driver.export(role, path)

    def save(self, path: str | os.PathLike) -> None:
        """Writes a checkpoint, which `restore` reads under any plan. The workers must share its folder.

        Raises:
            JobError: `path` holds anything but an earlier checkpoint.
        """
        self.driver.save(path)

    def restore(self, path: str | os.PathLike) -> None:
        """Goes on from a checkpoint of this experiment, as if it had never stopped.

        Raises:
            JobError: The checkpoint is damaged, or holds other models.
        """
        self.driver.restore(path)

    def close(self) -> None:
        """Ends the workers and reward processes, and the embedded Ray if the run started one."""
        self.driver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
