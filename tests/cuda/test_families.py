"""Each family at its real widths generates, infers and trains with every fast path: compiled, and in graphs."""

import gc
from dataclasses import replace

import pytest
import torch

from jobs.benchmarks.flows import fixed_work, grpo
from planner.geometry.layout import Placement
from planner.hardware.cluster import Cluster
from planner.search.planning import estimate
from planner.shapes.families import FAMILIES
from rlhf_ray.engines.messages import SamplingParams
from rlhf_ray.rehearsal.gpu_rank import play_on_device
from rlhf_ray.rehearsal.script import RehearsalScript

from .real_widths import CONFIGS, outline


def test_every_family_is_here():
    """One with a vision tower has the decoder of its text family."""
    assert set(CONFIGS) == {name for name, each in FAMILIES.items() if not each.text_type} - {"kimi_k2"}


@pytest.mark.parametrize("family", CONFIGS)
def test_a_step_takes_every_fast_path(family, monkeypatch):
    spec = outline(family)
    flow = grpo(spec.shape, fixed_work(2, 96, 6, samples=2))
    one = Placement(range(1), micro_batch_tokens=1024)
    plan = estimate(flow, Cluster(1, 1, "h100"), {call.name: one for call in flow.placed})
    sampling = SamplingParams(records_routes=bool(spec.shape.experts))
    samplings = {
        "actor_gen": sampling,
        "ref_inf": replace(sampling, records_routes=False),
        "actor_train": sampling,
    }
    script = RehearsalScript(flow, plan, {"actor": spec, "ref": spec}, "bfloat16", samplings)
    replays = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))

    trace = play_on_device(script, 0, torch.device("cuda", 0), steps=1)
    gc.collect()
    torch.cuda.empty_cache()

    assert trace.out_of_memory is None
    assert trace.lacks == ("flash_attention_3",)
    assert replays
    assert not torch._dynamo.utils.counters["graph_break"]
