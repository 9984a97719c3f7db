"""Runs a graph's own reward nodes in this process, with reward models and judges on the CPU."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch

from planner.geometry.layout import Layout, Placement

from ..data import Example
from ..engines.generation.builtin import generate
from ..engines.mesh import MeshFactory
from ..engines.replica import Replica
from ..experiment.prepared_graph import PreparedGraph
from ..graph.columns import Columns, align_samples
from ..graph.judge_nodes import split_questions
from ..graph.nodes import BATCH, GenerateNode, JudgeNode, MapNode, TrainNode, runs_on
from ..graph.trajectory import Trajectory, trajectory_columns
from ..models.spec import ModelSpec
from ..rewards.scores import RewardScorer
from ..worker.generation import run_round
from ..worker.helper import HelperSetup, MapRequest, SampleHelper
from ..worker.passes import run_infer
from ..worker.requests import PACKED_IMAGES, BatchRequest, CallInputs, RoundRequest


def score_locally(
    prepared: PreparedGraph,
    scorers: Mapping[str, RewardScorer],
    examples: list[Example],
    samples: Sequence[Trajectory],
) -> Columns:
    """Computes all values up to the reward. `samples` has one of the first generate call for each row.

    The rows are of one domain.
    """
    resolved = prepared.resolved
    by_row = dict(enumerate(examples))
    trajectories = {(row, 0): sample for row, sample in enumerate(samples)}
    columns: Columns = {f"{BATCH}.row": {(row, 0): example.row for row, example in by_row.items()}}
    columns |= trajectory_columns(resolved.samplers[0].name, trajectories)
    helper = SampleHelper(HelperSetup(resolved.specs, resolved.tokenizers, prepared.decoders), scorers)
    needed = resolved.graph.ancestors(resolved.graph.logs["reward"].node)
    for name, node in resolved.nodes.items():
        if name not in needed or isinstance(node, GenerateNode | TrainNode):
            continue
        ids, _ = align_samples(columns, node.inputs)
        if not runs_on(node, examples[0].domain):
            columns |= {value.key: dict.fromkeys(ids) for value in node.outputs}
        elif isinstance(node, MapNode):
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
        elif isinstance(node, JudgeNode):
            columns |= _ask_judge(prepared, node, columns)
        else:
            replica = _on_cpu(resolved.specs[node.role])
            reads_rows = resolved.tokenizers[node.role] is resolved.tokenizers[resolved.lead]
            images = {row: example.images for row, example in by_row.items() if reads_rows}
            batch = BatchRequest(node, None, images=images)
            columns |= run_infer(replica, Placement(range(1)), batch, CallInputs(columns))
    return columns


def _ask_judge(prepared: PreparedGraph, node: JudgeNode, columns: Columns) -> Columns:
    """A row has one sample here, so its id will do for the engine."""
    answers, truncated = node.outputs
    asked, outputs = split_questions(node, columns[node.questions.key], prepared.max_question_tokens(node))
    if not asked:
        return outputs
    draw = partial(generate, _on_cpu(prepared.resolved.specs[node.role]), placement=Placement(range(1)))
    request = RoundRequest(node.as_sampler, prepared.samplings[node.name])
    inputs = {node.questions.key: asked, PACKED_IMAGES: columns[node.images.key]}
    (drawn,) = run_round(draw, request, inputs, own_share=1)
    for id, trajectory in drawn.items():
        outputs[answers.key][id] = trajectory.response
        outputs[truncated.key][id] = trajectory.truncated
    return outputs


def _on_cpu(spec: ModelSpec) -> Replica:
    mesh = MeshFactory("cpu").get([0], Layout())
    assert mesh
    return Replica(spec, mesh, dtype=torch.float32)
