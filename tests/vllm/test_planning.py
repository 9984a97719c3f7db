"""The planner's model of vLLM, and the hand-over of weights. Neither needs vLLM itself."""

import math
import threading
from dataclasses import replace
from multiprocessing import Pipe
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import rlhf_ray as rr
from jobs.benchmarks.flows import fixed_work, grpo
from planner.dataflow import tasks
from planner.engines import vllm, vllm_weights
from planner.engines.vllm_weights import BucketSlot
from planner.estimator.machine import Machine
from planner.geometry import shards
from planner.geometry.layout import Layout, Placement
from planner.geometry.shards import Sharding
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
OVERHEADS = Machine.of(NODE, 2).phase_overheads
SLEEP_SECONDS = OVERHEADS.sleep_seconds + OVERHEADS.handover_seconds


def placements(generation, others):
    layout = Layout(dp=len(others) // 2, tp=2)
    return {
        "actor_gen": Placement(generation, Layout(dp=len(generation) // 2, tp=2)),
        "ref_inf": Placement(others, layout),
        "actor_train": Placement(others, layout, zero=1),
    }


SPARSE = replace(TINY, heads=4, kv_heads=2, experts=8, active_experts=2)
PLAIN = vllm.CallNeeds()


@pytest.mark.parametrize(
    "shape, layout, needs, problem",
    [
        (replace(TINY, heads=4, kv_heads=2), Layout(tp=4), PLAIN, None),  # KV heads are replicated
        (replace(TINY, heads=9, kv_heads=3), Layout(tp=2), PLAIN, "9 attention heads"),
        (replace(TINY, heads=12, kv_heads=3), Layout(tp=2), PLAIN, "3 KV heads"),
        (SPARSE, Layout(tp=2, pp=2), PLAIN, None),
        (SPARSE, Layout(dp=4, tp=2, ep=4), PLAIN, None),
        (SPARSE, Layout(dp=3, ep=3), PLAIN, "ep to divide the model's 8 experts"),
        (SPARSE, Layout(tp=4, ep=2), PLAIN, "a multiple of tp"),
        (SPARSE, Layout(dp=2, pp=2, ep=2), PLAIN, "needs a pp of 1"),
        (replace(SPARSE, lora_rank=4), Layout(dp=2, ep=2), PLAIN, "only with an ep of 1"),
        (SPARSE, Layout(pp=2), vllm.CallNeeds(drafts=True), "drafts only with a pp of 1"),
        (SPARSE, Layout(pp=2), vllm.CallNeeds(records_routes=True), "routes only with a pp of 1"),
        (SPARSE, Layout(tp=2), vllm.CallNeeds(True, replace(TINY, heads=9)), "drafter's 9 attention heads"),
        (SPARSE, Layout(dp=2, ep=2), vllm.CallNeeds(True, TINY), "an ep of at most tp"),
    ],
)
def test_layouts(shape, layout, needs, problem):
    found = vllm.layout_problem(shape, layout, needs)
    assert found is None if problem is None else problem in found


@pytest.mark.parametrize(
    "layout, engines",
    [
        (Layout(dp=2, tp=2), [(4, 5), (6, 7)]),
        (Layout(dp=2, tp=2, pp=2), [(4, 5, 8, 9), (6, 7, 10, 11)]),
        (Layout(dp=4, tp=2, ep=4), [(4, 5, 6, 7), (8, 9, 10, 11)]),
    ],
)
def test_an_engine_is_a_replica_or_all_that_share_experts(layout, engines):
    assert vllm.engine_devices(range(4, 4 + layout.size), layout) == engines


def test_only_layouts_that_vllm_runs_are_offered():
    cluster = Cluster(2, 3, "h100")
    plans = [make_plan(FLOW, cluster, how).calls for how in ("search", "symmetric")]
    for calls in plans + [random_placements(FLOW, cluster, seed) for seed in range(50)]:
        layout = calls["actor_gen"].layout
        assert layout.pp == 1 and layout.tp <= 2


@pytest.mark.slow
@pytest.mark.parametrize("job, gpus, published_tp", [("grpo_235b", 128, 16), ("grpo_671b", 256, 32)])
def test_a_large_model_is_planned_at_least_as_fast_as_in_its_published_layout(job, gpus, published_tp):
    loaded = rr.load_job(Path(__file__).parents[2] / f"jobs/{job}.yaml")
    experiment = loaded.experiment()
    cluster = loaded.cluster.resolve()
    searched = experiment.plan(cluster)
    pin = {"devices": f"0-{gpus - 1}", "dp": gpus // published_tp, "tp": published_tp}
    published = experiment.plan(cluster, {"actor_gen": pin})
    assert searched.engines == {"actor_gen": "vllm"} and searched.cluster.size == gpus
    assert searched.keeps_headroom and searched.step_seconds <= published.step_seconds


def test_it_never_shares_the_training_copy_and_is_sent_only_its_shards():
    alike = placements(range(8), range(8))
    copies = tasks.replicas_by_call(FLOW, alike)
    assert copies["actor_gen"] != copies["actor_train"] and copies["actor_train"].home
    plan = estimate(FLOW, NODE, alike)
    size = 2 * sum(map(math.prod, shards.logical_tensors(LLAMA_8B).values()))
    assert plan.transfers[0].bytes == 0  # each device has its half already
    apart = estimate(FLOW, NODE, placements(range(4), range(4, 8)))
    assert apart.transfers[0].bytes == pytest.approx(4 * size / 2, rel=1e-3)
    assert plan.fullest_device_gib["actor_gen vLLM process"] == 4


def test_it_sleeps_only_on_shared_devices():
    shared, apart = (
        estimate(FLOW, NODE, placements(range(4), others)).call_seconds["actor_gen"]
        for others in (range(4), range(4, 8))
    )
    assert shared - apart == pytest.approx(SLEEP_SECONDS)


@pytest.mark.parametrize("rank", [0, 8])
def test_buckets_are_bounded(rank):
    shape = replace(LLAMA_8B, hidden=1024, ffn=2048, lora_rank=rank)
    dims, buckets = shards.logical_tensors(shape), vllm_weights.bucket_names(shape, Layout(), 2)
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
    assert sleeping == pytest.approx(SLEEP_SECONDS + weights_there_and_back, rel=0.02)


def test_an_update_is_priced_by_the_matrices_of_its_checkpoint():
    shape = ModelShape.from_config(known_config("Qwen/Qwen3-30B-A3B"))
    # A layer has 128 experts of 3, a router, 4 projections of attention and 4 norms. The model has 3 more.
    assert vllm_weights.sent_matrices(shape, Layout()) == 48 * (128 * 3 + 9) + 3
    assert vllm_weights.sent_matrices(shape, Layout(dp=8, ep=8)) == 48 * (16 * 3 + 9) + 3
    flow = on_vllm(grpo(shape, fixed_work(64, 128, 256, samples=4)))
    assert estimate(flow, NODE, placements(range(8), range(8))).transfers[0].seconds > 48 * 64 * 3 * 20e-6


@pytest.mark.parametrize("vpp", [1, 2])
def test_a_device_of_deepseek_is_sent_little_more_than_its_share_and_all_stages_send_at_once(vpp):
    shape = ModelShape.from_config(known_config("deepseek-ai/DeepSeek-V3") | {"num_hidden_layers": 16})
    source = Sharding(range(32), Layout(tp=8, pp=4, vpp=vpp))
    target = Sharding(range(32), Layout(dp=8, tp=4, ep=32))
    rounds = vllm_weights.weight_rounds(shape, source, target, 8, 2)
    sent = sum(route.elements for routes in rounds for route in routes if route.target == 5)
    held = shards.local_dims(shards.rank_pieces(shape, target.layout, 5))
    assert 1 <= sent / sum(map(math.prod, held.values())) < 1.1 and sent < shards.parameter_count(shape) / 20
    assert min(len({route.source // 8 for route in routes}) for routes in rounds) >= 3
    has = [shards.local_dims(shards.rank_pieces(shape, source.layout, rank)) for rank in range(32)]
    assert all(route.tensor in has[route.source] for routes in rounds for route in routes)


def test_the_buckets_carry_the_checkpoint(actor):
    spec, (ours, theirs), cpu = describe_model(actor, head="lm"), Pipe(), torch.device("cpu")
    whole = shards.rank_pieces(spec.shape, Layout(), 0)

    def gather(into):
        load_pieces(spec, [piece for piece in whole if piece.tensor in into], into)

    buckets = [{name: BucketSlot(dims)} for name, dims in shards.logical_tensors(spec.shape).items()]
    sender = threading.Thread(
        target=send_weights,
        args=(ours, spec, buckets, gather),
        kwargs={"dtype": torch.float32, "device": cpu, "timeout_seconds": 30},
    )
    sender.start()
    received = {}
    notice = theirs.recv()
    for bucket in receive_buckets(theirs, notice, cpu):
        received |= {
            name: tensor.clone() for name, tensor in vllm_tensors(spec, bucket, notice.first_experts)
        }
    sender.join()
    stored = load_file(f"{actor}/model.safetensors")
    torch.testing.assert_close(received, stored, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["openai/gpt-oss-20b", "openai/gpt-oss-120b"])
def test_a_model_planned_by_its_name_is_as_quantised_as_its_files(name):
    assert known_config(name)["quantization_config"]["quant_method"] == "mxfp4"
