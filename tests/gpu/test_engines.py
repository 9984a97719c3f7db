"""The engines on one GPU, against the CPU in float32. Needs no Ray.

Without a GPU they run on the CPU, so that a mistake in a test shows before it costs time on one.
"""

import numpy as np
import pytest
import torch

from planner.geometry.shards import parameter_count
from planner.hardware.profiles import FAST_PATHS
from rlhf_ray.engines.generation.builtin import generate
from rlhf_ray.engines.messages import SamplingParams, TokenBatch
from rlhf_ray.engines.replica import Replica
from rlhf_ray.models.describe import describe_model
from rlhf_ray.models.fast_paths import FAST_PATH_BY_NAME
from rlhf_ray.models.ops import flash, paged_attention
from tests import tiny
from tests.engines import ranks

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
SIZES = {"head_dim": 32, "intermediate_size": 64}  # which the flash and grouped kernels take

needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")


@pytest.fixture(scope="module", params=["qwen3", "gemma2", "mixtral"])
def spec(request, tmp_path_factory):
    return describe_model(
        tiny.save_model(tmp_path_factory.mktemp("model"), request.param, **SIZES), head="lm"
    )


def tokens_of(responses):
    return {response.index: response.tokens.tolist() for response in responses}


@needs_gpu
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_attention_kernels_pass_their_checks(head_dim):
    flash.check(DEVICE, torch.bfloat16, head_dim)
    paged_attention.check(DEVICE, torch.bfloat16, head_dim, (1, 16, 17, 1500))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.3)])
def test_gradients(spec, dtype, tolerance):
    expected = ranks.run_train(ranks.alone(), spec, ranks.sequences())["exp_avg"]
    found = ranks.run_train(
        ranks.alone(DEVICE), spec, ranks.sequences(), dtype=dtype, recompute=True, offload=True
    )
    for name, moment in expected.items():
        assert np.linalg.norm(found["exp_avg"][name] - moment) <= tolerance * np.linalg.norm(moment), name


def test_float32_draws_the_tokens_of_the_cpu(spec):
    sampling = SamplingParams(12, stop_ids=tuple(range(2, 280, 9)))
    expected = ranks.run_generate(ranks.alone(), spec, (5, 21, 1), 3, sampling)
    found = ranks.run_generate(ranks.alone(DEVICE), spec, (5, 21, 1), 3, sampling, kv_cache_tokens=120)
    assert tokens_of(found.values()) == tokens_of(expected.values())


def test_bfloat16_decoding_has_the_right_logprobs(spec):
    replica = Replica(spec, ranks.alone(DEVICE), dtype=torch.bfloat16)
    prompts, keys = ranks.prompts_and_keys([9], 5)
    responses = list(generate(replica, prompts, 5, keys, SamplingParams(20), ranks.ONE))
    assert bool(replica.graphs.recorded) == (DEVICE.type == "cuda")
    tokens = [np.append(prompts[0], response.tokens) for response in responses]
    batch = TokenBatch(tokens, [np.arange(29) >= 9] * 5, np.zeros(5, int))
    expected = ranks.joined([ranks.run_infer(ranks.alone(), spec, batch, "logprobs")])
    assert np.abs(np.array([response.logprobs for response in responses]) - expected).mean() < 0.05


def test_graphs_see_overwritten_weights_and_a_moved_cache(spec):
    replicas = [Replica(spec, ranks.alone(device), dtype=torch.float32) for device in ("cpu", DEVICE)]
    (prompts, keys), graphs, in_the_way = ranks.prompts_and_keys([9], 3), set(), []
    for turn in range(3):
        for tensor in (tensor for replica in replicas for tensor in replica.weights().values()):
            tensor.mul_(1.1)
        expected, found = (generate(one, prompts, 3, keys, SamplingParams(8), ranks.ONE) for one in replicas)
        assert tokens_of(found) == tokens_of(expected)
        graphs.add(replicas[1].graphs)
        in_the_way.append(torch.full((2**14 << turn,), torch.nan, device=DEVICE))
    assert len(graphs) == 1


@needs_gpu
def test_offload_frees_the_device(spec):
    replica = Replica(spec, ranks.alone(DEVICE), dtype=torch.bfloat16)
    before, held = ranks.copies(replica.weights()), torch.cuda.memory_allocated()
    replica.offload()
    assert torch.cuda.memory_allocated() <= held - 2 * parameter_count(spec.shape)
    assert all(tensor.is_cpu for tensor in replica.weights().values())
    replica.onload()
    torch.testing.assert_close(ranks.copies(replica.weights()), before, atol=0, rtol=0)


@needs_gpu
@pytest.mark.parametrize("name", FAST_PATHS)
def test_no_fast_path_has_fallen_back(name):
    """Last in this file, since one may also give up while it is in use."""
    if name == "grouped_experts" and torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("torch has no grouped kernel for this GPU")
    if name == "flash_attention_3":
        pytest.importorskip("flash_attn_interface")
    assert FAST_PATH_BY_NAME[name].usable(DEVICE)
