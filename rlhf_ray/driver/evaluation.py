"""Evaluation runs a part of the step's own task graph on held-out rows, and changes nothing."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import networkx as nx
import numpy as np
import pyarrow as pa
import torch

from planner.dataflow.tasks import END

from ..buffer.groups import SampleSet
from ..buffer.metrics import MetricTotals
from ..engines.messages import InferOutput, Outputs
from ..experiment.resolved_graph import ResolvedGraph
from ..graph.columns import align_samples, collate, sum_of_known
from ..graph.nodes import GenerateNode, InferNode, JudgeNode, MapNode, Node, TrainNode, Value
from ..models.spec import HeadKind
from ..rewards.account import (
    RewardAccount,
    blame_unfinished,
    named_numbers,
    refuse_unknown_number,
    with_failures_last,
)
from ..worker.object_store import load_columns
from ..worker.passes import loss_terms
from .eval_metrics import (
    EPISODE_COLUMNS,
    ScoredSet,
    episode_metrics,
    length_metrics,
    reward_metrics,
    set_suffix,
)
from .helpers import HelperPool
from .record import EndedStep
from .step_samples import StepSamples

# A set without episodes lacks these, and is left out of their mean over the sets.
_OF_EPISODES = {f"eval_{column}" for column in EPISODE_COLUMNS}


class EvaluationResult(NamedTuple):
    metrics: dict[str, float]
    samples: pa.Table | None  # of all sets, with the column `set`


class Evaluation:
    """Of one set. It takes the value that the graph evaluates, or else the lead model's loss and its metrics."""

    def __init__(
        self, resolved: ResolvedGraph, tasks: nx.MultiDiGraph, helpers: HelperPool, name: str, step: int
    ) -> None:
        self._resolved = resolved
        self._helpers = helpers
        self._name = name
        self._step = step
        self._target = resolved.graph.evaluated
        self._train = resolved.nodes.get(f"{resolved.lead}_train")
        self._sums = MetricTotals()
        self._samples: list[pa.Table] = []
        self._sources: list[str | None] = []
        self.accounts: list[RewardAccount] = []
        self.nodes: dict[str, Node] = _with_eval_samplers(resolved)
        self.tasks: nx.MultiDiGraph | None = None  # if there is anything to evaluate by
        if self._target:
            self.tasks = _tasks_up_to(tasks, resolved.graph.logs[self._target].node)
        elif isinstance(self._train, TrainNode) and not resolved.samplers:
            self.nodes[self._train.name] = _as_forward_pass(self._train, resolved.models[resolved.lead].head)
            self.tasks = _tasks_up_to(tasks, self._train.name)

    def add_batch(self, ended: EndedStep) -> None:
        if not self._target:
            self._add_losses(ended)
            return
        graph = self._resolved.graph
        self._add_numbers(self._target, ended.entries(graph.logs[self._target]))
        for logged in ended.record.metrics.values():
            for name, mean in logged.results().items():
                if name.startswith("reward/") and name.count("/") > 1:  # what a reward has logged
                    self._sums.add(name, float(mean), logged.weights.get(name, 1))
        sampler = next(iter(self._resolved.eval_samplers), None)
        if sampler and ended.has(sampler.outputs[0]):
            table = StepSamples(graph, sampler, ended, self._step, self._helpers, held_out=True)
            self._samples.append(table.fetch_table())
            self._sources += [group.example.data_source for group in ended.batch.groups.values()]
            samples = ended.samples_of(sampler)
            if graph.logged_reward and samples.has(graph.logged_reward.account):
                self.accounts += samples.entries(graph.logged_reward.account)

    def result(self) -> EvaluationResult:
        metrics = {}
        for name, mean in self._sums.results().items():
            kind, slash, part = name.partition("/")
            metrics[f"eval_{kind}{set_suffix(self._name)}{slash}{part}"] = mean
        if not self._samples:
            return EvaluationResult(metrics, None)
        samples = pa.concat_tables(self._samples)
        metrics |= length_metrics(samples, self._name)
        metrics |= episode_metrics(samples, self._name)
        if self._target == "reward":
            self.accounts = blame_unfinished(self.accounts)
            scored = ScoredSet(self._name, self._rewards(samples), self.accounts, self._sources)
            settings = self._resolved.evaluation
            metrics |= reward_metrics(scored, settings, [*settings.sets, *self._resolved.graph.domains])
            rewards = pa.array(scored.rewards, from_pandas=True)
            samples = samples.set_column(samples.column_names.index("reward"), "reward", rewards)
        return EvaluationResult(metrics, samples.append_column("set", pa.repeat(self._name, len(samples))))

    def _rewards(self, samples: pa.Table) -> np.ndarray:
        """A sample that is at fault ranks last in its whole set, and not only in its batch."""
        graph = self._resolved.graph
        if self.accounts and graph.logs["reward"] in graph.rewards:
            at_fault = [account.at_fault for account in self.accounts]
            return with_failures_last(named_numbers(self.accounts, None), at_fault)
        return np.array(samples["reward"].to_pylist(), np.float64)

    def _add_losses(self, ended: EndedStep) -> None:
        assert isinstance(self._train, TrainNode)
        forward = self.nodes[self._train.name]
        assert isinstance(forward, InferNode)
        values = [forward.outputs[0], forward.sequences.trained, *self._train.arguments.values()]
        samples = SampleSet.whole(ended.batch.groups.values(), forward.outputs[0].per_row)
        _, (results, trained, *arguments) = align_samples(load_columns(samples.columns(values)), values)
        mask = collate([np.ones(each.sum(), bool) for each in trained])
        tensor = collate(results)
        assert isinstance(mask, torch.Tensor) and isinstance(tensor, torch.Tensor)
        if forward.output == "scores":
            tensor = tensor[:, 0]
        outputs = Outputs(mask, **{forward.output: tensor})
        loss, metrics = loss_terms(
            self._train, outputs, dict(zip(self._train.arguments, arguments, strict=True))
        )
        for name, terms in {"loss": loss, **metrics}.items():
            counted = terms[mask] if terms.ndim == 2 else terms
            self._add_numbers(name, [counted.double().numpy()])

    def _add_numbers(self, name: str, entries: list) -> None:
        total, count = sum_of_known(entries)
        self._sums.add(name, total / max(1, count), count)


