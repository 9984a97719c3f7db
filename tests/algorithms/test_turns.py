"""Rewards by turn: worked examples, and whole runs against plain transformers."""

import json
import math
import re
from functools import partial

import numpy as np
import pytest
import torch

import rlhf_ray as rr
from rlhf_ray import blocks
from rlhf_ray.algorithms.ppo_critic import KlShapedRewards
from rlhf_ray.driver import helpers
from rlhf_ray.engines.messages import Outputs
from rlhf_ray.episodes.summary import EpisodeSummary
from rlhf_ray.graph.columns import collate
from rlhf_ray.graph.trajectory import Trajectory
from rlhf_ray.graph.turns import token_rewards, turn_numbers

from .. import harness, plain, scores
from ..conftest import ROOT
from ..episodes import scripts
from ..harness import OPTIMIZER, PROMPTS
from .letters import pay

NAN = math.nan
GENERATION = {
    "environment": "tests.algorithms.letters:Letters",
    "max_new_tokens": 14,
    "max_turn_tokens": 4,
    "max_turns": 4,
    "samples_per_prompt": 3,
    "stop_token_ids": list(range(20, 50)),
}
SPLIT = {
    "actor_gen": {"devices": "0-1", "dp": 2},
    "actor_train": {"devices": "2-3", "dp": 2, "micro_batch_tokens": 256},
}


def summary_of(trained, episode):
    trained = np.array(trained, bool)
    response = np.zeros(trained.sum(), np.int32)
    tokens = np.zeros(len(trained), np.int32)
    return Trajectory(tokens, trained, response, response, False, episode=episode).summarize()


def episode_of(lengths, paid):
    episode = EpisodeSummary(texts=["a"] * len(lengths), turn_tokens=lengths, turn_rewards=paid)
    return summary_of([0] + [1] * sum(lengths), episode.to_json())


def spread(summaries, totals):
    return [each.tolist() for each in token_rewards(None, summaries, totals)[0]]


def turns_of(summaries):
    return [each.tolist() for each in turn_numbers(None, summaries)[0]]


def test_a_turn_keeps_its_pay_and_the_last_token_gets_the_rest():
    episode = episode_of([2, 1, 3], [0.5, None, 2.0])
    assert turns_of([episode]) == [[0, 0, 1, 2, 2, 2]]
    # As it was paid; with a reward of the job's; and as a failure that ranks last.
    assert spread([episode] * 3, [2.5, 3.5, -1.0]) == [
        [0, 0.5, 0, 0, 0, 2],
        [0, 0.5, 0, 0, 0, 3],
        [0, 0.5, 0, 0, 0, -1.5],
    ]
    assert np.isnan(spread([episode] * 2, [NAN, None])).all()


def test_a_batch_may_have_samples_that_are_no_episodes_or_have_no_turn():
    summaries = [summary_of([0, 1, 1], ""), summary_of([0, 1], None), episode_of([], [])]
    assert spread(summaries, [1.0, 2.0, 3.0]) == [[0, 1], [2], []]
    assert turns_of(summaries) == [[0, 0], [0], []]


def test_an_episode_from_an_older_checkpoint_has_its_reward_at_the_last_token():
    stored = json.dumps({"texts": ["a", "b"], "reward": 1.5})
    summary = summary_of([0, 1, 1, 0, 0, 1], stored)
    assert EpisodeSummary.from_json(stored).turn_rewards == [None, 1.5]
    assert turns_of([summary]) == [[0, 0, 1]]
    assert spread([summary], [1.5]) == [[0, 0, 1.5]]


@pytest.mark.parametrize(
    ("scale", "bias", "clip", "wanted"),
    [
        (1, 0, None, [0, 3, 0, 1]),
        (2, 1, None, [0, 6, 0, 0]),
        (2, 0, 4, [0, 3, 0, 1]),
        (1, 4, 1, [0, 3, 0, -3]),
    ],
)
def test_ppo_shapes_the_sum_and_keeps_the_turns(scale, bias, clip, wanted):
    zeros = [torch.zeros(4)] * 2
    by_token = [torch.tensor([0.0, 3, 0, 1]), torch.full([4], NAN)]
    shape = KlShapedRewards(scale, bias, clip, None, 1)
    rewards, valid, *_ = shape(torch.tensor([4, NAN]), zeros, zeros, by_token, state={"kl_coef": 0.0})
    assert rewards[0].tolist() == wanted
    assert rewards[1].isfinite().all() and not valid[1].any()


