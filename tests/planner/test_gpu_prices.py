"""GPU prices against measured kernels and runs, and what sets software apart from the device."""

from dataclasses import replace

import pytest

from jobs.benchmarks.device_fit import BARE, kernel_ratios
from jobs.benchmarks.flows import fixed_work, shape
from planner.dataflow.graph import Call, Dataflow, DataflowModel
from planner.estimator.call_time import call_seconds
from planner.estimator.engine_costs import ENGINE_COSTS
from planner.estimator.layer_time import decode_attention_seconds, scheduling_seconds
from planner.estimator.machine import BUILTIN, Machine
from planner.estimator.overheads import Overheads
from planner.geometry.layout import Layout, Placement
from planner.geometry.rank_sizes import rank_sizes
from planner.geometry.schedule import pipeline_timeline
from planner.geometry.shards import parameter_count
from planner.hardware.cluster import Cluster
from planner.hardware.profiles import A100, H20, H100, Hardware
from planner.search.planning import make_plan
from planner.shapes.model import ModelShape

from .jobs import HOST, LLAMA_8B, LLAMA_70B

ONE = Placement(range(1))


def driven(engine, hardware=H100, dtype_bytes=2, **options):
    call = Call("gen", "generate", "m", engine=engine, **options)
    return ENGINE_COSTS[engine].machine_for(Machine(hardware, 8, dtype_bytes), call)


# Kernel times are NVIDIA's, from github.com/ai-dynamo/aiconfigurator (Apache-2.0).
@pytest.mark.parametrize("engine", ENGINE_COSTS)
@pytest.mark.parametrize(
    ("hardware", "heads", "kv_heads", "microseconds"),
    [
        (H100, 8, 8, 184.1),
        (H100, 32, 8, 185.1),
        (H100, 16, 2, 56.7),
        (A100, 32, 8, 356.4),
        (A100, 16, 2, 118.2),
    ],
)
def test_decoding_attention_takes_its_measured_time(engine, hardware, heads, kv_heads, microseconds):
    share = rank_sizes(ModelShape(1, 4096, heads, kv_heads, 128, 8, 8), Layout()).layers[0]
    seconds = decode_attention_seconds(driven(engine, hardware), share, 64 * 2048)
    assert seconds * 1e6 == pytest.approx(microseconds, rel=0.11)


@pytest.mark.parametrize(
    ("hardware", "row"),
    [
        (H100, {"m": 1, "n": 12288, "k": 4096, "time_us": 37.57}),
        (H100, {"m": 4096, "n": 12288, "k": 4096, "time_us": 530.6}),
        # By Alibaba's InferSim.
        (
            H20,
            {"phase": "prefill", "batch_seqs": 1, "context_len": 8192, "time_us": 4351.4}
            | {"heads": 16, "kv_heads": 2, "head_dim": 256},
        ),
        (A100, {"m": 1, "n": 12288, "k": 4096, "time_us": 66.36}),
        (A100, {"m": 4096, "n": 12288, "k": 4096, "time_us": 1675.5}),
        (
            H100,
            {"phase": "prefill", "batch_seqs": 4, "context_len": 4096, "time_us": 1126.5}
            | {"heads": 32, "kv_heads": 8, "head_dim": 128},
        ),
    ],
)
def test_the_constants_give_a_bare_kernel_its_measured_time(hardware, row):
    assert kernel_ratios([row], hardware) == pytest.approx([1], rel=0.11)


def test_an_h20_multiplies_at_its_measured_rate():
    """A public table of large bfloat16 products in torch 2.8 gives 141.86 TFLOP/s."""
    row = {"m": 8192, "n": 8192, "k": 8192, "time_us": 2 * 8192**3 / 141.86e6}
    assert kernel_ratios([row], H20) == pytest.approx([1], rel=0.03)


# Llama 3 8B on one H100, by Argonne's LLM-Inference-Bench (BSD-3-Clause).
@pytest.mark.parametrize(("batch", "seconds"), [(1, 8.098), (64, 18.81)])
def test_vllm_generates_in_its_measured_time(batch, seconds):
    found = call_seconds(driven("vllm"), "generate", LLAMA_8B, fixed_work(batch, 1024, 1024), ONE)
    assert found == pytest.approx(seconds, rel=0.15)


