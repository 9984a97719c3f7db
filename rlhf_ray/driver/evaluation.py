"""Evaluation runs a part of the step's own task graph on held-out rows, and changes nothing."""

from collections import defaultdict
from dataclasses import replace

import networkx as nx
import numpy as np
import torch

from planner.dataflow.tasks import END

from ..engines.messages import Outputs
from ..experiment.resolved_graph import ResolvedGraph
from ..graph.columns import align_samples, collate
from ..graph.nodes import InferNode, Node, TrainNode
from ..worker.calls import loss_terms
from .record import StepRecord


class Evaluation:
    """Of the value logged as `reward`, from one sample a prompt; else of the lead model's loss and its metrics."""

    def __init__(self, resolved: ResolvedGraph, tasks: nx.MultiDiGraph) -> None:
        self.nodes: dict[str, Node] = dict(resolved.nodes)
        for node in resolved.samplers:
            self.nodes[node.name] = replace(
                node, generation=node.generation.but(samples_per_prompt=1), staleness=0, carry=0
            )
        self._reward = resolved.graph.logs.get("reward")
        self._train = resolved.nodes.get(f"{resolved.lead}_train")
        self._sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))  # of values, and of their count
        self.tasks: nx.MultiDiGraph | None = None
        if self._reward:
            self.tasks = _up_to(tasks, self._reward.node)
        elif isinstance(self._train, TrainNode) and not resolved.samplers:
            train, is_lm = self._train, resolved.models[resolved.lead].head == "lm"
            output = "logprobs" if is_lm else "values" if train.unit == "token" else "scores"
            self.nodes[train.name] = InferNode(train.name, train.role, train.sequences, output)  # type: ignore[arg-type]
            self.tasks = _up_to(tasks, train.name)

    def add(self, record: StepRecord) -> None:
        if self._reward:
            rewards = np.array(list(record.read([self._reward])[self._reward.key].values()), np.float64)
            self._add("reward", rewards)
            for logged in record.metrics.values():
                for name, value in logged.items():
                    if name.startswith("reward/"):
                        self._add(name, np.full(len(rewards), value))
            return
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

    def metrics(self) -> dict[str, float]:
        return {
            f"eval_{name}": total / count if count else np.nan for name, (total, count) in self._sums.items()
        }

    def _add(self, name: str, values: np.ndarray) -> None:
        self._sums[name] += (np.nansum(values), np.count_nonzero(~np.isnan(values)))


def _up_to(tasks: nx.MultiDiGraph, last: str) -> nx.MultiDiGraph:
    """A task and all that it needs, with no generation ahead of the step."""
    same_step = nx.DiGraph((source, target) for source, target, lag in tasks.edges(data="lag") if not lag)
    kept = tasks.subgraph(nx.ancestors(same_step, last) | {last, END}).copy()
    for _, attributes in kept.nodes(data=True):
        if call := attributes["task"].call:
            attributes["task"] = replace(attributes["task"], call=replace(call, staleness=0))
    return kept
