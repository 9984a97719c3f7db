"""A step time that no plan of the search space can beat."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf

from ..dataflow.streaming import streamed_calls
from ..dataflow.tasks import lower_to_tasks
from ..estimator.samples import map_seconds
from ..estimator.simulate import UnrolledTasks, simulate
from ..geometry.layout import Placement
from .scorer import PlanScorer


def lower_bound(scorer: PlanScorer, meshes: Sequence[range]) -> float:
    """The bound in seconds, which is infinite if some call fits nowhere.

    A step lasts at least as long as a chain of calls that wait for each other from step to step, and at
    least as long as all calls' device-seconds over the devices. So it also lasts as long as any weighted
    mean of the two, which each call can minimise by itself. A call cannot be both at its fastest and at its
    thriftiest, so the mean is often higher than either. Transfers and shared memory count as free.
    """
    flow = scorer.flow
    machine = scorer.machine
    size = max(mesh.stop for mesh in meshes)
    ways: dict[str, set[tuple[float, int]]] = {}  # (seconds, devices)
    for index, call in enumerate(scorer.calls):
        ways[call.name] = set()
        for mesh in meshes:
            ranked = scorer.ranked(index, mesh)
            if ranked:
                alone = scorer.call_options(index, mesh, *ranked[0]).alone.seconds
                ways[call.name].add((alone + machine.dispatch_seconds(len(mesh)), len(mesh)))
        if not ways[call.name]:
            return inf

    # With a replica for every call, only the orderings that all plans have are left.
    apart = {call.name: Placement(range(index, index + 1)) for index, call in enumerate(scorer.calls)}
    schedule = UnrolledTasks(lower_to_tasks(replace(flow, chunks=1), apart), warmup=2, measured=2)
    least = {call.name: map_seconds(machine, call.work) + machine.dispatch_seconds(0) for call in flow.calls}
    least |= {name: min(options)[0] for name, options in ways.items()}
    # Streaming can hide a call behind generation.
    hidden = [name for name, root in streamed_calls(flow).items() if name != root and flow.chunks > 1]
    least |= dict.fromkeys(hidden, 0.0)
    seconds = [least.get(task.name, 0.0) for task in schedule.tasks]
    trace = simulate(schedule, seconds, [0] * len(seconds))
    chain = [task.name for task in trace.critical_path() if task.name not in hidden]
    steps = trace.critical_steps()
    maps = sum(least.get(name, 0.0) for name in chain if name not in ways) / steps

    def weighted_bound(weight: float) -> float:
        calls = 0.0
        for name, options in ways.items():
            chain_weight = weight / steps if name in chain else 0.0
            calls += min(time * (chain_weight + (1 - weight) * used / size) for time, used in options)
        return weight * maps + calls

    return max(weighted_bound(tenth / 10) for tenth in range(11))
