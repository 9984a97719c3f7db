"""Runs a graph's own reward nodes in this process, with reward models on the CPU."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from planner.geometry.layout import Layout, Placement

from ..data import Example
from ..engines.mesh import MeshFactory
from ..engines.replica import Replica
from ..experiment.resolved_graph import ResolvedGraph
from ..graph.columns import Columns, align_samples
from ..graph.nodes import BATCH, InferNode, MapContext, MapNode
from ..rewards import RewardScorer
from ..worker.calls import CallRequest, run_infer


def score_locally(
    resolved: ResolvedGraph,
    scorers: Mapping[str, RewardScorer],
    examples: list[Example],
    samples: Sequence[Mapping[str, Any]],
) -> Columns:
    """All values up to the reward. `samples` has, for each row, the first generate call's outputs by their names."""
    columns: Columns = {f"{BATCH}.row": {(row, 0): example.row for row, example in enumerate(examples)}}
    for name in samples[0]:
        columns[resolved.samplers[0].output(name).key] = {
            (row, 0): each[name] for row, each in enumerate(samples)
        }
    needed = resolved.graph.ancestors(resolved.graph.logs["reward"].node)
    for node in (node for name, node in resolved.nodes.items() if name in needed):
        if isinstance(node, MapNode):
            ids, inputs = align_samples(columns, node.inputs)
            known = resolved.specs, resolved.tokenizers, resolved.decoders
            outputs = node.compute(MapContext(0, ids, examples, *known, scorers, dict(node.state)), *inputs)
            columns |= {
                value.key: dict(zip(ids, entries, strict=True))
                for value, entries in zip(node.outputs, outputs, strict=True)
            }
        elif isinstance(node, InferNode):
            mesh = MeshFactory("cpu").get([0], Layout())
            assert mesh
            replica = Replica(resolved.specs[node.role], mesh, dtype=torch.float32)
            columns |= run_infer(replica, Placement(range(1)), CallRequest(node, None), columns)
    return columns
