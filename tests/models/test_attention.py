from itertools import pairwise

import numpy as np
import pytest
import torch

from planner.geometry.layout import Layout
from rlhf_ray.engines.generation.builtin import generate
from rlhf_ray.engines.infer import infer
from rlhf_ray.engines.messages import SamplingParams
from rlhf_ray.engines.replica import Replica
from rlhf_ray.models.describe import describe_model
from rlhf_ray.models.forward_constants import AttentionConfig
from rlhf_ray.models.layers.pack import PackedBatch
from rlhf_ray.models.ops import attention, experts, flash
from tests import tiny
from tests.engines import plain, ranks

CPU = torch.device("cpu")


def by_definition(q, k, v, scale, window=None, softcap=None):
    """One sequence, [tokens, heads, width], whose last query is at its last key."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    scores = scores.masked_fill((behind < 0) | (behind >= (window or len(k))), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


@pytest.mark.parametrize("block", [4, 512])
@pytest.mark.parametrize(
    "how", [AttentionConfig(0.3), AttentionConfig(0.3, window=5), AttentionConfig(0.3, 7, softcap=1.5)]
)
@pytest.mark.parametrize("common_prefix", [0, 1, 8])
def test_packed_attention_and_its_gradients(monkeypatch, block, how, common_prefix):
    monkeypatch.setattr(attention, "QUERY_BLOCK", block)
    bundles = [
        (6, [8, 9, 23]),
        (0, [common_prefix or 1]),
        (0, [150]),
        (0, [140]),
        (0, [14]),
        (11, [11, 12, 20, 70]),
    ]
    pack = PackedBatch(
        [(prefix, [np.zeros(n) for n in lengths]) for prefix, lengths in bundles],
        CPU,
        common_prefix=common_prefix,
    )
    assert [len(places) for places in pack.places] == [n for _, lengths in bundles for n in lengths]
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(len(pack.tokens), n, 8, generator=generator, requires_grad=True) for n in (4, 2, 2)]
    found = pack.attend(0, *inputs, how)[np.concatenate(pack.places)]
    expected = torch.cat([by_definition(*(x[places] for x in inputs), *how[:3]) for places in pack.places])
    torch.testing.assert_close(found, expected)
    weights = torch.randn(found.shape, generator=generator)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, weights) for y in (found, expected)))


def test_the_gradient_of_a_row_that_many_share_is_not_rounded_away():
    row = torch.ones(1, 1, dtype=torch.bfloat16, requires_grad=True)
    attention.RepeatRows.apply(row, torch.zeros(1024, dtype=torch.long)).sum().backward()
    assert row.grad.item() == 1024  # a sum in bfloat16 stops at 256


@pytest.fixture(params=["2.11", "later"])
def documented_kernel(monkeypatch, request):
    """torch has no variable-length kernel for the CPU. This does what its documentation says, in two releases."""

    def later(q, k, v, *bounds, scale, window_size, enable_gqa=False):
        assert enable_gqa or q.shape[1] == k.shape[1]
        return varlen_attn(q, k, v, *bounds, scale=scale, window_size=window_size)

    def varlen_attn(q, k, v, cu_q, cu_k, max_q, max_k, *, scale, window_size):
        assert cu_q.dtype == cu_k.dtype == torch.int32 and (cu_q[-1], cu_k[-1]) == (len(q), len(k))
        assert (max_q, max_k, window_size[1]) == (cu_q.diff().max(), cu_k.diff().max(), 0)
        outputs = [
            by_definition(q[low:high], k[start : start + n], v[start : start + n], scale, window_size[0] + 1)
            for (low, high), start, n in zip(pairwise(cu_q), cu_k[:-1], cu_k.diff(), strict=True)
        ]
        return torch.cat(outputs)

    monkeypatch.setattr(
        "torch.nn.attention.varlen.varlen_attn", later if request.param == "later" else varlen_attn
    )


def test_the_flash_path(tmp_path, documented_kernel):
    flash.check(CPU, torch.float32, 8)
    spec, batch = describe_model(tiny.save_model(tmp_path, "gemma3_text"), head="lm"), ranks.sequences()
    replica, reference = (
        Replica(spec, ranks.alone(), dtype=torch.float32),
        plain.load(tmp_path).requires_grad_(False),
    )
    replica.flash = True
    plain.assert_close(
        ranks.joined([infer(replica, batch, "logprobs", ranks.ONE)]), plain.logprobs(reference, batch)
    )
    prompts, keys = ranks.prompts_and_keys([3, 12], 2)
    for response in generate(replica, prompts, 2, keys, SamplingParams(8, temperature=0), ranks.ONE):
        assert response.tokens.tolist() == plain.greedy(reference, prompts[response.index // 2], 8)


def test_a_kernel_that_ignores_windows_fails_the_check(documented_kernel, monkeypatch):
    kernel = flash.varlen_attention
    monkeypatch.setattr(
        flash,
        "varlen_attention",
        lambda *args, how, **rest: kernel(*args, how=AttentionConfig(how.scale), **rest),
    )
    with pytest.raises(AssertionError, match="not close"):
        flash.check(CPU, torch.float32, 8)


@pytest.fixture
def kernels_by_the_paper():
    """Puts FlashAttention-2's two algorithms (Dao, 2023) under torch's own wrappers, for the CPU.

    As there, the backward pass knows the softmax only through the output and the log-sum-exp that it is given.
    """

    def scores_of(q, k, cu_q, cu_k, scale, window_size_left):
        rows = torch.arange(len(q))
        sequence = torch.bucketize(rows, cu_q[1:], right=True)
        behind = (rows - cu_q[1:][sequence] + cu_k[1:][sequence])[:, None] - torch.arange(len(k))
        hidden = (behind < 0) | (torch.arange(len(k)) < cu_k[sequence, None])
        if window_size_left >= 0:
            hidden |= behind > window_size_left
        return (torch.einsum("qhd,khd->hqk", q, k) * scale).masked_fill(hidden, -torch.inf)

    def forward(q, k, v, cu_q, cu_k, *_, scale, window_size_left, **__):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = scores_of(q, k, cu_q, cu_k, scale, window_size_left)
        output = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).contiguous()
        return output, scores.logsumexp(-1), torch.empty(0), torch.empty(0), torch.empty(0)

    def backward(grad, q, k, v, output, log_mass, cu_q, cu_k, *_, scale, window_size_left, **__):
        group = q.shape[1] // k.shape[1]
        k, v = (x.repeat_interleave(group, 1) for x in (k, v))
        weights = (scores_of(q, k, cu_q, cu_k, scale, window_size_left) - log_mass[..., None]).exp()
        along = (grad * output).sum(-1).T[..., None]
        to_scores = weights * (torch.einsum("qhd,khd->hqk", grad, v) - along) * scale
        to_k = torch.einsum("hqk,qhd->khd", to_scores, q).unflatten(1, (-1, group)).sum(2)
        to_v = torch.einsum("hqk,qhd->khd", weights, grad).unflatten(1, (-1, group)).sum(2)
        return torch.einsum("hqk,khd->qhd", to_scores, k), to_k, to_v

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield


def test_sinks_beside_the_flash_kernel_give_transformers_gradients(tmp_path, kernels_by_the_paper):
    flash.check(CPU, torch.float32, 8, with_sinks=True)
    spec = describe_model(tiny.save_model(tmp_path, "gpt_oss"), head="lm")
    reference = plain.load(tmp_path)
    plain.weighted_loss(reference, ranks.sequences()).backward()
    replica = Replica(spec, ranks.alone(), dtype=torch.float32)
    replica.flash = True
    result = ranks.run_train(ranks.alone(), spec, ranks.sequences(), replica=replica)
    moments = ranks.whole(spec, Layout(), [result["exp_avg"]])
    expected = plain.stored(reference, gradients=True)
    torch.testing.assert_close(plain.as_stored(spec, moments, factor=2), expected, atol=1e-5, rtol=1e-3)


def test_a_backward_kernel_that_misses_the_sinks_fails_the_check(kernels_by_the_paper, monkeypatch):
    add_sinks = flash._add_sinks
    monkeypatch.setattr(flash, "_add_sinks", lambda *given: (add_sinks(*given)[0], given[1]))
    with pytest.raises(AssertionError, match="not close"):
        flash.check(CPU, torch.float32, 8, with_sinks=True)


def test_grouped_experts_equal_a_loop():
    generator = torch.Generator().manual_seed(0)
    sizes = [(9, 8), (9, 2), (3, 16, 8), (3, 8, 16)]
    x, gates, up, down = inputs = [
        torch.randn(size, generator=generator, requires_grad=True) for size in sizes
    ]
    chosen = torch.tensor([[-1, 0], [2, 0], [3, 4]] * 3)  # expert 1 gets nothing, and some are elsewhere
    results = []
    for mix in (experts.mix_in_turn, experts.mix_grouped, experts.mix_dense):
        output = mix(x, gates, chosen, up, down, torch.tanh)
        results.append([output, *torch.autograd.grad(output.square().sum(), inputs)])
    for found in results[1:]:
        torch.testing.assert_close(found, results[0], atol=1e-4, rtol=1e-4)
