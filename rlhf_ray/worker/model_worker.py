"""Every shard of every model on one device, and the tasks that run on them. It knows nothing of Ray."""

import gc
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from planner.dataflow import tasks
from planner.estimator.communicators import used_groups
from planner.geometry import shards, transfer

from ..engines.cuda_memory import release_cached_memory, use_expandable_segments
from ..engines.generation import builtin
from ..engines.mesh import Mesh, MeshFactory
from ..engines.replica import Replica
from ..engines.training.trainer import Trainer
from ..graph.columns import Columns, merge_columns
from ..graph.nodes import GenerateNode, TrainNode
from ..models.exporting.export import write_shard
from ..util.progress import working_on
from . import calls, state_files
from .deployment import Deployment
from .reallocate import reallocate
from .vllm_replicas import StartEngine, VllmReplicas
from .world import COLLECTIVE_TIMEOUT, ProcessWorld, Rendezvous

TrainingState = dict[str, dict[str, Tensor]]  # by part (weights, Adam's moments), then by tensor


@dataclass(frozen=True)
class TaskReport:
    """What the driver learns of a task. The samples themselves go through the object store."""

    device: int
    start: float  # seconds since the epoch
    end: float
    has_table: bool = False
    metrics: Mapping[str, float] = field(default_factory=dict)
    sent_bytes: int = 0


