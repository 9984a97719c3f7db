"""Starts the rounds of generate calls, and puts what they draw into the rollout buffer.

A round draws what the buffer says is left, and nothing else tells one mode from another. A tail is two rounds: the
first stops when few samples are unfinished, and the second finishes those on the first few replicas.
"""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace

import ray

from planner.dataflow.graph import CallWorkload
from planner.dataflow.lengths import measure_lengths, with_quantiles
from planner.dataflow.streaming import finished_share, released_share, stragglers_share
from planner.dataflow.tasks import StreamChunk, Task
from planner.engines.rollouts import SINGLY, UNLIMITED, first_round_sizes

from ..buffer.groups import SampleSet
from ..buffer.rollout_buffer import RolloutBuffer
from ..engines.generation.queue import GenerationRound
from ..engines.messages import SamplingParams
from ..graph.columns import Columns
from ..graph.nodes import GenerateNode, SampleId
from ..graph.trajectory import RESUMED_FIELDS
from ..worker.requests import CallInputs, RoundRequest
from .actor_group import WaitForChunk
from .deployed import DeployedModels
from .episode_runners import EpisodeRunners
from .images import images_for
from .record import EndedStep, StepRecord
from .scheduler import WaitForTask

PROBED_ROWS = 2  # of a lagging round, whose first samples give `logprob_gap`


@dataclass(frozen=True)
class _RunningRound:
    samples: SampleSet
    weight_version: int
    part: int  # as in TaskEvent
    wait_for_chunk: WaitForChunk


