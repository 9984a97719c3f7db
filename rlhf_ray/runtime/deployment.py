"""What the driver tells every worker about the models that it is to hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from planner import shards, tasks
from planner.layout import Layout, Placement

from ..engines import vllm
from ..engines.messages import AdamW
from ..models.spec import ModelSpec


class Cut(NamedTuple):
    """How a model's training state is spread over devices."""

    devices: range
    layout: Layout
    sharded: bool

    def pieces(self, spec: ModelSpec, device: int) -> list[shards.Piece]:
        rank = self.devices.index(device)
        return shards.pieces(spec.shape, self.layout, rank, sharded=self.sharded, trained_only=True)


@dataclass(frozen=True)
class Deployment:
    """An experiment's models under one plan."""

    specs: Mapping[str, ModelSpec]  # by role
    optimizers: Mapping[str, AdamW]  # by trained role
    emas: Mapping[str, float]  # by role that follows another
    dtype: str
    placements: Mapping[str, Placement]  # by call
    replicas: Mapping[str, tasks.Replica]  # by call
    devices_per_node: int
    engines: Mapping[tasks.Replica, vllm.Settings] = field(default_factory=dict)  # of those on vLLM

    @property
    def homes(self) -> dict[str, tasks.Replica]:
        return {replica.model: replica for replica in self.replicas.values() if replica.home}

    def cut(self, role: str) -> Cut:
        home = self.homes[role]
        sharded = self.placements[home.name].zero >= 1 if role in self.optimizers else home.sharded
        return Cut(home.devices, home.layout, sharded)
