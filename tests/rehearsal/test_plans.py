"""GPU plans through the real worker, on meta tensors."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist

from jobs.benchmarks.flows import fixed_work, grpo, ppo
from planner.estimator.communicators import COMMUNICATOR_BYTES
from planner.geometry.layout import Layout, Placement
from planner.hardware.cluster import Cluster
from planner.hardware.profiles import FAST_PATHS, GIB
from planner.search.planning import estimate
from planner.shapes.catalog import known_config
from planner.shapes.model import ModelShape
from rlhf_ray.engines.generation import cuda_graphs
from rlhf_ray.models.ops import flash
from rlhf_ray.models.ops.paged_attention import KVCache
from rlhf_ray.models.spec import ModelSpec
from rlhf_ray.rehearsal.matching import Operation, find_mismatch
from rlhf_ray.rehearsal.rank import play_rank, start_up
from rlhf_ray.rehearsal.ranks import rehearse
from rlhf_ray.rehearsal.script import RehearsalScript
from rlhf_ray.worker.world import ProcessWorld
from tests.placements import random_placements

from ..conftest import ROOT

pytestmark = pytest.mark.slow

WORK = fixed_work(16, 100, 200, samples=4)
ONE = Placement(range(1), micro_batch_tokens=2048)


def spec(name, labels=0, **changes):
    config = known_config(name) | changes
    return ModelSpec(name, ModelShape.from_config(config, labels), json.dumps(config))


def script(model, placements, cluster, flow=None):
    flow = flow or grpo(model.shape, WORK)
    specs = {role: replace(model, shape=each.shape) for role, each in flow.models.items()}
    return RehearsalScript(flow, estimate(flow, cluster, placements), specs, "bfloat16")


def alone(model, device="h100", **generation):
    placements = {"actor_gen": replace(ONE, **generation), "ref_inf": ONE, "actor_train": ONE}
    return script(model, placements, Cluster(1, 1, device))


def rehearsed(job, overrides):
    command = [
        sys.executable,
        "-m",
        "rlhf_ray",
        "plan",
        f"jobs/{job}.yaml",
        *overrides,
        "--rehearse",
        "--json",
    ]
    return json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize("job", ["grpo_8b", "ppo_70b"])
@pytest.mark.parametrize("overrides", [[], ["generation.engine=vllm", "algorithm.max_staleness=1"]])
def test_the_examples_pass(job, overrides):
    plan = rehearsed(job, overrides)
    traced = plan["rehearsal"]["peak_memory_gib"]
    assert plan["rehearsal"]["collectives_match"] is True
    assert traced == pytest.approx(plan["peak_memory_gib"], rel=0.1) and max(traced) < 0.95 * 79.2


@pytest.mark.parametrize(
    ("name", "changes", "layout", "zero"),
    [
        (
            "deepseek-ai/DeepSeek-V3",
            {"first_k_dense_replace": 1, "n_routed_experts": 32},
            Layout(2, 2, cp=2, ep=4),
            3,
        ),
        ("Qwen/Qwen3.5-35B-A3B", {"full_attention_interval": 2}, Layout(dp=4, cp=2, ep=8), 1),
        ("openai/gpt-oss-20b", {}, Layout(4, 1, 2, ep=4), 0),
    ],
)
def test_experts_and_contexts_match_and_fit_their_estimate(name, changes, layout, zero):
    at = Placement(range(8), layout, zero, micro_batch_tokens=2048)
    generation = Placement(range(8), Layout(dp=8, ep=8), micro_batch_tokens=2048)
    placements = {"actor_gen": generation, "ref_inf": replace(at, zero=0), "actor_train": at}
    played = script(spec(name, num_hidden_layers=2, **changes), placements, Cluster(1, 8, "h100"))
    found = rehearse(played)
    assert found.mismatch is None
    assert found.peak_memory_gib == pytest.approx(played.plan.peak_memory_gib, rel=0.2)
    assert max(found.peak_memory_gib) < 1.05 * max(played.plan.peak_memory_gib)


@pytest.mark.parametrize(("layout", "zero"), [(Layout(pp=4, vpp=2), 0), (Layout(dp=2, pp=2, vpp=3), 3)])
def test_an_interleaved_pipeline_cannot_hang_under_nccls_order(layout, zero):
    """gloo lets messages pass each other, so only this shows that the ring's messages are issued in a safe order."""
    placement = Placement(range(4), layout, zero, micro_batch_tokens=1024)
    placements = {"actor_gen": ONE, "ref_inf": placement, "actor_train": placement}
    model = spec("Qwen/Qwen3-0.6B", num_hidden_layers=8)
    played = script(
        model, placements, Cluster(1, 4, "h100"), grpo(model.shape, fixed_work(7, 200, 200, samples=4))
    )
    traces = [play_rank(played, device) for device in range(4)]
    assert find_mismatch(dict(enumerate(trace.log for trace in traces))) is None
    assert traces[3].counts["actor_train"].launches > 0


