"""The vLLM engines on one worker's device: which of them run, sleep, or get new weights.

At most one is awake, and none while the device does other work.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from planner.dataflow.tasks import ReplicaSpec, Task
from planner.engines import vllm, vllm_weights
from planner.geometry import shards, transfer
from planner.shapes.model import ModelShape

from ..buffer.metrics import MetricTotals
from ..engines.generation.episodes import EncodeImages
from ..engines.mesh import MeshFactory
from ..engines.vllm.settings import VllmSettings
from ..graph.columns import Columns
from ..graph.trajectory import trajectory_columns
from ..models.parallel.collectives import CommGroup
from ..models.vision.encoding import ImageEncoder, encode_frozen
from ..models.vision.tower import VisionTower
from .deployment import Deployment
from .engine_host import SendWeights
from .generation import run_round, with_encoder
from .requests import ChunkResult, RoundRequest

if TYPE_CHECKING:
    from .vllm_replica import VllmReplica

# Takes an engine's settings, its devices, their workers and a number of threads.
StartEngine = Callable[[VllmSettings, tuple[int, ...], CommGroup, int], "VllmReplica"]

_weight_rounds = lru_cache(maxsize=4)(vllm_weights.weight_rounds)


class _EnginePlace(NamedTuple):
    settings: VllmSettings
    devices: tuple[int, ...]
    peers: CommGroup


class VllmHost:
    """An `EngineHost`."""

    uses_own_shards = False

    def __init__(self, number: int, start: StartEngine, device: torch.device) -> None:
        self._device = device
        self._number = number
        self._start = start
        self._engines: dict[str, VllmReplica] = {}  # by the replica's name
        # Likewise, on the first device of a DP replica: a copy of the tower, if that is trained.
        self._towers: dict[str, ImageEncoder] = {}

    def deploy(
        self, deployment: Deployment, meshes: MeshFactory, ranks: Mapping[int, int], threads: int
    ) -> None:
        """An engine takes long to start, so one that a new plan leaves as it is stays."""
        self._deployment = deployment
        places: dict[str, _EnginePlace] = {}
        for replica, settings in deployment.engines.items():
            for devices in vllm.engine_devices(replica.devices, replica.layout):
                # A wait in NCCL would spin on the very GPU that vLLM is using.
                peers = meshes.group([ranks[device] for device in devices], "objects")
                if self._number in devices:
                    places[replica.name] = _EnginePlace(settings, devices, peers)
        for name, engine in list(self._engines.items()):
            place = places.get(name)
            if place and place.devices == engine.devices and engine.can_serve(place.settings):
                engine.peers = place.peers
            else:
                self._engines.pop(name).close()
        self._towers = {}
        for replica, settings in deployment.engines.items():
            if settings.spec.shape.trains_tower and self._number in _first_devices(replica):
                tower = VisionTower(settings.spec, getattr(torch, deployment.dtype)).to_empty(
                    device=self._device
                )
                if not settings.trained:
                    tower.load_weights()
                self._towers[replica.name] = ImageEncoder(tower)
        for name, place in places.items():
            if name not in self._engines:
                self.make_room()
                self._engines[name] = self._start(place.settings, place.devices, place.peers, threads)

    def generate(
        self, replica: ReplicaSpec, request: RoundRequest, columns: Columns
    ) -> Iterator[ChunkResult]:
        engine = self._engines[replica.name]
        own_share = engine.leads / len(request.replicas or range(replica.layout.dp))
        encode: EncodeImages
        if replica.name in self._towers:
            encode = self._towers[replica.name].encode
        else:
            spec = self._deployment.specs[replica.model]
            encode = partial(encode_frozen, spec, getattr(torch, self._deployment.dtype), self._device)
            request = with_encoder(request, encode)
        draw = partial(
            engine.generate, replica=replica, schedule=request.draft_schedule, encode_images=encode
        )
        for chunk in run_round(draw, request, columns, own_share):
            drawn = trajectory_columns(request.node.name, chunk)
            yield ChunkResult(drawn, MetricTotals(), engine.take_drafts())

    def end_generation(self, replica: ReplicaSpec) -> None:
        self._engines[replica.name].end_generation()

    def fill(self, task: Task, send: SendWeights) -> int:
        source = task.source
        target = task.target
        assert source and target
        shape = self._deployment.specs[target.model].shape
        dtype = getattr(torch, self._deployment.dtype)
        sent = self._fill_tower(shape, source, target, send) if shape.trains_tower else 0
        shape = replace(shape, tower=None) if shape.trains_tower else shape
        rounds = _weight_rounds(shape, source, target, self._deployment.devices_per_node, dtype.itemsize)
        waiting = iter(rounds)

        def gather_next(into: Mapping[str, Tensor]) -> None:
            nonlocal sent
            sent += send(next(waiting), target=into)

        if self._number in target.devices:
            rank = target.devices.index(self._number)
            chunks = source.layout.pp * source.layout.vpp
            buckets = vllm_weights.rank_buckets(shape, target.layout, rank, dtype.itemsize, chunks)
            self._engines[target.name].fill(buckets, gather_next, dtype)
        else:
            for _ in rounds:
                gather_next({})
        return sent

    def make_room(self, keep: str | None = None) -> None:
        """An engine sleeps only when something else needs its device, so one with devices of its own never does."""
        for name, engine in self._engines.items():
            if name != keep:
                engine.sleep()

    def _fill_tower(
        self, shape: ModelShape, source: ReplicaSpec, target: ReplicaSpec, send: SendWeights
    ) -> int:
        assert shape.tower
        held = {device: source.trained_pieces(shape, device) for device in source.devices}
        whole = [shards.whole_piece(name, dims) for name, dims in shape.tower.tensors]
        wanted = dict.fromkeys(_first_devices(target), whole)
        routes = transfer.match_pieces(held, wanted, self._deployment.devices_per_node)
        tensors: dict[str, Tensor] = {}
        if encoder := self._towers.get(target.name):
            encoder.forget_features()
            tensors = {name: parameter.detach() for name, parameter in encoder.tower.tensors().items()}
        return send(routes, target=tensors)


def _first_devices(replica: ReplicaSpec) -> list[int]:
    """Of its DP replicas."""
    return [replica.devices[replica.layout.rank(number, 0, 0)] for number in range(replica.layout.dp)]
