"""Starts the tasks of generate calls: whole or streamed, with a tail, or as partial rollouts.

The last two take two rounds. Between them the driver holds the samples, and says which go on.
"""

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import ceil

import ray

from planner.dataflow.graph import CallWorkload
from planner.dataflow.lengths import measure_lengths, with_quantiles
from planner.dataflow.streaming import finished_share, released_share, stragglers_share
from planner.dataflow.tasks import StreamChunk, Task
from planner.engines.rollouts import SINGLY, UNLIMITED, first_round_sizes

from ..data import Example
from ..engines.generation.queue import GenerationRound
from ..engines.messages import SamplingParams
from ..experiment.setup import ExperimentSetup
from ..graph.columns import Columns, from_tables
from ..graph.nodes import BATCH, GenerateNode, SampleId
from ..worker.calls import CallRequest
from .actor_group import ActorGroup
from .backlog import Backlog
from .deployed import DeployedModels
from .drafts import Drafts, shifted
from .episode_replay import EpisodeReplayer
from .episode_runners import EpisodeRunners
from .record import FETCH_SECONDS, CarriedRows, StepRecord
from .scheduler import WaitForTask


@dataclass
class _CallState:
    """Of a generate call, from one of its tasks to the next."""

    wait: Callable[[], list[ray.ObjectRef]]  # for the tables of the next chunk
    drafts: Drafts
    rows: list[int] = field(
        default_factory=list
    )  # with a tail: not yet passed on; else those chosen to train
    unfinished_rows: int = 0


