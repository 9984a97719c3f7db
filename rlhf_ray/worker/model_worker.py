"""Every shard of every model on one device, and the tasks that run on them. It knows nothing of Ray.

It knows a generation engine only as an `EngineHost`. Before any work it has the other engines make room.
"""

import gc
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from planner.dataflow import tasks
from planner.dataflow.graph import EngineName
from planner.estimator.communicators import used_groups
from planner.geometry import shards, transfer

from ..buffer.metrics import MetricTotals
from ..engines.cuda_memory import release_cached_memory, use_expandable_segments
from ..engines.mesh import Mesh, MeshFactory
from ..engines.replica import Replica
from ..engines.training.trainer import Trainer
from ..graph.nodes import TrainNode
from ..models.exporting.export import write_shard
from ..models.vision.encoding import FROZEN_ENCODERS, ImageEncoder
from ..models.vision.tower import VisionTower
from ..util.progress import working_on
from . import passes, state_files
from .builtin_host import BuiltinHost
from .deployment import Deployment
from .engine_host import EngineHost
from .reallocate import reallocate
from .requests import (
    FEATURES,
    BatchRequest,
    CallInputs,
    CallRequest,
    ChunkResult,
    RoundRequest,
    TaskReport,
    TowerRequest,
)
from .vllm_host import StartEngine, VllmHost
from .world import COLLECTIVE_TIMEOUT, ProcessWorld, Rendezvous

TrainingState = dict[str, dict[str, Tensor]]  # by part (weights, Adam's moments), then by tensor


