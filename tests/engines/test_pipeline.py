"""An interleaved pipeline equals one device, as does ZeRO 3 that reduces once in an update."""

from collections import Counter
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from planner.geometry.layout import Layout
from rlhf_ray.engines.replica import Replica
from rlhf_ray.engines.training import gradients
from rlhf_ray.engines.training.trainer import Trainer
from rlhf_ray.models.layers.block import ForwardOptions
from rlhf_ray.models.spec import LoraSpec

from . import plain, ranks

TIED = {"family": "qwen2", "layers": 9}
EXPERTS = {"family": "qwen3_moe", "layers": 5, "balance_coef": 0.3}
# With a budget of 1, each of the batch's 8 sequences is a micro-batch.
SINGLES = {"micro_batch_tokens": 1}
DEFERRED = {"zero": 3, "defer_reduction": True, **SINGLES}


def with_tiny_buckets(mesh, *args, **options):
    """So that a bucket which is reduced before its last micro-batch would lose a part."""
    with patch.object(gradients, "BUCKET_ELEMENTS", 2000):
        return ranks.run_train(mesh, *args, **options)


@pytest.mark.parametrize(
    ("layout", "budget"), [(Layout(pp=4, vpp=2), 1), (Layout(pp=3, vpp=3), 1), (Layout(pp=4, vpp=2), 40)]
)
def test_gradients_are_transformers(pool, model, layout, budget):
    """In whole waves, in uneven ones, and with fewer micro-batches than stages."""
    spec = model(**TIED)
    reference = plain.load(spec.path)
    plain.weighted_loss(reference, ranks.sequences()).backward()
    results = pool.run(ranks.run_train, layout, spec, ranks.sequences(), micro_batch_tokens=budget)
    moments = ranks.whole(spec, layout, [result["exp_avg"] for result in results])
    expected = plain.stored(reference, gradients=True)
    torch.testing.assert_close(plain.as_stored(spec, moments, factor=2), expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("kind", "layout", "options"),
    [
        (TIED, Layout(dp=2, pp=2, vpp=4), SINGLES),
        (TIED, Layout(tp=2, pp=2, vpp=2), {"sequence_parallel": True, "micro_batch_tokens": 16}),
        (TIED, Layout(dp=2, pp=2, vpp=2), {"zero": 3, "recompute": True, "offload": True, **SINGLES}),
        (TIED, Layout(dp=2, pp=2, vpp=3), DEFERRED),
        (EXPERTS, Layout(pp=2, cp=2, ep=2, vpp=2), {"zero": 1, **SINGLES}),
        (EXPERTS, Layout(dp=2, pp=2, ep=2, vpp=2), {"zero": 3, "micro_batch_tokens": 14}),
        (EXPERTS, Layout(dp=4, ep=2), {"recompute": True, **DEFERRED}),
        ({"family": "gpt2", "layers": 4, "head": "value"}, Layout(dp=2, pp=2, vpp=2), {"zero": 1, **SINGLES}),
        # Its first chunk has no attention, and so nothing to train.
        ({"family": "nemotron_h", "lora": LoraSpec(2, 4, ("q_proj",))}, Layout(dp=2, pp=2, vpp=2), DEFERRED),
        ({"family": "hybrid"}, Layout(dp=2), DEFERRED),
    ],
    ids=lambda value: str(value) if isinstance(value, Layout) else "",
)
def test_two_updates_equal_one_devices(pool, model, kind, layout, options):
    spec = model(**kind)
    expected = ranks.run_train(ranks.alone(), spec, ranks.sequences(), steps=2)
    results = pool.run(with_tiny_buckets, layout, spec, ranks.sequences(), steps=2, **options)
    for key in ("weights", "exp_avg"):
        parts = [result[key] for result in results]
        found = ranks.whole(spec, layout, parts, sharded="zero" in options, trained_only=True)
        wanted = ranks.whole(spec, Layout(), [expected[key]], trained_only=True)
        torch.testing.assert_close(found, wanted, atol=5e-5, rtol=1e-3)
    assert results[0]["metrics"] == [pytest.approx(step, rel=1e-3) for step in expected["metrics"]]
    after = ranks.joined([result["after"] for result in results])
    plain.assert_close(after, map(torch.tensor, ranks.joined([expected["after"]])), atol=1e-3)


def zero_3_events(mesh, spec, **options):
    """Those of an update, in order: "gather", "reduce", and the number of each layer that starts to compute."""
    replica = Replica(spec, mesh, dtype=torch.bfloat16, sharded=True)
    trainer = Trainer(replica, ranks.UNCLIPPED, ranks.placed(mesh, zero=3, **SINGLES, **options))
    events = []
    for layer in replica.model.blocks:
        layer.register_forward_pre_hook(lambda layer, _: events.append(layer.index))

    def noting(name, event):
        function = getattr(dist, name)
        return patch.object(dist, name, lambda *a, **k: events.append(event) or function(*a, **k))

    renamed = hasattr(dist, "all_gather_single")
    with (
        noting("all_gather_single" if renamed else "all_gather_into_tensor", "gather"),
        noting("reduce_scatter_single" if renamed else "reduce_scatter_tensor", "reduce"),
    ):
        metrics = trainer.update(ranks.sequences([(3, [2])] * 8), ranks.WEIGHTED, 0.0)
    return events, metrics["grad_norm"]


def test_zero_3_gathers_a_layer_ahead_and_can_reduce_once(pool, model):
    """The first stage holds the embedding, and the layers 0 to 2, 5 and 6. It runs 4 micro-batches."""
    layout = Layout(dp=2, pp=2, vpp=2)
    events, norm = pool.run(zero_3_events, layout, model(**TIED))[0]
    assert events[:7] == ["gather", "gather", "gather", 0, "gather", 1, 2]
    counts = Counter(events)
    assert (counts["gather"], counts["reduce"]) == (1 + 4 * 2 * 5, 4 * (1 + 5))

    events, deferred_norm = pool.run(zero_3_events, layout, model(**TIED), defer_reduction=True)[0]
    counts = Counter(events)
    assert (counts["gather"], counts["reduce"]) == (1 + 4 * 2 * 5, 1 + 5)
    assert deferred_norm == pytest.approx(norm, rel=0.01)


def test_an_interleaved_pipeline_does_not_generate(pool, model):
    def refusal(mesh, spec):
        with pytest.raises(ValueError, match="cannot generate") as raised:
            Replica(spec, mesh, dtype=torch.float32).model(None, None, None, ForwardOptions())
        return raised.type

    assert pool.run(refusal, Layout(pp=2, vpp=2), model(**TIED)) == [ValueError] * 2
