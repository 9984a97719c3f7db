"""Images on vLLM, which is given their features, against plain transformers."""

import importlib.util
import sys

import numpy as np
import pytest
import torch

import rlhf_ray as rr
from planner.geometry.layout import Layout
from rlhf_ray.engines.generation.protocol import GenerationRequest
from rlhf_ray.engines.infer import infer
from rlhf_ray.engines.messages import SamplingParams, TokenBatch
from rlhf_ray.engines.vllm.settings import VllmSettings
from rlhf_ray.models.describe import describe_model
from rlhf_ray.models.spec import LoraSpec
from rlhf_ray.models.vision.encoding import encode_frozen

from .. import harness
from ..engines import ranks
from ..engines.test_images import BANNED, CONVERSATIONS, examples_for
from ..images import rules, seeing
from ..images.test_training import ROWS, TEXT_ROWS
from .lone_engine import start_and_fill
from .test_families import start_with_adapter, with_random_adapter

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="run `make test-vllm`")

EVEN = {"hidden_size": 128, "intermediate_size": 96}


def import_without_torchvision():
    """vLLM's Qwen models import an image processor that they do not use here."""
    pillow = importlib.import_module("transformers.models.qwen2_vl.image_processing_pil_qwen2_vl")
    sys.modules["transformers.models.qwen2_vl.image_processing_qwen2_vl"] = pillow


def respond(path):
    import_without_torchvision()
    spec = describe_model(path, head="lm")
    settings = VllmSettings(
        spec,
        "float32",
        Layout(),
        seeing.VOCAB,
        160,
        4,
        1024,
        256,
        trained=True,
        placeholder_ids=BANNED,
        sees_images=True,
    )
    return responses_of(start_and_fill(settings), spec)


def respond_with_adapter(spec, folder):
    import_without_torchvision()
    engine = start_with_adapter(
        spec, "float32", folder, seeing.VOCAB, placeholder_ids=BANNED, sees_images=True
    )
    return responses_of(engine, spec)


def responses_of(engine, spec):
    sampling = SamplingParams(8, temperature=0.7, placeholder_ids=BANNED)
    requests = []
    for id, (prompt, images) in enumerate(zip(*examples_for(spec), strict=True)):
        images = encode_frozen(spec, torch.float32, torch.device("cpu"), images)
        requests.append(GenerationRequest(prompt, [id], [id + 1], sampling, images=images))
    responses = engine.turn(requests)
    while engine.busy:
        responses += engine.turn([])
    return responses


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "idefics3"])
def test_its_logprobs_are_those_of_transformers(process, tmp_path, family):
    """The CPU build has no kernel for Gemma's attention within an image, and none for delta-net layers."""
    path = seeing.save_model(tmp_path, family, **EVEN, moe_intermediate_size=32)
    responses = process.submit(respond, path).result()
    assert len(responses) == len(CONVERSATIONS)
    model = seeing.load(path)
    for response in responses:
        inputs = seeing.model_inputs(seeing.processor(family), CONVERSATIONS[response.index])
        with torch.no_grad():
            expected = seeing.logprobs(model, inputs, response.tokens, BANNED, temperature=0.7)
        assert response.logprobs == pytest.approx(expected.numpy(), abs=2e-4)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_it_applies_every_adapter(process, tmp_path, family):
    path = seeing.save_model(tmp_path / "base", family, **EVEN)
    spec = describe_model(path, head="lm", lora=LoraSpec(3, 6))
    replica = with_random_adapter(spec, tmp_path / "adapter")

    responses = process.submit(respond_with_adapter, spec, tmp_path / "adapter").result()

    prompts, images = examples_for(spec)
    sampling = SamplingParams(temperature=0.7, placeholder_ids=BANNED)
    assert len(responses) == len(prompts)
    for response in responses:
        tokens = np.append(prompts[response.index], response.tokens).astype(np.int32)
        mask = np.arange(len(tokens)) >= len(prompts[response.index])
        batch = TokenBatch([tokens], [mask], np.zeros(1), sampling, images=images[response.index])
        assert response.logprobs == pytest.approx(infer(replica, batch, "logprobs", ranks.ONE)[0], abs=1e-3)


@pytest.mark.parametrize("model", [{"train_vision": True}, {"lora": {"rank": 8}}])
def test_it_follows_each_update_with_the_same_images_in_rows_and_observations(pool, tmp_path, model):
    """Stale features, or a stale cache of them, would open a gap to the trainer's log-probs."""
    actor = {
        "path": seeing.save_model(tmp_path, "idefics3", **EVEN),
        **harness.OPTIMIZER,
        "lr": 0.03,
        **model,
    }
    episodes = {"environment": rules.Viewer, "max_turns": 2, "max_turn_tokens": 4}
    generation = harness.GENERATION | episodes | {"samples_per_prompt": 3, "engine": "vllm"}
    graph = rr.algorithms.grpo(actor, [rules.by_brightness], generation)
    experiment = rr.Experiment(graph, ROWS[:3], batch_size=3)
    pins = harness.one_device(experiment) | {"actor_train": {"devices": "0-1", "dp": 2, "zero": 3}}
    with harness.start(experiment, pool, pins) as run:
        steps = list(run.steps(3))
    assert all(step.metrics["grad_norm"] > 0 for step in steps)
    assert max(step.metrics["logprob_gap"] for step in steps) < 1e-4


@pytest.mark.parametrize("evaluation_only", [False, True])
def test_it_evaluates_images_as_the_builtin_engine_does(pool, tmp_path, evaluation_only):
    """The training rows have none, or else no update brings the tower of a model with `train_vision`."""
    actor = {"path": seeing.save_model(tmp_path, "idefics3", **EVEN), "train_vision": evaluation_only}
    rewards = {}
    for engine in ("builtin", "vllm"):
        generation = {"temperature": 0, "max_new_tokens": 6, "samples_per_prompt": 2, "engine": engine}
        if evaluation_only:
            graph = rr.algorithms.generate(actor, generation, [rules.by_length])
        else:
            graph = rr.algorithms.grpo(actor, [rules.by_length], generation)
        rows = {"train": ROWS if evaluation_only else TEXT_ROWS, "eval": ROWS}
        with harness.start(rr.Experiment(graph, rows, batch_size=3), pool) as run:
            rewards[engine] = run.evaluate()["eval_reward"]
    assert rewards["vllm"] == rewards["builtin"]
