from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from planner.geometry.layout import Layout
from rlhf_ray.engines.generation.builtin import BuiltinEngine, Drafting
from rlhf_ray.engines.generation.protocol import GenerationRequest
from rlhf_ray.engines.generation.session import EngineSession
from rlhf_ray.engines.generation.speculation import ROUNDS_PER_PROBE
from rlhf_ray.engines.generation.suffixes import SuffixIndex
from rlhf_ray.engines.messages import SamplingParams
from rlhf_ray.engines.replica import Replica
from rlhf_ray.models.describe import describe_model
from tests import tiny

from . import ranks
from .drafts import drafting_of, run_drafted

LENGTHS, SAMPLES = (5, 11, 1, 40), 3
# So cold that a random model repeats itself, and suffixes are often right.
COLD = SamplingParams(
    40, min_new_tokens=6, temperature=0.15, stop_ids=tuple(range(2, 280, 31)), vocab=tiny.TOKENS
)
WARM = replace(COLD, temperature=1.0, top_k=150, top_p=0.9)


def undrafted(spec, sampling):
    return ranks.joined([ranks.run_generate(ranks.alone(), spec, LENGTHS, SAMPLES, sampling)])


def assert_same(found, expected):
    assert [one.tokens.tolist() for one in found] == [one.tokens.tolist() for one in expected]
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one.logprobs, other.logprobs, atol=1e-3)
        assert (one.truncated, one.finished) == (other.truncated, other.finished)
        np.testing.assert_array_equal(one.kept, other.kept)
        np.testing.assert_array_equal(one.routes, other.routes)


@pytest.mark.parametrize(
    ("family", "layout", "cache"),
    [
        ("gemma2", Layout(), None),
        ("gemma2", Layout(dp=3), 130),
        ("llama", Layout(pp=3), 200),
        ("llama", Layout(tp=2, pp=2), 230),
        ("qwen3_moe", Layout(dp=2, pp=2, ep=2), None),
        ("deepseek_v3", Layout(2, 2), None),
    ],
)
@pytest.mark.parametrize("drafter", ["suffix", "model"])
def test_drafts_change_no_token_under_any_plan(pool, model, family, layout, cache, drafter):
    spec = model(family)
    small = model("qwen2") if drafter == "model" else None
    sampling = replace(WARM if small else COLD, records_routes=bool(spec.shape.experts))
    options = {"kv_cache_tokens": cache, "micro_batch_tokens": 12}
    results = pool.run(run_drafted, layout, spec, LENGTHS, SAMPLES, sampling, 3, small, **options)
    assert_same(ranks.joined([responses for responses, _ in results]), undrafted(spec, sampling))
    accepted = sum(tally.accepted for _, tally in results)
    assert 0 < accepted < sum(tally.tried for _, tally in results)


@pytest.mark.parametrize("cache", [None, 130])
def test_a_model_that_drafts_for_itself_shares_the_noise_and_is_always_right(model, cache):
    """A small cache preempts samples, whose drafter must then fill its cache again."""
    spec = model()
    found, tally = run_drafted(ranks.alone(), spec, LENGTHS, SAMPLES, WARM, 4, spec, kv_cache_tokens=cache)
    assert_same(ranks.joined([found]), undrafted(spec, WARM))
    tokens = sum(len(response.tokens) for response in found.values())
    assert tally.accepted == tally.tried > 0.6 * tokens


def test_a_drafter_with_fewer_rows_and_positions_drafts_while_it_can(model, tmp_path):
    spec = model()
    folder = tiny.save_model(tmp_path, "gpt2", max_position_embeddings=24, vocab_size=265)
    small = describe_model(folder, head="lm")
    found, tally = run_drafted(ranks.alone(), spec, LENGTHS, SAMPLES, WARM, 3, small)
    assert_same(ranks.joined([found]), undrafted(spec, WARM))
    assert tally.tried


def engine_of(spec, sampling, drafting, **options):
    replica = Replica(spec, ranks.alone(), dtype=torch.float32)
    sizes = {"max_samples": 4, "max_tokens": 256, "cache_tokens": 1024}
    return closing(BuiltinEngine(replica, sampling=sampling, drafting=drafting, **sizes, **options))


def test_budgets_and_later_turns_hold_with_drafts(model):
    """A turn's prompt finds blocks in which rejected drafts have left their keys."""
    spec = model()
    sampling = SamplingParams(21, vocab=tiny.TOKENS)
    found = []
    for drafting in (
        None,
        drafting_of(ranks.alone(), 5, model("qwen2")),
        drafting_of(ranks.alone(), 5, spec),
    ):
        with engine_of(spec, sampling, drafting, prefix_cache=True) as engine:
            prompt = np.arange(3, 20)
            for turn in range(4):
                request = GenerationRequest(prompt, [0], [7], sampling, budgets={0: 9 + turn}, sampled=turn)
                (response,) = EngineSession(engine).turn([request], 100)
                assert len(response.tokens) == 9 + turn and not response.finished
                prompt = np.concatenate([prompt, response.tokens, [5, 6]])
            assert engine.scheduler.allocator.reused_tokens > 60
        found.append(prompt.tolist())
    assert found[0] == found[1] == found[2]


def test_drafts_follow_the_number_of_live_samples_and_some_rounds_have_none(model):
    spec = model()
    sampling = SamplingParams(200, vocab=tiny.TOKENS)
    drafting = Drafting(
        ((1, 2), (2, 1)), has_model=True, model=Replica(spec, ranks.alone(), dtype=torch.float32)
    )
    request = GenerationRequest(np.arange(3, 9), range(3), range(3), sampling, budgets={0: 5, 1: 15})
    with engine_of(spec, sampling, drafting) as engine:
        rows = []
        engine.replica.model.register_forward_pre_hook(lambda _, args: rows.append(len(args[0].tokens)))
        EngineSession(engine).turn([request], 1000)
    # The prompt; four tokens of three samples; ten of two, in pairs; and then the last sample, in threes.
    assert rows[:11] == [6, *[3] * 4, *[4] * 5, 3]
    assert rows[5 + ROUNDS_PER_PROBE - 2] == 1
    lone = drafting.tally.totals[0, True]
    assert lone.rows == lone.passes > 50 and lone.seconds > 0


def test_a_recurrent_model_takes_no_drafts(model):
    with pytest.raises(ValueError, match="no recurrent state"):
        engine_of(model("nemotron_h"), WARM, Drafting(((4, 2),)))


def test_the_longest_match_decides_and_then_the_majority():
    responses = [[1, 2, 3, 4, 5], [9, 2, 3, 7], [8, 2, 3, 7], [1, 2]]
    index = SuffixIndex(np.array([50, 51]), responses)
    assert index.guess_tokens(3, 5) == [3, 4, 5]
    responses[3] += [6, 3]
    assert index.guess_tokens(3, 2) == [7]
    responses[3] += [60]
    assert index.guess_tokens(3, 2) == []
    responses[3] += [50]
    assert index.guess_tokens(3, 1) == [51]
