"""The vLLM engines on one worker's device: which of them run, sleep, or get new weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from planner.dataflow import tasks
from planner.engines import vllm

from ..engines.mesh import MeshFactory
from ..engines.vllm.settings import VllmSettings
from ..models.parallel.collectives import CommGroup
from ..models.spec import ModelSpec

if TYPE_CHECKING:
    from .vllm_replica import VllmReplica

# Takes an engine's settings, its devices, their workers and a number of threads.
StartEngine = Callable[[VllmSettings, range, CommGroup, int], "VllmReplica"]


class VllmReplicas:
    def __init__(self, number: int, start: StartEngine) -> None:
        self._number, self._start = number, start
        self._engines: dict[str, VllmReplica] = {}  # by the replica's name

    def __getitem__(self, name: str) -> VllmReplica:
        return self._engines[name]

    def deploy(
        self,
        wanted: Mapping[tasks.ReplicaSpec, VllmSettings],
        meshes: MeshFactory,
        ranks: Mapping[int, int],
        threads: int,
    ) -> None:
        """Every worker calls this. An engine takes long to start, so one that a new plan leaves as it is stays."""
        mine: dict[str, tuple[VllmSettings, range, CommGroup]] = {}
        for replica, settings in wanted.items():
            for first in replica.devices[:: settings.tp]:
                devices = range(first, first + settings.tp)
                # A wait in NCCL would spin on the very GPU that vLLM is using.
                peers = meshes.group([ranks[device] for device in devices], "objects")
                if self._number in devices:
                    mine[replica.name] = settings, devices, peers
        for name, engine in list(self._engines.items()):
            if name in mine and mine[name][:2] == (engine.settings, engine.devices) and not engine.failed:
                engine.peers = mine[name][2]
            else:
                self._engines.pop(name).close()
        for name, place in mine.items():
            if name not in self._engines:
                self.make_room()
                self._engines[name] = self._start(*place, threads)

    def make_room(self, keep: str | None = None) -> None:
        """An engine sleeps only when something else needs its device, so one with devices of its own never does."""
        for name, engine in self._engines.items():
            if name != keep:
                engine.sleep()

    def transfer(
        self,
        task: tasks.Task,
        spec: ModelSpec,
        dtype: torch.dtype,
        devices_per_node: int,
        move: Callable[..., int],
    ) -> int:
        """This device's part in filling the target's engines. Like `move(routes, target=)`, it gives bytes sent."""
        source, target = task.source, task.target
        assert source and target
        routes, sent = _routes(spec.shape, source, target.devices, devices_per_node), 0

        def gather(into: Mapping[str, Tensor], names: Sequence[str] = ()) -> None:
            nonlocal sent
            sent += move([route for name in names or into for route in routes[name]], target=into)

        if self._number in target.devices:
            self._engines[target.name].fill(gather, dtype)
        else:
            for names in vllm.weight_buckets(spec.shape, dtype.itemsize):
                gather({}, names)
        return sent


_routes = lru_cache(maxsize=4)(vllm.weight_routes)