def joined_results(evaluations: Mapping[str, Evaluation], pass_on: str | None) -> EvaluationResult:
    """Without `data.eval`, a metric with no set in its name is the mean over the sets, or the sum of a count.

    Raises JobError if no set's rewards know the name in `pass_on`.
    """
    results = {name: evaluation.result() for name, evaluation in evaluations.items()}
    if pass_on:
        accounts = (account for evaluation in evaluations.values() for account in evaluation.accounts)
        refuse_unknown_number(accounts, pass_on, "evaluation.pass_on")
    metrics = {name: value for result in results.values() for name, value in result.metrics.items()}
    kinds = [] if "" in results else dict.fromkeys(name.partition("/")[0] for name in metrics)
    for kind in kinds:
        join = np.sum if kind == "eval_reward_failures" else np.mean
        numbers = [metrics[f"{kind}/{name}"] for name in results if f"{kind}/{name}" in metrics]
        if kind not in _OF_EPISODES and len(numbers) < len(results):
            numbers.append(np.nan)
        metrics[kind] = float(join(numbers))
    tables = [result.samples for result in results.values() if result.samples is not None]
    return EvaluationResult(metrics, pa.concat_tables(tables) if tables else None)


def _as_forward_pass(train: TrainNode, head: HeadKind) -> InferNode:
    output: InferOutput = "logprobs"
    if head != "lm":
        output = "values" if train.unit == "token" else "scores"
    return InferNode(train.name, train.role, train.sequences, output)


def _with_eval_samplers(resolved: ResolvedGraph) -> dict[str, Node]:
    """All that follows from a generate call has as many samples in a row as that now draws."""
    nodes: dict[str, Node] = {**resolved.nodes, **{node.name: node for node in resolved.eval_samplers}}
    drawn = {node.name for node in resolved.samplers}

    def resized(value: Value) -> Value:
        if value.node not in drawn:
            return value
        return replace(value, per_row=resolved.evaluation.samples_per_prompt)

    for name, node in nodes.items():
        if not isinstance(node, GenerateNode) and any(value.node in drawn for value in node.inputs):
            drawn.add(name)
        if isinstance(node, MapNode):
            nodes[name] = replace(
                node, inputs=tuple(map(resized, node.inputs)), outputs=tuple(map(resized, node.outputs))
            )
        elif isinstance(node, JudgeNode):
            nodes[name] = replace(node, questions=resized(node.questions), images=resized(node.images))
        elif isinstance(node, InferNode):
            fields = {
                key: resized(value) for key, value in vars(node.sequences).items() if isinstance(value, Value)
            }
            nodes[name] = replace(node, sequences=replace(node.sequences, **fields))  # type: ignore[arg-type]
    return nodes


def _tasks_up_to(tasks: nx.MultiDiGraph, last: str) -> nx.MultiDiGraph:
    """A task and all that it needs, with no generation ahead of the step."""
    same_step = nx.DiGraph((source, target) for source, target, lag in tasks.edges(data="lag") if not lag)
    kept = tasks.subgraph(nx.ancestors(same_step, last) | {last, END}).copy()
    for _, attributes in kept.nodes(data=True):
        task = attributes["task"]
        if task.call:
            attributes["task"] = replace(task, call=replace(task.call, staleness=0))
    return kept
