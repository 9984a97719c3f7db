"""Runs a job on fewer devices while some are lost, and on all of them again when they are back."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import ray

from planner.errors import PlanError
from planner.hardware.cluster import Cluster
from planner.plan import Plan

from ..cluster.discovery import nodes_of_other_kinds, remaining_cluster
from ..cluster.hosts import RayNode, host_name, live_and_silent_nodes
from ..driver.pool import WorkerPool
from ..errors import JobError, RunError
from ..experiment.setup import ExperimentSetup
from ..jobfile import Job

log = logging.getLogger(__name__)

TRIES = 3  # to start on what is there, since another node may go meanwhile
POLL_SECONDS = 2.0
LEAST_WAIT_SECONDS = 3.0  # for the devices of the attempt before to be free


class ElasticPlan:
    """`job` and `plan` are as they can run now. A job's own `plan` gives way to a search where it does not fit."""

    def __init__(self, job: Job, setup: ExperimentSetup, plan: Plan) -> None:
        self.job, self.plan = job, plan
        self._whole, self._setup = (job, plan), setup
        self._smaller: tuple[Job, Plan] | None = None  # to go back to, if the devices that came are taken
        self._seen: set[str] = set()  # the nodes for which a plan has been made
        self._newly_live: list[RayNode] | None = None

    def start_again(self, pool: WorkerPool) -> None:
        """Starts workers after a loss, or after `grows`. Raises RunError if the job cannot run on what there is."""
        limits, (_, silent) = self.job.cluster, live_and_silent_nodes()
        # A host that is silent now has been waited for already.
        seconds = limits.wait_seconds - limits.host_timeout if silent else limits.wait_seconds
        shortage = self._start(pool, silent, seconds)
        if shortage and self._smaller:
            log.warning("The run cannot grow. %s", shortage)
            self.job, self.plan = self._smaller
            shortage = self._start(pool, silent, limits.wait_seconds)
        for _ in range(TRIES if shortage else 0):
            live, silent = live_and_silent_nodes()
            if not (cluster := self._cluster_on(live)):
                break
            if cluster.size < self._whole[1].cluster.size:
                without = f", without {', '.join(map(host_name, silent))}" if silent else ""
                log.warning("Only %s remain%s. Planning again.", cluster, without)
            self._seen = {node["NodeID"] for node in live}
            self.job, self.plan = self._plan_for(cluster)
            if not (shortage := self._start(pool, silent, 0)):
                break
        if shortage:
            raise RunError(f"The run cannot start again. {shortage}")

    @contextmanager
    def watching(self) -> Iterator[None]:
        """While devices are missing, looks for new nodes. A thread does, since a silent node is slow to ask."""
        ended = threading.Event()

        def watch() -> None:
            known = self._seen
            while not ended.wait(POLL_SECONDS):
                with suppress(ray.exceptions.RayError):
                    live, _ = live_and_silent_nodes()
                    ids = {node["NodeID"] for node in live}
                    self._newly_live, self._seen = (live if ids - self._seen else None), self._seen & ids
                    for node in live:
                        if node["NodeID"] not in known:
                            log.info("The host %s is there, and may join after this step.", host_name(node))
                    known = ids

        thread = threading.Thread(target=watch, daemon=True)
        if self.plan.cluster.size < self._whole[1].cluster.size:
            thread.start()
        try:
            yield
        finally:
            ended.set()
            if thread.is_alive():
                thread.join(10)

    def grows(self) -> bool:
        """Between two steps: whether devices have come back that the job would use. If so, `plan` is for them."""
        live, self._newly_live = self._newly_live, None
        if not live or not (ids := {node["NodeID"] for node in live}) - self._seen:
            return False
        self._seen = ids
        cluster = self._cluster_on(live)
        if not cluster or cluster.size <= self.plan.cluster.size:
            return False
        job, plan = self._plan_for(cluster)
        if len(plan.devices) <= len(self.plan.devices) and job.plan == self.job.plan:
            log.info("There are %s now, but no plan for them is faster.", cluster)
            return False
        log.info("There are %s now. Saving a checkpoint, to go on there.", cluster)
        self._smaller, self.job, self.plan = (self.job, self.plan), job, plan
        return True

    def _cluster_on(self, live: list[RayNode]) -> Cluster | None:
        whole = self._whole[1].cluster
        others = nodes_of_other_kinds(whole, live)
        return remaining_cluster(whole, [node for node in live if node["NodeID"] not in others])

    def _start(self, pool: WorkerPool, silent: list[RayNode], seconds: float) -> JobError | None:
        avoid = [node["NodeID"] for node in silent]
        try:
            pool.find_nodes(self.plan.calls, self.plan.cluster, avoid, max(seconds, LEAST_WAIT_SECONDS))
            pool.grow(self.plan.calls, self.plan.cluster)
        except JobError as shortage:
            return shortage
        return None

    def _plan_for(self, cluster: Cluster) -> tuple[Job, Plan]:
        job, whole = self._whole
        if cluster.size == whole.cluster.size:
            return job, whole
        if job.plan != "search":
            try:
                return job, self._setup.plan(cluster, job.plan, job.streaming)
            except PlanError as error:
                log.warning("The job's `plan` does not fit them, so one is searched for. %s", error)
        try:
            return job.but(plan="search"), self._setup.plan(cluster, "search", job.streaming)
        except PlanError as error:
            raise RunError(f"Devices were lost, and the job does not fit the rest. {error}") from None
