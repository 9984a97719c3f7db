"""A plan's step, with every call's time taken from single samples of random lengths.

Sequences are dealt to ranks and packed by the runtime's own functions, and each micro-batch is priced by itself.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import ceil

import numpy as np

from planner.dataflow.graph import Call, Dataflow, Selection
from planner.dataflow.streaming import finished_share, released_share, stragglers_share
from planner.dataflow.tasks import Task, lower_to_tasks
from planner.dataflow.workload import MicroBatchSizes
from planner.engines.rollouts import SINGLY, UNLIMITED, queue_sizes
from planner.estimator.call_time import micro_batches
from planner.estimator.engine_costs import ENGINE_COSTS
from planner.estimator.estimate import machine_of_plan
from planner.estimator.machine import BUILTIN, Machine
from planner.estimator.memory import rank_sizes_for
from planner.estimator.pass_time import pipeline_seconds, token_seconds, update_seconds
from planner.estimator.simulate import UnrolledTasks
from planner.estimator.task_time import TaskPrices
from planner.geometry.layout import Placement
from planner.plan import Plan
from rlhf_ray.buffer.policy import BatchPolicy
from rlhf_ray.engines.batching import PrefixGroup, deal_to_ranks, packed_batches

from .made_up_stream import MadeUpGroup, MadeUpStream
from .rollout_events import Prices, Sample, draw_lengths, run_round

MEASURED_STEPS = 12  # of a step that picks its rows


def simulated_step_seconds(flow: Dataflow, plan: Plan, seeds: Sequence[int]) -> float:
    """The mean over the seeds."""
    flow, machine = (
        replace(flow, chunks=plan.chunks),
        machine_of_plan(plan.cluster, plan.calls, None, BUILTIN),
    )
    schedule = UnrolledTasks(lower_to_tasks(flow, plan.calls))
    runs = (SampledPrices(machine, flow, plan.calls, seed).run(schedule)[0] for seed in seeds)
    return float(np.mean([run.step_seconds for run in runs]))


class SampledPrices(TaskPrices):
    """For a graph with one generate call. If it picks its rows, it must not stream."""

    def __init__(
        self, machine: Machine, flow: Dataflow, placements: Mapping[str, Placement], seed: int
    ) -> None:
        super().__init__(machine, flow, placements)
        call = next(call for call in flow.placed if call.kind == "generate")
        self._work, self._at, self._rng = call.work, placements[call.name], np.random.default_rng(seed)
        at, prompt = self._at, round(call.work.prompt_tokens)
        driven = ENGINE_COSTS[call.engine].machine_for(machine, call).on(at.devices, at.layout.tp)
        part = rank_sizes_for(driven, flow.shape(call), at)

        def prefill(tokens: int) -> float:  # short ones share a pass
            count = max(1, at.micro_batch_tokens // tokens)
            sizes = MicroBatchSizes(1, count * tokens, count, count * tokens**2 / 2, 0, 0)
            return pipeline_seconds(driven, part, sizes, at, backward=False) / count / at.layout.pp

        cache = at.kv_cache_tokens or UNLIMITED
        self._prices = Prices(
            prompt, cache, lambda *load: token_seconds(driven, part, at.layout, *load), prefill
        )
        self._queue = queue_sizes(call.work, at.layout.dp, cache) if at.queue else None
        self._rows = flow.selection.batch_rows if flow.selection else call.work.groups
        lengths = draw_lengths(call.work, self._rows, self._rng)
        self._samples = [Sample(row, 0, int(tokens)) for (row, _), tokens in np.ndenumerate(lengths)]
        if flow.selection:
            assert flow.chunks == 1
            self._ends = [self._run_loop(flow.selection)]
        else:
            self._ends, self._parts = self._whole(flow.chunks)

    def call_seconds(self, task: Task, call: Call, tasks: list[Task]) -> float:
        chunk = task.chunk
        if call.kind == "generate":
            return float(np.diff(self._ends, prepend=0)[chunk.number]) if chunk else self._ends[-1]
        samples = self._parts[chunk.number] if chunk else self._samples
        if call.kind == "map":
            return call.work.seconds * len(samples) / len(self._samples)
        at = self.placements[call.name]
        replicas = len(task.replicas or range(at.layout.dp))
        if call.kind == "infer":
            return self._passes(call, samples, replicas)
        runs = [set(rows) for rows in np.array_split(np.arange(self._rows), call.work.minibatches)]
        if chunk and not chunk.last:
            return self._passes(call, [one for one in samples if one.row in runs[0]], replicas) * bool(
                task.devices
            )
        early = [one.chunk.number for one in tasks if one.call == call and one.chunk and one.replicas]
        runs[0] -= {one.row for number in early for one in self._parts[number]}
        machine, shape = self.machine.on(at.devices, at.layout.tp), self.flow.shape(call)
        priced = machine, rank_sizes_for(machine, shape, at), micro_batches("train", shape, call.work, at), at
        optimizer = update_seconds(*priced) - pipeline_seconds(*priced, backward=True)
        minibatches = [[one for one in self._samples if one.row in rows] for rows in runs]
        later = minibatches[len(minibatches) - call.work.old_passes :]
        old = sum(self._passes(replace(call, kind="infer"), each, replicas) for each in later)
        return old + sum(self._passes(call, each, replicas) + optimizer for each in minibatches)

    def _whole(self, chunks: int) -> tuple[list[float], list[list[Sample]]]:
        """When each chunk ends, and its samples."""
        at, samples = self._at, self._samples
        leave = int(at.tail_share * len(samples)) if at.tail_replicas else 0
        cut = run_round(samples, self._prices, at.layout.dp, self._queue, leave=leave)
        if not at.tail_replicas:
            order = sorted(samples, key=lambda one: one.ended or 0)
            edges = [round(finished_share(number, chunks) * len(order)) for number in range(-1, chunks)]
            parts = [order[edges[number] : edges[number + 1]] for number in range(chunks)]
            return [part[-1].ended or 0 for part in parts], parts
        stragglers = [one for one in samples if one.ended is None]
        run_round(stragglers, self._prices, at.tail_replicas, SINGLY, start=cut)
        ends = np.quantile(
            [cut, *(one.ended or 0 for one in stragglers)],
            [stragglers_share(n, chunks) for n in range(chunks)],
        ).tolist()
        complete = np.array([one.ended for one in samples]).reshape(self._work.groups, -1).max(1)
        parts, left = [], list(range(self._work.groups))
        for number, end in enumerate(ends):
            ready = [row for row in left if complete[row] <= end]
            rows = set(ready[: ceil(len(ready) * released_share(number, chunks))])
            left = [row for row in left if row not in rows]
            parts.append([one for one in samples if one.row in rows])
        return ends, parts

    def _run_loop(self, selection: Selection) -> float:
        """The mean seconds of a step's rounds under the real policy, over some steps after the first few."""
        work = self._work
        policy = BatchPolicy(selection.batch_rows, carry=work.slices - 1, max_batches=selection.max_batches)

        def make_group(_: int) -> MadeUpGroup:
            (lengths,) = draw_lengths(work, 1, self._rng)
            return MadeUpGroup(lengths.tolist(), tied=self._rng.random() >= selection.kept_share)

        stream = MadeUpStream(policy, make_group)
        seconds = []
        for step in range(1, 4 * work.slices + MEASURED_STEPS + 1):
            end = 0.0
            for draws in stream.take_step(step).rounds:
                samples = [Sample(*draw) for draw in draws]
                all_resume = end > 0 and all(sample.drawn for sample in samples)
                end = run_round(
                    samples, self._prices, self._at.layout.dp, SINGLY if all_resume else self._queue, end
                )
            seconds.append(end)
        return float(np.mean(seconds[-MEASURED_STEPS:]))

    def _passes(self, call: Call, samples: Sequence[Sample], replicas: int) -> float:
        """On the slowest replica. A pipeline fills and drains at the pace of its longest micro-batch."""
        at, prompt, shape = self.placements[call.name], self._prices.prompt, self.flow.shape(call)
        machine = self.machine.on(at.devices, at.layout.tp)
        part, lengths = rank_sizes_for(machine, shape, at), [prompt + one.goal for one in samples]
        by_row: dict[int, list[int]] = {}
        for index, one in enumerate(samples):
            by_row.setdefault(one.row, []).append(index)
        groups = [PrefixGroup(tuple(members), prompt) for members in by_row.values()]

        def pairs(group: PrefixGroup) -> float:
            return (
                sum(lengths[each] ** 2 for each in group.members) - (len(group.members) - 1) * prompt**2
            ) / 2

        def seconds(batch: list[PrefixGroup]) -> float:
            scored = sum(lengths[each] - prompt for group in batch for each in group.members)
            sizes = MicroBatchSizes(
                1, sum(one.tokens(lengths) for one in batch), scored, sum(map(pairs, batch)), 0, 0
            )
            return pipeline_seconds(machine, part, sizes, at, backward=call.kind == "train") / at.layout.pp

        shares = deal_to_ranks(
            groups, lambda one: one.tokens(lengths) + pairs(one) / 6 / shape.hidden, replicas, True
        )
        times = [
            [*map(seconds, packed_batches(share, lengths, at.micro_batch_tokens, True))] for share in shares
        ]
        return max(sum(own) + (at.layout.pp - 1) * max(own, default=0) for own in times)
