"""The prices of unusual layers, against their real code's operations and tensors on the meta device."""

from dataclasses import replace

import pytest

from jobs.benchmarks import rooflines
from jobs.benchmarks.flows import fixed_work
from planner.estimator.call_time import call_seconds
from planner.estimator.layer_time import decode_layer_seconds, layer_seconds
from planner.estimator.machine import Machine
from planner.estimator.memory import working_bytes
from planner.geometry.layout import Layout, Placement
from planner.geometry.rank_sizes import rank_sizes
from planner.hardware.profiles import H100

MAMBA = rooflines.catalog_spec("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B", hybrid_override_pattern="M")
DELTA = rooflines.catalog_spec("Qwen/Qwen3.5-9B", num_hidden_layers=1)
GPT_OSS = rooflines.catalog_spec("openai/gpt-oss-20b", num_hidden_layers=2)
RECURRENT = pytest.mark.parametrize("spec", [MAMBA, DELTA], ids=["mamba", "delta"])


@pytest.mark.parametrize(
    ("spec", "index", "sequences", "length"),
    [
        (MAMBA, 0, 4, 512),
        (DELTA, 0, 4, 512),
        (GPT_OSS, 0, 1, 4096),
        (GPT_OSS, 1, 1, 4096),
        (GPT_OSS, 1, 16, 512),
    ],
    ids=["mamba", "delta", "window", "sinks", "short"],
)
def test_training_takes_the_priced_time_and_memory(spec, index, sequences, length):
    traced = rooflines.trace_passes(spec, index, sequences, length)
    forward, both = rooflines.priced_seconds(spec.shape, index, sequences, length)
    assert 0.9 < forward / traced.forward_seconds < 1.25
    assert 0.9 < both / traced.seconds < 1.3

    peak_bytes = rooflines.priced_bytes(spec.shape, index, sequences, length, "train")
    assert peak_bytes > 0.95 * traced.peak_bytes
    if index or spec is not GPT_OSS:  # a window is priced for short sequences too, which have larger tiles
        assert peak_bytes < 1.4 * traced.peak_bytes
    shape, layer = spec.shape, spec.shape.layer_specs[index]
    work, at = (
        fixed_work(sequences, 1, length - 1),
        Placement(range(1), micro_batch_tokens=sequences * length),
    )
    one, two = (
        working_bytes(rooflines.MACHINE, "train", shape.with_layers([layer] * n), work, at, 0)["activations"]
        for n in (1, 2)
    )
    assert two - one == pytest.approx(traced.kept_bytes, rel=0.07)


@RECURRENT
@pytest.mark.parametrize(("kind", "recompute"), [("infer", False), ("train", True)])
def test_a_layer_that_keeps_nothing_peaks_as_priced(spec, kind, recompute):
    traced = rooflines.trace_passes(spec, 0, 4, 1024, kind == "train", recompute)
    assert 0.95 < rooflines.priced_bytes(spec.shape, 0, 4, 1024, kind, recompute) / traced.peak_bytes < 1.25


@RECURRENT
def test_a_decode_step_takes_the_priced_time(spec):
    share = rank_sizes(spec.shape, Layout()).layers[0]
    # A roofline has no fixed costs.
    machine = Machine(replace(H100, kernel_seconds=0.0, product_seconds=0.0), 8, 2)
    seconds = decode_layer_seconds(machine, share, 256, 0)
    assert seconds == pytest.approx(rooflines.trace_decode_step(spec, 0, 256), rel=0.1)


def test_the_host_issues_the_plain_scan_chunk_by_chunk():
    """On a device that takes no time. A plain layer's 0.7 ms are those of 50 operations."""
    instant = Machine(replace(H100, tflops=1e9, memory_gb_per_s=1e9), 8, 2)
    layer = layer_seconds(instant, rank_sizes(MAMBA.shape, Layout()).layers[0], 4096, 0, False)
    launches = (layer.forward + layer.backward) / (0.71e-3 / 50)
    assert launches == pytest.approx(rooflines.trace_passes(MAMBA, 0, 2, 2048).launches, rel=0.25)


@RECURRENT
def test_a_shared_prompt_is_scanned_for_each_sample_and_fla_is_cheaper(spec):
    def price(samples, recurrent_kernels=False):
        machine = Machine(replace(H100, recurrent_kernels=recurrent_kernels), 8, 2)
        work, at = fixed_work(1, 4000, 8, samples), Placement(range(1), micro_batch_tokens=8192)
        held = working_bytes(machine, "infer", spec.shape, work, at, 0)["activations"]
        return call_seconds(machine, "infer", spec.shape, work, at), held

    for alone, shared, fused in zip(price(1), price(8), price(8, recurrent_kernels=True), strict=True):
        assert 3 * alone < shared and fused < 0.8 * shared
