"""Seeded random batches under random plans, for the corners: idle lanes, empty ranks, nothing to train."""

import random
from dataclasses import replace

import pytest
import torch

from planner.geometry.layout import Layout
from rlhf_ray.engines.messages import SamplingParams
from rlhf_ray.models.spec import LoraSpec

from . import ranks

LAYOUTS = [Layout(pp=3), Layout(tp=3), Layout(2, 2), Layout(2, 1, 2), Layout(1, 2, 2), Layout(dp=4)]
MODELS = [
    {"family": "gpt2", "lora": LoraSpec(2)},
    {"family": "mixtral", "balance_coef": 0.3},
    {"family": "qwen2"},
    {"family": "gpt_neox", "lora": LoraSpec(1)},
    {"family": "qwen3_moe", "lora": LoraSpec(2), "balance_coef": 0.3},
    {"family": "qwen3_next", "balance_coef": 0.3},
    {"family": "deepseek_v3", "balance_coef": 0.3, "router_z_coef": 0.1},
    {"family": "gpt_oss"},
    {"family": "nemotron_h", "balance_coef": 0.3},
    {"family": "glm4_moe_lite", "lora": LoraSpec(2)},
    {"family": "qwen3_5_moe", "lora": LoraSpec(2)},
]


@pytest.mark.parametrize("seed", range(44))
def test_a_plan_changes_nothing(pool, model, seed):
    pick = random.Random(seed)
    spec, layout = model(**MODELS[seed % len(MODELS)]), LAYOUTS[seed % len(LAYOUTS)]
    cp = pick.choice([cp for cp in range(1, 5) if layout.dp % cp == 0])
    ep = pick.choice([ep for ep in range(1, 1 + (spec.shape.experts or 1)) if layout.stage_size % ep == 0])
    layout = replace(layout, dp=layout.dp // cp, cp=cp, ep=ep)
    groups = [
        (pick.randint(1, 9), pick.choices([0, 1, 7], k=pick.randint(1, 3))) for _ in range(pick.randint(1, 3))
    ]
    options = {name: pick.random() < 0.5 for name in ("recompute", "sequence_parallel", "offload")}
    options |= {"zero": pick.choice([0, 1, 3]), "micro_batch_tokens": pick.choice([1, 12, 99])}
    batch = ranks.sequences(groups, stem=seed)
    results = pool.run(ranks.run_train, layout, spec, batch, steps=2, **options)
    expected = ranks.run_train(ranks.alone(), spec, batch, steps=2)
    moments = [result["exp_avg"] for result in results]
    torch.testing.assert_close(
        ranks.whole(spec, layout, moments, sharded=options["zero"] > 0, trained_only=True),
        ranks.whole(spec, Layout(), [expected["exp_avg"]], trained_only=True),
        atol=1e-4,
        rtol=1e-3,
    )

    sampling = SamplingParams(pick.choice([1, 6]), stop_ids=tuple(range(2, 280, 4)))
    call = (spec, [length for length, _ in groups], pick.randint(1, 5), sampling)
    cache = {
        "kv_cache_tokens": pick.choice([1, 30, 70, None]),
        "micro_batch_tokens": options["micro_batch_tokens"],
    }
    found = ranks.joined(
        pool.run(ranks.run_generate, replace(layout, dp=layout.copies, cp=1), *call, **cache)
    )
    alone = ranks.joined([ranks.run_generate(ranks.alone(), *call)])
    assert [one.tokens.tolist() for one in found] == [one.tokens.tolist() for one in alone]


@pytest.mark.parametrize("zero", [0, 1, 3])
@pytest.mark.parametrize("layout", [Layout(dp=4, ep=4), Layout(dp=4, ep=2), Layout(tp=2, cp=2, ep=2)])
def test_ranks_without_a_token_finish(pool, model, layout, zero):
    spec, batch = model("deepseek_v3", balance_coef=0.3), ranks.sequences([(1, (1,))])
    results = pool.run(ranks.run_train, layout, spec, batch, zero=zero, recompute=True)
    expected = ranks.run_train(ranks.alone(), spec, batch)
    assert results[0]["metrics"][0] == pytest.approx(expected["metrics"][0], rel=1e-4)
    torch.testing.assert_close(
        ranks.joined([each["after"] for each in results]), [expected["after"][0]], atol=1e-3, rtol=0
    )