def test_a_plan_for_cpus_is_refused(tmp_path):
    overrides = ["cluster.device=cpu", "cluster.devices_per_node=1", "models.actor.path=Qwen/Qwen3-0.6B"]
    command = [sys.executable, "-m", "rlhf_ray", "plan", "jobs/grpo_8b.yaml", *overrides, "batch_size=1"]
    ended = subprocess.run([*command, "--rehearse"], cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 2 and "cluster.device=h100" in ended.stderr


@pytest.mark.parametrize("seed", range(4))
def test_all_ranks_of_random_plans_match_and_use_the_communicators_that_are_priced(seed):
    model = spec("Qwen/Qwen3-30B-A3B" if seed == 3 else "Qwen/Qwen3-0.6B", num_hidden_layers=4)
    flow, cluster = ppo(model.shape, model.shape, fixed_work(8, 20, 20)), Cluster(2, 2, "h100")
    played = script(model, random_placements(flow, cluster, seed), cluster, flow)
    traces = [play_rank(played, device) for device in played.plan.devices]
    assert find_mismatch(dict(enumerate(trace.log for trace in traces))) is None
    fullest = played.plan.peak_memory_gib.index(max(played.plan.peak_memory_gib))
    priced = played.plan.fullest_device_gib.get("NCCL buffers", 0) * GIB / COMMUNICATOR_BYTES
    used = (traces[played.plan.devices.index(fullest)].other_bytes - 3 * GIB) / COMMUNICATOR_BYTES
    assert used == pytest.approx(priced)
    for trace in traces:
        # NCCL takes a group's buffers at its first use, and later torch may have left it no room.
        operations = [event for event in trace.log.events if isinstance(event, Operation)]
        assert {one.group for one in operations} == {
            one.group for one in operations if one.task == "start-up"
        }


def test_a_world_bound_to_its_device_would_hang_beside_vllm(monkeypatch):
    model = spec("Qwen/Qwen3-0.6B")
    flow, trainer = grpo(model.shape, WORK, staleness=1), ONE
    flow = replace(flow, calls=(replace(flow.calls[0], engine="vllm"), *flow.calls[1:]))
    placements = {
        "actor_gen": Placement(range(1, 3), Layout(tp=2)),
        "ref_inf": trainer,
        "actor_train": trainer,
    }
    played = script(model, placements, Cluster(1, 4, "h100"), flow)
    logs = {rank: start_up(played, rank) for rank in range(3)}
    assert find_mismatch(logs) is None and "split" not in str(logs)

    def bound(world, *arguments, join=ProcessWorld.join):
        with monkeypatch.context() as patch:
            patch.setattr(
                dist, "init_process_group", partial(dist.init_process_group, device_id=world.device)
            )
            join(world, *arguments)

    monkeypatch.setattr(ProcessWorld, "join", bound)
    assert "for the communicator split" in find_mismatch({rank: start_up(played, rank) for rank in range(3)})


@pytest.mark.parametrize(
    ("name", "token", "micro_batch"),
    [("meta-llama/Llama-3.1-8B", 400, 1400), ("Qwen/Qwen3-30B-A3B", 1650, 4800)],
)
def test_launches_and_host_syncs_of_whole_models(name, token, micro_batch):
    counts = play_rank(alone(spec(name)), 0).counts
    assert counts["actor_gen"].host_syncs == 1 and counts["actor_gen"].launches <= token
    assert counts["actor_train"].host_syncs == 0 and counts["actor_train"].launches <= micro_batch


def test_a_gpu_without_fast_paths_is_traced_and_priced_without_them():
    model = spec("Qwen/Qwen3-30B-A3B", num_hidden_layers=2)
    fast, slow = (alone(model, {"like": "h100", "lacks": lacks}) for lacks in ([], list(FAST_PATHS)))
    assert [play_rank(each, 0).counts["actor_train"].host_syncs for each in (fast, slow)] == [0, 2]
    # The others are not for this model on one GPU.
    for name in ("flash_attention", "paged_attention", "compile", "grouped_experts", "float32_products"):
        assert alone(model, {"like": "h100", "lacks": [name]}).plan.step_seconds > fast.plan.step_seconds, (
            name
        )


@pytest.mark.parametrize(("call", "option"), [("actor_train", "recompute"), ("ref_inf", "offload")])
def test_a_memory_option_lowers_the_traced_peak(call, option):
    model = spec("Qwen/Qwen3-0.6B", num_hidden_layers=8, vocab_size=1024)
    plain = dict.fromkeys(("actor_gen", "ref_inf"), ONE) | {
        "actor_train": replace(ONE, micro_batch_tokens=8192)
    }
    before, after = (
        play_rank(script(model, placements, Cluster(1, 1, "h100")), 0).tensor_bytes
        for placements in (plain, plain | {call: replace(plain[call], **{option: True})})
    )
    weights = 2 * 8 * 15_000_000  # in bfloat16; the activations of 8,192 tokens take more
    assert before - after > weights


def test_an_offloaded_optimizer_makes_room_for_another_models_training():
    model = spec("Qwen/Qwen3-0.6B", num_hidden_layers=8, vocab_size=1024)
    flow = ppo(model.shape, model.shape, fixed_work(8, 20, 20))

    def peak(offload):
        placements = {
            call.name: replace(ONE, offload=offload and call.name.endswith("_train")) for call in flow.placed
        }
        return play_rank(script(model, placements, Cluster(1, 1, "h100"), flow), 0).tensor_bytes

    assert peak(False) - peak(True) > 12 * 8 * 15_000_000  # float32 masters, and Adam's two moments


def test_decoding_takes_the_planned_cache_and_no_kernel_for_whole_sequences(monkeypatch):
    blocks, queries, allocate, kernel = [], [], KVCache.allocate, flash.varlen_attention
    monkeypatch.setattr(
        KVCache, "allocate", lambda cache, count: blocks.append(count) or allocate(cache, count)
    )

    def watched(q, k, v, *bounds, how):
        queries.append(bounds[2])
        return kernel(q, k, v, *bounds, how=how)

    monkeypatch.setattr(flash, "varlen_attention", watched)
    play_rank(alone(spec("Qwen/Qwen3-0.6B", num_hidden_layers=1), kv_cache_tokens=5000), 0)
    assert max(blocks) == 5000 // 16 + 1  # one takes what a graph's padding writes
    assert min(queries) > 1
    assert "meta" not in cuda_graphs.RECORDERS and not hasattr(torch, "meta") and not dist.is_initialized()


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["generation.engine=vllm"],
        [
            "models.actor={path: Qwen/Qwen3-VL-8B-Instruct, train_vision: true}",
            "plan.actor_train={devices: 0-7, dp: 2, tp: 2, pp: 2, zero: 3}",
            "workload.images_per_prompt=0.5",
        ],
    ],
)
def test_the_example_with_images_passes(overrides):
    plan = rehearsed("grpo_vl_7b", overrides)
    assert plan["rehearsal"]["collectives_match"] is True and plan["rehearsal"]["left_out"] == []
    assert plan["rehearsal"]["peak_memory_gib"] == pytest.approx(plan["peak_memory_gib"], rel=0.15)
