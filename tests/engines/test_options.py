"""Memory options change where tensors live, and never the update."""

from functools import cache

import numpy as np
import pytest
import torch

from planner.geometry.layout import Layout
from rlhf_ray.engines.messages import AdamWConfig
from rlhf_ray.models.spec import LoraSpec

from . import plain, ranks

pytestmark = pytest.mark.slow

ADAMW = AdamWConfig(betas=(0.8, 0.9), eps=1e-3, weight_decay=0.3, max_grad_norm=0.5)
EVERYTHING = {"recompute": True, "sequence_parallel": True, "offload": True, "micro_batch_tokens": 16}
PLANS = [
    (Layout(dp=3), {"zero": 1}),
    (Layout(dp=4), {"zero": 3, "micro_batch_tokens": 20}),
    (Layout(dp=2, tp=2), {"zero": 1, **EVERYTHING}),
    (Layout(dp=2, tp=2), {"zero": 3, **EVERYTHING}),
    (Layout(dp=2, pp=2), {"zero": 1, "offload": True}),
    (Layout(dp=2, pp=2), {"zero": 3, **EVERYTHING}),
    (Layout(tp=2, pp=2), EVERYTHING),
]
MODELS = {
    "tied": {"family": "gemma3_text"},
    "critic": {"family": "gpt_neox", "head": "value"},
    "experts": {"family": "qwen3_moe", "balance_coef": 0.5},
    "lora": {"family": "llama", "lora": LoraSpec(3, 6)},
    "stock": {"family": "hybrid", "lora": None},
}


@cache
def on_one_device(spec, dtype=torch.float32):
    return ranks.run_train(ranks.alone(), spec, ranks.sequences(), adamw=ADAMW, steps=3, dtype=dtype)


def state(spec, layout, results, key, zero):
    if key == "replica":
        return ranks.whole(spec, layout, [result[key] for result in results], sharded=zero == 3)
    return ranks.whole(spec, layout, [result[key] for result in results], sharded=zero > 0, trained_only=True)


@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_one_device_follows_torch_adamw(model, family):
    spec = model(family)
    reference = plain.load(spec.path)
    groups = [
        {
            "params": [p for p in reference.parameters() if (p.ndim > 1) == matrices],
            "weight_decay": 0.3 * matrices,
        }
        for matrices in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-2, betas=ADAMW.betas, eps=ADAMW.eps)
    for _ in range(3):
        optimizer.zero_grad()
        plain.weighted_loss(reference, ranks.sequences()).backward()
        assert torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5) > 0.5
        optimizer.step()
    weights = state(spec, Layout(), [on_one_device(spec)], "replica", 0)
    torch.testing.assert_close(plain.as_stored(spec, weights), plain.stored(reference), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", MODELS)
def test_options_leave_the_update_unchanged(pool, model, kind):
    spec = model(**MODELS[kind])
    expected = on_one_device(spec)
    plans = (
        PLANS if spec.shape.splittable else [(Layout(dp=2), {"zero": zero, **EVERYTHING}) for zero in (1, 3)]
    )
    for layout, options in plans:
        results = pool.run(ranks.run_train, layout, spec, ranks.sequences(), adamw=ADAMW, steps=3, **options)
        for key in ("replica", "weights", "exp_avg", "exp_avg_sq"):
            found = state(spec, layout, results, key, options.get("zero", 0))
            torch.testing.assert_close(found, state(spec, Layout(), [expected], key, 0), atol=1e-5, rtol=1e-4)
        assert results[0]["metrics"] == [pytest.approx(step, rel=1e-3) for step in expected["metrics"]]
        after = ranks.joined([result["after"] for result in results])
        plain.assert_close(after, map(torch.tensor, ranks.joined([expected["after"]])), atol=1e-4)


@pytest.mark.parametrize("zero", [0, 1, 3])
def test_bfloat16_follows_its_float32_masters(pool, model, zero):
    spec, layout = model("qwen2"), Layout(dp=2, tp=2)
    options = {"adamw": ADAMW, "steps": 3, "dtype": torch.bfloat16, "zero": zero, "offload": bool(zero)}
    results = pool.run(ranks.run_train, layout, spec, ranks.sequences(), **options)
    masters = state(spec, layout, results, "weights", zero)
    rounded = {name: tensor.bfloat16().float() for name, tensor in masters.items()}
    torch.testing.assert_close(state(spec, layout, results, "replica", zero), rounded, atol=0, rtol=0)
    exact = on_one_device(spec)
    start = ranks.run_train(ranks.alone(), spec, ranks.sequences(), steps=0)["weights"]
    for name, end in exact["weights"].items():  # bfloat16 blurs single entries, but not a tensor's update
        assert np.linalg.norm(masters[name].numpy() - end) < 0.1 * np.linalg.norm(end - start[name]), name
    assert results[0]["metrics"] == [pytest.approx(step, rel=0.05, abs=0.02) for step in exact["metrics"]]