def compare(paid, failed=None, **options):
    """The advantage of each turn, where a turn has two tokens."""
    rewards = collate([np.array([[0, one] for one in each], np.float32).ravel() for each in paid])
    turns = collate([np.arange(len(each)).repeat(2) for each in paid])
    mask = collate([np.ones(2 * len(each), bool) for each in paid])
    failed = failed and torch.tensor(failed)
    options = {"normalize_std": False} | options
    found, tied = blocks.turn_advantages(rewards, turns, mask, failed, **options)
    assert torch.equal(found[:, ::2], found[:, 1::2]) and not found[~mask].any()
    assert tied == (not found.any())
    terms = blocks.turn_terms(rewards, turns, mask, failed, **options)
    recomputed = terms.returns - terms.baselines
    if options["normalize_std"]:
        recomputed /= terms.stds + 1e-4
    assert recomputed[terms.reached].tolist() == pytest.approx(terms.advantages[terms.reached].tolist())
    return [row[own][::2].tolist() for row, own in zip(found, mask, strict=True)]


def test_the_worked_example_of_the_manual():
    section = (ROOT / "docs/algorithms.md").read_text().split("### Rewards by turn")[1].split("\n## ")[0]
    rows = re.findall(r"^\| ([-\d, ]+) \| [-\d, ]+ \| ([-\d, ]+) \|$", section, re.M)
    paid, wanted = ([json.loads(f"[{cell}]") for cell in column] for column in zip(*rows, strict=True))
    assert len(paid) == 4 and compare(paid) == wanted


def test_turns_are_discounted_and_take_the_options_of_a_group():
    paid = [[0, 4], [1, 0]]
    assert compare(paid, gamma=0.5) == [[0.5, 2], [-0.5, -2]]
    assert compare(paid, gamma=0, baseline="leave_one_out") == [[-1, 4], [1, -4]]
    assert compare(paid, normalize_std=True)[0] == pytest.approx([0.5**0.5] * 2, abs=1e-4)


def test_with_one_turn_it_is_grpo():
    rewards = [0.3, 1.0, NAN, -2.0]
    wanted, _ = blocks.group_advantages(torch.tensor(rewards))
    found = compare([[reward] for reward in rewards], normalize_std=True)
    assert np.ravel(found) == pytest.approx(wanted.numpy())


def test_missing_rewards_are_left_out_and_a_failure_leads_at_no_turn():
    assert compare([[1, 0], [NAN, NAN], [0, 2], []]) == [[-0.5, -1], [0, 0], [0.5, 1], []]
    assert compare([[NAN], []]) == [[0], []] and compare([[], []]) == [[], []]
    # The second has failed. Its last turn has the 3 that bring it to the lowest reward of its group.
    assert compare([[2, -1], [-3, 3]], failed=[0.0, 1.0]) == [[0.5, 0], [-0.5, 0]]


def test_rounding_breaks_no_tie():
    assert compare([[0.1, 0.6], [0.7]], normalize_std=True) == [[0, 0], [0]]


def test_a_sequence_ratio_keeps_each_tokens_own_advantage():
    logprobs = torch.tensor([[-1.0, -2.0]], requires_grad=True)
    old = torch.tensor([[-1.2, -2.0]])
    outputs = Outputs(torch.ones(1, 2, dtype=torch.bool), logprobs, torch.zeros(1, 2))
    terms, _ = blocks.PolicyLoss(ratio="sequence")(outputs, torch.tensor([[1.0, -1.0]]), old, old)
    (gradient,) = torch.autograd.grad(terms.sum(), logprobs)
    assert gradient[0].tolist() == pytest.approx([-math.exp(0.1), math.exp(0.1)])


def test_a_discount_needs_advantages_by_turn():
    with pytest.raises(rr.JobError, match=r"turn_gamma .* needs advantage_level: turn"):
        rr.algorithms.grpo("model", [scores.vowels], turn_gamma=0.9)


def turns_in(sample):
    """Each turn's tokens and pay, from the sample's mask and messages. The job's reward comes at the last."""
    mask = "".join("x" if trained else " " for trained in sample["loss_mask"])
    said = [each["content"] for each in json.loads(sample["messages"]) if each["role"] == "assistant"]
    paid = [pay(text) for text in said]
    paid[-1] += sample["reward"] - sum(paid)
    return [len(run) for run in mask.split()], paid


def experiment_of(graph):
    return rr.Experiment(graph, {"train": PROMPTS, "chat_template": scripts.TEMPLATE}, batch_size=3)


