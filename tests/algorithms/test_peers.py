"""Losses and advantages against what verl's and TRL's own functions gave, in value and gradient."""

import json

import pytest
import torch

import rlhf_ray as rr
from rlhf_ray.algorithms.kto import mean_kl
from rlhf_ray.blocks import overlong_penalty
from rlhf_ray.engines.messages import Outputs
from rlhf_ray.graph.nodes import MapContext

from .. import scores
from ..conftest import ROOT

ANSWERS = json.loads((ROOT / "tests/fixtures/peers/answers.json").read_text())
GIVEN = {name: torch.tensor(values) for name, values in ANSWERS["given"].items()}
MASK, CAP = GIVEN["mask"], {"importance_cap": 1.5}
# The options of grpo, by the peer's answer. The other answers are those of the algorithm with that name.
OPTIONS = {
    "dual clip": {"dual_clip": 1.5},
    "cispo": {"surrogate": "cispo", "clip": 0.5, "clip_high": 1.0},
    "sapo": {"surrogate": "sapo", "reduction": "sample", "sapo_tau": (0.7, 1.4)},
    "entropy": {"entropy_coef": 0.1},
    **{name: {"kl_coef": 0.3, "kl_estimator": name} for name in ("k1", "k2", "k3")},
    "token cap": CAP,
    "token mask": CAP | {"importance_floor": 0.6},
    "sequence cap": CAP | {"importance_level": "sequence"},
    "sequence mask": CAP | {"importance_level": "sequence", "importance_floor": 0.6},
}


def nodes(name):
    generation = {"max_new_tokens": 6, "samples_per_prompt": 4}
    build = getattr(rr.algorithms, "grpo" if name in OPTIONS else name)
    return build("model", [scores.vowels], generation, **OPTIONS.get(name, {})).definition.nodes


def train_node(name):
    """The node of the real graph, with its arguments, so that the way from an option to the loss is tested too."""
    if name in ("dpo", "ipo"):
        graph = getattr(rr.algorithms, name)("model", beta=0.2)
        return graph.definition.nodes["actor_train"], {"ref": GIVEN["ref"]}
    if name == "kto":
        graph = rr.algorithms.kto("model", beta=0.2, desirable_weight=1.5, undesirable_weight=0.5)
        kl = mean_kl(GIVEN["mismatched"], GIVEN["old"], paired=1)
        arguments = {"ref": GIVEN["ref"], "kl": kl, "label": GIVEN["labels"].float()}
        return graph.definition.nodes["actor_train"], arguments
    node = nodes(name)["actor_train"]
    return node, {key: GIVEN[key] for key in {*node.arguments, "old"}}


@pytest.mark.parametrize("name", ANSWERS["losses"])
def test_a_loss_equals_the_peers(name):
    logprobs, entropy = (GIVEN[key].clone().requires_grad_() for key in ("logprobs", "entropy"))
    node, arguments = train_node(name)
    terms, _ = node.loss(Outputs(MASK, logprobs * MASK, entropy), **arguments)
    value = (terms[MASK] if node.unit == "token" else terms).mean()
    by_logprobs, by_entropy = torch.autograd.grad(value, [logprobs, entropy], materialize_grads=True)
    found = {"value": value, "by_logprobs": by_logprobs, "by_entropy": by_entropy}
    wanted = {key: torch.tensor(values) for key, values in ANSWERS["losses"][name].items()}
    torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-6)


def test_no_two_options_give_the_same_answer_on_these_tensors():
    values = sorted(answer["value"] for answer in ANSWERS["losses"].values())
    assert torch.tensor(values).diff().min() > 1e-4


@pytest.mark.parametrize("name", ANSWERS["advantages"])
def test_an_advantage_equals_the_peers(name):
    node, found = nodes(name)["group_advantages"], []
    for row, group in enumerate(GIVEN["rewards"].view(2, 4).tolist()):
        context = MapContext(1, [(row, sample) for sample in range(4)], [], {}, {}, {}, {}, {})
        found += node.compute(context, group)[0]
    assert found == pytest.approx(ANSWERS["advantages"][name], abs=1e-6)


def test_the_overlong_penalty_equals_the_peers():
    assert overlong_penalty(MASK.sum(1), 6, 4).tolist() == pytest.approx(ANSWERS["overlong"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dual_clip": 1}, "dual_clip"),
        ({"dual_clip": 3, "surrogate": "sapo"}, "dual_clip is for the surrogate ppo"),
        ({"importance_floor": 0.5}, "need an importance_cap"),
        ({"importance_floor": 3, "importance_cap": 2}, "must be below"),
        ({"overlong_tokens": 4}, "needs an overlong_scale"),
        ({"filter_groups": True}, "Here that is `algorithm.dynamic_sampling`"),
        ({"clip_ratio_c": 3}, "Here that is `algorithm.dual_clip`"),
        ({"mask_truncated_completions": True}, "Here that is `algorithm.mask_truncated`"),
    ],
)
def test_a_wrong_option_is_refused_with_the_right_one(options, message):
    with pytest.raises(rr.JobError, match=message):
        rr.algorithms.grpo("model", [scores.vowels], {}, **options)
