"""The prediction for one plan: its task graph, with real routes, through the simulator, device by device."""

from collections import Counter
from collections.abc import Mapping

from ..dataflow.graph import Call, CallWorkload, Dataflow
from ..dataflow.streaming import chunk_of, generated_by
from ..dataflow.tasks import ReplicaSpec, StreamChunk, Task, lower_to_tasks, replicas_by_call
from ..geometry.layout import Placement
from ..hardware.cluster import Cluster
from ..hardware.profiles import GIB
from ..plan import Plan, PlannedTransfer, TimelineSpan
from .call_time import call_seconds
from .communicators import COMMUNICATOR_BYTES, CommunicatorKey
from .engine_costs import ENGINE_COSTS
from .machine import BUILTIN, EngineTraits, Machine
from .memory import ResidentBytes, rank_sizes_for, resident_bytes, split_by_offload, working_bytes
from .samples import sample_bytes
from .simulate import SimulatedRun, UnrolledTasks, device_mask, simulate
from .transfer_time import TransferEnd, staging_bytes

MemoryItems = dict[str, float]  # bytes, by what they hold


def estimate(
    flow: Dataflow,
    cluster: Cluster,
    placements: Mapping[str, Placement],
    dtype_bytes: int | None = None,
    engine: EngineTraits = BUILTIN,
) -> Plan:
    """Predicts time and memory, without a search and whether or not the plan `fits`."""
    used = {device for at in placements.values() for device in at.devices}
    workers = max(Counter(device // cluster.devices_per_node for device in used).values())
    machine = Machine.of(cluster, dtype_bytes, workers, engine)
    copies = replicas_by_call(flow, placements)
    schedule = UnrolledTasks(lower_to_tasks(flow, placements))
    seconds, transfers = {}, []
    for task in schedule.tasks:
        seconds[task.name] = 0.0 if task.kind == "end" else machine.dispatch_seconds(len(_devices(task)))
        if task.source and task.target:
            shape = flow.models[task.source.model].shape
            engine_costs = ENGINE_COSTS[task.target.engine]
            move = engine_costs.fill(machine, shape, _end(task.source), _end(task.target), routed=True)
            seconds[task.name] += move.seconds
            names = task.source.name, task.target.name
            transfers.append(PlannedTransfer(task.target.model, *names, move.bytes, seconds[task.name]))
        elif call := task.call:
            seconds[task.name] += _call_seconds(machine, flow, call, task.chunk, placements)
            if task.devices and not (call.kind == "generate" and task.chunk and task.chunk.number):
                seconds[task.name] += _offload_seconds(machine, flow, call, placements[call.name], copies)

    trace = simulate(schedule, list(seconds.values()), [_mask(task) for task in schedule.tasks])
    peaks, hosts = _memory(machine, flow, cluster, placements, schedule.tasks)
    fullest = max(peaks, key=lambda items: sum(items.values()))
    return Plan(
        calls={call.name: placements[call.name] for call in flow.placed},
        cluster=cluster,
        step_seconds=trace.step_seconds,
        chunks=flow.chunks,
        call_seconds={
            call.name: sum(seconds[task.name] for task in schedule.tasks if task.call == call)
            for call in flow.placed
        },
        transfers=tuple(transfers),
        timeline=_timeline(trace, seconds),
        critical_path=_from_step_start(trace),
        peak_memory_gib=tuple(sum(items.values()) / GIB for items in peaks),
        host_memory_gib=tuple(size / GIB for size in hosts),
        fullest_device_gib={name: size / GIB for name, size in fullest.items() if size},
    )


def _call_seconds(
    machine: Machine,
    flow: Dataflow,
    call: Call,
    chunk: StreamChunk | None,
    placements: Mapping[str, Placement],
) -> float:
    def price(work: CallWorkload) -> float:
        if call.kind == "map":
            return work.seconds
        driven = ENGINE_COSTS[call.engine].machine_for(machine, call)
        return call_seconds(driven, call.kind, flow.shape(call), work, placements[call.name])

    if chunk is None:
        return price(call.work)
    if call.kind != "generate":
        return price(chunk_of(call.work, *chunk))
    before = price(generated_by(call.work, chunk.number - 1, chunk.total)) if chunk.number else 0.0
    return max(0.0, price(generated_by(call.work, *chunk)) - before)


def _memory(
    machine: Machine, flow: Dataflow, cluster: Cluster, placements: Mapping[str, Placement], tasks: list[Task]
) -> tuple[list[MemoryItems], list[float]]:
    """Each device's peak, and each node's host memory.

    A device runs one task at a time, so its peak is what stays on it plus the most that any task adds.
    """
    copies = replicas_by_call(flow, placements)
    resident: list[MemoryItems] = [{} for _ in range(cluster.size)]
    added: list[list[MemoryItems]] = [[] for _ in range(cluster.size)]
    used = {device // cluster.devices_per_node for at in placements.values() for device in at.devices}
    samples = sample_bytes(flow)
    hosts = [samples * (node in used) for node in range(cluster.nodes)]
    groups: list[set[CommunicatorKey]] = [set() for _ in range(cluster.size)]
    for call in flow.placed:
        at, replica = placements[call.name], copies[call.name]
        shape, engine, owns_weights = flow.shape(call), ENGINE_COSTS[call.engine], call.name == replica.name
        driven, width = engine.machine_for(machine, call), len(at.devices) // at.layout.pp
        keys = engine.communicators(call, shape, at) if machine.gpu and machine.engine == BUILTIN else ()
        for index, held in enumerate(_held(machine, flow, call, at)):
            # A CPU device's memory is the host's, so offloading frees none of it.
            split = split_by_offload(
                held, owns_weights, replica.offload and machine.gpu, at.offload and machine.gpu
            )
            stays, comes = (_named(part, replica, call) for part in (split.stays, split.loaded))
            if owns_weights:
                stays[f"{replica.name} {engine.kept_label}"] = engine.kept_bytes(driven, call, shape, at)
            working = working_bytes(driven, call.kind, shape, call.work, at, index)
            working["staging"] = engine.staging_bytes(driven, shape)
            comes |= {f"{call.name} {name}": size for name, size in working.items()}
            for device in at.devices[index * width : (index + 1) * width]:
                groups[device].update(keys)
                resident[device] |= {"process and libraries": machine.hardware.reserved_gib * GIB} | stays
                resident[device]["NCCL buffers"] = len(groups[device]) * COMMUNICATOR_BYTES
                added[device].append(comes)
                hosts[device // cluster.devices_per_node] += split.host_bytes
    for task in tasks:
        for replica in filter(None, [task.source, task.target]):
            staging = staging_bytes(machine, flow.models[replica.model].shape, _end(replica))
            for device in replica.devices:
                added[device].append({f"{task.name} staging": staging})

    peaks = [
        stays | max(comes, key=lambda items: sum(items.values()), default={})
        for stays, comes in zip(resident, added, strict=True)
    ]
    if not machine.gpu:
        for device, items in enumerate(peaks):
            hosts[device // cluster.devices_per_node] += sum(items.values())
    return peaks, hosts


def _offload_seconds(
    machine: Machine, flow: Dataflow, call: Call, at: Placement, copies: Mapping[str, ReplicaSpec]
) -> float:
    replica, engine = copies[call.name], ENGINE_COSTS[call.engine]
    shared = any(
        other != replica and device_mask(other.devices) & device_mask(at.devices) for other in copies.values()
    )
    return max(
        engine.offload_seconds(machine, flow, call, held, replica.offload, at.offload, shared)
        for held in _held(machine, flow, call, at)
    )


def _named(held: ResidentBytes, replica: ReplicaSpec, call: Call) -> MemoryItems:
    names = f"{replica.name} weights", f"{call.name} gradients", f"{call.name} optimizer state"
    return {name: size for name, size in zip(names, held, strict=True) if size}


def _held(machine: Machine, flow: Dataflow, call: Call, at: Placement) -> list[ResidentBytes]:
    model = flow.models[str(call.model)]
    stages = rank_sizes_for(machine, model.shape, at).stages
    return [resident_bytes(machine, call.kind, stage, at, model.follows is not None) for stage in stages]


def _step_ends(trace: SimulatedRun) -> dict[str, float]:
    """When each task ends in one step of the steady state."""
    schedule = trace.schedule
    first = (schedule.first + schedule.measured) * len(schedule.tasks)
    return {task.name: trace.ends[first + index] for index, task in enumerate(schedule.tasks)}


def _timeline(trace: SimulatedRun, seconds: Mapping[str, float]) -> tuple[TimelineSpan, ...]:
    """Time starts with the first task on a device. A map that ended before then, well ahead, is left out."""
    ends = _step_ends(trace)
    tasks = [task for task in trace.schedule.tasks if task.kind != "end"]
    zero = min(ends[task.name] - seconds[task.name] for task in tasks if task.devices)
    spans = [
        TimelineSpan(_label(task), _devices(task), max(0.0, end - seconds[task.name] - zero), end - zero)
        for task in tasks
        if (end := ends[task.name]) > zero + 1e-9
    ]
    return tuple(sorted(spans, key=lambda span: span.start))


def _from_step_start(trace: SimulatedRun) -> tuple[str, ...]:
    """The critical path is a cycle, and reads best from the task that comes first in a step."""
    path, ends = trace.critical_path(), _step_ends(trace)
    first = path.index(min(path, key=lambda task: ends[task.name]))
    return tuple(dict.fromkeys(map(_label, (*path[first:], *path[:first]))))


def _label(task: Task) -> str:
    """The chunks of a call all go by its name."""
    return task.call.name if task.call else task.name


def _end(replica: ReplicaSpec) -> TransferEnd:
    return TransferEnd(replica.devices, replica.layout, replica.sharded, replica.offload)


def _devices(task: Task) -> tuple[int, ...]:
    return tuple(sorted({device for mesh in task.devices for device in mesh}))


def _mask(task: Task) -> int:
    return device_mask(task.devices[0]) | device_mask(task.devices[-1]) if task.devices else 0
