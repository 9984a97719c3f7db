"""What every rank does in a rehearsal: the tasks of one step of a plan, as the driver would send them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import networkx as nx

from planner.dataflow import tasks
from planner.dataflow.graph import Call, Dataflow
from planner.dataflow.lengths import longest_lengths
from planner.engines.vllm import engine_layout
from planner.estimator.call_time import rank_sequences
from planner.plan import Plan

from ..engines.messages import AdamWConfig, SamplingParams
from ..engines.vllm.settings import VllmSettings
from ..models.spec import ModelSpec
from ..worker.deployment import Deployment

STOP = 0  # the token that ends a response or a turn


@dataclass(frozen=True)
class RehearsalScript:
    """Calls on a stock forward pass are left out: transformers reads values, which a rehearsal lacks."""

    flow: Dataflow  # with its engines chosen
    plan: Plan
    specs: Mapping[str, ModelSpec]  # by role
    dtype: str
    # By call: how it draws its tokens, or how those that it scores were drawn. By default, plainly.
    samplings: Mapping[str, SamplingParams] = field(default_factory=dict)

    @cached_property
    def left_out(self) -> list[str]:
        return [
            call.name for call in self.flow.placed if not (call.is_tower or self.flow.shape(call).splittable)
        ]

    @cached_property
    def deployment(self) -> Deployment:
        flow = self.flow
        found = tasks.replicas_by_call(flow, self.plan.calls)
        replicas = {name: replica for name, replica in found.items() if name not in self.left_out}
        roles = {replica.model for replica in replicas.values()}
        return Deployment(
            specs=self.specs,
            optimizers={role: AdamWConfig() for role in roles if flow.trainer(role)},
            emas={role: 0.99 for role in roles if flow.models[role].follows},
            dtype=self.dtype,
            kinds={call.name: call.kind for call in flow.placed},
            placements=self.plan.calls,
            replicas=replicas,
            devices_per_node=self.plan.cluster.devices_per_node,
            engines={each: self._settings(each) for each in replicas.values() if each.engine == "vllm"},
        )

    @cached_property
    def order(self) -> list[tasks.Task]:
        """The tasks that give devices work, in one of the orders in which the driver may send them."""
        graph = tasks.lower_to_tasks(replace(self.flow, chunks=self.plan.chunks), self.plan.calls)
        same_step = nx.DiGraph((source, target) for source, target, lag in graph.edges(data="lag") if not lag)
        later: dict[str, list[str]] = {}
        for name, task in graph.nodes(data="task"):
            if task.kind == "reallocate" and self.flow.call(task.target.name).staleness:
                # Weights for a later step may come at once after a call that lags, while vLLM has its cache.
                same_step.remove_node(name)
                later[task.target.name] = [name]
        names = [each for name in nx.topological_sort(same_step) for each in (name, *later.get(name, ()))]
        return [task for name in names if self._is_played(task := graph.nodes[name]["task"])]

    def sampling(self, call: Call) -> SamplingParams:
        given = self.samplings.get(call.name, SamplingParams())
        return replace(given, max_new_tokens=longest_lengths(call.work)[1], stop_ids=(STOP,))

    def alone_on_builtin(self, call: Call) -> "RehearsalScript":
        """A generate call by itself, in the same layout on the built-in engine."""
        alone = replace(call, engine="builtin", inputs=(), staleness=0, per_sample=False)
        role = str(call.model)
        flow = replace(self.flow, models={role: self.flow.models[role]}, calls=(alone,))
        return replace(
            self, flow=flow, plan=replace(self.plan, calls={call.name: self.plan.calls[call.name]})
        )

    def _is_played(self, task: tasks.Task) -> bool:
        """A chunk that only waits for responses belongs to the round that an earlier one has started."""
        subject = task.call or task.target
        return bool(task.devices and subject and not task.waits and subject.name not in self.left_out)

    def _settings(self, replica: tasks.ReplicaSpec) -> VllmSettings:
        spec = self.specs[replica.model]
        placement = self.plan.calls[replica.name]
        work = self.flow.call(replica.name).work
        return VllmSettings(
            spec=spec,
            dtype=self.dtype,
            layout=engine_layout(placement.layout),
            vocab=spec.shape.vocab,
            max_tokens=sum(longest_lengths(work)),
            max_sequences=rank_sequences(work.sequences, placement.layout),
            kv_cache_tokens=placement.kv_cache_tokens or 0,
            micro_batch_tokens=placement.micro_batch_tokens,
            trained=self.flow.trainer(replica.model) is not None,
        )