class RoundDispatcher:
    def __init__(
        self,
        buffer: RolloutBuffer,
        deployed: DeployedModels,
        runners: EpisodeRunners,
        stream: str,
        samplings: Mapping[str, SamplingParams],
    ) -> None:
        """`stream` names the randomness: the seed, and training or evaluation."""
        self.samplings = samplings
        self._buffer = buffer
        self._deployed = deployed
        self._runners = runners
        self.stream = stream
        self._name = uuid.uuid4().hex  # of its episodes at the runners
        self._rounds: dict[str, _RunningRound] = {}  # by call
        self._measured: dict[str, CallWorkload] = {}  # by call, as its last step was

    def start_chunk(
        self, node: GenerateNode, task: Task, record: StepRecord, weight_version: int
    ) -> WaitForTask:
        """Submits a round if the task starts one."""
        chunk = task.chunk or StreamChunk(0, 1)
        if task.round:
            record.generating.add(node.name)
            self._rounds[node.name] = self._submit_round(node, task, record, weight_version)
            if node.name not in self._buffer.loop:
                self._deployed.end_generation(node.name, self._replicas_in_last_round(task))
        running = self._rounds[node.name]

        def wait_for_chunk() -> None:
            reports, columns = running.wait_for_chunk()
            record.add_reports(node.name, running.part, reports)
            self._buffer.add_trajectories(node, running.samples, columns, running.weight_version)
            if task.root:
                self._buffer.publish_share(node, record.step, released_share(*chunk), chunk.number)
            else:
                self._buffer.publish_samples(node, record.step)
            if chunk.last:
                record.generating.remove(node.name)
                del self._rounds[node.name]

        return wait_for_chunk

    def learn_lengths(self, node: GenerateNode, ended: EndedStep) -> None:
        """A step's lengths say how many samples a replica should take in the next."""
        if self._deployed.plan.calls[node.name].layout.dp == 1:
            return
        lengths = [summary.tokens_after_prompt for summary in ended.entries(node.output("summary"))]
        quantiles, correlation = measure_lengths(lengths, node.generation.samples_per_prompt)
        self._measured[node.name] = with_quantiles(
            self._deployed.flow.call(node.name).work, quantiles, correlation
        )

    def _submit_round(
        self, node: GenerateNode, task: Task, record: StepRecord, weight_version: int
    ) -> _RunningRound:
        samples, budgets = self._buffer.samples_to_draw(node, record.step)
        if task.round == "all":
            record.unchecked[node.name] = dict(samples.groups)
        if not budgets:
            return _RunningRound(samples, weight_version, record.new_part(), lambda: ([], {}))
        sampling = self.samplings[node.name]
        episodes = self._runners.give_access(node, self.samplings, self._name, self.stream, samples.examples)
        probes: frozenset[SampleId] = frozenset()
        if node.staleness and not node.carry:
            probes = frozenset((row, 0) for row in sorted(record.unchecked[node.name])[:PROBED_ROWS])
        request = RoundRequest(
            node=replace(node, generation=node.generation.without_code()),
            sampling=sampling,
            stream=self.stream,
            round=replace(self._describe_round(node, task, samples, budgets), episodes=episodes),
            budgets=budgets,
            row_samplings=self._row_samplings(node, samples),
            chunk_shares=_chunk_shares(task),
            probes=probes,
            draft_schedule=self._deployed.plan.draft_schedules.get(node.name, ()),
            images=images_for(self._deployed, node.role, samples.groups),
        )
        inputs = ray.put(CallInputs(_round_inputs(node, samples)))
        group = self._deployed.actor_group(node.name)
        replicas = request.replicas or range(group.replica.layout.dp)
        wait_for_chunk = group.submit_call(request, record.step, dict.fromkeys(replicas, inputs))
        return _RunningRound(samples, weight_version, record.new_part(), wait_for_chunk)

    def _row_samplings(self, node: GenerateNode, samples: SampleSet) -> dict[int, SamplingParams]:
        samplings = {}
        for row, example in samples.examples.items():
            if example.domain:
                samplings[row] = self.samplings[node.key_in(example.domain)]
        return samplings

    def _describe_round(
        self, node: GenerateNode, task: Task, samples: SampleSet, budgets: Mapping[SampleId, int]
    ) -> GenerationRound:
        placement = self._deployed.plan.calls[node.name]
        if task.round == "tail":
            return GenerationRound(sizes=SINGLY, replicas=tuple(range(placement.tail_replicas)))
        call = self._deployed.flow.call(node.name)
        work = self._measured.get(node.name, call.work)
        sizes = first_round_sizes(work, self._deployed.flow.shape(call), placement)
        all_resume = all(node.name in group.trajectories for group in samples.groups.values())
        if all_resume and min(budgets.values()) == UNLIMITED:  # it only finishes what a step lacks
            sizes = SINGLY
        leave = int(placement.tail_share * len(budgets)) if task.root else 0
        return GenerationRound(name=uuid.uuid4().hex[:12], sizes=sizes, leave=leave)

    def _replicas_in_last_round(self, task: Task) -> range:
        """Those for which the task's round is the last of its step."""
        assert task.call
        placement = self._deployed.plan.calls[task.call.name]
        if task.round == "tail":
            return range(placement.tail_replicas)
        return range(placement.tail_replicas if task.root else 0, placement.layout.dp)


def _chunk_shares(task: Task) -> tuple[float, ...]:
    """The shares of the round's samples at which its chunks end, but for the last."""
    total = task.chunk.total if task.chunk else 1
    if task.round == "tail":
        return tuple(stragglers_share(number, total) for number in range(1, total - 1))
    if task.root:
        return ()
    return tuple(finished_share(number, total) for number in range(total - 1))


def _round_inputs(node: GenerateNode, samples: SampleSet) -> Columns:
    """The prompts, and what each sample that has begun needs to go on."""
    prompts = {(row, 0): group.example.sequences[0].ids for row, group in samples.groups.items()}
    columns: Columns = {node.prompts.key: prompts}
    keys = [node.output(name).key for name in RESUMED_FIELDS]
    for row, number in samples.ids:
        fields = samples.groups[row].trajectories.get(node.name, {}).get(number, {})
        for key in keys:
            if key in fields:
                columns.setdefault(key, {})[row, number] = fields[key]
    return columns
