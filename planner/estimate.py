"""The prediction for one plan: its task graph, with real routes, through the simulator, device by device."""

from collections import Counter
from collections.abc import Mapping

from . import vllm
from .chunks import chunk_of, generated_by
from .cluster import Cluster
from .communicators import COMMUNICATOR_BYTES, Key, communicators
from .cost import call_seconds
from .graph import Call, Dataflow, Work
from .hardware import GIB
from .layout import Placement
from .machine import BUILTIN, Engine, Machine
from .memory import Held, graph_bytes, held_bytes, offload_seconds, shares, working_bytes
from .moves import End, host_move_seconds, routed_move, staging_bytes
from .plan import Plan, Span, Transfer
from .simulate import Schedule, Trace, mask, simulate
from .tasks import Chunk, Replica, Task, lower, replicas

Items = dict[str, float]  # bytes, by what they hold


def estimate(
    flow: Dataflow,
    cluster: Cluster,
    placements: Mapping[str, Placement],
    dtype_bytes: int | None = None,
    engine: Engine = BUILTIN,
) -> Plan:
    """Predicts time and memory, without a search and whether or not the plan `fits`."""
    used = {device for at in placements.values() for device in at.devices}
    workers = max(Counter(device // cluster.devices_per_node for device in used).values())
    machine = Machine.of(cluster, dtype_bytes, workers, engine)
    copies = replicas(flow, placements)
    schedule = Schedule(lower(flow, placements))
    seconds, transfers = {}, []
    for task in schedule.tasks:
        seconds[task.name] = 0.0 if task.kind == "end" else machine.dispatch_seconds(len(_devices(task)))
        if task.source and task.target:
            shape = flow.models[task.source.model].shape
            ends = [_end(task.source), _end(task.target)]
            if task.target.engine == "vllm":  # it takes weights on the device, asleep or not
                move = vllm.fill(machine, shape, ends[0], ends.pop().devices)
            else:
                move = routed_move(machine, shape, *ends)
            seconds[task.name] += move.seconds + host_move_seconds(machine, shape, *ends)
            names = task.source.name, task.target.name
            transfers.append(Transfer(task.target.model, *names, move.bytes, seconds[task.name]))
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
    machine: Machine, flow: Dataflow, call: Call, chunk: Chunk | None, placements: Mapping[str, Placement]
) -> float:
    def price(work: Work) -> float:
        if call.kind == "map":
            return work.seconds
        return call_seconds(
            vllm.machine_for(machine, call), call.kind, flow.shape(call), work, placements[call.name]
        )

    if chunk is None:
        return price(call.work)
    if call.kind != "generate":
        return price(chunk_of(call.work, *chunk))
    before = price(generated_by(call.work, chunk.number - 1, chunk.total)) if chunk.number else 0.0
    return max(0.0, price(generated_by(call.work, *chunk)) - before)


def _memory(
    machine: Machine, flow: Dataflow, cluster: Cluster, placements: Mapping[str, Placement], tasks: list[Task]
) -> tuple[list[Items], list[float]]:
    """Each device's peak, and each node's host memory.

    A device runs one task at a time, so its peak is what stays on it plus the most that any task adds.
    """
    copies = replicas(flow, placements)
    resident: list[Items] = [{} for _ in range(cluster.size)]
    added: list[list[Items]] = [[] for _ in range(cluster.size)]
    hosts = [0.0] * cluster.nodes
    groups: list[set[Key]] = [set() for _ in range(cluster.size)]
    for call in flow.placed:
        at, replica = placements[call.name], copies[call.name]
        first = call.name == replica.name
        # A CPU device's memory is the host's, so offloading frees none of it.
        weights_away, state_away = replica.offload and machine.gpu, at.offload and machine.gpu
        width, driven = len(at.devices) // at.layout.pp, vllm.machine_for(machine, call)
        keys = communicators(call, flow.shape(call), at) if machine.gpu and machine.engine == BUILTIN else ()
        for index, held in enumerate(_held(machine, flow, call, at)):
            working = working_bytes(driven, call.kind, flow.shape(call), call.work, at, index)
            weights = {f"{replica.name} weights": held.weights}
            state = {f"{call.name} gradients": held.gradients, f"{call.name} optimizer state": held.optimizer}
            stays = (weights if first and not weights_away else {}) | ({} if state_away else state)
            comes = (weights if weights_away else {}) | (state if state_away else {})
            if call.engine == "vllm":
                stays[f"{replica.name} vLLM process"] = vllm.process_bytes(machine, call)
                working["staging"] = vllm.staging_bytes(machine, call, flow.shape(call))
            elif first:
                graphs = graph_bytes(driven, call.kind, flow.shape(call), call.work, at)
                stays[f"{call.name} CUDA graphs"] = graphs
            comes |= {f"{call.name} {name}": size for name, size in working.items()}
            for device in at.devices[index * width : (index + 1) * width]:
                resident[device] |= {"process and libraries": machine.hardware.reserved_gib * GIB} | stays
                groups[device].update(keys)
                resident[device]["NCCL buffers"] = len(groups[device]) * COMMUNICATOR_BYTES
                added[device].append(comes)
                away = first * weights_away * held.weights + state_away * held.optimizer
                hosts[device // cluster.devices_per_node] += away
    for task in tasks:
        for replica in (task.source, task.target) if task.source and task.target else ():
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
    machine: Machine, flow: Dataflow, call: Call, at: Placement, copies: Mapping[str, Replica]
) -> float:
    replica, stages = copies[call.name], _held(machine, flow, call, at)
    if call.engine != "vllm":
        return max(offload_seconds(machine, held, replica.offload, at.offload) for held in stages)
    shared = any(other != replica and mask(other.devices) & mask(at.devices) for other in copies.values())
    return shared * vllm.sleep_seconds(machine, flow, call, stages[0].weights)


def _held(machine: Machine, flow: Dataflow, call: Call, at: Placement) -> list[Held]:
    model = flow.models[str(call.model)]
    stages = shares(machine, model.shape, at).stages
    return [held_bytes(machine, call.kind, stage, at, model.follows is not None) for stage in stages]


def _step_ends(trace: Trace) -> dict[str, float]:
    """When each task ends in one step of the steady state."""
    schedule = trace.schedule
    first = (schedule.first + schedule.measured) * len(schedule.tasks)
    return {task.name: trace.ends[first + index] for index, task in enumerate(schedule.tasks)}


def _timeline(trace: Trace, seconds: Mapping[str, float]) -> tuple[Span, ...]:
    """Time starts with the first task on a device. A map that ended before then, well ahead, is left out."""
    ends = _step_ends(trace)
    tasks = [task for task in trace.schedule.tasks if task.kind != "end"]
    zero = min(ends[task.name] - seconds[task.name] for task in tasks if task.devices)
    spans = [
        Span(_label(task), _devices(task), max(0.0, end - seconds[task.name] - zero), end - zero)
        for task in tasks
        if (end := ends[task.name]) > zero + 1e-9
    ]
    return tuple(sorted(spans, key=lambda span: span.start))


def _from_step_start(trace: Trace) -> tuple[str, ...]:
    """The critical path is a cycle, and reads best from the task that comes first in a step."""
    path, ends = trace.critical_path(), _step_ends(trace)
    first = path.index(min(path, key=lambda task: ends[task.name]))
    return tuple(dict.fromkeys(map(_label, (*path[first:], *path[:first]))))


def _label(task: Task) -> str:
    """The chunks of a call all go by its name."""
    return task.call.name if task.call else task.name


def _end(replica: Replica) -> End:
    return End(replica.devices, replica.layout, replica.sharded, replica.offload)


def _devices(task: Task) -> tuple[int, ...]:
    return tuple(sorted({device for mesh in task.devices for device in mesh}))


def _mask(task: Task) -> int:
    return mask(task.devices[0]) | mask(task.devices[-1]) if task.devices else 0
