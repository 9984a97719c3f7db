"""What the driver tells every worker about the models that it is to hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from planner.dataflow import tasks
from planner.dataflow.graph import CallKind
from planner.geometry.layout import Placement
from planner.geometry.shards import Sharding

from ..engines.messages import AdamWConfig
from ..engines.vllm.settings import VllmSettings
from ..models.drafter import DrafterSpec
from ..models.spec import ModelSpec


@dataclass(frozen=True)
class Deployment:
    """An experiment's models under one plan."""

    specs: Mapping[str, ModelSpec]  # by role
    optimizers: Mapping[str, AdamWConfig]  # by trained role
    emas: Mapping[str, float]  # by role that follows another
    dtype: str
    kinds: Mapping[str, CallKind]  # by call
    placements: Mapping[str, Placement]  # by call
    replicas: Mapping[str, tasks.ReplicaSpec]  # by call
    devices_per_node: int
    engines: Mapping[tasks.ReplicaSpec, VllmSettings] = field(default_factory=dict)  # of those on vLLM
    drafters: Mapping[str, DrafterSpec] = field(default_factory=dict)  # by generate call that may have drafts

    @property
    def homes(self) -> dict[str, tasks.ReplicaSpec]:
        """The replica that is trained or averaged, by role."""
        return {replica.model: replica for replica in self.replicas.values() if replica.home}

    def state_sharding(self, role: str) -> Sharding:
        """How a model's float32 training state is spread."""
        home = self.homes[role]
        sharded = self.placements[home.name].zero >= 1 if role in self.optimizers else home.sharded
        return Sharding(home.devices, home.layout, sharded)
