"""The public building blocks, against values worked out by hand."""

import math

import pytest
import torch

import rlhf_ray as rr
from rlhf_ray import blocks

MASK = torch.tensor([[True, True], [True, False]])


def policy_loss(ratios, advantages=(1.0, -1.0), sampler_ratios=1.0, ref=None, **settings):
    """Gives the terms, with zeros in the padding. Ratios are against an old policy of log-prob -1."""
    old = torch.full((2, 2), -1.0)
    outputs = rr.Outputs(MASK, old + torch.tensor(ratios).log(), torch.zeros(2, 2))
    sampled = old + torch.tensor(sampler_ratios).log()
    terms, _ = blocks.PolicyLoss(**settings)(outputs, torch.tensor(advantages), sampled, old, ref)
    return (terms * MASK if terms.ndim == 2 else terms).flatten().tolist()


@pytest.mark.parametrize(
    ("advantage", "clip_high", "losses", "clipped"),
    [
        (2.0, None, [-1.0, -2.0, -2.4], [False, False, True]),
        (2.0, 0.4, [-1.0, -2.0, -2.8], [False, False, True]),
        (-2.0, 0.4, [1.6, 2.0, 3.0], [True, False, False]),
    ],
)
def test_clipped_policy_loss(advantage, clip_high, losses, clipped):
    ratio = torch.tensor([[0.5, 1.0, 1.5]])
    loss, is_clipped = blocks.clipped_policy_loss(ratio, torch.tensor([advantage]), 0.2, clip_high)
    assert loss[0].tolist() == pytest.approx(losses) and is_clipped[0].tolist() == clipped


def test_importance_weights_are_the_old_policy_over_the_sampler_up_to_the_cap():
    found = policy_loss([[1.0, 1.0], [1.0, 1.0]], sampler_ratios=[[2.0, 0.1], [0.8, 1.0]], importance_cap=3.0)
    assert found == pytest.approx([-0.5, -3.0, 1.25, 0.0])
    assert [blocks.importance_cap_for(*given) for given in ((None, 0), (None, 1), (5.0, 1))] == [
        None,
        2.0,
        5.0,
    ]


@pytest.mark.parametrize(
    ("settings", "terms"),
    [
        ({}, [-0.25, -1.0, 2.0, 0.0]),
        ({"ratio": "sequence"}, [-0.5, -0.5, 2.0, 0.0]),
        ({"reduction": "sample"}, [-0.625, 2.0]),
        ({"reduction": "constant", "max_tokens": 4}, [-0.3125, 0.5]),
    ],
)
def test_ratio_levels_and_reductions(settings, terms):
    assert policy_loss([[0.25, 1.0], [2.0, 9.0]], **settings) == pytest.approx(terms)


def test_the_kl_term():
    found = policy_loss([[1.0, 1.0], [1.0, 1.0]], (0.0, 0.0), ref=torch.zeros(2, 2), kl_coef=0.1)
    assert found == pytest.approx([0.1 * (math.e - 2)] * 3 + [0.0])


@pytest.mark.parametrize(("estimator", "value"), [("k1", math.log(2)), ("k2", 0.2402), ("k3", 0.1931)])
def test_kl_estimators(estimator, value):
    found = blocks.kl_estimate(torch.tensor(0.5).log(), torch.tensor(0.25).log(), estimator)
    assert found.item() == pytest.approx(value, abs=1e-4)


def test_an_unknown_kl_estimator_is_refused():
    with pytest.raises(ValueError, match="unknown KL estimator 'k4'"):
        blocks.kl_estimate(torch.zeros(1), torch.zeros(1), "k4")


def test_a_value_gains_nothing_beyond_its_clip():
    found = blocks.clipped_value_loss(torch.tensor([0.1, 0.9, -1.0]), torch.zeros(3), torch.ones(3), clip=0.2)
    assert found.tolist() == pytest.approx([0.405, 0.32, 2.0])


@pytest.mark.parametrize(
    ("baseline", "normalize", "advantages"),
    [
        ("mean", False, [-1, -1, 2]),
        ("leave_one_out", False, [-1.5, -1.5, 3]),
        ("mean", True, [-0.5773, -0.5773, 1.1546]),
    ],
)
def test_group_advantages(baseline, normalize, advantages):
    found, tied = blocks.group_advantages(torch.tensor([0.0, 0.0, 3.0]), baseline, normalize)
    assert found.tolist() == pytest.approx(advantages, abs=1e-4) and not tied


def test_whiten_leaves_out_the_padding():
    found = blocks.whiten(torch.tensor([[1.0, 2.0], [3.0, 100.0]]), MASK)
    assert found.flatten().tolist() == pytest.approx([-(1.5**0.5), 0, 1.5**0.5, 0], abs=1e-4)
