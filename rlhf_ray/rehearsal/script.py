"""What every rank does in a rehearsal: one step of a plan, on made-up samples that reach its peak of memory."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from types import SimpleNamespace
from typing import Any

import networkx as nx
import numpy as np

from planner.dataflow import tasks
from planner.dataflow.graph import Call, Dataflow
from planner.dataflow.lengths import longest_lengths
from planner.estimator.call_time import rank_sequences, update_count
from planner.plan import Plan

from ..engines.messages import AdamWConfig, Outputs, SamplingParams
from ..engines.vllm.engine import VllmSettings
from ..graph.columns import Columns
from ..graph.nodes import BATCH, GenerateNode, InferNode, Sequences, TrainNode, Value
from ..models.spec import ModelSpec
from ..worker.calls import CallRequest
from ..worker.deployment import Deployment

STOP = 0  # the token that ends a response


@dataclass(frozen=True)
class RehearsalScript:
    """Calls on a stock forward pass are left out: transformers reads values, which meta tensors lack."""

    flow: Dataflow  # with its engines chosen
    plan: Plan
    specs: Mapping[str, ModelSpec]  # by role
    dtype: str

    @cached_property
    def left_out(self) -> list[str]:
        return [call.name for call in self.flow.placed if not self.flow.shape(call).splittable]

    @cached_property
    def deployment(self) -> Deployment:
        flow, plan = self.flow, self.plan
        found = tasks.replicas_by_call(flow, plan.calls)
        replicas = {name: replica for name, replica in found.items() if name not in self.left_out}
        roles = {replica.model for replica in replicas.values()}
        return Deployment(
            self.specs,
            {role: AdamWConfig() for role in roles if flow.trainer(role)},
            {role: 0.99 for role in roles if flow.models[role].follows},
            self.dtype,
            plan.calls,
            replicas,
            plan.cluster.devices_per_node,
            {each: self._settings(each) for each in replicas.values() if each.engine == "vllm"},
        )

    @cached_property
    def order(self) -> list[tasks.Task]:
        """The tasks that take devices, in one of the orders in which the driver may send them."""
        whole = {name: replace(at, tail_replicas=0) for name, at in self.plan.calls.items()}
        graph = tasks.lower_to_tasks(replace(self.flow.uncut(), chunks=1), whole)
        later: dict[str, list[str]] = {}
        same_step = nx.DiGraph((source, target) for source, target, lag in graph.edges(data="lag") if not lag)
        for name, task in graph.nodes(data="task"):
            if task.kind == "reallocate" and self.flow.call(task.target.name).staleness:
                # Weights for a later step may come at once after a call that lags, while vLLM has its cache.
                same_step.remove_node(name)
                later[task.target.name] = [name]
        names = [each for name in nx.topological_sort(same_step) for each in (name, *later.get(name, ()))]
        steps = [graph.nodes[name]["task"] for name in names]
        return [
            task for task in steps if task.devices and (task.call or task.target).name not in self.left_out
        ]

    def inputs(self, call: Call) -> tuple[CallRequest, Columns]:
        """One mini-batch, with a loss that stands for the algorithm's."""
        role, size = str(call.model), call.work.group_size
        if call.kind == "generate":
            generation: Any = SimpleNamespace(
                samples_per_prompt=size, has_episodes=False, routing_replay=False
            )
            node = GenerateNode(call.name, role, Value(BATCH, "tokens"), generation, staleness=0)
            sampling = SamplingParams(sum(longest_lengths(call.work)), stop_ids=(STOP,))
            return CallRequest(node, sampling), {node.prompts.key: self._prompts(call)}
        sequences = Sequences(Value(BATCH, "tokens", size), Value(BATCH, "trained", size))
        columns = dict(zip((sequences.tokens.key, sequences.trained.key), self._samples(call), strict=True))
        if call.kind == "train":
            train = TrainNode(call.name, role, sequences, _loss, {}, "token", 1, 1, None, None, None)
            return CallRequest(train, None), columns
        output = "values" if self.flow.shape(call).labels else "logprobs"
        return CallRequest(InferNode(call.name, role, sequences, output, call.base_only), None), columns  # type: ignore[arg-type]

    def _prompts(self, call: Call) -> dict:
        """Long ones that fill a prefill on every stage, and short ones that fill the rest of the decode step."""
        at, length = self.plan.calls[call.name], longest_lengths(call.work)[0]
        long = at.layout.dp * at.layout.pp * max(1, at.micro_batch_tokens // length)
        return {
            (row, 0): self._tokens(call, row, length if row < long else 1) for row in range(call.work.groups)
        }

    def _samples(self, call: Call) -> tuple[dict, dict]:
        """Enough to fill a pipeline with full micro-batches, if a mini-batch has that many."""
        at, work = self.plan.calls[call.name], call.work
        budget, (prompt, response), fit = at.micro_batch_tokens, longest_lengths(work), 1
        if prompt + response < budget:  # mean lengths, shortened so that whole groups or samples fill it
            prompt, response = max(1, round(work.prompt_tokens)), max(1, round(work.response_tokens))
            fit = ceil(budget / (prompt + work.group_size * response))
            prompt = min(prompt, budget // fit - 1)
            room = budget // fit - prompt
            samples = work.group_size if fit > 1 else min(work.group_size, ceil(room / response))
            response = max(1, room // samples)
        # Any rank may be the one that gets the most.
        given = ceil(work.groups / (update_count(work) if call.kind == "train" else 1) / at.layout.dp)
        passes = min(ceil(given / fit), at.layout.pp + 1 if call.kind == "train" else 2)
        tokens, trained = {}, {}
        for row in range(at.layout.dp * passes * min(given, fit)):
            for sample in range(work.group_size):
                drawn = self._tokens(call, row + sample + 1, response)
                tokens[row, sample] = np.append(self._tokens(call, row, prompt), drawn)
                trained[row, sample] = np.arange(prompt + response) >= prompt
        return tokens, trained

    def _tokens(self, call: Call, seed: int, length: int) -> np.ndarray:
        return np.random.default_rng(seed).integers(1, self.flow.shape(call).vocab, length, np.int32)

    def _settings(self, replica: tasks.ReplicaSpec) -> VllmSettings:
        spec, at = self.specs[replica.model], self.plan.calls[replica.name]
        work = self.flow.call(replica.name).work
        sizes = sum(longest_lengths(work)), rank_sequences(work.sequences, at.layout), at.kv_cache_tokens or 0
        trained = self.flow.trainer(replica.model) is not None
        return VllmSettings(
            spec, self.dtype, at.layout.tp, spec.shape.vocab, *sizes, at.micro_batch_tokens, trained
        )


def _loss(outputs: Outputs) -> Any:
    return outputs.values if outputs.logprobs is None else -outputs.logprobs
