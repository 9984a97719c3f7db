"""Each family's weights, sent to an engine that starts with random ones, against plain transformers."""

import importlib.util
from unittest.mock import patch

import numpy as np
import pytest
import torch

from planner.geometry.layout import Layout
from rlhf_ray.engines.generation.protocol import GenerationRequest
from rlhf_ray.engines.infer import infer
from rlhf_ray.engines.messages import SamplingParams, TokenBatch
from rlhf_ray.engines.replica import Replica
from rlhf_ray.engines.vllm.engine import VllmEngine
from rlhf_ray.engines.vllm.process import RankPlace
from rlhf_ray.engines.vllm.settings import VllmSettings
from rlhf_ray.experiment.engine_choice import takes_adapters
from rlhf_ray.models.describe import describe_model
from rlhf_ray.models.exporting.export import write_adapter
from rlhf_ray.models.spec import LoraSpec

from .. import plain, tiny
from ..engines import ranks, small_updates
from ..engines.plain import load
from .conftest import EVEN
from .lone_engine import forget_last_engine, start_and_fill

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="run `make test-vllm`")

PROMPT = list(range(30, 70))
MULTI_HEAD = {"hidden_size": 64, "num_attention_heads": 2}
DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
SHAPES = {
    "gpt2": MULTI_HEAD | {"n_inner": 96},
    "gpt_neox": MULTI_HEAD | {"intermediate_size": 96},
    "qwen2": EVEN | {"hidden_size": 128},  # vLLM takes its heads' size from this
    "qwen3_moe": EVEN | {"moe_intermediate_size": 32},
    "glm4_moe": EVEN | {"moe_intermediate_size": 32},
    "granite": EVEN | {"hidden_size": 128},
    **dict.fromkeys(("olmo2", "olmo3"), EVEN | {"hidden_size": 128}),
    "phi3": EVEN | {"hidden_size": 128},
    "qwen3_next": EVEN | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32} | DELTA,
    "gpt_oss": EVEN | {"swiglu_limit": 7.0},  # vLLM knows no other
    "nemotron_h": EVEN
    | {
        "hybrid_override_pattern": "M-*M",
        "num_hidden_layers": 4,
        "n_groups": 2,
        "mamba_num_heads": 4,
        "mamba_head_dim": 32,
        "ssm_state_size": 32,
    },
}


def respond(path, stock, dtype="float32"):
    spec = describe_model(path, head="lm", stock=stock)
    # Its budget is below the prompt.
    engine = start_and_fill(VllmSettings(spec, dtype, Layout(), tiny.TOKENS, 64, 4, 256, 16, trained=True))
    requests = [GenerationRequest(np.array(PROMPT), [0, 1], [10, 20], SamplingParams(12, temperature=0.7))]
    return engine.turn(requests)


# The CPU build has no kernel for latent attention of this size, and imports Qwen3.5 only beside torchvision.
LEFT_OUT = ("deepseek_v3", "glm4_moe_lite", "qwen3_5", "qwen3_5_moe")


@pytest.mark.parametrize(
    "family, stock",
    [*((family, False) for family in tiny.FAMILIES if family not in LEFT_OUT), ("qwen2", True)],
)
def test_logprobs(process, tmp_path, family, stock):
    path = tiny.save_model(tmp_path, family, **SHAPES.get(family, EVEN))
    coarse = family == "qwen3_next"  # its delta-net kernel takes only bfloat16
    responses = process.submit(respond, path, stock, "bfloat16" if coarse else "float32").result()
    reference = load(path)
    assert [len(response.tokens) for response in responses] == [12, 12]
    for response in responses:
        wanted = plain.logprobs(reference, PROMPT, response.tokens.tolist(), 0.7)
        np.testing.assert_allclose(response.logprobs, wanted.detach(), atol=0.2 if coarse else 1e-3)


