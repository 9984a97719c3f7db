"""The search space: the meshes of a cluster, the layouts of a mesh, and the options of a call."""

import random
from dataclasses import replace
from functools import lru_cache

from ..dataflow.graph import Call, Dataflow
from ..dataflow.lengths import longest_lengths
from ..engines.rules import ENGINE_RULES
from ..estimator.call_time import rank_sequences
from ..geometry.layout import Layout, Placement
from ..geometry.shards import layout_problem
from ..hardware.cluster import Cluster
from ..pins import tail_problem
from ..shapes.model import ModelShape

# On a CPU, larger micro-batches outgrow the caches, and only take more memory.
BUDGETS = {"cpu": (128, 256, 512, 1024, 2048), "gpu": (1024, 2048, 4096, 8192, 16384, 32768)}
CONTEXT_TOKENS = 16384  # of the longest sequence, that the search leaves each CP rank at the least


def candidate_meshes(cluster: Cluster) -> list[range]:
    """Every run of devices on up to 8. On more, runs between at most 16 even cuts, which respect nodes."""
    size, node = cluster.size, cluster.devices_per_node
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
        found += [range(at, at + part) for part in _divisors(node) for at in range(0, size, part)]
    return list(dict.fromkeys(found))


@lru_cache(maxsize=4096)
def candidate_layouts(shape: ModelShape, size: int, devices_per_node: int) -> tuple[Layout, ...]:
    """Those that the model can take. TP stays inside a node."""
    degrees = [tp for tp in _divisors(size) if size <= devices_per_node or devices_per_node % tp == 0]
    found = (Layout(size // (tp * pp), tp, pp) for tp in degrees for pp in _divisors(size // tp))
    return tuple(layout for layout in found if layout_problem(shape, layout) is None)


def call_layouts(flow: Dataflow, call: Call, size: int, devices_per_node: int) -> tuple[Layout, ...]:
    """Those that the search tries. `cp` pays only for long sequences, and `ep` only if it is wider than `tp`."""
    shape, longest = flow.shape(call), sum(longest_lengths(call.work))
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


def zero_stages(call: Call, layout: Layout) -> tuple[int, ...]:
    if layout.copies == 1 or call.kind == "generate":
        return (0,)
    return (0, 1, 3) if call.kind == "train" else (0, 3)


def sequence_parallel_choices(call: Call, layout: Layout) -> tuple[bool, ...]:
    return (False, True) if layout.tp > 1 and call.kind != "generate" else (False,)


def random_placements(flow: Dataflow, cluster: Cluster, seed: int) -> dict[str, Placement]:
    """A draw from the whole space, whether or not it is fast or fits. `make_plan` takes it as pins."""
    rng, extra = random.Random(seed), random.Random(f"axes {seed}")
    placements: dict[str, Placement] = {}
    for call in flow.placed:
        devices = rng.choice(
            [mesh for mesh in candidate_meshes(cluster) for _ in mesh]
        )  # large ones have most layouts
        layout = rng.choice(candidate_layouts(flow.shape(call), len(devices), cluster.devices_per_node))
        siblings = [at for name, at in placements.items() if flow.call(name).model == call.model]
        if siblings and rng.random() < 0.25:  # by chance alone, calls would seldom share a replica
            devices, layout = siblings[0].devices, siblings[0].layout
        layout = _random_axes(extra, flow.shape(call), call, layout)
        rules = ENGINE_RULES[call.engine]
        layout = rules.nearest_layout(flow.shape(call), devices, layout, cluster.devices_per_node)
        tokens = sum(longest_lengths(call.work))
        slots = rng.randint(1, rank_sequences(call.work.sequences, layout))
        placements[call.name] = Placement(
            devices,
            layout,
            zero=rng.choice(zero_stages(call, layout)),
            micro_batch_tokens=rng.choice(
                (1, tokens, 3 * tokens, rng.choice(BUDGETS[cluster.hardware.kind]))
            ),
            recompute=call.kind == "train" and rng.random() < 0.5,
            sequence_parallel=rng.choice(sequence_parallel_choices(call, layout)),
            offload=rng.random() < 0.35,
            kv_cache_tokens=slots * tokens if call.kind == "generate" else None,
        )
    for call in flow.placed:
        if call.kind == "generate":
            at = placements[call.name]
            tail = 0 if tail_problem(flow, call) or at.lockstep else rng.randrange(at.layout.dp)
            placements[call.name] = replace(at, queue=rng.random() < 0.75, tail_replicas=tail, tail_share=0.4)
    return placements


def _random_axes(rng: random.Random, shape: ModelShape, call: Call, layout: Layout) -> Layout:
    if not shape.splittable:
        return layout
    cp = 1 if call.kind == "generate" else rng.choice(_divisors(layout.copies))
    ep = rng.choice([ep for ep in _divisors(layout.stage_size) if ep <= max(1, shape.experts)])
    return Layout(layout.copies // cp, layout.tp, layout.pp, cp, ep)


def _divisors(number: int) -> list[int]:
    return [part for part in range(1, number + 1) if number % part == 0]
