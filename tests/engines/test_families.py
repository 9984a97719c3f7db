"""Every family, in every kind of call and along every axis, against plain transformers in one process."""

import numpy as np
import pytest
import torch

from planner.geometry.layout import Layout
from rlhf_ray.engines.generation.builtin import generate
from rlhf_ray.engines.messages import SamplingParams
from rlhf_ray.engines.microbatch import MicroBatches
from rlhf_ray.engines.replica import Replica
from rlhf_ray.models.ops import matmul
from tests import tiny

from . import plain, ranks
from .pool import Pool

pytestmark = pytest.mark.slow

LAYOUTS = [Layout(), Layout(tp=2, pp=2), Layout(dp=2, tp=2), Layout(tp=4), Layout(dp=2, pp=2)]


def layouts_for(spec):
    """With every axis that applies."""
    spread = [Layout(dp=4, ep=4), Layout(2, 2, ep=2), Layout(2, 1, 2, ep=2)] if spec.shape.experts else []
    return LAYOUTS + spread + [Layout(cp=4), Layout(tp=2, cp=2, ep=4 if spread else 1)]


def run_kept(pool, run, layout, *args, **options):
    return pool.run(ranks.run_on_kept_replica, layout, run, *args, **options)


def check_gradients(pool, spec, reference, layouts, batch=None, budget=24):
    if batch is None:
        batch = ranks.sequences()
        batch.tokens[3][4] = tiny.EOS_ID  # also the pad token, whose embedding most families do not train
    loss = plain.weighted_loss(reference, batch)
    loss.backward()
    expected = plain.stored(reference, gradients=True)
    norm = torch.cat([gradient.flatten() for gradient in expected.values()]).norm().item()
    for layout in layouts:
        results = run_kept(pool, ranks.run_train, layout, spec, batch, micro_batch_tokens=budget)
        moments = ranks.whole(spec, layout, [result["exp_avg"] for result in results])
        torch.testing.assert_close(plain.as_stored(spec, moments, factor=2), expected, atol=1e-5, rtol=1e-3)
        metrics = results[0]["metrics"][0]
        assert all(result["metrics"][0] == metrics for result in results)
        assert (metrics["loss"], metrics["grad_norm"]) == pytest.approx((loss.item(), norm), rel=1e-4)


