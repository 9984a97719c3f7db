"""The built-in engine on one worker's device. It generates on the worker's own shards."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import torch

from planner.dataflow.tasks import ReplicaSpec, Task
from planner.geometry import transfer
from planner.geometry.layout import Layout, Placement

from ..buffer.metrics import MetricTotals
from ..engines.generation import builtin
from ..engines.generation.builtin import Drafting
from ..engines.generation.relay import ReplicaRelay
from ..engines.infer import infer
from ..engines.mesh import MeshFactory
from ..engines.messages import TokenBatch
from ..engines.replica import Replica
from ..graph.columns import Columns
from ..graph.trajectory import Trajectory, trajectory_columns
from ..images.tokens import unpack_images
from ..models.vision.encoding import encode_frozen
from .deployment import Deployment
from .engine_host import SendWeights
from .generation import run_round, with_encoder
from .requests import ChunkResult, RoundRequest


class BuiltinHost:
    """An `EngineHost`."""

    uses_own_shards = True

    def __init__(self, number: int, shards: Mapping[str, Replica]) -> None:
        """`shards` is the worker's, by a replica's name."""
        self._number = number
        self._shards = shards
        self._small_models: dict[str, Replica] = {}  # that draft, by call

    def deploy(
        self, deployment: Deployment, meshes: MeshFactory, ranks: Mapping[int, int], threads: int
    ) -> None:
        self._deployment = deployment
        self._small_models = {}
        for call, drafter in deployment.drafters.items():
            replica = deployment.replicas[call]
            if drafter.model and replica.engine == "builtin" and self._leads(replica):
                alone = meshes.get([ranks[self._number]], Layout())
                assert alone
                self._small_models[call] = Replica(
                    drafter.model, alone, dtype=getattr(torch, deployment.dtype)
                )

    def generate(
        self, replica: ReplicaSpec, request: RoundRequest, columns: Columns
    ) -> Iterator[ChunkResult]:
        shards = self._shards[replica.name]
        placement = self._deployment.placements[request.node.name]
        drafting = self._drafting_for(request)
        if shards.spec.frozen_tower:
            request = with_encoder(
                request, partial(encode_frozen, shards.spec, shards.dtype, shards.mesh.device)
            )
        draw = partial(builtin.generate, shards, placement=placement, drafting=drafting)
        own_share = shards.mesh.leads / len(request.replicas or range(replica.layout.dp))
        probes: list[Trajectory] = []
        chunks = run_round(draw, request, columns, own_share)
        for number, chunk in enumerate(chunks):
            probes += [each for id, each in chunk.items() if id in request.probes and each.finished]
            metrics = MetricTotals()
            is_last = number == len(request.chunk_shares)
            if is_last and request.probes:
                metrics = _measure_gap(shards, placement, request, probes)
            tally = drafting.tally if drafting and is_last and shards.mesh.leads else None
            yield ChunkResult(trajectory_columns(request.node.name, chunk), metrics, tally)

    def end_generation(self, replica: ReplicaSpec) -> None:
        """Its weights stay."""

    def fill(self, task: Task, send: SendWeights) -> int:
        source = task.source
        target = task.target
        assert source and target
        shape = self._deployment.specs[target.model].shape
        routes = transfer.find_routes(shape, source, target, self._deployment.devices_per_node)
        weights = self._shards[target.name].weights() if self._number in target.devices else {}
        return send(routes, target=weights)

    def make_room(self, keep: str | None = None) -> None:
        """Its cache is gone after each round, and the worker offloads its shards where the plan says."""

    def _leads(self, replica: ReplicaSpec) -> bool:
        """Whether this device is the first of a DP replica."""
        if self._number not in replica.devices:
            return False
        place = replica.layout.coordinates(replica.devices.index(self._number))
        return place.tp == place.pp == 0

    def _drafting_for(self, request: RoundRequest) -> Drafting | None:
        call = request.node.name
        drafter = self._deployment.drafters.get(call)
        if drafter is None or not request.draft_schedule:
            return None
        return Drafting(
            request.draft_schedule, has_model=drafter.kind == "model", model=self._small_models.get(call)
        )


def _measure_gap(
    shards: Replica, placement: Placement, request: RoundRequest, own_probes: list[Trajectory]
) -> MetricTotals:
    """Collective: `logprob_gap` for lagging generation, whose weights the trainer no longer has.

    The trainer's forward pass runs here instead. A DP replica that can run alone takes the probes that it has ended.
    """
    mesh = shards.mesh
    if placement.lockstep:
        replicas = None
        probes = [probe for own in mesh.all.gather_objects(own_probes) for probe in own]
    else:
        replicas = (mesh.replica,)
        relay = ReplicaRelay(mesh)
        probes = relay.ask_first_rank(lambda: own_probes)
        relay.wait_for_sends()
    metrics = MetricTotals()
    if not probes:
        return metrics

    def optional_field(name: str) -> list[np.ndarray] | None:
        return None if getattr(probes[0], name) is None else [getattr(probe, name) for probe in probes]

    images = [image for row, _ in request.probes for image in request.images.get(row, ())]
    for packed in optional_field("images") or ():
        images += unpack_images(packed)
    sequences = TokenBatch(
        images=images,
        tokens=[probe.tokens for probe in probes],
        mask=[probe.trained for probe in probes],
        groups=np.arange(len(probes)),
        sampling=request.sampling,
        kept=optional_field("kept"),
        starts=optional_field("starts"),
        routes=optional_field("routes"),
    )
    for index, logprobs in infer(shards, sequences, "logprobs", placement, replicas=replicas).items():
        gaps = abs(logprobs - probes[index].logprobs)
        metrics.add("logprob_gap", float(gaps.mean()) if len(gaps) else 0.0, len(gaps))
    return metrics