class ModelWorker:
    """Device `number` of the plan. Its methods are collective: all that share a task call them in one order."""

    def __init__(self, number: int, world: ProcessWorld, start_vllm: StartEngine) -> None:
        self.number = number
        self._world = world
        self._device = world.device
        self._replicas: dict[str, Replica] = {}  # by the replica's name
        self._trainers: dict[str, Trainer] = {}  # by role
        self._averages: dict[str, dict[str, Tensor]] = {}  # float32, where a follower's own weights are not
        self._encoders: dict[str, ImageEncoder] = {}  # by the call of a frozen tower
        self._host_state: dict[str, TrainingState] = {}
        self._engines: dict[EngineName, EngineHost] = {
            "builtin": BuiltinHost(number, self._replicas),
            "vllm": VllmHost(number, start_vllm, self._device),
        }
        self._last_task = ""

    def join(self, devices: list[int], rendezvous: Rendezvous) -> None:
        """Leaves the world that it is in, if any, for a new one of these devices."""
        if self._replicas:  # NCCL waits forever to destroy a communicator that a CUDA graph holds
            for replica in self._replicas.values():
                replica.graphs = None
            gc.collect()
        if self._device.type == "cuda":
            use_expandable_segments()
        self.ranks = {device: rank for rank, device in enumerate(devices)}
        self._world.join(self.ranks[self.number], len(devices), rendezvous)
        self.meshes = MeshFactory(self._device, COLLECTIVE_TIMEOUT)

    def make_groups(self, deployment: Deployment, threads: int) -> dict[tasks.ReplicaSpec, Mesh]:
        """This device's view of each replica whose shards it builds. It starts the engines too."""
        meshes = {
            replica: self.meshes.get([self.ranks[device] for device in replica.devices], replica.layout)
            for replica in dict.fromkeys(deployment.replicas.values())
            if self._engines[replica.engine].uses_own_shards
        }
        for name, replica in deployment.replicas.items():
            mesh = meshes.get(replica)
            if mesh:
                shape = deployment.specs[replica.model].shape
                mesh.connect_groups(used_groups(deployment.kinds[name], shape, deployment.placements[name]))
        for engine in self._engines.values():
            engine.deploy(deployment, self.meshes, self.ranks, threads)
        return {replica: mesh for replica, mesh in meshes.items() if mesh}

    def deploy(self, deployment: Deployment, threads: int) -> None:
        """Builds this device's shards: from state in host memory where there is some, else from the models' files."""
        with self._running_task("loading"):
            self._build_replicas(deployment, threads)

    def _build_replicas(self, deployment: Deployment, threads: int) -> None:
        self.clear()
        torch.set_num_threads(threads)
        self._deployment = deployment
        self._dtype = getattr(torch, deployment.dtype)
        for replica, mesh in self.make_groups(deployment, threads).items():
            self._make_room()
            role = replica.model
            load = role not in deployment.homes or (replica.home and role not in self._host_state)
            spec = deployment.specs[role]
            built = Replica(spec, mesh, dtype=self._dtype, sharded=replica.sharded, load=load)
            self._replicas[replica.name] = built
            if isinstance(built.model, VisionTower):
                self._encoders[replica.name] = ImageEncoder(built.model)
            if replica.home and role in deployment.optimizers:
                placement = deployment.placements[replica.name]
                self._trainers[role] = Trainer(built, deployment.optimizers[role], placement)
            elif replica.home and self._dtype != torch.float32:
                weights = built.weights().items()
                trained = {name: each for name, each in weights if shards.is_trained(spec.shape, name)}
                self._averages[role] = {name: each.float() for name, each in trained.items()}
            if replica.home and role in self._host_state:
                for part, tensors in self._training_state(role).items():
                    for name, tensor in self._host_state[role][part].items():
                        tensors[name].copy_(tensor)
                self._refresh_weights(role)
            self._offload_after(replica.name)
        self._host_state = {}

    def clear(self) -> None:
        self._replicas.clear()
        self._trainers.clear()
        self._averages.clear()
        self._encoders.clear()
        FROZEN_ENCODERS.clear()
        gc.collect()
        release_cached_memory(self._device)

    def run(self, request: CallRequest, inputs: CallInputs) -> Iterator[ChunkResult]:
        """Runs one task of a call, and yields each of its chunks."""
        name = request.node.name
        replica = self._deployment.replicas[name]
        with self._running_task(name):
            self._make_room(keep=replica.name)
            if isinstance(request, RoundRequest):
                request = replace(request, round=replace(request.round, store=self._world.store))
                chunks = self._engines[replica.engine].generate(replica, request, inputs.columns)
                for _ in request.chunk_shares:
                    yield next(chunks)
                (last,) = chunks
            elif isinstance(request, TowerRequest):
                last = self._encode_images(replica, inputs)
            else:
                last = self._run_batch(replica, request, inputs)
            self._offload_after(name)
            yield last

    def end_generation(self, call: str) -> None:
        """No further round of that call will read the weights that it has now."""
        replica = self._deployment.replicas[call]
        self._engines[replica.engine].end_generation(replica)

    def transfer(self, task: tasks.Task) -> TaskReport:
        """This device's part in reallocating weights, or in averaging them into a follower's."""
        source = task.source
        target = task.target
        assert source and target
        with self._running_task(task.name):
            start = time.time()
            self._make_room(keep=target.name)
            if task.kind == "average":
                sent = self._average_weights(source, target)
            else:
                send = partial(self._move_tensors, source=self._weights(source), dtype=self._dtype)
                sent = self._engines[target.engine].fill(task, send)
            return TaskReport(self.number, start, self._now(), sent_bytes=sent)

    def export(
        self, role: str, source: tasks.ReplicaSpec, files: list[list[str]], folder: str
    ) -> dict[str, str]:
        """Devices take turns at `files`: each gathers the tensors of one, writes it, and lets it go."""
        spec = self._deployment.specs[role]
        devices = source.devices
        written: dict[str, str] = {}
        dims = shards.logical_tensors(spec.shape)
        held = {
            device: shards.rank_pieces(spec.shape, source.layout, rank, sharded=source.sharded)
            for rank, device in enumerate(devices)
        }
        for first in range(0, len(files), len(devices)):
            turn = dict(zip(devices, files[first:], strict=False))
            wanted = {
                device: [shards.whole_piece(name, dims[name]) for name in names]
                for device, names in turn.items()
            }
            mine = {name: torch.empty(dims[name], dtype=self._dtype) for name in turn.get(self.number, [])}
            routes = transfer.match_pieces(held, wanted, self._deployment.devices_per_node)
            self._move_tensors(routes, self._weights(source), mine, self._dtype)
            if mine:
                written |= write_shard(spec, mine, folder, first + devices.index(self.number), len(files))
        return written

    def save(self, role: str, folder: str) -> dict[str, Any]:
        shape = self._deployment.specs[role].shape
        sharding = self._deployment.state_sharding(role)
        held = {device: sharding.trained_pieces(shape, device) for device in sharding.devices}
        share = transfer.owned_pieces(held)[self.number]
        path = Path(folder, f"{role}-{sharding.devices.index(self.number):05d}.safetensors")
        return state_files.write_state(path, self._training_state(role), share)

    def verify(self, folder: str, files: list[dict[str, Any]]) -> list[str]:
        return [file["name"] for file in files if not state_files.is_intact(Path(folder), file)]

    def restore(self, role: str, paths: list[str]) -> None:
        spec = self._deployment.specs[role]
        wanted = self._deployment.state_sharding(role).trained_pieces(spec.shape, self.number)
        state_files.read_state(spec, paths, wanted, self._training_state(role))
        self._refresh_weights(role)

    def count_updates(self, role: str) -> int:
        """Adam's."""
        return self._trainers[role].updates

    def set_updates(self, role: str, count: int) -> None:
        self._trainers[role].updates = count

    def move_state_to_host(self) -> None:
        """Keeps only the training state, in host memory, so that two plans never share the device."""
        self._make_room()
        self._host_state = {}
        for role, home in self._deployment.homes.items():
            if self.number in home.devices:
                self._host_state[role] = {
                    part: _on_host(tensors) for part, tensors in self._training_state(role).items()
                }
        self.clear()

    def move_host_state(self, role: str, before: shards.Sharding, after: Deployment) -> None:
        spec = after.specs[role]
        sharding = after.state_sharding(role)
        routes = transfer.find_routes(spec.shape, before, sharding, after.devices_per_node)
        wanted = {}
        if self.number in sharding.devices:
            wanted = shards.local_dims(sharding.trained_pieces(spec.shape, self.number))
        old = self._host_state.pop(role, {})
        new = {}
        parts = ("weights", "exp_avg", "exp_avg_sq") if role in after.optimizers else ("weights",)
        for part in parts:
            new[part] = {name: torch.empty(dims) for name, dims in wanted.items()}
            self._move_tensors(routes, old.pop(part, {}), new[part], torch.float32)
        if self.number in sharding.devices:
            self._host_state[role] = new

    def _run_batch(
        self, replica: tasks.ReplicaSpec, request: BatchRequest, inputs: CallInputs
    ) -> ChunkResult:
        metrics = MetricTotals()
        if isinstance(request.node, TrainNode):
            found = passes.run_train(self._trainers[replica.model], request, inputs)
            if self.number == replica.devices[0]:  # every rank has the same
                metrics.add_all(found)
            return ChunkResult({}, metrics)
        placement = self._deployment.placements[request.node.name]
        return ChunkResult(
            passes.run_infer(self._replicas[replica.name], placement, request, inputs), metrics
        )

    def _encode_images(self, replica: tasks.ReplicaSpec, inputs: CallInputs) -> ChunkResult:
        self._replicas[replica.name].onload()
        given = inputs.columns[FEATURES]
        encoded = self._encoders[replica.name].encode(list(given.values()))
        features = {id: image.features for id, image in zip(given, encoded, strict=True)}
        return ChunkResult({FEATURES: features}, MetricTotals())

    def _average_weights(self, source: tasks.ReplicaSpec, target: tasks.ReplicaSpec) -> int:
        role = target.model
        shape = self._deployment.specs[role].shape
        routes = transfer.find_routes(shape, source, target, self._deployment.devices_per_node)
        averages = self._averages.get(role) or self._weights(target)
        blend = 1 - self._deployment.emas[role]
        sent = self._move_tensors(routes, self._weights(source), averages, self._dtype, blend)
        if self.number in target.devices:
            self._refresh_weights(role)
        return sent

    def _make_room(self, keep: str | None = None) -> None:
        for engine in self._engines.values():
            engine.make_room(keep)

    @contextmanager
    def _running_task(self, name: str) -> Iterator[None]:
        """Memory that another task has cached would lie idle, in the pools of its streams."""
        if name != self._last_task:
            release_cached_memory(self._device)
        self._last_task = name
        with working_on(name):
            yield

    def _move_tensors(
        self,
        routes: Sequence,
        source: Mapping,
        target: Mapping,
        dtype: torch.dtype,
        blend: float | None = None,
    ) -> int:
        return reallocate(
            routes, self.ranks, self.number, source, target, dtype=dtype, device=self._device, blend=blend
        )

    def _weights(self, replica: tasks.ReplicaSpec) -> dict[str, Tensor]:
        return self._replicas[replica.name].weights() if self.number in replica.devices else {}

    def _training_state(self, role: str) -> TrainingState:
        if role in self._trainers:
            return self._trainers[role].state()
        return {"weights": self._averages.get(role) or self._weights(self._deployment.homes[role])}

    def _refresh_weights(self, role: str) -> None:
        """Carries overwritten float32 state over to the weights that compute."""
        home = self._deployment.homes[role]
        if role in self._trainers:
            self._make_room()
            self._replicas[home.name].onload()
            self._trainers[role].onload()
            self._trainers[role].refresh()
            self._offload_after(home.name)
        weights = self._weights(home)
        for name, average in self._averages.get(role, {}).items():
            weights[name].copy_(average)

    def _offload_after(self, call: str) -> None:
        """Offloads what the plan wants off the device after a call."""
        replica = self._deployment.replicas[call]
        trains = call == replica.name and replica.home and replica.model in self._trainers
        if trains and self._deployment.placements[call].offload:
            self._trainers[replica.model].offload()
        if replica.offload and replica.name in self._replicas:
            self._replicas[replica.name].offload()

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        return time.time()


def _on_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.cpu() for name, tensor in tensors.items()}
