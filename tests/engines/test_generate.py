from dataclasses import replace

import numpy as np
import pytest
import torch

from planner.geometry.layout import Layout
from rlhf_ray.engines.generation import cuda_graphs
from rlhf_ray.engines.generation.builtin import BuiltinEngine, generate
from rlhf_ray.engines.generation.protocol import GenerationRequest
from rlhf_ray.engines.generation.session import EngineSession
from rlhf_ray.engines.messages import SamplingParams, TokenBatch
from rlhf_ray.engines.replica import Replica
from rlhf_ray.engines.sampling import sample_tokens
from rlhf_ray.models.describe import describe_model
from tests import tiny

from . import plain, ranks

LENGTHS, SAMPLES = (5, 11, 1, 40, 16), 4
STOPS = tuple(range(2, 280, 9))  # many, so that responses end at all lengths
SAMPLING = SamplingParams(12, min_new_tokens=2, temperature=0.8, stop_ids=STOPS, vocab=tiny.TOKENS)
TRUNCATED = SamplingParams(12, 2, 0.8, top_k=150, top_p=0.8, stop_ids=STOPS, vocab=tiny.TOKENS)


def tokens_of(responses):
    return [response.tokens.tolist() for response in responses]


def on_one_device(spec, sampling=SAMPLING, **options):
    return ranks.joined([ranks.run_generate(ranks.alone(), spec, LENGTHS, SAMPLES, sampling, **options)])


