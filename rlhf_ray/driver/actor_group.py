"""An actor group: one model in one layout, on the workers of its devices."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import ray

from planner.dataflow.tasks import ReplicaSpec, Task

from ..worker.calls import CallRequest
from ..worker.model_worker import TaskReport
from .pool import WorkerPool

CallWaiter = Callable[[], tuple[list[TaskReport], list[ray.ObjectRef]]]


@dataclass(frozen=True)
class ActorGroup:
    """Each method submits at once, and returns a function that waits for the result."""

    pool: WorkerPool
    replica: ReplicaSpec

    def call(self, request: CallRequest, step: int, tables: Sequence[ray.ObjectRef]) -> CallWaiter:
        """Each wait gives the next chunk's reports, and its tables, which stay in the object store."""
        replicas = request.replicas or range(self.replica.layout.dp)
        return self.call_each(request.node.name, step, dict.fromkeys(replicas, (request, *tables)))

    def call_each(self, name: str, step: int, arguments: Mapping[int, Sequence]) -> CallWaiter:
        """As `call`, with a request and tables for each DP replica that takes part."""
        streams = {
            device: self.pool.workers[device]
            .call.options(name=f"{name} rank {rank}")
            .remote(*arguments[replica])
            for rank, device in enumerate(self.replica.devices)
            if (replica := self.replica.layout.coordinates(rank).dp) in arguments
        }

        def wait() -> tuple[list[TaskReport], list[ray.ObjectRef]]:
            reports = self.pool.gather(f"{name} of step {step}", streams)
            return list(reports.values()), [
                next(streams[device]) for device in streams if reports[device].has_table
            ]

        return wait

    def fill(self, task: Task, step: int) -> Callable[[], list[TaskReport]]:
        """Reallocates into this group from the task's source, whose workers take part."""
        refs = {}
        for device in sorted(set().union(*task.devices)):
            transfer = self.pool.workers[device].transfer.options(name=f"{task.name} device {device}")
            refs[device] = transfer.remote(task)
        return lambda: list(self.pool.gather(f"{task.kind} {task.name} of step {step}", refs).values())