def test_our_training_is_no_faster_than_llm_foundry():
    """MosaicML (Apache-2.0) measured 1.155 s for MPT 7B, fully sharded over 8 H100s."""
    mpt = ModelShape(32, 4096, 32, 32, 128, 16384, 50368, gated=False, tied=True)
    at = Placement(range(8), Layout(dp=8), zero=3, micro_batch_tokens=6 * 2048)
    assert 1 < call_seconds(Machine(H100, 8, 2), "train", mpt, fixed_work(48, 1, 2047), at) / 1.155 < 1.2


def test_an_fp8_cache_halves_what_decoding_reads():
    share = rank_sizes(LLAMA_8B, Layout()).layers[0]
    half, whole = (
        decode_attention_seconds(driven("vllm", fp8_cache=fp8), share, 1e7) for fp8 in (True, False)
    )
    assert half == pytest.approx(whole / 2, rel=0.01)


@pytest.mark.parametrize("dtype_bytes", [2, 4])
def test_vllm_reads_only_the_experts_that_a_token_meets(dtype_bytes):
    moe = shape("Qwen/Qwen3-30B-A3B")
    ours, vllm = (
        call_seconds(driven(engine, A100, dtype_bytes), "generate", moe, fixed_work(1, 8, 100), ONE) / 100
        for engine in ("builtin", "vllm")
    )
    all_weights = parameter_count(moe) * dtype_bytes / (A100.memory_gb_per_s * 1e9)
    assert vllm < all_weights / 2 and ours > all_weights  # an A100 lacks our grouped products


def test_training_and_eager_decoding_have_launch_costs_of_their_own():
    def seconds(kind, **overheads):
        engine = replace(BARE, cuda_graphs=False, overheads=Overheads(**overheads))
        return call_seconds(Machine(H100, 8, 2, engine=engine), kind, LLAMA_8B, fixed_work(1, 8, 200), ONE)

    assert seconds("train", decode_launch=9) == seconds("train") < seconds("train", launch=9) / 1.5
    assert seconds("generate", launch=2) == pytest.approx(seconds("generate"), rel=0.01)
    layers = 199 * 32 * H100.launch_seconds
    assert seconds("generate", decode_launch=9) == pytest.approx(9 * layers, rel=0.02)


def test_a_graphed_step_is_charged_the_host_time_of_its_own_engine():
    """`jobs.benchmarks.host_time` measures 0.7 ms for 256 rows, and 1.4 ms on a busy host."""
    assert 0.7e-3 < scheduling_seconds(driven("builtin"), 256) < 1.5e-3
    assert scheduling_seconds(driven("vllm"), 256) > 5e-3


@pytest.mark.parametrize(("kind", "measured_ms"), [("infer", 1.54), ("train", 3.89)])
def test_small_micro_batches_under_fsdp_take_the_hosts_time(kind, measured_ms):
    """For a layer, by `jobs.benchmarks.host_time`. The model is so narrow that the device takes no time."""
    at = Placement(range(8), Layout(dp=8), zero=3, micro_batch_tokens=64)
    shallow, deep = (
        call_seconds(
            Machine(H100, 8, 2), kind, ModelShape(n, 64, 4, 2, 16, 96, 320), fixed_work(8, 1, 63), at
        )
        for n in (2, 18)
    )
    assert (deep - shallow) / 16 * 1e3 / BUILTIN.overheads.passes == pytest.approx(measured_ms, rel=0.17)


def test_contention_slows_only_traffic_among_more_than_two_nodes():
    calm, crowded = (
        Machine(H100, 8, 2, engine=replace(BARE, overheads=Overheads(contention=c))) for c in (1, 2)
    )
    ratios = [crowded.gather_seconds(1e10, (1, n)) / calm.gather_seconds(1e10, (1, n)) for n in (2, 1024)]
    assert ratios == pytest.approx([1, 2], rel=0.01)


def test_constants_that_hold_the_softwares_overheads_get_none_on_top():
    later = (
        "bare_kernels",
        "product_seconds",
        "attention_seconds",
        "cache_read_speed",
        "portable_attention_share",
    )
    older = Hardware.from_dict({key: value for key, value in H100.to_dict().items() if key not in later})
    without = replace(BUILTIN, overheads=Overheads())
    for hardware in (older, HOST):
        ours, bare = (
            call_seconds(Machine(hardware, 8, 2, engine=engine), "infer", LLAMA_8B, fixed_work(4, 8, 8), ONE)
            for engine in (BUILTIN, without)
        )
        assert ours == pytest.approx(bare, rel=0.001)


