"""The prediction for one plan: its task graph, with real routes, through the simulator, device by device."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import fields
from functools import lru_cache

from ..dataflow.graph import Call, Dataflow
from ..dataflow.tasks import ReplicaSpec, Task, chunk_count, lower_to_tasks, replicas_by_call
from ..geometry.layout import Placement
from ..hardware.cluster import Cluster
from ..hardware.profiles import GIB
from ..plan import Plan, PlannedTransfer, TimelineSpan
from .communicators import COMMUNICATOR_BYTES, CommunicatorKey
from .engine_costs import ENGINE_COSTS
from .generation_time import generation_bound
from .machine import BUILTIN, EngineTraits, Machine
from .memory import ResidentBytes, split_by_offload, working_bytes
from .samples import sample_bytes
from .simulate import SimulatedRun, UnrolledTasks
from .task_time import TaskPrices, transfer_end
from .transfer_time import staging_bytes

MemoryItems = dict[str, float]  # bytes, by what they hold


def estimate(
    flow: Dataflow,
    cluster: Cluster,
    placements: Mapping[str, Placement],
    dtype_bytes: int | None = None,
    engine: EngineTraits = BUILTIN,
) -> Plan:
    """Predicts time and memory, without a search and whether or not the plan `fits`."""
    machine = machine_of_plan(cluster, placements, dtype_bytes, engine)
    prices = TaskPrices(machine, flow, placements)
    schedule = UnrolledTasks(lower_to_tasks(flow, placements))
    trace, tasks, each = prices.run(schedule)
    seconds = {task.name: own for task, own in zip(tasks, each, strict=True)}
    transfers = [
        PlannedTransfer(
            target.model, source.name, target.name, prices.transfer(source, target).bytes, seconds[task.name]
        )
        for task in tasks
        if (source := task.source) and (target := task.target)
    ]
    bounds = {
        call.name: generation_bound(
            ENGINE_COSTS[call.engine].machine_for(machine, call),
            flow.shape(call),
            call.work,
            placements[call.name],
        )
        for call in flow.placed
        if call.kind == "generate"
    }
    peaks, hosts = _memory(prices, cluster, schedule.tasks)
    fullest = max(peaks, key=lambda items: sum(items.values()))
    return Plan(
        calls={call.name: placements[call.name] for call in flow.placed},
        cluster=cluster,
        step_seconds=trace.step_seconds,
        chunks=chunk_count(flow, placements),
        call_seconds={
            call.name: sum(seconds[task.name] for task in schedule.tasks if task.call == call)
            for call in flow.placed
        },
        transfers=tuple(transfers),
        timeline=_timeline(trace, tasks, seconds),
        critical_path=_from_step_start(trace),
        peak_memory_gib=tuple(sum(items.values()) / GIB for items in peaks),
        host_memory_gib=tuple(size / GIB for size in hosts),
        fullest_device_gib={name: size / GIB for name, size in fullest.items() if size},
        generation_bounds=bounds,
        engines={name: flow.call(name).engine for name in bounds},
    )


def machine_of_plan(
    cluster: Cluster, placements: Mapping[str, Placement], dtype_bytes: int | None, engine: EngineTraits
) -> Machine:
    used = {device for at in placements.values() for device in at.devices}
    workers = max(Counter(device // cluster.devices_per_node for device in used).values())
    return shared_machine(cluster, dtype_bytes, workers, engine)


def shared_machine(cluster: Cluster, dtype_bytes: int | None, workers: int, engine: EngineTraits) -> Machine:
    """One object for all machines that are alike, since prices are cached by it."""
    machine = Machine.of(cluster, dtype_bytes, workers, engine)
    return _machine(*(getattr(machine, field.name) for field in fields(machine)))


_machine = lru_cache(maxsize=64)(Machine)


def _memory(prices: TaskPrices, cluster: Cluster, tasks: list[Task]) -> tuple[list[MemoryItems], list[float]]:
    """Each device's peak, and each node's host memory.

    A device runs one task at a time, so its peak is what stays on it plus the most that any task adds.
    """
    machine, flow, placements = prices.machine, prices.flow, prices.placements
    copies = replicas_by_call(flow, placements)
    pending = _pending_gradients(prices, tasks)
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
        for index, held in enumerate(prices.held(call)):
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
                beside = pending.get(device, {}).items()
                added[device].append(
                    comes | {name: size for name, (size, skips) in beside if call.name not in skips}
                )
                hosts[device // cluster.devices_per_node] += split.host_bytes
    for task in tasks:
        for replica in filter(None, [task.source, task.target]):
            staging = staging_bytes(machine, flow.models[replica.model].shape, transfer_end(replica))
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


def _pending_gradients(prices: TaskPrices, tasks: list[Task]) -> dict[int, dict[str, tuple[float, set[str]]]]:
    """By device, those that an offloading call keeps from one part to the next, and the calls that never meet them."""
    found: dict[int, dict[str, tuple[float, set[str]]]] = {}
    for task in tasks:
        call = task.call
        if not (call and call.kind == "train" and task.root and task.replicas and prices.machine.gpu):
            continue
        if prices.placements[call.name].offload:
            size = max(held.gradients for held in prices.held(call))
            root = prices.flow.call(task.root)
            spared = {call.name}
            # Generation waits for the update, unless it lags or may have another round.
            if root.model == call.model and not root.staleness and root.name not in prices.flow.loop:
                spared.add(root.name)
            for device in _devices(task):
                found.setdefault(device, {})[f"{call.name} gradients"] = size, spared
    return found


def _named(held: ResidentBytes, replica: ReplicaSpec, call: Call) -> MemoryItems:
    names = f"{replica.name} weights", f"{call.name} gradients", f"{call.name} optimizer state"
    return {name: size for name, size in zip(names, held, strict=True) if size}


def _step_ends(trace: SimulatedRun) -> dict[str, float]:
    return {task.name: end for task, end in zip(trace.schedule.tasks, trace.step_ends(), strict=True)}


def _timeline(trace: SimulatedRun, ran: list[Task], seconds: Mapping[str, float]) -> tuple[TimelineSpan, ...]:
    """Time starts with the first task on a device. A map that ended before then, well ahead, is left out."""
    ends = _step_ends(trace)
    tasks = [task for task in ran if task.kind != "end"]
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


def _devices(task: Task) -> tuple[int, ...]:
    return tuple(sorted({device for mesh in task.devices for device in mesh}))
