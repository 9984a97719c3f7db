"""Lowering: a dataflow graph and its placements become the one task graph that is simulated and run.

The graph describes a single step. An edge with `lag` n orders its source in step t - n before its target in
step t, so unrolling it over any range of steps gives a DAG.

Simulator and scheduler share one rule: a task is dispatched as soon as its predecessors have ended, and each
device runs its tasks in the order of dispatch. Every device thus sees a projection of one global order.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, NamedTuple

import networkx as nx

from ..geometry.layout import Placement
from ..geometry.shards import Sharding
from .graph import SELECT, Call, Dataflow, EngineName
from .streaming import TAIL_CHUNKS, streamed_calls

END = "end"  # the task that ends a step


@dataclass(frozen=True, kw_only=True)
class ReplicaSpec(Sharding):
    """One stored copy of a model. Calls that agree on devices, layout and engine share it."""

    model: str
    calls: tuple[str, ...]
    home: bool  # the copy that is trained or averaged; any other copy of that model is filled from it
    offload: bool  # all its calls ask for it, or it is on vLLM, which always leaves the device to other calls
    engine: EngineName = "builtin"

    @property
    def name(self) -> str:
        return self.calls[0]


class StreamChunk(NamedTuple):
    """Which of a call's parts a task is. The last takes all that the others have left."""

    number: int
    total: int

    @property
    def last(self) -> bool:
        return self.number == self.total - 1


@dataclass(frozen=True)
class Task:
    """A call, or a transfer of weights: `reallocate` overwrites the target and `average` blends into it."""

    name: str
    kind: Literal["call", "reallocate", "average", "end"]
    devices: tuple[range, ...] = ()  # meshes that it occupies, which may overlap; none for a map
    call: Call | None = None
    source: ReplicaSpec | None = None
    target: ReplicaSpec | None = None
    chunk: StreamChunk | None = None  # where the call runs in parts
    replicas: tuple[int, ...] | None = None  # the DP replicas that run this part, if not all do
    root: str | None = None  # the generate call with a tail that feeds this part, or is it
    # The round of generation that it starts: on all replicas, or for the stragglers on those of the tail.
    round: Literal["all", "tail"] | None = None
    repeats: bool = False  # it is in the step's loop, which runs until the batch is full

    @property
    def is_last_chunk(self) -> bool:
        """Whether it ends its call. A call that does not stream is one chunk."""
        return self.chunk is None or self.chunk.last

    @property
    def waits(self) -> bool:
        """Whether it only waits for more responses of the round that an earlier chunk has started."""
        return self.call is not None and self.call.is_sampler and self.round is None

    def after_tail(self, placements: Mapping[str, Placement]) -> "Task":
        """A part for freed devices, once all are free: inference takes them all, and training leaves it to its last."""
        assert self.call
        devices = (placements[self.call.name].devices,) if self.call.kind != "train" else ()
        return replace(self, devices=devices, replicas=None)


def replicas_by_call(flow: Dataflow, placements: Mapping[str, Placement]) -> dict[str, ReplicaSpec]:
    """The replica that each placed call runs on."""
    sharing: dict[tuple, list[Call]] = {}
    for call in sorted(flow.placed, key=lambda call: call.kind != "train"):
        placement = placements[call.name]
        key = (
            str(call.model),
            placement.devices,
            placement.layout,
            placement.shards_weights,
            call.engine,
            call.staleness,
            call.engine_options,
        )
        sharing.setdefault(key, []).append(call)
    found: dict[str, ReplicaSpec] = {}
    for (model, devices, layout, sharded, engine, *_), calls in sharing.items():
        changes = flow.trainer(model) is not None or flow.models[model].follows is not None
        home = changes and all(other.model != model for other in found.values())
        names = tuple(call.name for call in calls)
        offload = engine == "vllm" or all(placements[name].offload for name in names)
        replica = ReplicaSpec(
            devices=devices,
            layout=layout,
            sharded=sharded,
            model=model,
            calls=names,
            home=home,
            offload=offload,
            engine=engine,
        )
        found |= dict.fromkeys(names, replica)
    return found


def lower_to_tasks(flow: Dataflow, placements: Mapping[str, Placement]) -> nx.MultiDiGraph:
    """Nodes are task names, each with its `task`; edges have a `lag`."""
    tasks = nx.MultiDiGraph()
    for call in flow.calls:
        devices = () if call.kind == "map" else (placements[call.name].devices,)
        task = Task(
            name=call.name,
            kind="call",
            devices=devices,
            call=call,
            round="all" if call.is_sampler else None,
            repeats=call.name in flow.loop,
        )
        tasks.add_node(call.name, task=task)
    tasks.add_edges_from(flow.graph.edges, lag=0)

    copies = list(dict.fromkeys(replicas_by_call(flow, placements).values()))
    homes = {replica.model: replica for replica in copies if replica.home}
    writers = {}
    for model, home in homes.items():
        leader = flow.models[model].follows
        if leader is None:
            writers[model] = home.name
        else:
            writers[model] = _add_transfer(tasks, "average", homes[leader], home)
            tasks.add_edge(homes[leader].name, writers[model], lag=0)
    for replica in copies:
        if replica.model in homes:
            _order_versions(tasks, flow, replica, homes[replica.model], writers[replica.model])

    # Weights change only once the step before has ended, so the end of a step is a consistent state to save
    # or export. All else may start a step early, and more where generation is allowed to lag.
    tasks.add_node(END, task=Task(END, "end"))
    ahead = 1 + max(call.staleness for call in flow.calls)
    for name in list(tasks):
        tasks.add_edge(name, name, lag=1)
        if name != END:
            tasks.add_edge(name, END, lag=0)
            tasks.add_edge(END, name, lag=1 if name in writers.values() else 1 + ahead)
    # What comes after a call of the loop, comes after the loop's last round.
    for source, target, lag in list(tasks.edges(data="lag")):
        if source in flow.loop and source != SELECT and (lag or target not in flow.loop):
            tasks.add_edge(SELECT, target, lag=lag)
    return _split_into_chunks(tasks, flow, placements)