class RolloutDispatcher:
    def __init__(
        self,
        setup: ExperimentSetup,
        deployed: DeployedModels,
        runners: EpisodeRunners,
        stream: str,
        samplings: Mapping[str, SamplingParams],
    ) -> None:
        """`stream` names the randomness: the seed, and training or evaluation."""
        self._setup, self._deployed, self._stream = setup, deployed, stream
        self.runners, self.samplings, self._name = runners, samplings, uuid.uuid4().hex
        self.replayer = EpisodeReplayer(setup, runners, stream, samplings)
        self._states: dict[str, _CallState] = {}
        self._measured: dict[str, CallWorkload] = {}  # by call, as its last step was
        self.carried: CarriedRows | None = None  # as the newest partial rollout left them

    def start(
        self, node: GenerateNode, task: Task, step: int, record: StepRecord, states: dict
    ) -> WaitForTask:
        """`states` are the dispatcher's, with the count of rows that steps have had."""
        chunk = task.chunk or StreamChunk(0, 1)
        if node.carry:
            return (self._second_round if chunk.number else self._first_round)(node, step, record, states)
        if task.root:
            return self._with_tail(node, chunk, step, record)
        if not chunk.number:
            shares = tuple(finished_share(number, chunk.total) for number in range(chunk.total - 1))
            request = self._request(
                node, record.position, dict(enumerate(record.examples)), self._round(node), shares
            )
            self._submit(request, step, record, record.share(node.inputs), Drafts(node))
        wait, part = (
            self._states[node.name].wait,
            record.new_part(node, chunk.number) if task.chunk else record,
        )

        def finish() -> None:
            part.tables.update(dict.fromkeys((value.key for value in node.outputs), wait()))
            if chunk.last:
                record.join(node)
                del self._states[node.name]

        return finish

    def sizes(self, node: GenerateNode) -> list[int]:
        """What carried rows are made for."""
        return [self._setup.batch_size, node.carry, node.generation.samples_per_prompt]

    def observe(self, record: StepRecord) -> None:
        """A step's lengths say how many samples a replica should take in the next."""
        for node in self._setup.resolved.samplers:
            if self._deployed.plan.calls[node.name].layout.dp > 1:
                masks = record.column(node.output("trained").key)
                lengths = [len(masks[id]) - masks[id].argmax() for id in sorted(masks)]
                measured = measure_lengths(lengths, node.generation.samples_per_prompt)
                self._measured[node.name] = with_quantiles(
                    self._deployed.flow.call(node.name).work, *measured
                )

    def _with_tail(
        self, node: GenerateNode, chunk: StreamChunk, step: int, record: StepRecord
    ) -> WaitForTask:
        at, rows = self._deployed.plan.calls[node.name], range(len(record.examples))
        examples = dict(enumerate(record.examples))
        if chunk.number == 0:
            leave = int(at.tail_share * len(rows) * node.generation.samples_per_prompt)
            round = replace(self._round(node), leave=leave, resuming=at.tail_replicas)
            request = self._request(node, record.position, examples, round)
            self._submit(request, step, record, record.share(node.inputs), Drafts(node)).rows = list(rows)
        elif chunk.number == 1:
            before = self._states[node.name]
            shares = tuple(stragglers_share(number, chunk.total) for number in range(1, chunk.total - 1))
            prompts = {row: example.sequences[0].ids for row, example in enumerate(record.examples)}
            tables = before.drafts.inputs(prompts, dict.fromkeys(before.drafts.unfinished(rows), UNLIMITED))
            round = GenerationRound(sizes=SINGLY, replicas=at.tail_replicas)
            request = self._request(node, record.position, examples, round, shares)
            self._submit(request, step, record, [*map(ray.put, tables)], before.drafts).rows = before.rows
        state, part = self._states[node.name], record.new_part(node, chunk.number)

        def finish() -> None:
            state.drafts = state.drafts.merged(_fetched(state.wait()))
            ready = state.drafts.complete(state.rows)
            released = {row: row for row in ready[: ceil(len(ready) * released_share(*chunk))]}
            state.rows = [row for row in state.rows if row not in released]
            part.columns.update(state.drafts.of_rows(released))
            if chunk.last:
                record.columns.update(state.drafts.columns)
                del self._states[node.name]

        return finish

    def _first_round(self, node: GenerateNode, step: int, record: StepRecord, states: dict) -> WaitForTask:
        """Every unfinished sample draws a slice."""
        setup, position = self._setup, states[BATCH]["position"]
        backlog, drafts = self.carried or (
            Backlog(setup.batch_size, node.carry, next_row=position),
            Drafts(node),
        )
        left = setup.rows_left(position)
        backlog = backlog.admit(step, left and position + left)
        self.carried = CarriedRows(backlog, drafts)
        budgets = {id: backlog.budget(id[0], step) for id in drafts.unfinished(backlog.rows)}
        round = replace(self._round(node), resuming=UNLIMITED)
        state = self._resume(node, round, step, record, drafts, budgets)

        def finish() -> None:
            state.drafts = drafts.merged(shifted(_fetched(state.wait()), min(backlog.rows)))
            complete = set(state.drafts.complete(backlog.rows))
            state.rows = backlog.choose(step, complete, min(setup.batch_size, left or setup.batch_size))
            state.unfinished_rows = len(backlog.rows) - len(complete)

        return finish

    def _second_round(self, node: GenerateNode, step: int, record: StepRecord, states: dict) -> WaitForTask:
        """Finishes what the step needs and does not have, which is mostly nothing. Then the step has its rows."""
        assert self.carried
        (backlog, before), first = self.carried, self._states[node.name]
        budgets = dict.fromkeys(first.drafts.unfinished(first.rows), UNLIMITED)
        state = self._resume(node, GenerationRound(sizes=SINGLY), step, record, first.drafts, budgets)

        def finish() -> None:
            drafts = first.drafts.merged(shifted(_fetched(state.wait()), min(backlog.rows)))
            record.fill(states[BATCH]["position"], self._setup.examples_at(first.rows))
            record.columns.update(drafts.of_rows({row: place for place, row in enumerate(first.rows)}))
            record.weight_versions = [backlog.rows[row] - 1 for row in first.rows]
            ended: dict[int, int] = {}
            for id in before.unfinished(backlog.rows):
                if drafts.column("finished")[id]:
                    ended[id[0]] = max(ended.get(id[0], 0), len(drafts.column("response")[id]))
            later = backlog.after(step, set(first.rows), first.unfinished_rows, ended)
            kept = Drafts(node, drafts.of_rows({row: row for row in later.rows}))
            record.metrics[node.name] = {
                "weight_version": min(record.weight_versions),
                "staleness": step - 1 - sum(record.weight_versions) / len(first.rows),
                "unfinished_samples": len(kept.unfinished(later.rows)),
            }
            self.carried = record.carried = CarriedRows(later, kept)
            states[BATCH] = record.states[BATCH]
            del self._states[node.name]

        return finish

    def _resume(
        self,
        node: GenerateNode,
        round: GenerationRound,
        step: int,
        record: StepRecord,
        drafts: Drafts,
        budgets: Mapping[SampleId, int],
    ) -> _CallState:
        """Here a row is its place in the stream, and workers count from the oldest."""
        assert self.carried
        rows, oldest = sorted({row for row, _ in budgets}), min(self.carried.backlog.rows)
        examples = self._setup.examples_at(rows) if rows else []
        prompts = {row: example.sequences[0].ids for row, example in zip(rows, examples, strict=True)}
        tables = [*map(ray.put, drafts.inputs(prompts, budgets, oldest))]
        by_row = {row - oldest: example for row, example in zip(rows, examples, strict=True)}
        return self._submit(self._request(node, oldest, by_row, round), step, record, tables, drafts)

    def _round(self, node: GenerateNode) -> GenerationRound:
        at, flow = self._deployed.plan.calls[node.name], self._deployed.flow
        work = self._measured.get(node.name, flow.call(node.name).work)
        sizes = first_round_sizes(work, flow.shape(flow.call(node.name)), at)
        # With dynamic sampling, vLLM must keep its weights for another round.
        resuming = UNLIMITED if node.name in flow.redrawn else 0
        return GenerationRound(uuid.uuid4().hex[:12], sizes, resuming=resuming)

    def _request(
        self,
        node: GenerateNode,
        position: int,
        examples: Mapping[int, Example],
        round: GenerationRound,
        shares: tuple[float, ...] = (),
    ) -> CallRequest:
        round = replace(
            round,
            episodes=self.runners.access(
                node, self.samplings[node.name], self._name, self._stream, position, examples
            ),
        )
        replicas = tuple(range(round.replicas)) if round.replicas else None
        sampling = self.samplings[node.name]
        node = replace(node, generation=node.generation.without_code())
        return CallRequest(node, sampling, self._stream, position, 0.0, shares, round, replicas)

    def _submit(
        self,
        request: CallRequest,
        step: int,
        record: StepRecord,
        tables: Sequence[ray.ObjectRef],
        drafts: Drafts,
    ) -> _CallState:
        name = request.node.name
        group = ActorGroup(self._deployed.pool, self._deployed.deployment.replicas[name])
        next_chunk = group.call(request, step, tables)

        def wait() -> list[ray.ObjectRef]:
            reports, tables = next_chunk()
            record.note(name, step, reports)
            return tables

        self._states[name] = _CallState(wait, drafts)
        return self._states[name]


def _fetched(tables: list[ray.ObjectRef]) -> Columns:
    return from_tables(ray.get(tables, timeout=FETCH_SECONDS))