class ModelWorker:
    """Device `number` of the plan. Its methods are collective: all that share a task call them in one order."""

    def __init__(self, number: int, world: ProcessWorld, start_vllm: StartEngine) -> None:
        self.number, self._world, self._device = number, world, world.device
        self._replicas: dict[str, Replica] = {}  # by the replica's name
        self._trainers: dict[str, Trainer] = {}  # by role
        self._averages: dict[str, dict[str, Tensor]] = {}  # float32, where a follower's own weights are not
        self._host_state: dict[str, TrainingState] = {}
        self._vllm = VllmReplicas(number, start_vllm)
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
        """This device's view of each of its replicas, after it has started those that are on vLLM."""
        meshes = {
            replica: self.meshes.get([self.ranks[device] for device in replica.devices], replica.layout)
            for replica in dict.fromkeys(deployment.replicas.values())
            if replica.engine != "vllm"
        }
        for name, replica in deployment.replicas.items():
            if mesh := meshes.get(replica):
                shape = deployment.specs[replica.model].shape
                mesh.connect_groups(used_groups(deployment.kinds[name], shape, deployment.placements[name]))
        self._vllm.deploy(deployment.engines, self.meshes, self.ranks, threads)
        return {replica: mesh for replica, mesh in meshes.items() if mesh}

    def deploy(self, deployment: Deployment, threads: int) -> None:
        """Builds this device's shards: from state in host memory where there is some, else from the models' files."""
        with self._task("loading"):
            self._build_replicas(deployment, threads)

    def _build_replicas(self, deployment: Deployment, threads: int) -> None:
        self.clear()
        torch.set_num_threads(threads)
        self._deployment = deployment
        self._dtype = getattr(torch, deployment.dtype)
        for replica, mesh in self.make_groups(deployment, threads).items():
            self._vllm.make_room()
            role = replica.model
            load = role not in deployment.homes or (replica.home and role not in self._host_state)
            spec = deployment.specs[role]
            built = Replica(spec, mesh, dtype=self._dtype, sharded=replica.sharded, load=load)
            self._replicas[replica.name] = built
            if replica.home and role in deployment.optimizers:
                placement = deployment.placements[replica.name]
                self._trainers[role] = Trainer(built, deployment.optimizers[role], placement)
            elif replica.home and self._dtype != torch.float32:
                weights = built.weights().items()
                trained = {name: each for name, each in weights if shards.is_trained(spec.shape, name)}
                self._averages[role] = {name: each.float() for name, each in trained.items()}
            if replica.home and role in self._host_state:
                for part, tensors in self._state(role).items():
                    for name, tensor in self._host_state[role][part].items():
                        tensors[name].copy_(tensor)
                self._refresh(role)
            self._rest(replica.name)
        self._host_state = {}

    def clear(self) -> None:
        self._replicas, self._trainers, self._averages = {}, {}, {}
        gc.collect()
        release_cached_memory(self._device)

    def run(self, request: calls.CallRequest, columns: Columns) -> Iterator[tuple[dict[str, float], Columns]]:
        """A call's metrics and results, for each of its chunks."""
        with self._task(request.node.name):
            yield from self._run_call(request, columns)

    def _run_call(
        self, request: calls.CallRequest, columns: Columns
    ) -> Iterator[tuple[dict[str, float], Columns]]:
        node = request.node
        placement, copy = self._deployment.placements[node.name], self._deployment.replicas[node.name]
        self._vllm.make_room(keep=copy.name)
        request = replace(request, round=replace(request.round, store=self._world.store))
        replicas = request.round.replicas or copy.layout.dp
        if copy.engine == "vllm":
            leads = copy.layout.coordinates(copy.devices.index(self.number)).tp == 0
            draw = partial(self._vllm[copy.name].generate, replica=copy)
            yield from (({}, chunk) for chunk in calls.run_generate(draw, request, columns, leads / replicas))
            return
        replica, metrics, results = self._replicas[copy.name], {}, {}
        if isinstance(node, TrainNode):
            metrics = calls.run_train(self._trainers[node.role], request, columns)
        elif isinstance(node, GenerateNode):
            draw, drawn = partial(builtin.generate, replica, placement=placement), []
            for results in calls.run_generate(draw, request, columns, replica.mesh.leads / replicas):
                drawn.append(results)
                if len(drawn) <= len(request.chunk_shares):
                    yield {}, results
            if node.staleness:
                metrics = calls.sampler_gap(replica, placement, request, merge_columns(drawn))
        else:
            results = calls.run_infer(replica, placement, request, columns)
        self._rest(node.name)
        yield metrics, results

    def transfer(self, task: tasks.Task) -> TaskReport:
        with self._task(task.name):
            return self._transfer(task)

    def _transfer(self, task: tasks.Task) -> TaskReport:
        start, source, target = time.time(), task.source, task.target
        assert source and target
        spec, node = self._deployment.specs[target.model], self._deployment.devices_per_node
        self._vllm.make_room(keep=target.name)
        if target.engine == "vllm":
            move = partial(self._move, source=self._weights(source), dtype=self._dtype)
            sent = self._vllm.transfer(task, spec, self._dtype, node, move)
            return TaskReport(self.number, start, self._now(), sent_bytes=sent)
        routes = transfer.find_routes(spec.shape, source, target, node)
        into, blend = self._weights(target), None
        if task.kind == "average":
            into, blend = self._averages.get(target.model, into), 1 - self._deployment.emas[target.model]
        sent = self._move(routes, self._weights(source), into, self._dtype, blend)
        if task.kind == "average" and self.number in target.devices:
            self._refresh(target.model)
        return TaskReport(self.number, start, self._now(), sent_bytes=sent)

    def export(
        self, role: str, source: tasks.ReplicaSpec, files: list[list[str]], folder: str
    ) -> dict[str, str]:
        """Devices take turns at `files`: each gathers the tensors of one, writes it, and lets it go."""
        spec, devices = self._deployment.specs[role], source.devices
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
            self._move(routes, self._weights(source), mine, self._dtype)
            if mine:
                written |= write_shard(spec, mine, folder, first + devices.index(self.number), len(files))
        return written

    def save(self, role: str, folder: str) -> dict[str, Any]:
        spec, sharding = self._deployment.specs[role], self._deployment.state_sharding(role)
        share = transfer.owned_pieces(
            {device: sharding.trained_pieces(spec.shape, device) for device in sharding.devices}
        )[self.number]
        path = Path(folder, f"{role}-{sharding.devices.index(self.number):05d}.safetensors")
        return state_files.write_state(path, self._state(role), share)

    def verify(self, folder: str, files: list[dict[str, Any]]) -> list[str]:
        return [file["name"] for file in files if not state_files.is_intact(Path(folder), file)]

    def restore(self, role: str, paths: list[str]) -> None:
        wanted = self._deployment.state_sharding(role).trained_pieces(
            self._deployment.specs[role].shape, self.number
        )
        state_files.read_state(self._deployment.specs[role], paths, wanted, self._state(role))
        self._refresh(role)

    def updates(self, role: str, count: int | None = None) -> int:
        """Adam's count of updates, after setting it if one is given."""
        if count is not None:
            self._trainers[role].updates = count
        return self._trainers[role].updates

    def move_state_to_host(self) -> None:
        """Keeps only the training state, in host memory, so that two plans never share the device."""
        self._vllm.make_room()
        self._host_state = {}
        for role, home in self._deployment.homes.items():
            if self.number in home.devices:
                self._host_state[role] = {
                    part: _on_host(tensors) for part, tensors in self._state(role).items()
                }
        self.clear()

    def move_host_state(self, role: str, before: shards.Sharding, after: Deployment) -> None:
        spec, sharding = after.specs[role], after.state_sharding(role)
        routes = transfer.find_routes(spec.shape, before, sharding, after.devices_per_node)
        wanted = (
            shards.local_dims(sharding.trained_pieces(spec.shape, self.number))
            if self.number in sharding.devices
            else {}
        )
        old, new = self._host_state.pop(role, {}), {}
        parts = ("weights", "exp_avg", "exp_avg_sq") if role in after.optimizers else ("weights",)
        for part in parts:
            new[part] = {name: torch.empty(dims) for name, dims in wanted.items()}
            self._move(routes, old.pop(part, {}), new[part], torch.float32)
        if self.number in sharding.devices:
            self._host_state[role] = new

    @contextmanager
    def _task(self, name: str) -> Iterator[None]:
        """Memory that another task has cached would lie idle, in the pools of its streams."""
        if name != self._last_task:
            release_cached_memory(self._device)
        self._last_task = name
        with working_on(name):
            yield

    def _move(
        self, routes: Any, source: Mapping, target: Mapping, dtype: torch.dtype, blend: float | None = None
    ) -> int:
        return reallocate(
            routes, self.ranks, self.number, source, target, dtype=dtype, device=self._device, blend=blend
        )

    def _weights(self, replica: tasks.ReplicaSpec) -> dict[str, Tensor]:
        return self._replicas[replica.name].weights() if self.number in replica.devices else {}

    def _state(self, role: str) -> TrainingState:
        if role in self._trainers:
            return self._trainers[role].state()
        return {"weights": self._averages.get(role) or self._weights(self._deployment.homes[role])}

    def _refresh(self, role: str) -> None:
        """Carries overwritten float32 state over to the weights that compute."""
        home = self._deployment.homes[role]
        if role in self._trainers:
            self._vllm.make_room()
            self._replicas[home.name].onload()
            self._trainers[role].onload()
            self._trainers[role].refresh()
            self._rest(home.name)
        weights = self._weights(home)
        for name, average in self._averages.get(role, {}).items():
            weights[name].copy_(average)

    def _rest(self, call: str) -> None:
        """Offloads what the plan wants off the device after a call."""
        replica = self._deployment.replicas[call]
        trains = call == replica.name and replica.home and replica.model in self._trainers
        if trains and self._deployment.placements[call].offload:
            self._trainers[replica.model].offload()
        if replica.offload:
            self._replicas[replica.name].offload()

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        return time.time()


def _on_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.cpu() for name, tensor in tensors.items()}
