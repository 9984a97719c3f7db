"""The planner's model of vLLM, and the hand-over of weights. Neither needs vLLM itself."""

import math
import threading
from dataclasses import replace
from multiprocessing import Pipe

import pytest
import torch
from safetensors.torch import load_file

from jobs.benchmarks.flows import fixed_work, grpo
from planner.dataflow import tasks
from planner.engines import vllm
from planner.estimator.engine_costs import VLLM_SLEEP_SECONDS
from planner.geometry import shards
from planner.geometry.layout import Layout, Placement
from planner.geometry.transfer import BUCKET_BYTES
from planner.hardware.cluster import Cluster
from planner.search.planning import estimate, make_plan
from planner.shapes.catalog import known_config
from planner.shapes.model import ModelShape
from rlhf_ray.engines.vllm.model_view import vllm_tensors
from rlhf_ray.engines.vllm.weights import receive_buckets, send_weights
from rlhf_ray.models.describe import describe_model
from rlhf_ray.models.loading import load_pieces
from tests.placements import random_placements

from ..planner.jobs import LLAMA_8B, TINY


def on_vllm(flow):
    calls = (replace(call, engine="vllm") if call.kind == "generate" else call for call in flow.calls)
    return replace(flow, calls=tuple(calls))


FLOW = on_vllm(grpo(LLAMA_8B, fixed_work(64, 128, 256, samples=4)))
NODE = Cluster(1, 8, "h100")


def placements(generation, others):
    layout = Layout(dp=len(others) // 2, tp=2)
    return {
        "actor_gen": Placement(generation, Layout(dp=len(generation) // 2, tp=2)),
        "ref_inf": Placement(others, layout),
        "actor_train": Placement(others, layout, zero=1),
    }


@pytest.mark.parametrize(
    "heads, kv_heads, devices, layout, problem",
    [
        (4, 2, range(4), Layout(tp=4), None),  # KV heads are replicated
        (4, 2, range(2, 6), Layout(dp=2, tp=2), None),
        (9, 3, range(2), Layout(tp=2), "9 attention heads"),
        (12, 3, range(2), Layout(tp=2), "3 KV heads"),
        (4, 2, range(3, 5), Layout(tp=2), "inside a node"),
        (4, 2, range(2), Layout(pp=2), "pp must be 1"),
    ],
)
def test_layouts(heads, kv_heads, devices, layout, problem):
    found = vllm.layout_problem(replace(TINY, heads=heads, kv_heads=kv_heads), devices, layout, 4)
    assert found is None if problem is None else problem in found


def test_only_layouts_that_vllm_runs_are_offered():
    cluster = Cluster(2, 3, "h100")
    plans = [make_plan(FLOW, cluster, how).calls for how in ("search", "symmetric")]
    for calls in plans + [random_placements(FLOW, cluster, seed) for seed in range(50)]:
        at = calls["actor_gen"]
        assert at.layout.pp == 1 and LLAMA_8B.heads % at.layout.tp == 0
        assert all(first // 3 == (first + at.layout.tp - 1) // 3 for first in at.devices[:: at.layout.tp])


def test_it_never_shares_the_training_copy_and_gets_whole_tensors():
    alike = placements(range(8), range(8))
    copies = tasks.replicas_by_call(FLOW, alike)
    assert copies["actor_gen"] != copies["actor_train"] and copies["actor_train"].home
    plan = estimate(FLOW, NODE, alike)
    size = 2 * sum(map(math.prod, shards.logical_tensors(LLAMA_8B).values()))
    assert plan.transfers[0].bytes == pytest.approx(8 * size / 2, rel=1e-3)  # each device lacks half
    assert plan.fullest_device_gib["actor_gen vLLM process"] == 4


def test_it_sleeps_only_on_shared_devices():
    shared, apart = (
        estimate(FLOW, NODE, placements(range(4), others)).call_seconds["actor_gen"]
        for others in (range(4), range(4, 8))
    )
    assert shared - apart == pytest.approx(VLLM_SLEEP_SECONDS)


@pytest.mark.parametrize("rank", [0, 8])
def test_buckets_are_bounded(rank):
    shape = replace(LLAMA_8B, hidden=1024, ffn=2048, lora_rank=rank)
    dims, buckets = shards.logical_tensors(shape), vllm.weight_buckets(shape, 2)
    assert [name for names in buckets for name in names] == [
        name for name in dims if not rank or "lora" in name
    ]
    for names in buckets:
        assert len(names) == 1 or 2 * sum(math.prod(dims[name]) for name in names) <= BUCKET_BYTES


def test_with_lora_only_the_adapters_move_and_the_frozen_weights_wait_on_the_host():
    adapted = replace(LLAMA_8B, lora_rank=16)
    flow = on_vllm(grpo(adapted, fixed_work(64, 128, 256, samples=4)))
    shared, apart = (estimate(flow, NODE, placements(range(4), others)) for others in (range(4), range(4, 8)))
    adapters = 2 * (shards.parameter_count(adapted) - shards.parameter_count(LLAMA_8B))
    assert apart.transfers[0].bytes == 4 * adapters
    weights_there_and_back = 2 * shards.parameter_count(LLAMA_8B) / (NODE.hardware.host_gb_per_s * 1e9)
    sleeping = shared.call_seconds["actor_gen"] - apart.call_seconds["actor_gen"]
    assert sleeping == pytest.approx(VLLM_SLEEP_SECONDS + weights_there_and_back, rel=0.02)


def test_an_update_is_priced_by_the_matrices_of_its_checkpoint():
    shape = ModelShape.from_config(known_config("Qwen/Qwen3-30B-A3B"))
    # A layer has 128 experts of 3, a router, 4 projections of attention and 4 norms. The model has 3 more.
    assert vllm.sent_matrices(shape) == 48 * (128 * 3 + 9) + 3
    flow = on_vllm(grpo(shape, fixed_work(64, 128, 256, samples=4)))
    assert estimate(flow, NODE, placements(range(8), range(8))).transfers[0].seconds > 48 * 128 * 3 * 20e-6


def test_the_buckets_carry_the_checkpoint(actor):
    spec, (ours, theirs), cpu = describe_model(actor, head="lm"), Pipe(), torch.device("cpu")
    whole = shards.rank_pieces(spec.shape, Layout(), 0)

    def gather(into):
        load_pieces(spec, [piece for piece in whole if piece.tensor in into], into)

    sender = threading.Thread(
        target=send_weights,
        args=(ours, spec, [[name] for name in shards.logical_tensors(spec.shape)], gather),
        kwargs={"dtype": torch.float32, "device": cpu, "timeout_seconds": 30},
    )
    sender.start()
    received = {}
    for bucket in receive_buckets(theirs, theirs.recv(), cpu):
        received |= {name: tensor.clone() for name, tensor in vllm_tensors(spec, bucket)}
    sender.join()
    stored = load_file(f"{actor}/model.safetensors")
    torch.testing.assert_close(received, stored, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["openai/gpt-oss-20b", "openai/gpt-oss-120b"])
def test_a_model_planned_by_its_name_is_as_quantised_as_its_files(name):
    assert known_config(name)["quantization_config"]["quant_method"] == "mxfp4"
