"""Runs a graph's own reward nodes in this process, with reward models on the CPU."""

from collections.abc import Mapping, Sequence

import torch

from planner.geometry.layout import Layout, Placement

from ..data import Example
from ..engines.mesh import MeshFactory
from ..engines.replica import Replica
from ..experiment.prepared_graph import PreparedGraph
from ..graph.columns import Columns, align_samples
from ..graph.nodes import BATCH, InferNode, MapNode
from ..graph.trajectory import Trajectory, trajectory_columns
from ..rewards.scores import RewardScorer
from ..worker.helper import HelperSetup, MapRequest, SampleHelper
from ..worker.passes import run_infer
from ..worker.requests import BatchRequest, CallInputs


def score_locally(
    prepared: PreparedGraph,
    scorers: Mapping[str, RewardScorer],
    examples: list[Example],
    samples: Sequence[Trajectory],
) -> Columns:
    """Computes all values up to the reward. `samples` has one of the first generate call for each row."""
    resolved = prepared.resolved
    by_row = dict(enumerate(examples))
    trajectories = {(row, 0): sample for row, sample in enumerate(samples)}
    columns: Columns = {f"{BATCH}.row": {(row, 0): example.row for row, example in by_row.items()}}
    columns |= trajectory_columns(resolved.samplers[0].name, trajectories)
    helper = SampleHelper(HelperSetup(resolved.specs, resolved.tokenizers, prepared.decoders), scorers)
    needed = resolved.graph.ancestors(resolved.graph.logs["reward"].node)
    for name, node in resolved.nodes.items():
        if name in needed and isinstance(node, MapNode):
            ids, _ = align_samples(columns, node.inputs)
            request = MapRequest(
                node=node,
                step=0,
                ids=ids,
                examples=by_row,
                columns=columns,
                state=dict(node.state),
                whole_step=True,
            )
            columns |= helper.run_map(request).columns
        elif name in needed and isinstance(node, InferNode):
            mesh = MeshFactory("cpu").get([0], Layout())
            assert mesh
            replica = Replica(resolved.specs[node.role], mesh, dtype=torch.float32)
            columns |= run_infer(replica, Placement(range(1)), BatchRequest(node, None), CallInputs(columns))
    return columns