@torch.no_grad()
def check_outputs(pool, spec, reference, layouts):
    batch, lengths = ranks.sequences(), (5, 11, 1)
    expected = plain.logprobs(reference, batch)
    greedy = [plain.greedy(reference, prompt, 7) for prompt in ranks.prompts_and_keys(lengths, 1)[0]]
    for layout in layouts:
        found = run_kept(pool, ranks.run_infer, layout, spec, batch, "logprobs", micro_batch_tokens=32)
        plain.assert_close(ranks.joined(found), expected)
        if layout.cp > 1:
            continue
        sampling = SamplingParams(7, temperature=0)
        responses = run_kept(pool, ranks.run_generate, layout, spec, lengths, 1, sampling)
        assert [response.tokens.tolist() for response in ranks.joined(responses)] == greedy


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logprobs_and_greedy_tokens(pool, model, family):
    check_outputs(pool, model(family), plain.load(model(family).path), layouts_for(model(family)))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_gradients(pool, model, family):
    check_gradients(pool, model(family), plain.load(model(family).path), layouts_for(model(family)))


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "qwen3_moe", "qwen3_5", "deepseek_v3", "nemotron_h"])
def test_a_system_prompt_runs_once_for_all_groups(pool, model, family):
    spec, reference = model(family), plain.load(model(family).path)
    batch = ranks.sequences([(9, (3, 5)), (6, (4,)), (12, (2, 2, 7)), (8, (6,))], stem=6)
    replica = Replica(spec, ranks.alone(), dtype=torch.float32)
    # The stem, the rest of each prompt, and each response but for its last token.
    assert len(MicroBatches(replica, batch, ranks.ONE)[0].pack.tokens) == 6 + (3 + 0 + 6 + 2) + (29 - 7)
    check_gradients(pool, spec, reference, LAYOUTS[:3], batch, budget=100)

    prompts, keys = [batch.tokens[n][:length] for n, length in enumerate((9, 9, 6, 12))], range(8)
    responses = generate(replica, prompts, 2, np.array(keys), SamplingParams(5, temperature=0), ranks.ONE)
    found = [response.tokens.tolist() for response in sorted(responses, key=lambda one: one.index)]
    assert found == [plain.greedy(reference, prompts[key // 2], 5) for key in keys]


@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h"])
def test_a_recurrent_state_crosses_chunks_and_survives_a_full_cache(pool, model, family):
    spec, reference = model(family), plain.load(model(family).path)
    batch = ranks.sequences([(70, (65, 3)), (2, (62,)), (5, (60,))])
    check_gradients(pool, spec, reference, [Layout(), Layout(cp=3)], batch, budget=500)
    lengths, sampling = (14, 15, 3), SamplingParams(20, temperature=0, stop_ids=(1,))
    found = ranks.joined(
        pool.run(ranks.run_generate, Layout(pp=2), spec, lengths, 2, sampling, kv_cache_tokens=64)
    )
    with torch.no_grad():
        for prompt, response in zip(ranks.prompts_and_keys(lengths, 1)[0], found[1::2], strict=True):
            assert response.tokens.tolist() == plain.greedy(reference, prompt, len(response.tokens))


def with_tuned_products(mesh, function, *args):
    """Rank 0 alone takes plain products, as where an uneven split leaves it smaller weights."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matmul, "SMALL_WEIGHT", 1 if mesh.rank else 1 << 62)
        patch.setattr(matmul, "onednn_rows", lambda: 2 * mesh.rank)
        return function(mesh, *args)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("family", ["gpt_neox", "gemma2"])
@pytest.mark.parametrize("layout", [Layout(tp=2), Layout(pp=3)])
@torch.no_grad()
def test_products_may_lie_transposed(pool, model, family, layout):
    spec, reference, batch = model(family), plain.load(model(family).path), ranks.sequences()
    found = pool.run(with_tuned_products, layout, ranks.run_infer, spec, batch, "logprobs")
    plain.assert_close(ranks.joined(found), plain.logprobs(reference, batch))
    call = spec, (5, 11, 1), 1, SamplingParams(7, temperature=0)
    responses = ranks.joined(pool.run(with_tuned_products, layout, ranks.run_generate, *call))
    greedy = [plain.greedy(reference, prompt, 7) for prompt in ranks.prompts_and_keys(call[1], 1)[0]]
    assert [response.tokens.tolist() for response in responses] == greedy


def test_all_three_axes_at_once(model):
    eight, layouts = Pool(8), [Layout(2, 2, 2)]
    try:
        for spec in (model("qwen2"), model("qwen3_moe")):
            check_outputs(eight, spec, plain.load(spec.path), layouts)
            check_gradients(eight, spec, plain.load(spec.path), layouts)
    finally:
        eight.close()


def test_a_middle_stage(pool, model):
    check_outputs(pool, model("gpt2"), plain.load(model("gpt2").path), [Layout(pp=3)])
    check_gradients(pool, model("gpt2"), plain.load(model("gpt2").path), [Layout(pp=3)])


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_gradients_of_a_scalar_head(pool, model, family):
    spec = model(family, labels=1, head="value")
    check_gradients(pool, spec, plain.load(spec.path, classifier=True), [*LAYOUTS[:3], Layout(tp=2, cp=2)])


@torch.no_grad()
def test_values_and_scores(pool, model):
    spec, batch = model("gemma2", labels=3), ranks.sequences()
    reference = plain.load(spec.path, classifier=True)
    scores = [reference(plain.ids(tokens)).logits[0] for tokens in batch.tokens]
    values = [plain.values(reference, *pair) for pair in zip(batch.tokens, batch.mask, strict=True)]
    for layout in [*LAYOUTS[:3], Layout(pp=2, cp=2)]:
        plain.assert_close(ranks.joined(pool.run(ranks.run_infer, layout, spec, batch, "scores")), scores)
        plain.assert_close(ranks.joined(pool.run(ranks.run_infer, layout, spec, batch, "values")), values)


def test_a_hybrid_on_the_stock_path(pool, model):
    spec, layouts = model("hybrid"), [Layout(dp=2)]
    assert "stock forward pass" in spec.notice
    check_outputs(pool, spec, plain.load(spec.path), layouts)
    check_gradients(pool, spec, plain.load(spec.path), layouts)
