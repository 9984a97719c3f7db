"""Starts one task of a judge's generate call, on the questions that are ready for it.

A question's randomness comes from its sample's id. So its verdict is the same in any chunk, and on any replica.
"""

import uuid
from dataclasses import dataclass

import ray

from planner.engines.rollouts import first_round_sizes

from ..buffer.groups import SampleSet
from ..engines.generation.queue import GenerationRound
from ..graph.columns import Columns
from ..graph.judge_nodes import split_questions
from ..graph.nodes import JudgeNode
from ..worker.requests import PACKED_IMAGES, CallInputs, RoundRequest
from .deployed import DeployedModels
from .record import StepRecord
from .scheduler import WaitForTask


@dataclass(frozen=True)
class JudgeDispatcher:
    deployed: DeployedModels
    stream: str  # names the randomness: the seed, and training or evaluation

    def start_chunk(
        self, node: JudgeNode, samples: SampleSet, replicas: tuple[int, ...] | None, record: StepRecord
    ) -> WaitForTask:
        """On those DP replicas, or on all."""
        prepared = self.deployed.prepared
        given = samples.columns([node.questions])[node.questions.key]
        asked, unanswered = split_questions(node, given, prepared.max_question_tokens(node))
        samples.write(unanswered)
        if not asked:
            return lambda: None

        # By the id that the engine knows, which has each question as a row of its own.
        sample_ids = {(row * node.questions.per_row + number, 0): (row, number) for row, number in asked}
        questions = {id: asked[sample_id] for id, sample_id in sample_ids.items()}
        call = self.deployed.flow.call(node.name)
        placement = self.deployed.plan.calls[node.name]
        sizes = first_round_sizes(call.work, self.deployed.flow.shape(call), placement)
        request = RoundRequest(
            node=node.as_sampler,
            sampling=prepared.samplings[node.name],
            stream=self.stream,
            round=GenerationRound(name=uuid.uuid4().hex[:12], sizes=sizes, replicas=replicas),
            draft_schedule=self.deployed.plan.draft_schedules.get(node.name, ()),
        )
        images = samples.columns([node.images])[node.images.key]
        packed = {id: images[sample_id] for id, sample_id in sample_ids.items()}
        inputs = ray.put(CallInputs({node.questions.key: questions, PACKED_IMAGES: packed}))
        by_replica = dict.fromkeys(replicas or range(placement.layout.dp), inputs)
        wait_for_chunk = self.deployed.actor_group(node.name).submit_call(request, record.step, by_replica)

        def wait_for_verdicts() -> None:
            reports, drawn = wait_for_chunk()
            outputs: Columns = {}
            for value in node.outputs:
                outputs[value.key] = {sample_ids[id]: entry for id, entry in drawn[value.key].items()}
            samples.write(outputs)
            record.add_reports(node.name, record.new_part(), reports)

        return wait_for_verdicts