def training_seconds(model, at, work, lacks=()):
    return call_seconds(
        Machine(replace(H100, lacks=lacks, flash_attention_3=True), 8, 2), "train", model, work, at
    )


@pytest.mark.parametrize(("vpp", "micro_batches"), [(1, 8), (2, 8), (4, 8), (4, 2)])
def test_a_pipeline_takes_as_long_as_its_schedule(vpp, micro_batches):
    """With a head too small to unbalance the stages, and against many micro-batches, which hide the bubble."""
    model = replace(LLAMA_8B, vocab=64)
    layout = Layout(pp=4, vpp=vpp)
    at = Placement(range(4), layout)
    counts = (micro_batches, 64)
    few, many = (training_seconds(model, at, fixed_work(count, 1, 4095)) for count in counts)
    ticks = [max(stage[-1].end for stage in pipeline_timeline(layout, count, True)) for count in counts]
    assert few / many == pytest.approx(ticks[0] / ticks[1], rel=0.1)


@pytest.mark.parametrize(
    ("fast_path", "model", "layout", "tokens", "least", "most"),
    [
        ("tp_overlap", LLAMA_8B, Layout(tp=8), 16384, 0.07, 0.25),
        ("tp_overlap", LLAMA_8B, Layout(tp=8), 1024, 0, 0),
        ("flash_attention_3", LLAMA_8B, Layout(), 16384, 0.1, 0.25),
        ("flash_attention_3", LLAMA_8B, Layout(), 512, 0, 0.02),
        ("fused_sinks", shape("openai/gpt-oss-20b"), Layout(), 8192, 0.4, 0.85),
    ],
)
def test_a_fast_path_saves_time_only_where_it_runs(fast_path, model, layout, tokens, least, most):
    at = Placement(range(layout.size), layout, micro_batch_tokens=tokens, sequence_parallel=True)
    work = fixed_work(8, 1, tokens - 1)
    saving = 1 - training_seconds(model, at, work) / training_seconds(model, at, work, lacks=(fast_path,))
    assert least <= saving <= most


def test_switching_one_fast_path_off_turns_no_other_on():
    work = fixed_work(8, 1, 16383)
    without = Hardware.from_dict({"like": "h100", "lacks": ["grouped_experts"]})
    plain, changed = (
        call_seconds(Machine(each, 8, 2), "train", LLAMA_8B, work, ONE) for each in (H100, without)
    )
    assert changed == plain


def test_the_search_interleaves_a_pipeline_and_defers_a_reduction_where_those_gain():
    def plan_of(model, nodes, work, how="search", **changes):
        flow = Dataflow({"actor": DataflowModel(model)}, (Call("train", "train", "actor", work=work),))
        return make_plan(flow, Cluster(nodes, 8, replace(H100, **changes)), how)

    interleaved = plan_of(LLAMA_70B, 4, fixed_work(16, 1, 4095), network_gb_per_s=10)
    at = interleaved.calls["train"]
    plain = {"train": replace(at, layout=replace(at.layout, vpp=1))}
    slower = plan_of(LLAMA_70B, 4, fixed_work(16, 1, 4095), plain, network_gb_per_s=10)
    assert at.layout.vpp > 1 and interleaved.step_seconds < 0.95 * slower.step_seconds

    sharded = {"devices": "0-15", "dp": 16, "zero": 3, "micro_batch_tokens": 1024}
    deferred = plan_of(LLAMA_8B, 2, fixed_work(128, 1, 1023), {"train": sharded})
    eager = plan_of(LLAMA_8B, 2, fixed_work(128, 1, 1023), {"train": sharded | {"defer_reduction": False}})
    assert deferred.calls["train"].defer_reduction and deferred.step_seconds < 0.8 * eager.step_seconds
    more_gib = max(deferred.peak_memory_gib) - max(eager.peak_memory_gib)
    assert more_gib == pytest.approx(4 * parameter_count(LLAMA_8B) / 2**30, rel=0.05)
