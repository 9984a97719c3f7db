"""Evaluation runs a part of the step's own task graph on held-out rows, and changes nothing."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import networkx as nx
import numpy as np
import pyarrow as pa
import torch

from planner.dataflow.tasks import END

from ..engines.messages import Outputs
from ..experiment.resolved_graph import ResolvedGraph
from ..graph.columns import align_samples, collate
from ..graph.nodes import GenerateNode, InferNode, MapNode, Node, TrainNode, Value
from ..rewards.account import RewardAccount, blame_unfinished, named_numbers, with_failures_last
from ..worker.calls import loss_terms
from .eval_metrics import ScoredSet, length_metrics, reward_metrics, set_suffix
from .record import StepRecord
from .sample_table import step_samples


class EvaluationResult(NamedTuple):
    metrics: dict[str, float]
    samples: pa.Table | None  # of all sets, with the column `set`


class Evaluation:
    """Of one set. It takes the value that the graph evaluates, or else the lead model's loss and its metrics."""

    def __init__(self, resolved: ResolvedGraph, tasks: nx.MultiDiGraph, name: str, step: int) -> None:
        self._resolved, self._name, self._step = resolved, name, step
        self.nodes: dict[str, Node] = _with_eval_samplers(resolved)
        self._target, self._train = resolved.graph.evaluated, resolved.nodes.get(f"{resolved.lead}_train")
        self._sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))  # of values, and of their count
        self._samples: list[pa.Table] = []
        self._sources: list[str | None] = []
        self._accounts: list[RewardAccount] = []
        self.tasks: nx.MultiDiGraph | None = None
        if self._target:
            self.tasks = _up_to(tasks, resolved.graph.logs[self._target].node)
        elif isinstance(self._train, TrainNode) and not resolved.samplers:
            train, is_lm = self._train, resolved.models[resolved.lead].head == "lm"
            output = "logprobs" if is_lm else "values" if train.unit == "token" else "scores"
            self.nodes[train.name] = InferNode(train.name, train.role, train.sequences, output)  # type: ignore[arg-type]
            self.tasks = _up_to(tasks, train.name)

    def add(self, record: StepRecord) -> None:
        if not self._target:
            self._add_losses(record)
            return
        column = record.column(self._resolved.graph.logs[self._target].key)
        self._add(
            self._target,
            np.concatenate([np.asarray(entry, np.float64).reshape(-1) for entry in column.values()]),
        )
        for node, logged in record.metrics.items():
            for name, value in logged.items():
                if name.startswith("reward/") and name.count("/") > 1:  # what a reward has logged
                    self._add(name, np.full(record.weights.get(node, {}).get(name, len(column)), value))
        for sampler in self._resolved.eval_samplers[:1]:
            if sampler.outputs[0] in record:
                self._samples.append(step_samples(self._resolved, sampler, record, self._step))
                self._sources += [example.data_source for example in record.examples]
                ids = sorted(record.column(sampler.output("response").key))
                self._accounts += record.accounts(self._resolved.graph.logged_reward, ids)

    def result(self) -> EvaluationResult:
        metrics = {}
        for name, (total, count) in self._sums.items():
            kind, slash, part = name.partition("/")
            mean = float(total / count) if count else np.nan
            metrics[f"eval_{kind}{set_suffix(self._name)}{slash}{part}"] = mean
        if not self._samples:
            return EvaluationResult(metrics, None)
        samples = pa.concat_tables(self._samples)
        metrics |= length_metrics(samples, self._name)
        if self._target == "reward":
            self._accounts = blame_unfinished(self._accounts)
            scored = ScoredSet(self._name, self._rewards(samples), self._accounts, self._sources)
            settings = self._resolved.evaluation
            metrics |= reward_metrics(scored, settings, settings.sets)
            rewards = pa.array(scored.rewards, from_pandas=True)
            samples = samples.set_column(samples.column_names.index("reward"), "reward", rewards)
        return EvaluationResult(metrics, samples.append_column("set", pa.repeat(self._name, len(samples))))

    def _rewards(self, samples: pa.Table) -> np.ndarray:
        """A sample that is at fault ranks last in its whole set, and not only in its batch."""
        graph = self._resolved.graph
        if self._accounts and graph.logs["reward"] in graph.rewards:
            at_fault = [account.at_fault for account in self._accounts]
            return with_failures_last(named_numbers(self._accounts, None), at_fault)
        return np.array(samples["reward"].to_pylist(), np.float64)

    def _add_losses(self, record: StepRecord) -> None:
        assert isinstance(self._train, TrainNode)
        forward = self.nodes[self._train.name]
        assert isinstance(forward, InferNode)
        values = [forward.outputs[0], forward.sequences.trained, *self._train.arguments.values()]
        _, (results, trained, *arguments) = align_samples(record.read(values), values)
        mask = collate([np.ones(each.sum(), bool) for each in trained])
        tensor = collate(results)
        assert isinstance(mask, torch.Tensor) and isinstance(tensor, torch.Tensor)
        outputs = Outputs(mask)._replace(
            **{forward.output: tensor[:, 0] if forward.output == "scores" else tensor}
        )
        loss, metrics = loss_terms(
            self._train, outputs, dict(zip(self._train.arguments, arguments, strict=True))
        )
        for name, terms in {"loss": loss, **metrics}.items():
            self._add(name, (terms[mask] if terms.ndim == 2 else terms).double().numpy())

    def _add(self, name: str, values: np.ndarray) -> None:
        self._sums[name] += (np.nansum(values), np.count_nonzero(~np.isnan(values)))