def as_sequences(responses, sampling):
    prompts = [prompt for prompt in ranks.prompts_and_keys(LENGTHS, SAMPLES)[0] for _ in range(SAMPLES)]
    tokens = [np.append(prompt, one.tokens) for prompt, one in zip(prompts, responses, strict=True)]
    masks = [np.arange(len(whole)) >= len(prompt) for prompt, whole in zip(prompts, tokens, strict=True)]
    kept = None if responses[0].kept is None else [response.kept for response in responses]
    return TokenBatch(tokens, masks, np.arange(len(tokens)) // SAMPLES, sampling, kept)


@pytest.mark.parametrize("sampling", [SAMPLING, TRUNCATED])
def test_tokens_do_not_depend_on_layout_or_cache(pool, model, sampling):
    spec = model("gemma2")
    expected = on_one_device(spec, sampling)
    assert len({len(response.tokens) for response in expected}) > 4
    plans = [
        (Layout(), 1),
        (Layout(dp=3), 70),
        (Layout(pp=3), 120),
        (Layout(tp=2, pp=2), 230),
        (Layout(2, 2), None),
    ]
    for layout, budget in plans:
        options = {"kv_cache_tokens": budget, "micro_batch_tokens": 12}
        found = ranks.joined(
            pool.run(ranks.run_generate, layout, spec, LENGTHS, SAMPLES, sampling, **options)
        )
        assert tokens_of(found) == tokens_of(expected)
        plain.assert_close([one.logprobs for one in found], [torch.tensor(one.logprobs) for one in expected])


@pytest.mark.parametrize("sampling", [SAMPLING, TRUNCATED])
def test_sampler_and_scorer_agree(pool, model, sampling):
    spec = model("gemma2")
    responses = on_one_device(spec, sampling)
    batch, expected = as_sequences(responses, sampling), [torch.tensor(one.logprobs) for one in responses]
    without_kept = TokenBatch(batch.tokens, batch.mask, batch.groups, sampling)
    for layout, scored in [(Layout(), batch), (Layout(tp=4), batch), (Layout(tp=2), without_kept)]:
        plain.assert_close(
            ranks.joined(pool.run(ranks.run_infer, layout, spec, scored, "logprobs")), expected
        )


def test_the_stock_path_draws_the_same_tokens(model):
    assert tokens_of(on_one_device(model("qwen2", stock=True), kv_cache_tokens=120)) == tokens_of(
        on_one_device(model("qwen2"))
    )


def test_limits_and_stops(model):
    responses = on_one_device(model())
    assert {response.truncated for response in responses} == {True, False}
    for response in responses:
        stops = np.flatnonzero(np.isin(response.tokens, STOPS)).tolist()
        assert stops == ([] if response.truncated else [len(response.tokens) - 1])
        assert len(response.tokens) == 12 if response.truncated else len(response.tokens) > 2
        assert response.tokens.max() < tiny.TOKENS


def test_responses_end_at_the_last_position(tmp_path):
    spec = describe_model(tiny.save_model(tmp_path, "gpt2", max_position_embeddings=11), head="lm")
    responses = on_one_device(spec, SamplingParams(8))
    assert [len(response.tokens) for response in responses[::SAMPLES]] == [6, 0, 8, 0, 0]
    assert all(response.truncated for response in responses)


def test_samples_of_one_prompt_differ_across_ranks(pool, model):
    results = pool.run(ranks.run_generate, Layout(dp=2), model(), [6], 8, SamplingParams(6))
    assert [len(result) for result in results] == [4, 4]
    assert len(set(map(tuple, tokens_of(ranks.joined(results))))) == 8


def test_a_prompt_is_prefilled_once_and_ended_samples_drop_out(model):
    mesh = ranks.alone()
    replica, rows = Replica(model(), mesh, dtype=torch.float32), []
    replica.model.register_forward_pre_hook(lambda _, args: rows.append(len(args[0].tokens)))
    prompts, keys = ranks.prompts_and_keys(LENGTHS, SAMPLES)
    placement = ranks.placed(mesh, micro_batch_tokens=11)
    responses = list(generate(replica, prompts, SAMPLES, keys, SAMPLING, placement))
    assert sum(rows) == sum(LENGTHS) + sum(len(response.tokens) - 1 for response in responses)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_preempted_sample_resumes_with_the_same_tokens(model, family):
    replica = Replica(model(family), ranks.alone(), dtype=torch.float32)
    prompts, keys = ranks.prompts_and_keys((20, 3), 3)
    sampling, found = SamplingParams(85, stop_ids=(7,), vocab=tiny.TOKENS), []
    requests = [
        GenerationRequest(prompts[n], range(3 * n, 3 * n + 3), keys[3 * n :][:3], sampling) for n in (0, 1)
    ]
    for cache_tokens in (1000, 240):
        engine = BuiltinEngine(replica, max_samples=6, max_tokens=105, cache_tokens=cache_tokens)
        found.append({one.index: one for one in EngineSession(engine).turn(requests, 10**6)})
        assert (engine.scheduler.preemptions > 0) == (cache_tokens == 240)
    for index, expected in found[0].items():
        assert found[1][index].tokens.tolist() == expected.tokens.tolist()
        np.testing.assert_allclose(found[1][index].logprobs, expected.logprobs, atol=1e-4)


def test_requests_join_a_running_decoder_with_their_own_settings(model):
    spec = model()
    replica = Replica(spec, ranks.alone(), dtype=torch.float32)
    prompts, keys = ranks.prompts_and_keys(LENGTHS, SAMPLES)
    decoder, drawn = BuiltinEngine(replica, max_samples=3, max_tokens=60, cache_tokens=200), {}
    settings = [SAMPLING, SamplingParams(9, temperature=0), TRUNCATED, SAMPLING, SamplingParams(30)]
    for number, sampling in enumerate(settings):
        decoder.add(GenerationRequest(prompts[number], [number], [keys[number * SAMPLES]], sampling))
        for token in decoder.step() + decoder.step():
            drawn.setdefault(token.id, []).append(token.token)
    decoder.cancel(4)
    while decoder.busy:
        for token in decoder.step():
            drawn.setdefault(token.id, []).append(token.token)
    for number, sampling in enumerate(settings[:4]):
        assert drawn[number] == tokens_of(on_one_device(spec, sampling))[number * SAMPLES]
    assert len(drawn.get(4, [])) <= 3


def draws(logits, sampling, count, step=0):
    rows = torch.tensor(logits, dtype=torch.float32).repeat(count, 1)
    return sample_tokens(rows, sampling, torch.arange(count), torch.full((count,), step)).numpy()


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (SamplingParams(temperature=0.5), {0: -0.143, 1: -2.143, 2: -4.143}),
        (SamplingParams(temperature=0.5, top_k=2), {0: -0.127, 1: -2.127}),
        (SamplingParams(temperature=0.5, top_p=0.9), {0: -0.127, 1: -2.127}),
        (SamplingParams(min_new_tokens=1, stop_ids=(0,)), {1: -0.313, 2: -1.313}),
        (SamplingParams(top_k=3, vocab=2), {0: -0.313, 1: -1.313}),
        (SamplingParams(temperature=0), {0: -0.408}),
    ],
)
def test_worked_distributions(sampling, expected):
    found = {int(token): logprob for token, logprob, _ in draws([2, 1, 0], sampling, 1000)}
    assert found == pytest.approx(expected, abs=1e-3)


