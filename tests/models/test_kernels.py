"""The hand-written forward and backward passes, against autograd in float64."""

import math

import pytest
import torch
from torch.nn import functional

from rlhf_ray.models.ops import elementwise, matmul


def assert_same(ours, theirs, shapes, frozen=()):
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator) for shape in shapes]
    results = []
    for function, dtype in ((ours, torch.float32), (theirs, torch.float64)):
        leaves = [x.to(dtype, copy=True).requires_grad_(n not in frozen) for n, x in enumerate(inputs)]
        output = function(*leaves)
        pull = torch.randn(output.shape[::-1], generator=generator.manual_seed(1)).to(dtype)
        output.backward(pull.permute(*range(output.ndim)[::-1]))  # not contiguous
        with torch.no_grad():
            found = [output, function(*map(torch.detach, leaves))]
        results.append(found + [leaf.grad for leaf in leaves if leaf.requires_grad])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-5, check_dtype=False)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("rows", [0, 1, 7, 131])
@pytest.mark.parametrize("frozen", [(), (0,), (1,)])
@pytest.mark.parametrize("most", [0, 4, math.inf])
def test_tuned_products_are_true_float32(rows, frozen, most, monkeypatch):
    monkeypatch.setattr(matmul, "onednn_rows", lambda: most)
    assert_same(matmul.linear, functional.linear, [(rows, 257), (300, 257), (300,)], frozen)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("rows", [7, 131])
def test_onednn_products_take_views(rows, monkeypatch):
    def on_views(linear):
        return lambda x, weight: linear(x[1:, 3:], weight[2:])

    monkeypatch.setattr(matmul, "onednn_rows", lambda: math.inf)
    assert_same(on_views(matmul.linear), on_views(functional.linear), [(rows, 260), (300, 257)])


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("rows", [16, 131])
@pytest.mark.parametrize("most", [0, 4, math.inf])
def test_chained_products_add_their_gradients_to_a_sum(rows, most, monkeypatch):
    monkeypatch.setattr(matmul, "onednn_rows", lambda: most)
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(rows, 256, generator=generator), torch.randn(256, 256, generator=generator) / 16
    exact = weight.double().requires_grad_()
    (x.double() @ exact.T @ exact.T).sin().sum().backward()
    weight.requires_grad_().gradient_sum = torch.ones(256, 256)
    matmul.linear(matmul.linear(x, weight), weight).sin().sum().backward()
    assert weight.grad is None
    torch.testing.assert_close(weight.gradient_sum, exact.grad.float() + 1, atol=2e-4, rtol=1e-4)


def test_swiglu():
    assert_same(elementwise.swiglu, lambda x: functional.silu(x[:, :9]) * x[:, 9:], [(5, 18)])


@pytest.mark.parametrize("shape", [(5, 8), (5, 3, 8), (0, 8)])
@pytest.mark.parametrize("frozen", [(), (1,)])
def test_rms_norm(shape, frozen):
    assert_same(
        lambda x, weight: elementwise.rms_norm(x, weight, elementwise.RmsNormConfig(0.1)),
        lambda x, weight: functional.rms_norm(x, (8,), weight, 0.1),
        [shape, (8,)],
        frozen,
    )


def test_a_norm_with_its_residual():
    def ours(x, update, weight):
        return torch.cat(
            elementwise.add_rms_norm(x, update, weight, elementwise.RmsNormConfig(0.1, offset=1))
        )

    def theirs(x, update, weight):
        return torch.cat([x + update, functional.rms_norm(x + update, (8,), 1 + weight, 0.1)])

    assert_same(ours, theirs, [(5, 8), (5, 8), (8,)])


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("rotated", [4, 8])
def test_split_heads(normed, rotated):
    angles = torch.arange(5.0)[:, None, None] * torch.linspace(0.1, 1, rotated // 2)
    cos, sin = angles.cos(), angles.sin()

    def ours(qkv, *weights):
        rotation = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
        return torch.cat(
            elementwise.split_heads(
                qkv, 2, rotation, weights or (None, None), elementwise.RmsNormConfig(0.1)
            ),
            1,
        )

    def theirs(qkv, *weights):
        *turned, v = qkv.split([4, 2, 2], 1)
        for number, x in enumerate(turned):
            x = functional.rms_norm(x, (8,), weights[number], 0.1) if weights else x
            a, b, rest = x.split([rotated // 2, rotated // 2, 8 - rotated], -1)
            turned[number] = torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)
        return torch.cat([*turned, v], 1)

    assert_same(ours, theirs, [(5, 8, 8), *[(8,), (8,)] * normed])


def test_logits_of_bfloat16_weights_are_not_rounded():
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, 64, generator=generator).bfloat16() for rows in (5, 300))
    exact = x.double() @ weight.double().T
    assert (functional.linear(x, weight) - exact).abs().max() > 0.03
    assert (matmul.float32_linear(x, weight) - exact).abs().max() < 1e-4


@pytest.mark.parametrize("rows", [1, 5, 128])
def test_packed_weights_give_the_same_product_and_are_dropped(rows):
    x, weight = torch.randn(rows, 300), torch.nn.Parameter(torch.randn(301, 300))
    matmul.set_packing([weight], True)
    with torch.inference_mode():
        for _ in range(2):
            torch.testing.assert_close(matmul.linear(x, weight), x @ weight.T, atol=2e-4, rtol=0)
        assert len(weight.packed) == torch.backends.mkl.is_available()
        matmul.set_packing([weight], False)
        assert not matmul.linear(x, weight.zero_()).any()


def test_clamped_swiglu():
    def plain(x):
        gate, up = x[:, ::2].clamp(max=0.8), x[:, 1::2].clamp(-0.8, 0.8)
        return (up + 1) * gate * torch.sigmoid(1.7 * gate)

    assert_same(lambda x: elementwise.clamped_swiglu(1.7, 0.8, x), plain, [(9, 16)])
