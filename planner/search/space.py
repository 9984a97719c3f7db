"""The search space: the meshes of a cluster, the layouts of a mesh, and the options of a call."""

from dataclasses import replace
from functools import lru_cache

from ..dataflow.graph import Call, Dataflow
from ..dataflow.lengths import longest_lengths
from ..geometry.layout import Layout
from ..geometry.shards import layout_problem, parameter_count
from ..hardware.cluster import Cluster
from ..shapes.model import ModelShape

# On a CPU, larger micro-batches outgrow the caches, and only take more memory.
BUDGETS = {"cpu": (128, 256, 512, 1024, 2048), "gpu": (1024, 2048, 4096, 8192, 16384, 32768)}
CONTEXT_TOKENS = 16384  # of the longest sequence, that the search leaves each CP rank at the least
WIDE_PARAMETERS = 8e9  # on each device of a node, from which the search lets a replica on vLLM span nodes
WIDE_NODES = (2, 4)  # that it then spans


def candidate_meshes(cluster: Cluster) -> list[range]:
    """Every run of devices on up to 8. On more, runs between at most 16 even cuts, which respect nodes."""
    size = cluster.size
    node = cluster.devices_per_node
    if size <= 8:
        unit = 1
    elif cluster.nodes == 1:
        unit = -(-size // 16)
    elif cluster.nodes == 2 and node % 2 == 0:
        unit = node // 2
    else:
        unit = node * -(-cluster.nodes // 16)
    cuts = [*range(0, size, unit), size]
    found = [range(start, stop) for start in cuts for stop in cuts if start < stop]
    if size <= 16:
        for part in _divisors(node):
            found += [range(start, start + part) for start in range(0, size, part)]
    return list(dict.fromkeys(found))


@lru_cache(maxsize=4096)
def candidate_layouts(shape: ModelShape, size: int, devices_per_node: int) -> tuple[Layout, ...]:
    """Those that the model can take. TP stays inside a node."""
    degrees = [tp for tp in _divisors(size) if size <= devices_per_node or devices_per_node % tp == 0]
    found = (Layout(size // (tp * pp), tp, pp) for tp in degrees for pp in _divisors(size // tp))
    return tuple(layout for layout in found if layout_problem(shape, layout) is None)


def call_layouts(flow: Dataflow, call: Call, size: int, devices_per_node: int) -> tuple[Layout, ...]:
    """Those that the search tries. `cp` pays only for long sequences, and `ep` only if it is wider than `tp`."""
    shape = flow.shape(call)
    if call.engine == "vllm":
        return _vllm_layouts(shape, size, devices_per_node, flow.extra_axes)
    longest = sum(longest_lengths(call.work))
    if not flow.extra_axes or not shape.splittable:
        return candidate_layouts(shape, size, devices_per_node)
    most = 1 if call.kind == "generate" else longest // CONTEXT_TOKENS
    return _with_extra_axes(shape, size, devices_per_node, 1 << max(1, most).bit_length() - 1)


@lru_cache(maxsize=4096)
def _with_extra_axes(shape: ModelShape, size: int, devices_per_node: int, most_cp: int) -> tuple[Layout, ...]:
    found = []
    for plain in candidate_layouts(shape, size, devices_per_node):
        spreads = [ep for ep in _divisors(plain.stage_size) if plain.tp < ep <= shape.experts]
        in_node = [ep for ep in spreads if devices_per_node % ep == 0]
        for cp in _divisors(plain.dp):
            if cp == 1 or (cp <= most_cp and cp.bit_count() == 1 and cp * plain.tp <= shape.heads):
                degrees = sorted({1, *in_node[-1:], *spreads[-2:]})
                found += [Layout(plain.dp // cp, plain.tp, plain.pp, cp, ep) for ep in degrees]
    return tuple(found)


@lru_cache(maxsize=4096)
def _vllm_layouts(shape: ModelShape, size: int, devices_per_node: int, with_ep: bool) -> tuple[Layout, ...]:
    """TP in a node, alone or with an `ep` of whole nodes. A large model may also span nodes, by TP or by PP."""
    node = devices_per_node
    plain = [layout for layout in candidate_layouts(shape, size, node) if layout.pp == 1]
    found = list(plain)
    if with_ep and shape.experts:
        spreads = [ep for ep in _divisors(size) if shape.experts % ep == 0]
        in_node = [ep for ep in spreads if node % ep == 0]
        across = [ep for ep in spreads if ep > node and ep % node == 0]
        for layout in plain:
            found += [replace(layout, ep=ep) for ep in in_node[-1:] + across[-4:] if ep > layout.tp]
    if parameter_count(shape) / node >= WIDE_PARAMETERS:
        for nodes in WIDE_NODES:
            dp, left = divmod(size, nodes * node)
            if not left:
                found += [Layout(dp, tp=nodes * node), Layout(dp, tp=node, pp=nodes)]
    return tuple(layout for layout in found if layout_problem(shape, layout) is None)


def zero_stages(call: Call, layout: Layout) -> tuple[int, ...]:
    if layout.copies == 1 or call.kind == "generate" or call.is_tower:
        return (0,)
    return (0, 1, 3) if call.kind == "train" else (0, 3)


def sequence_parallel_choices(call: Call, layout: Layout) -> tuple[bool, ...]:
    return (False, True) if layout.tp > 1 and call.kind != "generate" else (False,)


def _divisors(number: int) -> list[int]:
    return [part for part in range(1, number + 1) if number % part == 0]
