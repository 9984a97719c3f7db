"""The fit to published runs, on made-up rows."""

import numpy as np
import pytest

from jobs.benchmarks import runs, software_fit, sources
from planner.estimator.overheads import BUILTIN_OVERHEADS, Overheads, vllm_overheads
from planner.hardware.profiles import H100

from .test_published import COMMON, ROWS


def row_of(table, **changes):
    return {key: str(value) for key, value in (COMMON | ROWS[table] | changes).items()}


def test_the_fit_finds_the_overheads_that_made_the_rows():
    truth = {"products": 1.3, "attention": 1.5, "launch": 2.0}
    rows = [
        row_of("training", source="ultrascale", tp=tp, seq_len=length)
        for tp in (1, 8)
        for length in (256, 4096, 32768)
    ]
    for row in rows:
        row["step_time_s"] = str(
            runs.predict(row, H100, sources.software_of(row, {"ultrascale": truth})).seconds
        )
    found = software_fit.fit_software(rows, {software_fit.device_key(rows[0]): H100})
    assert {key: found[key] for key in truth} == pytest.approx(truth, rel=0.1)


def test_a_source_that_is_left_out_gets_nothing_from_its_own_runs():
    fitted = {
        "a/vLLM": {"sampling": 9.0},
        "a/other": {"sampling": 8.0},
        "b": {"sampling": 2.0, "launch": 3.0},
    }
    row = row_of("generation", source="a", framework="vLLM")
    assert sources.software_of(row, fitted).engine.overheads == Overheads(sampling=9)
    left_out = sources.software_of(row, software_fit.without("a", fitted))
    assert left_out.engine.overheads == Overheads(sampling=2, launch=3, decode_launch=3)
    assert sources.software_of(row | {"source": "new"}, fitted).engine.overheads == Overheads(sampling=9)


def test_a_known_run_does_not_count_among_the_errors():
    assert software_fit.errors_after_one_run(np.array([2.0, 3.0])) == pytest.approx([1 / 2, 1 / 3])


def test_our_engines_bear_the_overheads_of_published_software():
    published = sources.typical(sources.FITTED) | sources.FITTED["llm_inference_bench/vLLM"]
    del published["grouped_queries"]  # that release's kernel read the cache again for each query
    # The built-in engine's host times are measured, and vLLM's for a token comes from whole steps.
    assert vllm_overheads(BUILTIN_OVERHEADS).scheduling == published.pop("scheduling")
    del published["sampling"]
    assert all(getattr(BUILTIN_OVERHEADS, key) > value - 0.01 for key, value in published.items())
