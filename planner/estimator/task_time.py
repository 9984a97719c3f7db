"""Seconds for the tasks of one plan, and their run through the simulator."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, cached_property
from itertools import accumulate, pairwise

from ..dataflow.graph import Call, Dataflow
from ..dataflow.selection import sure_share
from ..dataflow.streaming import chunk_of, questions_in_chunk, share_of_questions, streamed_calls
from ..dataflow.tasks import ReplicaSpec, StreamChunk, Task, replicas_by_call
from ..geometry.layout import Placement
from .call_time import call_seconds, extra_round_seconds, part_seconds
from .engine_costs import ENGINE_COSTS
from .generation_time import GenerationChunks, generation_chunks
from .machine import Machine
from .memory import ResidentBytes, rank_sizes_for, resident_bytes
from .samples import map_seconds
from .simulate import SimulatedRun, UnrolledTasks, device_mask, simulate
from .transfer_time import TransferCost, TransferEnd


class TaskPrices:
    """The seconds and the resident bytes of the tasks of one plan."""

    def __init__(self, machine: Machine, flow: Dataflow, placements: Mapping[str, Placement]) -> None:
        self.machine = machine
        self.flow = flow
        self.placements = placements
        self._copies = replicas_by_call(flow, placements)
        self._chunks = cache(self._generation_chunks)

    def run(
        self, schedule: UnrolledTasks, routed: bool = True
    ) -> tuple[SimulatedRun, list[Task], list[float]]:
        """The simulation, with the tasks as they ran and their seconds.

        Work for freed devices that is still waiting when the tail ends goes to all of its call's devices.
        """
        tasks = schedule.tasks
        trace, seconds = self._simulate(schedule, tasks, routed)
        ends = dict(zip((task.name for task in tasks), trace.step_ends(), strict=True))
        late = set()
        for task, own in zip(tasks, seconds, strict=True):
            if not (task.replicas and task.call and task.root):
                continue
            if task.call.name != task.root and ends[task.name] - own >= ends[task.root]:
                late.add(task.name)
        if late:
            tasks = [task.after_tail(self.placements) if task.name in late else task for task in tasks]
            trace, seconds = self._simulate(schedule, tasks, routed)
        return trace, tasks, seconds

    def transfer(self, source: ReplicaSpec, target: ReplicaSpec, routed: bool = True) -> TransferCost:
        shape = self.flow.models[source.model].shape
        engine = ENGINE_COSTS[target.engine]
        cost = engine.fill(self.machine, shape, transfer_end(source), transfer_end(target), routed)
        return cost._replace(seconds=cost.seconds * self.machine.overheads.transfers)

    def held(self, call: Call) -> list[ResidentBytes]:
        """What a call keeps in memory, by stage."""
        model = self.flow.models[str(call.model)]
        placement = self.placements[call.name]
        machine = ENGINE_COSTS[call.engine].machine_for(self.machine, call)
        stages = rank_sizes_for(machine, model.shape, placement).stages
        return [
            resident_bytes(machine, call.kind, stage, placement, model.follows is not None)
            for stage in stages
        ]

    def _simulate(
        self, schedule: UnrolledTasks, tasks: list[Task], routed: bool
    ) -> tuple[SimulatedRun, list[float]]:
        masks = [task_mask(task) for task in tasks]
        seconds = []
        for task, mask in zip(tasks, masks, strict=True):
            own = 0.0 if task.kind == "end" else self.machine.dispatch_seconds(mask.bit_count())
            if task.source and task.target:
                own += self.transfer(task.source, task.target, routed).seconds
            elif task.call:
                own += self.call_seconds(task, task.call, tasks)
                if task.devices and not task.waits:
                    own += self._offload_seconds(task, task.call) + self._handover_seconds(task, task.call)
            seconds.append(own)
        return simulate(schedule, seconds, masks), seconds

    def call_seconds(self, task: Task, call: Call, tasks: list[Task]) -> float:
        """The seconds of a call, or of one chunk of it, among those tasks."""
        chunk = task.chunk
        shares = self._token_shares(task, call)
        work = call.work
        if chunk and call.is_judge:
            return self._judge_seconds(task, call, chunk, shares)
        if chunk and not shares and call.kind != "generate":
            work = chunk_of(work, *chunk)
        if call.kind == "map":
            return map_seconds(self.machine, work) * (shares[chunk.number] if chunk and shares else 1)

        placement = self.placements[call.name]
        machine = ENGINE_COSTS[call.engine].machine_for(self.machine, call)
        priced = (machine, call.kind, self.flow.shape(call), work, placement)
        if chunk is None or not (shares or call.kind == "generate"):
            return call_seconds(*priced)
        extra = extra_round_seconds(*priced) if chunk.last else 0.0
        if call.kind == "generate":
            return self._chunks(call.name, chunk.total).seconds[chunk.number] + extra
        if call.kind == "infer" or not chunk.last:
            if not task.devices:
                return 0.0
            replicas = len(task.replicas or range(placement.layout.dp))
            return part_seconds(*priced, shares[chunk.number], replicas) + extra
        early_chunks = [each.chunk for each in tasks if each.call == call and each.chunk and each.replicas]
        early = sum(shares[each.number] for each in early_chunks)
        dp = placement.layout.dp
        saved = part_seconds(*priced, 1, dp) - part_seconds(*priced, 1 - early, dp)
        return call_seconds(*priced) - saved

    def _judge_seconds(self, task: Task, call: Call, chunk: StreamChunk, shares: list[float]) -> float:
        """Each chunk is a generation of its own, which waits for its longest verdict."""
        placement = self.placements[call.name]
        machine = ENGINE_COSTS[call.engine].machine_for(self.machine, call)
        shape = self.flow.shape(call)
        extra = extra_round_seconds(machine, call.kind, shape, call.work, placement) if chunk.last else 0.0
        if shares:
            work = share_of_questions(call.work, shares[chunk.number])
        else:
            work = questions_in_chunk(call.work, self.flow.call(self._roots[call.name]).work, *chunk)
        if task.replicas:
            layout = replace(placement.layout, dp=len(task.replicas))
            placement = replace(placement, devices=placement.devices[: layout.size], layout=layout)
        return call_seconds(machine, call.kind, shape, work, placement) + extra

    def _token_shares(self, task: Task, call: Call) -> list[float]:
        """Each chunk's share of the call's tokens. It is empty unless its chunks are whole groups."""
        flow = self.flow
        after_pick = flow.selection is not None and call.name not in flow.loop
        if task.chunk is None or call.is_sampler or not (task.root or after_pick or flow.has_slices):
            return []
        root = task.root or self._roots[call.name]
        shares = self._chunks(root, task.chunk.total).token_shares
        if not after_pick or root not in flow.loop:
            return shares
        sure = [sure_share(flow, complete) for complete in accumulate(shares[:-1])]
        return [later - earlier for earlier, later in pairwise([0.0, *sure, 1.0])]

    @cached_property
    def _roots(self) -> dict[str, str]:
        return streamed_calls(self.flow)

    def _generation_chunks(self, name: str, count: int) -> GenerationChunks:
        call = self.flow.call(name)
        driven = ENGINE_COSTS[call.engine].machine_for(self.machine, call)
        return generation_chunks(driven, self.flow.shape(call), call.work, self.placements[name], count)

    def _handover_seconds(self, task: Task, call: Call) -> float:
        """A tail keeps the devices that its call has."""
        own = device_mask(self.placements[call.name].devices)
        others = (placement for name, placement in self.placements.items() if name != call.name)
        if task.round == "tail" or not any(own & device_mask(other.devices) for other in others):
            return 0.0
        return self.machine.phase_overheads.handover_seconds

    def _offload_seconds(self, task: Task, call: Call) -> float:
        placement = self.placements[call.name]
        replica = self._copies[call.name]
        chunk = task.chunk
        if task.round == "tail" and call.engine == "vllm":
            # It has stayed awake.
            return 0.0
        shared = any(
            other != replica and device_mask(other.devices) & device_mask(placement.devices)
            for other in self._copies.values()
        )
        # Accumulating needs no optimizer state.
        state = placement.offload and (chunk is None or chunk.last)
        engine = ENGINE_COSTS[call.engine]
        return max(
            engine.offload_seconds(self.machine, self.flow, call, held, replica.offload, state, shared)
            for held in set(self.held(call))
        )


def transfer_end(replica: ReplicaSpec) -> TransferEnd:
    return TransferEnd(replica.devices, replica.layout, replica.sharded, replica.offload)


def task_mask(task: Task) -> int:
    mask = 0
    for mesh in task.devices:
        mask |= device_mask(mesh)
    return mask
