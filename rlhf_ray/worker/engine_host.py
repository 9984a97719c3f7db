"""What a worker needs of a generation engine. It is to the worker what `EngineRules` are to the planner."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from torch import Tensor

from planner.dataflow.tasks import ReplicaSpec, Task

from ..engines.mesh import MeshFactory
from ..graph.columns import Columns
from .deployment import Deployment
from .requests import ChunkResult, RoundRequest


class SendWeights(Protocol):
    """Collective: moves the source's weights along those routes, into `target`. It gives the bytes that it sent."""

    def __call__(self, routes: Sequence, *, target: Mapping[str, Tensor]) -> int: ...


class EngineHost(Protocol):
    """All replicas of one engine on one device. The workers that share a replica call each method in one order."""

    uses_own_shards: bool  # whether the worker builds a replica's weights, as it does for any other call

    def deploy(
        self, deployment: Deployment, meshes: MeshFactory, ranks: Mapping[int, int], threads: int
    ) -> None:
        """Starts what it needs for a plan. Every worker calls this, with a replica on the engine or not."""

    def generate(
        self, replica: ReplicaSpec, request: RoundRequest, columns: Columns
    ) -> Iterator[ChunkResult]:
        """Runs a round, and yields every chunk of it."""

    def end_generation(self, replica: ReplicaSpec) -> None:
        """No further round will read the weights that the replica has now."""

    def fill(self, task: Task, send: SendWeights) -> int:
        """This device's part in giving the task's target new weights. Returns the bytes that it sent."""

    def make_room(self, keep: str | None = None) -> None:
        """Frees the device for other work, but for the replica of that name."""
