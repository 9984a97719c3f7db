"""The CUDA path on one GPU, against the CPU in float32. Needs no Ray."""

import numpy as np
import pytest
import torch

from rlhf_ray.engines import graphs
from rlhf_ray.engines.builtin import generate
from rlhf_ray.engines.cache import Cache, Decode
from rlhf_ray.engines.messages import Sampling, Sequences
from rlhf_ray.engines.replica import Replica
from rlhf_ray.models import flash
from rlhf_ray.models.decoder import Options
from rlhf_ray.models.spec import describe
from tests import tiny
from tests.engines import ranks

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

GPU = "cuda:0"
SIZES = {"head_dim": 32, "intermediate_size": 64}  # which the flash and grouped kernels take


@pytest.fixture(params=["llama", "gemma2", "gemma3_text", "mixtral"])
def spec(request, tmp_path):
    return describe(tiny.save_model(tmp_path, request.param, **SIZES), head="lm")


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_flash_attention_passes_its_check(head_dim):
    flash.check(torch.device(GPU), torch.bfloat16, head_dim)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.2)])
def test_gradients(spec, dtype, tolerance):
    expected = ranks.run_train(ranks.alone(), spec, ranks.sequences())["exp_avg"]
    found = ranks.run_train(
        ranks.alone(GPU), spec, ranks.sequences(), dtype=dtype, recompute=True, offload=True
    )
    for name, moment in expected.items():
        assert np.linalg.norm(found["exp_avg"][name] - moment) <= tolerance * np.linalg.norm(moment), name


def test_float32_draws_the_tokens_of_the_cpu(spec):
    sampling = Sampling(12, stop_ids=tuple(range(2, 280, 9)))
    results = [
        ranks.joined(
            [ranks.run_generate(ranks.alone(device), spec, (5, 11, 1), 3, sampling, kv_cache_tokens=120)]
        )
        for device in ("cpu", GPU)
    ]
    assert [one.tokens.tolist() for one in results[0]] == [one.tokens.tolist() for one in results[1]]


def test_bfloat16_decoding_under_graphs_has_the_right_logprobs(spec):
    replica, (prompts, keys) = (
        Replica(spec, ranks.alone(GPU), dtype=torch.bfloat16),
        ranks.prompts_and_keys([9], 5),
    )
    responses = list(generate(replica, prompts, 5, keys, Sampling(20), ranks.ONE))
    assert replica.graphs
    tokens = [np.append(prompts[0], response.tokens) for response in responses]
    batch = Sequences(tokens, [np.arange(29) >= 9] * 5, np.zeros(5, int))
    expected = ranks.joined([ranks.run_infer(ranks.alone(), spec, batch, "logprobs")])
    assert np.abs(np.array([response.logprobs for response in responses]) - expected).mean() < 0.05


@torch.inference_mode()
def test_graphs_see_overwritten_weights(spec):
    replica = Replica(spec, ranks.alone(GPU), dtype=torch.float32)
    cache, inputs = Cache(replica, 4, 32), torch.tensor([[5, 6, 7], [0, 0, 0]], device=GPU)
    recorded = graphs.graphs_for(replica, cache, [range(4)])
    for _ in range(3):
        for tensor in replica.weights().values():
            tensor.mul_(1.1)
        assert graphs.graphs_for(replica, cache, [range(4)]) is recorded
        eager, _ = replica.model(Decode(cache, 0, *inputs, (0, 0)), None, graphs.features, Options())
        torch.testing.assert_close(recorded.run(0, inputs, None), eager, atol=1e-4, rtol=1e-4)


def test_offload_frees_the_device(spec):
    replica = Replica(spec, ranks.alone(GPU), dtype=torch.bfloat16)
    before, held = ranks.copies(replica.weights()), torch.cuda.memory_allocated()
    replica.offload()
    assert torch.cuda.memory_allocated() <= held - 2 * spec.shape.parameters
    assert all(tensor.is_pinned() for tensor in replica.weights().values())
    replica.onload()
    torch.testing.assert_close(ranks.copies(replica.weights()), before, atol=0, rtol=0)