def test_rows_that_are_ranked_in_blocks_keep_their_own_nucleus(monkeypatch):
    monkeypatch.setattr("rlhf_ray.engines.sampling.RANKED_LOGITS", 6)  # two rows
    logits = torch.tensor([[0.9, 0.06, 0.04], [0.3, 0.1, 0.6], [0.3, 0.36, 0.34]]).log()
    keys = torch.arange(3)
    assert sample_tokens(logits, SamplingParams(top_p=0.8), keys, keys)[:, 2].tolist() == [1, 2, 3]


def test_draws_follow_the_distribution_and_are_independent():
    logits, count = np.random.default_rng(0).normal(size=600) * 0.7, 20000  # three blocks, the last one short
    first, second = (draws(logits, SamplingParams(), count, step)[:, 0].astype(int) for step in (0, 1))
    expected = np.exp(logits) / np.exp(logits).sum() * count
    chi_square = ((np.bincount(first, minlength=600) - expected) ** 2 / expected).sum()
    assert abs(chi_square - 599) < 4 * np.sqrt(2 * 599)
    for other in (second, np.roll(first, 1), np.roll(second, 1)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 4 / np.sqrt(count)


def test_broken_weights_are_an_error(model):
    mesh = ranks.alone()
    replica, (prompts, keys) = Replica(model(), mesh, dtype=torch.float32), ranks.prompts_and_keys([3], 1)
    replica.weights()["norm"].fill_(torch.nan)
    with pytest.raises(FloatingPointError):
        list(generate(replica, prompts, 1, keys, SamplingParams(2), ranks.placed(mesh)))


def with_static_steps(mesh, spec, sampling=SAMPLING):
    """Everything of CUDA graphs but the capture: fixed inputs, padded batches, whole tables, dense experts."""
    recorded = []
    cuda_graphs.RECORDERS["cpu"] = lambda device: lambda step: recorded.append(step()) or step
    try:
        found = ranks.run_generate(mesh, spec, LENGTHS, SAMPLES, sampling, kv_cache_tokens=23 * 11)
    finally:
        del cuda_graphs.RECORDERS["cpu"]
    assert recorded
    return found


@pytest.mark.parametrize("family", ["mistral", "mixtral", "qwen3_next", "deepseek_v3", "gpt_oss"])
def test_static_steps_draw_the_same_tokens(pool, model, family):
    found = ranks.joined(pool.run(with_static_steps, Layout(tp=2, pp=2), model(family)))
    assert tokens_of(found) == tokens_of(on_one_device(model(family)))


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
def test_static_steps_record_the_same_routes(pool, model, family):
    sampling = replace(SAMPLING, records_routes=True)
    found = ranks.joined(pool.run(with_static_steps, Layout(tp=2, pp=2), model(family), sampling))
    expected = on_one_device(model(family), sampling)
    assert tokens_of(found) == tokens_of(on_one_device(model(family)))
    assert [one.routes.tolist() for one in found] == [one.routes.tolist() for one in expected]


def test_graphs_outlive_new_weights_and_a_new_cache(model, monkeypatch):
    recorded = []
    monkeypatch.setitem(
        cuda_graphs.RECORDERS, "cpu", lambda device: lambda step: recorded.append(step) or step
    )
    replica, sampling = Replica(model(), ranks.alone(), dtype=torch.float32), SamplingParams(5)

    def run(replica, length):
        prompts, keys = ranks.prompts_and_keys([length], 3)
        return tokens_of(generate(replica, prompts, 3, keys, sampling, ranks.ONE))

    run(replica, 12)
    assert replica.graphs.cache.data.numel() == 0
    for tensor in replica.weights().values():
        tensor.mul_(2)
    found = run(replica, 25)
    assert len(recorded) == 1
    replica.graphs = None
    assert run(replica, 25) == found


def test_graphs_are_recorded_again_when_weights_move(model):
    replica = Replica(model(), ranks.alone(), dtype=torch.float32)
    first = cuda_graphs.graphs_for(replica, 20)
    norm = replica.weights()["norm"]
    norm.set_(norm.clone())
    assert cuda_graphs.graphs_for(replica, 20) is not first