def test_ppo_learns_returns_in_which_each_turn_has_its_pay(pool, models):
    options = {"kl_coef": 0, "gamma": 0.8, "normalize_values": False, "value_clip": 1e9}
    graph = rr.algorithms.ppo(models.actor, [scores.vowels], GENERATION, models.critic, **options)
    found = harness.train(experiment_of(graph), pool, steps=1)
    critic = plain.classifier(models.critic)
    errors = []
    for sample in found.samples:
        rewards = []
        for length, paid in zip(*turns_in(sample), strict=True):
            rewards += [0] * (length - 1) + [paid]
        returns = [np.polyval(rewards[start:][::-1], 0.8) for start in range(len(rewards))]
        values = plain.head(critic, sample["prompt_ids"] + sample["response_ids"])
        values = values[len(sample["prompt_ids"]) - 1 : -1][sample["loss_mask"]]
        errors.append(values - torch.tensor(returns))
    assert max(sample["turns"] for sample in found.samples) > 2
    wanted = torch.cat(errors).square().mean().item() / 2
    assert found.metrics[0]["critic_loss"] == pytest.approx(wanted, rel=1e-4)


def plain_advantages(group):
    """For each sample, those of its tokens, with a discount of 0.5."""
    lengths, paid = zip(*map(turns_in, group), strict=True)
    totals = [sum(each) for each in paid]
    for own_lengths, own in zip(lengths, paid, strict=True):
        advantages = []
        for turn, length in enumerate(own_lengths):
            returns = [np.polyval(each[turn:][::-1], 0.5) for each in paid if len(each) > turn]
            advantage = np.polyval(own[turn:][::-1], 0.5) - np.mean(returns)
            advantages += [advantage if len(returns) > 1 else sum(own) - np.mean(totals)] * length
        yield torch.tensor(advantages)


by_turn = partial(rr.algorithms.grpo, advantage_level="turn", turn_gamma=0.5, normalize_std=False)


def test_grpo_by_turn_equals_plain_transformers_under_a_split_plan(pool, models):
    experiment = experiment_of(by_turn({"path": models.actor, **OPTIMIZER}, [scores.vowels], GENERATION))
    found = harness.train(experiment, pool, SPLIT, steps=1)
    model = plain.language_model(models.actor)
    terms = []
    for start in range(0, len(found.samples), 3):
        group = found.samples[start : start + 3]
        for sample, advantages in zip(group, plain_advantages(group), strict=True):
            logprobs = plain.logprobs(model, sample["prompt_ids"], sample["response_ids"], 1.0)
            terms.append(-advantages * logprobs[sample["loss_mask"]])
            by_turn_stored = np.subtract(sample["turn_returns"], sample["turn_baselines"])
            assert sample["turn_advantages"] == pytest.approx(by_turn_stored, abs=1e-5)
            by_token = np.repeat(by_turn_stored, sample["turn_tokens"])
            assert by_token == pytest.approx(advantages.numpy(), abs=1e-5)
            assert sample["advantage"] == pytest.approx(by_token.mean(), abs=1e-5)
    plain.update(model, plain.adamw(model), torch.cat(terms).mean())
    harness.assert_weights(found.weights["actor"], model)
    harness.assert_same(harness.train(experiment, pool, steps=1), found)


@pytest.mark.slow
def test_partial_episodes_keep_their_turns_across_a_resume(pool, models, tmp_path, monkeypatch):
    generation = GENERATION | {"partial_rollouts": True}
    graph = by_turn({"path": models.actor, **OPTIMIZER}, generation=generation, max_staleness=2)
    experiment = experiment_of(graph)
    with harness.start(experiment, pool) as run:
        first = list(run.steps(2))
        run.save(tmp_path / "saved")
        wanted = harness.result(run, list(run.steps(2)))
    monkeypatch.setattr(helpers, "LARGE_RUN_TOKENS", 0)
    with harness.start(experiment, pool, SPLIT) as run:
        run.restore(tmp_path / "saved")
        found = harness.result(run, list(run.steps(2)))
    assert first[-1].metrics["unfinished_samples"]
    harness.assert_same(found, wanted)
    for start in range(0, len(found.samples), 3):
        group = found.samples[start : start + 3]
        means = [each.mean().item() for each in plain_advantages(group)]
        assert [sample["advantage"] for sample in group] == pytest.approx(means, abs=1e-5)
        stored = [np.average(sample["turn_advantages"], weights=sample["turn_tokens"]) for sample in group]
        assert stored == pytest.approx(means, abs=1e-5)
