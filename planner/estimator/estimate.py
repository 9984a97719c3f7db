"""The prediction for one plan: its task graph, with real routes, through the simulator, device by device."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import fields
from functools import lru_cache

from ..dataflow.graph import Call, Dataflow
from ..dataflow.tasks import ReplicaSpec, Task, chunk_count, lower_to_tasks, replicas_by_call
from ..engines.drafting import DraftSchedule
from ..geometry.layout import Placement
from ..hardware.cluster import Cluster
from ..hardware.profiles import GIB
from ..plan import Plan, PlannedTransfer, TimelineSpan
from .communicators import COMMUNICATOR_BYTES, CommunicatorKey
from .draft_costs import drafter_weight_bytes
from .engine_costs import ENGINE_COSTS
from .generation_time import draft_schedule, generation_bound
from .machine import BUILTIN, EngineTraits, Machine
from .memory import ResidentBytes, rank_sizes_for, split_by_offload, working_bytes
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
    transfers = []
    for task in tasks:
        if task.source and task.target:
            size = prices.transfer(task.source, task.target).bytes
            transfers.append(
                PlannedTransfer(
                    task.target.model, task.source.name, task.target.name, size, seconds[task.name]
                )
            )
    call_seconds = {}
    bounds = {}
    schedules: dict[str, DraftSchedule] = {}
    for call in flow.placed:
        call_seconds[call.name] = sum(seconds[task.name] for task in schedule.tasks if task.call == call)
        if call.kind == "generate":
            driven = ENGINE_COSTS[call.engine].machine_for(machine, call)
            priced = (driven, flow.shape(call), call.work, placements[call.name])
            bounds[call.name] = generation_bound(*priced)
            if call.active_drafter:
                schedules[call.name] = draft_schedule(*priced)
    peaks, hosts = _peak_memory(prices, cluster, schedule.tasks)
    fullest = max(peaks, key=_total_bytes)
    return Plan(
        calls={call.name: placements[call.name] for call in flow.placed},
        cluster=cluster,
        step_seconds=trace.step_seconds,
        chunks=chunk_count(flow, placements),
        call_seconds=call_seconds,
        transfers=tuple(transfers),
        timeline=_timeline(trace, tasks, seconds),
        critical_path=_from_step_start(trace),
        peak_memory_gib=tuple(sum(items.values()) / GIB for items in peaks),
        host_memory_gib=tuple(size / GIB for size in hosts),
        fullest_device_gib={name: size / GIB for name, size in fullest.items() if size},
        generation_bounds=bounds,
        engines={name: flow.call(name).engine for name in bounds},
        draft_schedules=schedules,
    )


def machine_of_plan(
    cluster: Cluster, placements: Mapping[str, Placement], dtype_bytes: int | None, engine: EngineTraits
) -> Machine:
    used = {device for placement in placements.values() for device in placement.devices}
    workers = max(Counter(device // cluster.devices_per_node for device in used).values())
    return shared_machine(cluster, dtype_bytes, workers, engine)


def shared_machine(cluster: Cluster, dtype_bytes: int | None, workers: int, engine: EngineTraits) -> Machine:
    """One object for all machines that are alike, since prices are cached by it."""
    machine = Machine.of(cluster, dtype_bytes, workers, engine)
    return _machine(*(getattr(machine, field.name) for field in fields(machine)))


_machine = lru_cache(maxsize=64)(Machine)


def _peak_memory(
    prices: TaskPrices, cluster: Cluster, tasks: list[Task]
) -> tuple[list[MemoryItems], list[float]]:
    """Each device's peak, and each node's host memory.

    A device runs one task at a time, so its peak is what stays on it plus the most that any task adds.
    """
    machine = prices.machine
    flow = prices.flow
    placements = prices.placements
    copies = replicas_by_call(flow, placements)
    pending = _pending_gradients(prices, tasks)
    resident: list[MemoryItems] = [{} for _ in range(cluster.size)]
    added: list[list[MemoryItems]] = [[] for _ in range(cluster.size)]
    used = {
        device // cluster.devices_per_node
        for placement in placements.values()
        for device in placement.devices
    }
    samples = sample_bytes(flow)
    hosts = [samples if node in used else 0.0 for node in range(cluster.nodes)]
    groups: list[set[CommunicatorKey]] = [set() for _ in range(cluster.size)]
    keepers: dict[tuple[str, bool], str] = {}
    for call in flow.placed:
        placement = placements[call.name]
        replica = copies[call.name]
        shape = flow.shape(call)
        engine = ENGINE_COSTS[call.engine]
        owns_weights = call.name == replica.name
        # A replica that both generates and trains keeps what each of the two needs.
        keeper = keepers.setdefault((replica.name, call.kind == "generate"), call.name)
        driven = engine.machine_for(machine, call)
        width = len(placement.devices) // placement.layout.pp
        keys = engine.communicators(call, shape, placement) if machine.builtin_gpu else ()
        for index, held in enumerate(prices.held(call)):
            # A CPU device's memory is the host's, so offloading frees none of it.
            split = split_by_offload(
                held, owns_weights, replica.offload and machine.gpu, placement.offload and machine.gpu
            )
            stays = _label_items(split.stays, replica, call)
            comes = _label_items(split.loaded, replica, call)
            if keeper == call.name:
                stays[f"{call.name} {engine.kept_label}"] = engine.kept_bytes(driven, call, shape, placement)
            stays[f"{call.name} drafter"] = drafter_weight_bytes(
                driven, rank_sizes_for(driven, shape, placement), placement.draft_tokens
            )
            working = working_bytes(driven, call.kind, shape, call.work, placement, index)
            working["staging"] = engine.staging_bytes(driven, call, shape, placement)
            comes |= {f"{call.name} {name}": size for name, size in working.items()}
            for device in placement.devices[index * width : (index + 1) * width]:
                groups[device].update(keys)
                resident[device] |= {"process and libraries": machine.hardware.reserved_gib * GIB} | stays
                resident[device]["NCCL buffers"] = len(groups[device]) * COMMUNICATOR_BYTES
                beside = dict(comes)
                for name, (size, spared) in pending.get(device, {}).items():
                    if call.name not in spared:
                        beside[name] = size
                added[device].append(beside)
                hosts[device // cluster.devices_per_node] += split.host_bytes
    for task in tasks:
        for replica in filter(None, [task.source, task.target]):
            staging = staging_bytes(machine, flow.models[replica.model].shape, transfer_end(replica))
            for device in replica.devices:
                added[device].append({f"{task.name} staging": staging})

    peaks = []
    for stays, by_task in zip(resident, added, strict=True):
        peaks.append(stays | max(by_task, key=_total_bytes, default={}))
    if not machine.gpu:
        for device, items in enumerate(peaks):
            hosts[device // cluster.devices_per_node] += sum(items.values())
    return peaks, hosts


def _total_bytes(items: MemoryItems) -> float:
    return sum(items.values())


def _pending_gradients(prices: TaskPrices, tasks: list[Task]) -> dict[int, dict[str, tuple[float, set[str]]]]:
    """By device, the gradients that an offloading call keeps between its parts, and the calls that never meet them."""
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


def _label_items(held: ResidentBytes, replica: ReplicaSpec, call: Call) -> MemoryItems:
    names = f"{replica.name} weights", f"{call.name} gradients", f"{call.name} optimizer state"
    return {name: size for name, size in zip(names, held, strict=True) if size}


def _step_ends(trace: SimulatedRun) -> dict[str, float]:
    return {task.name: end for task, end in zip(trace.schedule.tasks, trace.step_ends(), strict=True)}


def _timeline(trace: SimulatedRun, ran: list[Task], seconds: Mapping[str, float]) -> tuple[TimelineSpan, ...]:
    """Time starts with the first task on a device. A map that ended before then, well ahead, is left out."""
    ends = _step_ends(trace)
    tasks = [task for task in ran if task.kind != "end"]
    zero = min(ends[task.name] - seconds[task.name] for task in tasks if task.devices)
    spans = []
    for task in tasks:
        end = ends[task.name]
        if end > zero + 1e-9:
            start = max(0.0, end - seconds[task.name] - zero)
            spans.append(TimelineSpan(_label(task), _devices(task), start, end - zero))
    return tuple(sorted(spans, key=lambda span: span.start))


def _from_step_start(trace: SimulatedRun) -> tuple[str, ...]:
    """The critical path is a cycle, and reads best from the task that comes first in a step."""
    path = trace.critical_path()
    ends = _step_ends(trace)
    first = path.index(min(path, key=lambda task: ends[task.name]))
    return tuple(dict.fromkeys(map(_label, (*path[first:], *path[:first]))))


def _label(task: Task) -> str:
    """The chunks of a call all go by its name."""
    return task.call.name if task.call else task.name


def _devices(task: Task) -> tuple[int, ...]:
    return tuple(sorted({device for mesh in task.devices for device in mesh}))
