"""Seeded random batches under random plans, for the corners: idle lanes, empty ranks, nothing to train."""

import random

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
]


@pytest.mark.parametrize("seed", range(10))
def test_a_plan_changes_nothing(pool, model, seed):
    pick = random.Random(seed)
    spec, layout = model(**MODELS[seed % len(MODELS)]), LAYOUTS[seed % len(LAYOUTS)]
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
    found = ranks.joined(pool.run(ranks.run_generate, layout, *call, **cache))
    alone = ranks.joined([ranks.run_generate(ranks.alone(), *call)])
    assert [one.tokens.tolist() for one in found] == [one.tokens.tolist() for one in alone]