def chunk_count(flow: Dataflow, placements: Mapping[str, Placement]) -> int:
    """The parts in which streamed calls run. A tail needs several."""
    has_tail = any(placement.tail_replicas for placement in placements.values())
    return TAIL_CHUNKS if has_tail and flow.chunks == 1 else flow.chunks


def unroll(tasks: nx.MultiDiGraph, steps: range) -> nx.DiGraph:
    """The DAG of several steps. Nodes are (step, task name), each with its `task`."""
    dag = nx.DiGraph()
    for step in steps:
        dag.add_nodes_from(((step, name), data) for name, data in tasks.nodes(data=True))
    for step in steps:
        for source, target, lag in tasks.edges(data="lag"):
            if step - lag in steps:
                dag.add_edge((step - lag, source), (step, target))
    return dag


def _split_into_chunks(
    whole: nx.MultiDiGraph, flow: Dataflow, placements: Mapping[str, Placement]
) -> nx.MultiDiGraph:
    """Each streamed call becomes a chain of tasks. The last keeps its name, so that still means "all done"."""
    count = chunk_count(flow, placements)
    tails = frozenset(name for name, placement in placements.items() if placement.tail_replicas)
    roots = streamed_calls(flow, tails) if count > 1 else {}
    tasks = nx.MultiDiGraph()
    chains = {}
    for name, task in whole.nodes(data="task"):
        if name in roots and roots[name] in tails:
            chain = _around_tail(task, roots[name], count, placements)
        elif name in roots:
            chain = _chain(task, count)
        else:
            chain = [task]
        if len(chain) == 1:
            roots.pop(name, None)
        chains[name] = [link.name for link in chain]
        tasks.add_nodes_from((link.name, {"task": link}) for link in chain)
        tasks.add_edges_from(pairwise(chains[name]), lag=0)
    for source, target, lag in whole.edges(data="lag"):
        if not lag and source in roots and roots[source] == roots.get(target):
            tasks.add_edges_from(zip(chains[source], chains[target], strict=True), lag=0)
        else:
            tasks.add_edge(source, chains[target][0], lag=lag)
    return tasks


def _chain(task: Task, count: int) -> list[Task]:
    names = [*(f"{task.name}#{number}" for number in range(count - 1)), task.name]
    chain = []
    for number, name in enumerate(names):
        round = None if number else task.round
        chain.append(replace(task, name=name, chunk=StreamChunk(number, count), round=round))
    return chain


def _around_tail(task: Task, root: str, count: int, placements: Mapping[str, Placement]) -> list[Task]:
    """While the tail's replicas generate, other calls run on their DP replicas that have no device among those."""
    chain = [replace(link, root=root) for link in _chain(task, count)]
    tail = tuple(range(placements[root].tail_replicas))
    busy = placements[root].replica_devices(tail)
    if task.name == root:
        second, *later = (replace(link, devices=busy, replicas=tail) for link in chain[1:])
        return [chain[0], replace(second, round="tail"), *later]
    placement = placements.get(task.name)
    free = placement.replicas_outside(busy) if placement else ()
    if placement and free and (len(free) == placement.layout.dp or not placement.lockstep):
        devices = placement.replica_devices(free)
        early = [replace(link, devices=devices, replicas=free) for link in chain[:-1]]
        return [*early, chain[-1]]
    return [task] if task.call and task.call.kind == "train" else chain


def _add_transfer(
    tasks: nx.MultiDiGraph, kind: Literal["reallocate", "average"], source: ReplicaSpec, target: ReplicaSpec
) -> str:
    name = f"{source.name}>{target.name}"
    task = Task(name=name, kind=kind, devices=(source.devices, target.devices), source=source, target=target)
    tasks.add_node(name, task=task)
    return name


def _order_versions(
    tasks: nx.MultiDiGraph, flow: Dataflow, replica: ReplicaSpec, home: ReplicaSpec, writer: str
) -> None:
    """In step t, a reader sees the weights that step t - 1 - staleness left."""
    readers = [flow.call(name) for name in replica.calls if name != writer]
    readers = [call for call in readers if not call.base_only]
    if replica == home:
        for reader in readers:
            tasks.add_edge(writer, reader.name, lag=1)
            tasks.add_edge(reader.name, writer, lag=0)
    elif readers:
        transfer = _add_transfer(tasks, "reallocate", home, replica)
        tasks.add_edge(writer, transfer, lag=1 + readers[0].staleness)
        tasks.add_edge(transfer, writer, lag=-readers[0].staleness)
        for reader in readers:
            tasks.add_edge(transfer, reader.name, lag=0)
            tasks.add_edge(reader.name, transfer, lag=1)
