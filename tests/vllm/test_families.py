"""Each family's weights, sent to an engine that starts with random ones, against plain transformers."""

import gc
import importlib.util
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.connection import Listener

import numpy as np
import pytest
import torch

from planner.engines import vllm
from planner.geometry import shards
from planner.geometry.layout import Layout
from rlhf_ray.engines.generation.protocol import GenerationRequest
from rlhf_ray.engines.messages import SamplingParams
from rlhf_ray.engines.vllm.engine import VllmEngine, VllmSettings
from rlhf_ray.engines.vllm.weights import send_weights
from rlhf_ray.models.describe import describe_model
from rlhf_ray.models.loading import load_pieces

from .. import plain, tiny
from .conftest import EVEN

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="run `make test-vllm`")

PROMPT = list(range(30, 70))
MULTI_HEAD = {"hidden_size": 64, "num_attention_heads": 2}
SHAPES = {
    "gpt2": MULTI_HEAD | {"n_inner": 96},
    "gpt_neox": MULTI_HEAD | {"intermediate_size": 96},
    "qwen2": EVEN | {"hidden_size": 128},  # vLLM takes its heads' size from this
    "qwen3_moe": EVEN | {"moe_intermediate_size": 32},
}


@pytest.fixture(scope="module")
def process():
    """One process for all, since importing vLLM is most of the cost."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        yield executor


def repack_experts(model):
    """The CPU build leaves this out after an update, so jobs refuse it. Here it checks the experts' names."""
    for module in model.modules():
        if hasattr(module, "w13_weight"):
            module.quant_method.moe_kernel.fused_experts.process_weights_after_loading(module)


def respond(path, stock):
    gc.collect()  # the engine before this one gives up its process groups, which a model with experts cannot use
    spec, engine = describe_model(path, head="lm", stock=stock), VllmEngine()
    settings = VllmSettings(
        spec, "float32", 1, tiny.TOKENS, 64, 4, 256, 16, trained=True
    )  # a budget below the prompt
    whole = shards.rank_pieces(spec.shape, Layout(), 0)

    def gather(into):
        load_pieces(spec, [piece for piece in whole if piece.tensor in into], into)

    with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/weights") as listener:
        engine.start(settings, [listener.address], [], 1)
        connection = listener.accept()
    with ThreadPoolExecutor(1) as threads:
        options = {"dtype": torch.float32, "device": torch.device("cpu"), "timeout_seconds": 60}
        threads.submit(send_weights, connection, spec, vllm.weight_buckets(spec.shape, 4), gather, **options)
        engine.update()
    engine._llm.apply_model(repack_experts)
    requests = [GenerationRequest(np.array(PROMPT), [0, 1], [10, 20], SamplingParams(12, temperature=0.7))]
    return engine.turn(requests)


@pytest.mark.parametrize("family, stock", [*((family, False) for family in tiny.FAMILIES), ("qwen2", True)])
def test_logprobs(process, tmp_path, family, stock):
    path = tiny.save_model(tmp_path, family, **SHAPES.get(family, EVEN))
    responses = process.submit(respond, path, stock).result()
    reference = plain.language_model(path)
    reference.set_attn_implementation("eager")  # the only one with Gemma 2's softcap
    assert [len(response.tokens) for response in responses] == [12, 12]
    for response in responses:
        wanted = plain.logprobs(reference, PROMPT, response.tokens.tolist(), 0.7)
        np.testing.assert_allclose(response.logprobs, wanted.detach(), atol=1e-3)


def test_yarn_gives_more_positions_than_the_config_states(process, tmp_path):
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
    path = tiny.save_model(tmp_path, "qwen3", **EVEN, max_position_embeddings=32, rope_parameters=yarn)
    for response in process.submit(respond, path, False).result():
        wanted = plain.logprobs(plain.language_model(path), PROMPT, response.tokens.tolist(), 0.7)
        np.testing.assert_allclose(response.logprobs, wanted.detach(), atol=1e-3)
