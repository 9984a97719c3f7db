"""A fast score of a plan, for the inside of the search.

It differs from `estimate` in three ways: a mesh counts as full as its fullest stage, transfers are priced
without their routes, and fewer steps are simulated.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

from ..dataflow.graph import Call, Dataflow
from ..dataflow.streaming import questions_in_chunk, rough_share, streamed_calls
from ..dataflow.tasks import StreamChunk, lower_to_tasks
from ..engines.rules import ENGINE_RULES
from ..estimator.call_time import call_seconds
from ..estimator.communicators import COMMUNICATOR_BYTES, CommunicatorKey
from ..estimator.engine_costs import ENGINE_COSTS
from ..estimator.machine import Machine
from ..estimator.memory import split_by_offload
from ..estimator.samples import map_seconds, sample_bytes
from ..estimator.simulate import UnrolledTasks, device_mask, simulate
from ..estimator.transfer_time import (
    TransferEnd,
    staging_bytes,
)
from ..geometry.layout import Layout, Placement
from ..hardware.profiles import GIB
from ..pins import PinnedCall
from .call_options import CallOptions, PricedPlacement
from .space import call_layouts, zero_stages


@dataclass(frozen=True, eq=False, slots=True)  # there is one object per choice, so identity will do
class CallChoice:
    """What the search decides for one call."""

    devices: range
    layout: Layout
    zero: int
    offload: bool
    call_options: CallOptions
    mask: int
    replica: int  # equal for calls that share one
    communicators: int  # a bit for each


SearchState = tuple[CallChoice, ...]  # in the order of `flow.placed`


class PlanScore(NamedTuple):
    score: float  # step seconds, raised by any overflow and a little by waste off the critical path
    seconds: float
    overflow: float  # as a share of the memory that there is; 0 if the plan fits


class PlanScorer:
    def __init__(
        self, flow: Dataflow, machine: Machine, pins: Mapping[str, PinnedCall] | None = None
    ) -> None:
        self._dealt = False
        self.flow, self.machine, self.calls = flow, machine, flow.placed
        self.pins = [(pins or {}).get(call.name) for call in self.calls]
        self._sample_bytes = sample_bytes(flow)
        self._indices = {call.name: index for index, call in enumerate(self.calls)}
        # Calls that differ only in name share their prices.
        alike = [
            (flow.models[str(c.model)], c.kind, c.engine_options, c.drafter, c.work, pin)
            for c, pin in zip(self.calls, self.pins, strict=True)
        ]
        self._twins = [alike.index(key) for key in alike]
        self._call_options: dict[tuple, CallOptions] = {}
        self._choices: dict[tuple, CallChoice] = {}
        self._replicas: dict[tuple, int] = {}
        self._communicators: dict[CommunicatorKey, int] = {}
        self._ranked: dict[tuple, list[tuple[Layout, int]]] = {}
        self._schedules: dict[tuple[int, ...], UnrolledTasks] = {}
        self._shares: dict[str, float] = {}  # of its call's time, by the task of a chunk
        self._judge_chunks: dict[tuple, float] = {}
        self._moves: dict[tuple, tuple[float, float]] = {}
        self._scores: dict[SearchState, PlanScore] = {}

    def variant(self, flow: Dataflow, dealt: bool = False) -> "PlanScorer":
        """For the same calls in other chunks, with other drafters, or with their samples `dealt` out in advance.

        It keeps the prices that still hold.
        """
        other = PlanScorer(
            flow,
            self.machine,
            {call.name: pin for call, pin in zip(self.calls, self.pins, strict=True) if pin},
        )
        other._dealt = dealt
        if dealt or flow.placed != self.calls:
            other._call_options = {
                key: each for key, each in self._call_options.items() if each.call.kind != "generate"
            }
        else:
            other._call_options, other._ranked = self._call_options, self._ranked
        return other

    def choice(
        self, index: int, devices: range, layout: Layout, zero: int = 0, offload: bool = False
    ) -> CallChoice:
        """The nearest that the call and its pin allow."""
        key = (index, devices, layout, zero, offload)
        if key not in self._choices:
            call, pin = self.calls[index], self.pins[index]
            options = pin.options if pin else {}
            devices, layout = (pin.devices, pin.layout) if pin else (devices, layout)
            if call.kind == "generate":
                layout = replace(layout, dp=layout.copies, cp=1, vpp=1)
            zero = options.get("zero", zero if zero in zero_stages(call, layout) else 0)
            offload = options.get("offload", offload and self.machine.gpu)
            layout = self._runnable(index, layout)
            if ENGINE_RULES[call.engine].always_offloads:
                offload = self.machine.gpu
            base = Placement(devices, layout, zero)
            replica = (
                call.model,
                devices,
                layout,
                base.shards_weights,
                call.staleness,
                call.engine_options,
            )
            number = self._replicas.setdefault(replica, len(self._replicas))
            keys = ENGINE_COSTS[call.engine].communicators(call, self.flow.shape(call), base)
            bits = sum(1 << self._communicators.setdefault(key, len(self._communicators)) for key in keys)
            call_options = self.call_options(index, devices, layout, zero)
            made = CallChoice(
                devices, layout, zero, offload, call_options, device_mask(devices), number, bits
            )
            self._choices[key] = self._choices.setdefault((index, devices, layout, zero, offload), made)
        return self._choices[key]

    def call_options(self, index: int, devices: range, layout: Layout, zero: int) -> CallOptions:
        key = (self._twins[index], self.machine.on(devices, layout.tp), layout, zero)
        if key not in self._call_options:
            call, pin = self.calls[index], self.pins[index]
            model, base = self.flow.models[str(call.model)], Placement(devices, layout, zero)
            fixed = (
                {"queue": False} if self._dealt and call.kind == "generate" else pin.options if pin else {}
            )
            self._call_options[key] = CallOptions(self.machine, model, call, base, fixed)
        return self._call_options[key]

    def ranked(self, index: int, devices: range) -> list[tuple[Layout, int]]:
        """The layouts and ZeRO stages that fit the mesh when it holds nothing else, fastest first."""
        call, pin = self.calls[index], self.pins[index]
        devices = pin.devices if pin else devices
        key = (self._twins[index], self.machine.on(devices), len(devices))
        if key not in self._ranked:
            node = self.machine.devices_per_node
            layouts = [pin.layout] if pin else call_layouts(self.flow, call, len(devices), node)
            pinned_zero = [pin.options["zero"]] if pin and "zero" in pin.options else []
            options_by_way = {}
            for layout in layouts:
                if layout != self._runnable(index, layout):
                    continue
                for zero in pinned_zero or zero_stages(call, layout):
                    options_by_way[layout, zero] = self.call_options(index, devices, layout, zero)
            fitting = [
                way
                for way, call_options in options_by_way.items()
                if 0 < call_options.room >= call_options.alone.working_bytes
            ]
            self._ranked[key] = sorted(fitting, key=lambda way: options_by_way[way].alone.seconds)
        return self._ranked[key]

    def placements(self, state: SearchState) -> dict[str, Placement]:
        options = self.fit(state, exact=True)[0]
        return {
            call.name: replace(option.placement, devices=choice.devices, offload=choice.offload)
            for call, choice, option in zip(self.calls, state, options, strict=True)
        }

    def full_score(self, state: SearchState) -> PlanScore:
        plan_score = self.score_of(state, inf)
        assert plan_score is not None
        return plan_score

    def score_of(self, state: SearchState, limit: float) -> PlanScore | None:
        """None if a cheap bound already shows that the score exceeds `limit`."""
        if state in self._scores:
            return self._scores[state]
        if max(choice.call_options.fastest.seconds for choice in state) > limit:
            return None
        machine = self.machine
        options, away, free, overflow = self.fit(state)
        own = [
            option.seconds
            + machine.dispatch_seconds(len(choice.devices))
            + self._handover_seconds(state, choice)
            + (choice.offload and self._offload_seconds(state, choice, weights))
            for choice, option, weights in zip(state, options, away, strict=True)
        ]
        load = max(_at_starts(state, own).values())
        if load * _penalty(overflow) > limit:
            return None

        schedule = self._schedule(state)
        seconds, masks = [], []
        for task in schedule.tasks:
            if task.source and task.target:
                ends = self._indices[task.source.name], self._indices[task.target.name]
                moving, staging = self._move(state, away, *ends)
                overflow = max(overflow, (staging - min(free[end] for end in ends)) / machine.capacity_bytes)
                seconds.append(moving)
                masks.append(state[ends[0]].mask | state[ends[1]].mask)
            elif task.call and task.devices:
                index = self._indices[task.call.name]
                if task.call.is_judge and task.chunk:
                    overhead = own[index] - options[index].seconds
                    seconds.append(
                        overhead + self._judge_seconds(task.call, task.chunk, state[index], options[index])
                    )
                else:
                    seconds.append(own[index] * self._shares.get(task.name, 1.0))
                masks.append(state[index].mask)
            else:
                whole = (
                    map_seconds(machine, task.call.work) + machine.dispatch_seconds(0) if task.call else 0.0
                )
                seconds.append(whole * self._shares.get(task.name, 1.0))
                masks.append(0)
        period = max(load, simulate(schedule, seconds, masks).step_seconds)
        plan_score = PlanScore((period + 0.001 * sum(seconds)) * _penalty(overflow), period, overflow)
        self._scores[state] = plan_score
        return plan_score

    def fit(
        self, state: SearchState, exact: bool = False
    ) -> tuple[list[PricedPlacement], list[bool], list[float], float]:
        """For each call its options, whether its replica is offloaded and its free bytes; and overflow."""
        machine = self.machine
        capacity, reserved = machine.capacity_bytes, machine.hardware.reserved_gib * GIB
        kept = {choice.replica for choice in state if not choice.offload}
        away = [choice.replica not in kept for choice in state]
        stays = []
        comes = []
        hosted = []
        seen = set()
        engines = set()
        for choice, weights_away in zip(state, away, strict=True):
            owns_weights = choice.replica not in seen
            seen.add(choice.replica)
            gpu = machine.gpu  # a CPU's memory is the host's, so offloading frees none
            split = split_by_offload(
                choice.call_options.held, owns_weights, weights_away and gpu, choice.offload and gpu
            )
            # A replica that both generates and trains keeps what each of the two needs.
            engine = (choice.replica, choice.call_options.call.kind == "generate")
            beside = choice.call_options.drafter_bytes
            if engine not in engines:
                beside += choice.call_options.engine_bytes
            engines.add(engine)
            stays.append(sum(split.stays) + beside)
            comes.append(sum(split.loaded))
            hosted.append(split.host_bytes)

        overflow, host = 0.0, max(1.0, machine.hardware.host_memory_gib * GIB - self._sample_bytes)
        if machine.gpu:
            resident = _at_starts(state, stays)
            for device in resident:
                bits = 0
                for choice in state:
                    if device in choice.devices:
                        bits |= choice.communicators
                resident[device] += bits.bit_count() * COMMUNICATOR_BYTES
            free = [
                capacity - reserved - max(size for at, size in resident.items() if at in c.devices)
                for c in state
            ]
            if sum(hosted) * machine.devices_per_node > host:
                overflow = max(0.0, self._fullest_node(state, hosted) / host - 1)
        else:  # the workers of a node divide what its residents leave
            used = 0
            for choice in state:
                used |= choice.mask
            workers = min(used.bit_count(), machine.devices_per_node)
            free = [(min(host, capacity) - self._fullest_node(state, stays)) / workers - reserved] * len(
                state
            )

        options = []
        for choice, room, loaded in zip(state, free, comes, strict=True):
            room -= loaded
            # Rounding lets `CallOptions` answer from its cache. A KV cache is priced anew for each size.
            grain = capacity / (
                64 if choice.call_options.call.kind == "generate" and room > capacity / 8 else 256
            )
            option = choice.call_options.within(room if exact else room - room % grain)
            if exact:
                option = choice.call_options.with_deferred_reduction(option, room)
            if option.working_bytes > room:
                overflow += (option.working_bytes - room) / capacity
            options.append(option)
        return options, away, free, overflow

    def _judge_seconds(
        self, call: Call, chunk: StreamChunk, choice: CallChoice, option: PricedPlacement
    ) -> float:
        """Each chunk waits for its own longest verdict, so it takes no fixed share of the whole call's time."""
        key = (call.name, chunk, option.placement)
        if key not in self._judge_chunks:
            judged = self.flow.call(streamed_calls(self.flow)[call.name]).work
            work = questions_in_chunk(call.work, judged, *chunk)
            machine = choice.call_options.machine
            self._judge_chunks[key] = call_seconds(
                machine, call.kind, self.flow.shape(call), work, option.placement
            )
        return self._judge_chunks[key]

    def _runnable(self, index: int, layout: Layout) -> Layout:
        """The nearest layout that the call's engine can run. A pinned one has been checked."""
        if self.pins[index]:
            return layout
        call, node = self.calls[index], self.machine.devices_per_node
        return ENGINE_RULES[call.engine].nearest_layout(call, self.flow.shape(call), layout, node)

    def _handover_seconds(self, state: SearchState, choice: CallChoice) -> float:
        for other in state:
            if other.mask & choice.mask and other is not choice:
                return self.machine.phase_overheads.handover_seconds
        return 0.0

    def _offload_seconds(self, state: SearchState, choice: CallChoice, weights: bool) -> float:
        call_options = choice.call_options
        shared = any(other.mask & choice.mask and other.replica != choice.replica for other in state)
        return call_options.engine.offload_seconds(
            self.machine, self.flow, call_options.call, call_options.held, weights, True, shared
        )

    def _fullest_node(self, state: SearchState, per_device: Sequence[float]) -> float:
        width = self.machine.devices_per_node
        edges = {choice.devices.start // width * width + ahead for choice in state for ahead in (0, width)}
        return max(
            sum(
                size * max(0, min(choice.devices.stop, edge + width) - max(choice.devices.start, edge))
                for choice, size in zip(state, per_device, strict=True)
            )
            for edge in edges
        )

    def _schedule(self, state: SearchState) -> UnrolledTasks:
        """The task graph depends only on which calls share a replica."""
        numbers = [choice.replica for choice in state]
        sharing = tuple(map(numbers.index, numbers))
        if sharing not in self._schedules:
            bases = {
                call.name: Placement(c.devices, c.layout, c.zero)
                for call, c in zip(self.calls, state, strict=True)
            }
            self._schedules[sharing] = schedule = UnrolledTasks(
                lower_to_tasks(self.flow, bases), warmup=1, measured=2
            )
            self._shares = {
                t.name: rough_share(t.call, *t.chunk) for t in schedule.tasks if t.call and t.chunk
            }
        return self._schedules[sharing]

    def _move(self, state: SearchState, away: list[bool], source: int, target: int) -> tuple[float, float]:
        """Seconds, and staging bytes."""
        key = (state[source].replica, state[target].replica, away[source], away[target])
        if key not in self._moves:
            machine, shape = self.machine, self.flow.shape(self.calls[source])
            ends = [
                TransferEnd(
                    choice.devices, choice.layout, choice.call_options.base.shards_weights, away[index]
                )
                for index, choice in ((source, state[source]), (target, state[target]))
            ]
            devices = (state[source].mask | state[target].mask).bit_count()
            seconds = machine.dispatch_seconds(devices)
            routed = max(end.devices.stop for end in ends) <= 4  # routes are cheap to find
            cost = state[target].call_options.engine.fill(machine, shape, ends[0], ends[1], routed)
            seconds += cost.seconds * machine.overheads.transfers
            self._moves[key] = seconds, max(staging_bytes(machine, shape, end) for end in ends)
        return self._moves[key]


def _at_starts(state: SearchState, amounts: Sequence[float]) -> dict[int, float]:
    """Sums over the calls on a device, for each device where a mesh starts: any peak is at one of those."""
    sums = dict.fromkeys([choice.devices.start for choice in state], 0.0)
    for choice, amount in zip(state, amounts, strict=True):
        for device in sums:
            if device in choice.devices:
                sums[device] += amount
    return sums


def _penalty(overflow: float) -> float:
    return 1.15 + 3 * overflow if overflow > 0 else 1.0
