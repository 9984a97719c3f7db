"""Random plans, for the tests that every plan computes the same."""

import random
from dataclasses import replace

from planner.dataflow.graph import Call, Dataflow
from planner.dataflow.lengths import longest_lengths
from planner.engines.rules import ENGINE_RULES
from planner.estimator.call_time import rank_sequences
from planner.geometry.layout import Layout, Placement
from planner.hardware.cluster import Cluster
from planner.search.space import (
    BUDGETS,
    _divisors,
    candidate_layouts,
    candidate_meshes,
    sequence_parallel_choices,
    zero_stages,
)
from planner.shapes.model import ModelShape


def random_placements(flow: Dataflow, cluster: Cluster, seed: int) -> dict[str, Placement]:
    """A draw from the whole space, whether or not it is fast or fits. `make_plan` takes it as pins."""
    rng = random.Random(seed)
    extra = random.Random(f"axes {seed}")
    placements: dict[str, Placement] = {}
    for call in flow.placed:
        # A mesh is as likely as it is large, since large ones have most layouts.
        devices = rng.choice([mesh for mesh in candidate_meshes(cluster) for _ in mesh])
        layout = rng.choice(candidate_layouts(flow.shape(call), len(devices), cluster.devices_per_node))
        siblings = [at for name, at in placements.items() if flow.call(name).model == call.model]
        if siblings and rng.random() < 0.25:  # by chance alone, calls would seldom share a replica
            devices, layout = siblings[0].devices, siblings[0].layout
        layout = _random_axes(extra, flow.shape(call), call, layout)
        rules = ENGINE_RULES[call.engine]
        layout = rules.nearest_layout(call, flow.shape(call), layout, cluster.devices_per_node)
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
            tail = 0 if at.lockstep or call.is_judge else rng.randrange(at.layout.dp)
            placements[call.name] = replace(at, queue=rng.random() < 0.75, tail_replicas=tail, tail_share=0.4)
    return placements


def _random_axes(rng: random.Random, shape: ModelShape, call: Call, layout: Layout) -> Layout:
    if not shape.splittable:
        return layout
    cp = 1 if call.kind == "generate" else rng.choice(_divisors(layout.copies))
    ep = rng.choice([ep for ep in _divisors(layout.stage_size) if ep <= max(1, shape.experts)])
    return Layout(layout.copies // cp, layout.tp, layout.pp, cp, ep)
