"""Products that overlap with TP's collectives. torch's own reference for its fused operations runs them over gloo."""

from collections import Counter
from contextlib import contextmanager

import pytest
import torch

from planner.geometry import overlap as sizes
from planner.geometry.layout import Layout
from rlhf_ray.models.parallel import symmetric_memory
from rlhf_ray.models.spec import LoraSpec

from . import ranks

CPU = torch.device("cpu")


@contextmanager
def fused_on_cpu(error=0.0):
    """Gives the count of each operation's calls. The scattered product is off by `error`."""
    from torch.distributed import _symmetric_memory as reference

    calls = Counter()

    def gather(*args):
        calls["gather"] += 1
        return reference._fused_all_gather_matmul_fallback(*args)

    def scatter(*args):
        calls["scatter"] += 1
        return reference._fused_matmul_reduce_scatter_fallback(*args) + error

    with pytest.MonkeyPatch.context() as patch, torch.library._scoped_library("symm_mem", "IMPL") as library:
        library.impl("fused_all_gather_matmul", gather, "CPU")
        library.impl("fused_matmul_reduce_scatter", scatter, "CPU")
        patch.setitem(symmetric_memory.TP_OVERLAP.verdicts, CPU, True)
        patch.setattr(symmetric_memory, "share_workspace", lambda *_: None)
        patch.setattr(sizes, "MIN_OVERLAPPED_ROWS", 1)
        for name, value in vars(symmetric_memory.OverlapGroups()).items():
            patch.setattr(symmetric_memory.OVERLAP_GROUPS, name, value)
        yield calls


def train_overlapped(mesh, spec, faulty_rank=None, **options):
    with fused_on_cpu(error=float(mesh.rank == faulty_rank)) as calls:
        result = ranks.run_train(mesh, spec, ranks.sequences(), sequence_parallel=True, **options)
    return result | {"calls": calls}


def assert_as_on_one_device(spec, layout, results, sharded=False):
    expected = ranks.run_train(ranks.alone(), spec, ranks.sequences())
    moments = [result["exp_avg"] for result in results]
    found = ranks.whole(spec, layout, moments, sharded=sharded, trained_only=True)
    wanted = ranks.whole(spec, Layout(), [expected["exp_avg"]], trained_only=True)
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=1e-3)
    after = ranks.joined([result["after"] for result in results])
    torch.testing.assert_close(after, ranks.joined([expected["after"]]), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("kind", "layout", "options", "calls"),
    [
        # The check makes one call of each. Then three layers have two of each in a pass, forward or backward.
        ({"family": "qwen2"}, Layout(tp=4), {}, (1 + 3 * 6, 1 + 3 * 6)),
        ({"family": "gpt2"}, Layout(dp=2, tp=2), {"zero": 3, "recompute": True}, (1 + 4 * 6, 1 + 4 * 6)),
        # Experts do not overlap, and latent attention only at its end.
        ({"family": "deepseek_v3"}, Layout(tp=3), {}, (1 + 2 * 1 + 4, 1 + 2 * 4 + 1)),
        ({"family": "nemotron_h"}, Layout(tp=2, cp=2), {}, (1 + 3 * 4, 1 + 3 * 4)),
        ({"family": "llama", "lora": LoraSpec(2)}, Layout(tp=2), {}, (1, 1)),
    ],
)
def test_an_overlapped_update_equals_one_devices(pool, model, kind, layout, options, calls):
    results = pool.run(train_overlapped, layout, model(**kind), **options)
    assert (results[0]["calls"]["gather"], results[0]["calls"]["scatter"]) == calls
    assert_as_on_one_device(model(**kind), layout, results, sharded="zero" in options)


def test_a_wrong_product_on_one_rank_stops_its_whole_group_and_no_other(pool, model):
    layout = Layout(dp=2, tp=2)
    results = pool.run(train_overlapped, layout, model("qwen2"), faulty_rank=1)
    assert [result["calls"]["scatter"] for result in results] == [1, 1, 19, 19]
    assert_as_on_one_device(model("qwen2"), layout, results)


@pytest.mark.parametrize("difference", ["host", "earlier group"])
def test_ranks_that_could_not_meet_do_not_try(pool, difference):
    def verdict(mesh):
        with fused_on_cpu() as calls, pytest.MonkeyPatch.context() as patch:
            if difference == "host":
                patch.setattr("socket.gethostname", lambda: f"node-{mesh.rank}")
            else:
                patch.setattr(symmetric_memory.OVERLAP_GROUPS, "_shared_count", mesh.rank)
            return symmetric_memory.OVERLAP_GROUPS.usable(mesh.tp, CPU), calls.total()

    assert pool.run(verdict, Layout(tp=2)) == [(False, 0)] * 2