def joined_results(results: dict[str, EvaluationResult]) -> EvaluationResult:
    """Without `data.eval`, a metric with no set in its name is the mean over the sets, or the sum of a count."""
    metrics = {name: value for result in results.values() for name, value in result.metrics.items()}
    for kind in dict.fromkeys(name.partition("/")[0] for name in metrics if "" not in results):
        join = np.sum if kind == "eval_reward_failures" else np.mean
        metrics[kind] = float(join([metrics.get(f"{kind}/{name}", np.nan) for name in results]))
    tables = [result.samples for result in results.values() if result.samples is not None]
    return EvaluationResult(metrics, pa.concat_tables(tables) if tables else None)


def _with_eval_samplers(resolved: ResolvedGraph) -> dict[str, Node]:
    """All that follows from a generate call has as many samples in a row as that now draws."""
    nodes: dict[str, Node] = {**resolved.nodes, **{node.name: node for node in resolved.eval_samplers}}
    drawn = {node.name for node in resolved.samplers}

    def resized(value: Value) -> Value:
        return (
            replace(value, per_row=resolved.evaluation.samples_per_prompt) if value.node in drawn else value
        )

    for name, node in nodes.items():
        if not isinstance(node, GenerateNode) and any(value.node in drawn for value in node.inputs):
            drawn.add(name)
        if isinstance(node, MapNode):
            nodes[name] = replace(
                node, inputs=tuple(map(resized, node.inputs)), outputs=tuple(map(resized, node.outputs))
            )
        elif isinstance(node, InferNode):
            fields = {
                key: resized(value) for key, value in vars(node.sequences).items() if isinstance(value, Value)
            }
            nodes[name] = replace(node, sequences=replace(node.sequences, **fields))  # type: ignore[arg-type]
    return nodes


def _up_to(tasks: nx.MultiDiGraph, last: str) -> nx.MultiDiGraph:
    """A task and all that it needs, with no generation ahead of the step."""
    same_step = nx.DiGraph((source, target) for source, target, lag in tasks.edges(data="lag") if not lag)
    kept = tasks.subgraph(nx.ancestors(same_step, last) | {last, END}).copy()
    for _, attributes in kept.nodes(data=True):
        if call := attributes["task"].call:
            attributes["task"] = replace(attributes["task"], call=replace(call, staleness=0))
    return kept
