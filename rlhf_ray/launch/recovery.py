"""What a controller does about its cluster's faults: lost nodes, unshared folders and too little memory."""

import logging
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import ray
from ray.util.placement_group import PlacementGroup

from planner.errors import PlanError
from planner.hardware.cluster import Cluster
from planner.plan import Plan

from ..cluster.discovery import remaining_cluster
from ..driver import probes
from ..driver.pool import WorkerPool
from ..errors import JobError, RunError, WorkerLostError
from ..experiment.setup import ExperimentSetup
from ..jobfile import Job

log = logging.getLogger(__name__)

# torch's allocators, Python's and Ray's memory monitor. Ray lists the kernel's OOM killer among the possible
# causes of every death, so that says nothing.
OUT_OF_MEMORY = re.compile(
    r"[^\n]*(OutOfMemoryError|CUDA (error: )?out of memory|DefaultCPUAllocator|MemoryError|low on memory)[^\n]*"
)
VISIBLE_SECONDS = 5.0  # for a new file to show on another node
NODE_DEATH_SECONDS = 45.0  # Ray goes on listing a dead node until it has missed enough heartbeats


def remove_placement_groups(prefix: str) -> None:
    """Those of a controller that died stay reserved as long as the launcher lives."""
    for id, group in ray.util.placement_group_table().items():
        if group["name"].startswith(prefix) and group["state"] != "REMOVED":
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(id)))


def start_on_the_rest(
    job: Job, setup: ExperimentSetup, plan: Plan, pool: WorkerPool, shortage: JobError
) -> tuple[Job, Plan]:
    """`plan`'s devices did not come back. Plans for those that remain, and starts their workers."""
    while cluster := _smaller_than(plan.cluster):
        log.warning("Only %s remain. Planning again.", cluster)
        job, plan = _plan_again(job, setup, cluster)
        try:
            pool.grow(plan.calls, plan.cluster)
        except JobError as error:  # another node may have gone meanwhile
            shortage = error
        else:
            return job, plan
    raise RunError(f"The run cannot start again. {shortage}")


def _smaller_than(cluster: Cluster) -> Cluster | None:
    """What is left of it, once Ray lists less. None if nothing is left, or if nothing is lost."""
    deadline = time.monotonic() + NODE_DEATH_SECONDS
    while (rest := remaining_cluster(cluster)) and rest.size >= cluster.size:
        if time.monotonic() > deadline:
            return None
        time.sleep(0.5)
    return rest


def _plan_again(job: Job, setup: ExperimentSetup, cluster: Cluster) -> tuple[Job, Plan]:
    try:
        return job, setup.plan(cluster, job.plan, job.streaming)
    except PlanError as error:
        if job.plan == "search":
            raise RunError(f"Devices were lost, and the job does not fit the rest. {error}") from None
        log.warning("The job's `plan` does not fit them, so one is searched for. %s", error)
    return _plan_again(job.but(plan="search"), setup, cluster)


def refuse_unshared(pool: WorkerPool, folder: Path) -> None:
    marker = folder / f".shared-{uuid.uuid4().hex}"
    marker.touch()
    try:
        deadline = time.monotonic() + VISIBLE_SECONDS
        while True:
            blind = probes.blind_to(pool, marker)
            if not blind:
                return
            if time.monotonic() > deadline:
                device, node = next(iter(blind.items()))
                raise JobError(
                    f"output: the worker of device {device}, on the node {node}, cannot see or write {folder}. "
                    "Every worker writes its share of a checkpoint, so choose a folder that all nodes mount."
                )
            time.sleep(0.5)
    finally:
        marker.unlink(missing_ok=True)


@contextmanager
def diagnosing_failures(pool: WorkerPool, plan: Callable[[], Plan]) -> Iterator[None]:
    """Sorts failures into those worth another try, as WorkerLostError, and those that would come again."""
    try:
        yield
    except (RunError, ray.exceptions.RayError) as error:
        device = re.search(r"device (\d+)", str(error).partition("\n")[0])
        if device and (cause := OUT_OF_MEMORY.search(str(error))):
            peak = probes.peak_memory_now(pool, int(device[1]))
            what = str(error).partition("\n")[0].rstrip(":.")
            raise RunError(explain_memory(what, cause[0].strip(), plan(), int(device[1]), peak)) from None
        if isinstance(error, RunError):
            raise
        raise WorkerLostError(f"Ray lost a step's samples, as happens when a node dies.\n{error}") from None


def explain_memory(what: str, cause: str, plan: Plan, device: int, peak_bytes: int | None) -> str:
    hardware, predicted = plan.cluster.hardware, plan.peak_memory_gib[device]
    actual = f"had used {peak_bytes / 2**30:.2f} GiB when it asked for more" if peak_bytes else "is gone"
    items = ", ".join(f"{item} {gib:.2f}" for item, gib in plan.fullest_device_gib.items())
    return (
        f"Out of memory: {what}.\n{cause}\n"
        f"Device {device} was predicted to peak at {predicted:.2f} GiB of {hardware.memory_gib:.1f}, and its "
        f"worker {actual}. Predicted on the fullest device, in GiB: {items}.\n"
        "Leave the planner less, with `cluster.device: {like: NAME, memory_gib: LESS}`; or pin the call with "
        "smaller `micro_batch_tokens`, `recompute`, `zero` or `offload`; or add devices. If `workload` gives "
        "lengths, check them against the data. The same folder resumes after any of these."
    )