def test_yarn_gives_more_positions_than_the_config_states(process, tmp_path):
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
    path = tiny.save_model(tmp_path, "qwen3", **EVEN, max_position_embeddings=32, rope_parameters=yarn)
    for response in process.submit(respond, path, False).result():
        wanted = plain.logprobs(plain.language_model(path), PROMPT, response.tokens.tolist(), 0.7)
        np.testing.assert_allclose(response.logprobs, wanted.detach(), atol=1e-3)


def start_with_adapter(spec, dtype, folder, vocab=tiny.TOKENS, **options):
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as experts

    def as_without_lora(moe_config, select=experts.select_unquantized_moe_backend, **options):
        """Beside any adapter it wants Triton's kernel for experts, which the CPU build lacks."""
        moe_config.is_lora_enabled = False
        return select(moe_config, **options)

    forget_last_engine()
    engine = VllmEngine()
    with patch.object(experts, "select_unquantized_moe_backend", as_without_lora):
        engine.start(
            VllmSettings(spec, dtype, Layout(), vocab, 160, 8, 1024, 96, trained=True, **options), RankPlace()
        )
    engine.update_adapter(str(folder))
    return engine


def with_random_adapter(spec, folder):
    """Gives the replica, and writes its adapter."""
    replica = Replica(spec, ranks.alone(), dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in replica.weights().items():
        if name.endswith("lora_b"):
            tensor.normal_(std=0.1, generator=generator)
    write_adapter(spec, replica.weights(), folder)
    return replica


def respond_with_adapter(spec, folder):
    request = GenerationRequest(np.array(PROMPT), [0], [10], SamplingParams(12))
    return start_with_adapter(spec, "float32", folder).turn([request])


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_that_may_take_adapters_applies_all_of_them(process, tmp_path, family):
    sizes = {} if family in LEFT_OUT else SHAPES.get(family, EVEN)
    spec = describe_model(tiny.save_model(tmp_path / "base", family, **sizes), head="lm", lora=LoraSpec(3, 6))
    if not takes_adapters(spec):
        pytest.skip("such a job runs on the built-in engine")
    replica = with_random_adapter(spec, tmp_path / "adapter")

    (response,) = process.submit(respond_with_adapter, spec, tmp_path / "adapter").result()

    tokens = np.append(PROMPT, response.tokens).astype(np.int32)
    batch = TokenBatch(
        [tokens], [np.arange(len(tokens)) >= len(PROMPT)], np.zeros(1), SamplingParams(vocab=tiny.TOKENS)
    )
    np.testing.assert_allclose(response.logprobs, infer(replica, batch, "logprobs", ranks.ONE)[0], atol=1e-3)
    assert (
        np.abs(response.logprobs - infer(replica, batch, "logprobs", ranks.ONE, base_only=True)[0]).max()
        > 0.05
    )


def rise_of_mean_logprob(spec, folder):
    from vllm import SamplingParams

    engine = start_with_adapter(spec, "bfloat16", folder)
    batch = small_updates.BATCH

    def mean_logprob(adapter):
        prompts = [{"prompt_token_ids": tokens.tolist()} for tokens in batch.tokens]
        scoring = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
        outputs = engine._llm.generate(prompts, scoring, lora_request=adapter, use_tqdm=False)
        return np.mean(
            [
                output.prompt_logprobs[at][tokens[at]].logprob
                for output, tokens, mask in zip(outputs, batch.tokens, batch.mask, strict=True)
                for at in np.flatnonzero(mask)
            ]
        )

    return mean_logprob(engine._adapter) - mean_logprob(None)


def test_ten_small_updates_of_lora_in_bfloat16_arrive_whole(process, tmp_path):
    replica, risen = small_updates.train_ten_small_updates(tmp_path / "base")
    write_adapter(replica.spec, replica.weights(), tmp_path / "adapter")
    found = process.submit(rise_of_mean_logprob, replica.spec, tmp_path / "adapter").result()
    assert found == pytest.approx(risen, rel=0.1)
