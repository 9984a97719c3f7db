"""With every kind of drafter, vLLM draws from the distribution that plain transformers gives."""

import importlib.util

import numpy as np
import pytest
import torch
from scipy import stats

from planner.geometry.layout import Layout
from rlhf_ray.engines.generation.protocol import GenerationRequest
from rlhf_ray.engines.messages import SamplingParams
from rlhf_ray.engines.vllm.settings import VllmSettings
from rlhf_ray.experiment.drafters import describe_drafter
from rlhf_ray.models.describe import describe_model

from .. import plain, tiny
from . import heads
from .lone_engine import start_and_fill

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="run `make test-vllm`")

PROMPT = list(range(30, 50))
SAMPLES = 32
WARM = SamplingParams(48, temperature=0.6)
TRUNCATED = SamplingParams(48, temperature=1.5, top_k=6, top_p=0.8)


def start_drafting(target, drafter, schedule):
    spec = describe_model(target, head="lm")
    drafting = {"drafter": describe_drafter(drafter, spec), "draft_schedule": schedule}
    return start_and_fill(
        VllmSettings(spec, "float32", Layout(), tiny.TOKENS, 192, SAMPLES, 8192, 1024, True, **drafting)
    )


def run_round(engine, schedule, sampling, samples=SAMPLES):
    ids = list(range(samples))
    engine.begin_round(schedule)
    request = GenerationRequest(np.array(PROMPT), ids, [1000 * (id + 1) for id in ids], sampling)
    return engine.turn([request], steps=1000), engine.end_round()


def draw_warm_and_truncated(target, drafter):
    schedule = ((SAMPLES, 3),)
    engine = start_drafting(target, drafter, schedule)
    return [run_round(engine, schedule, sampling) for sampling in (WARM, TRUNCATED)]


@torch.no_grad()
def distributions(model, tokens, sampling):
    """[tokens, vocabulary]: from which each was to be drawn."""
    logits = model(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1, : tiny.TOKENS]
    ordered, order = (logits / sampling.temperature).sort(descending=True)
    ordered[:, sampling.top_k or tiny.TOKENS :] = -torch.inf
    chances = ordered.softmax(-1)
    if sampling.top_p < 1:
        ordered[chances.cumsum(-1) - chances >= sampling.top_p] = -torch.inf
    return torch.zeros_like(chances).scatter(1, order, ordered.softmax(-1))


def save_drafter(kind, folder):
    if kind == "mtp":
        return heads.save_target_with_mtp(folder), "mtp"
    target = heads.save_target(folder / "target")
    if kind == "small":
        return target, heads.save_small_model(folder / kind)
    if kind == "eagle":
        return target, heads.save_eagle(folder / kind)
    if kind in ("eagle3", "speculators"):
        return target, heads.save_eagle3(folder / kind, target, speculators=kind == "speculators")
    return target, kind


@pytest.mark.parametrize("kind", ["suffix", "small", "eagle", "eagle3", "speculators", "mtp"])
def test_the_distribution_and_the_logprobs_are_the_targets(process, tmp_path, kind):
    target, drafter = save_drafter(kind, tmp_path)
    rounds = process.submit(draw_warm_and_truncated, target, drafter).result()

    model = plain.language_model(target)
    random = np.random.default_rng(0)
    for sampling, (responses, _) in zip((WARM, TRUNCATED), rounds, strict=True):
        assert [len(response.tokens) for response in responses] == [48] * SAMPLES
        quantiles = []
        for response in responses:
            chances = distributions(model, response.tokens.tolist(), sampling).numpy()
            own = chances[range(48), response.tokens]
            np.testing.assert_allclose(response.logprobs, np.log(own), atol=1e-3)
            if sampling.truncates:
                assert response.kept.tolist() == (chances > 0).sum(1).tolist()
            likelier = (chances * (chances > own[:, None])).sum(1)
            quantiles += list(likelier + own * random.random(48))
        # Only tokens that are drawn from these very distributions have uniform quantiles.
        assert stats.kstest(quantiles, "uniform").pvalue > 1e-3
    tally = rounds[0][1]
    # With random weights a drafter is right about one time in ten.
    least = 0.7 if kind in ("small", "eagle", "mtp") else 0.3
    assert tally.tried > 50 and tally.accepted / tally.tried > least


def follow_schedules(target, drafter, schedules):
    engine = start_drafting(target, drafter, schedules[0])
    return [run_round(engine, schedule, SamplingParams(150), samples=4)[1] for schedule in schedules]


def test_a_running_engine_follows_a_new_schedule_up_to_the_length_that_it_started_with(process, tmp_path):
    schedules = [((8, 3),), ((8, 1),), (), ((2, 2),), ((8, 5),)]
    tallies = process.submit(follow_schedules, *save_drafter("small", tmp_path), schedules).result()

    def drafts_at_four_rows(tally):
        totals = tally.totals.get((2, True))
        return round(totals.drafts / totals.rows) if totals else 0

    assert [drafts_at_four_rows(tally) for tally in tallies] == [3, 1, 0, 0, 3]
    assert tallies[2].tried == 0
    # Beside the passes with drafts, a few without them tell what those cost.
    plain_passes, drafted_passes = (tallies[1].totals[2, drafted] for drafted in (False, True))
    assert 1 <= plain_passes.passes <= drafted_passes.passes / 20
    assert plain_passes.seconds > 0 and plain_passes.context_tokens > plain_passes.rows * len(PROMPT)
