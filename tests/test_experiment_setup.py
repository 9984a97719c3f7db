"""An experiment's setup never changes, and the order in which it is asked decides nothing."""

import pickle
from dataclasses import FrozenInstanceError
from datetime import datetime

import pytest

import rlhf_ray as rr
from rlhf_ray.experiment.resolved_graph import RunOrigin

from . import harness, scores
from .harness import GENERATION, OPTIMIZER, PROMPTS


def grpo_setup(models, data=PROMPTS, **options):
    graph = rr.algorithms.grpo(models.actor, [scores.vowels], GENERATION, **options)
    return rr.Experiment(graph, data).setup


def test_an_origin_makes_a_new_setup_even_after_the_tokenizer_was_read(models):
    setup = grpo_setup(models)
    setup.check()
    then = datetime(2001, 2, 3)
    resumed = setup.with_origin(RunOrigin(started=then))
    assert resumed.resolved.tokenizers["actor"].template_time == then
    assert setup.resolved.tokenizers["actor"].template_time != then
    with pytest.raises(FrozenInstanceError):
        setup.resolved.origin = resumed.resolved.origin


def test_checked_inputs_spare_another_process_the_data(models, tmp_path):
    setup = grpo_setup(models)
    setup.check()
    inputs = pickle.loads(pickle.dumps(setup.checked_inputs()))
    other = grpo_setup(models, str(tmp_path / "gone.jsonl")).with_checked_inputs(inputs)
    other.check()
    assert other.dataflow == setup.dataflow
    assert other.prepared.samplings == setup.prepared.samplings
    assert other.resolved.origin == setup.resolved.origin


@pytest.mark.parametrize(("staleness", "marked"), [(1, ["actor_inf"]), (0, [])])
def test_only_stale_samples_make_the_old_log_probs_an_off_policy_call(models, staleness, marked):
    flow = grpo_setup(models, max_staleness=staleness, minibatches=2, importance_cap=2).dataflow
    assert [call.name for call in flow.calls if call.off_policy] == marked


@pytest.mark.slow
def test_a_users_algorithm_may_infer_its_own_old_log_probs(models, pool):
    graph = rr.Graph()
    actor = graph.model("actor", {"path": models.actor, **OPTIMIZER})
    rollout = actor.generate(graph.prompts, GENERATION, max_staleness=1)
    reward = graph.reward(rollout, [scores.vowels])
    old = actor.infer(rollout)
    actor.train(rr.blocks.PolicyLoss(), rollout, advantages=reward, sampled=rollout.logprobs, old=old)
    with harness.start(rr.Experiment(graph, PROMPTS, batch_size=4), pool) as run:
        assert [step.number for step in run.steps(2)] == [1, 2]


@pytest.mark.parametrize(("steps", "last"), [(3, 3), (100, 6)])
def test_of_steps_and_epochs_the_earlier_end_counts(models, steps, last):
    graph = rr.algorithms.sft({"path": models.actor, "schedule": "linear", "warmup_ratio": 0.34, "lr": 1})
    setup = rr.Experiment(graph, [{"text": "a b"}] * 8, batch_size=4, steps=steps, epochs=3).setup
    assert setup.last_step() == last
    warmup = last // 3
    assert setup.learning_rate("actor", last, 4 * last) == pytest.approx(1 / (last - warmup))


def test_a_tower_is_trained_if_there_is_one_and_a_missing_folder_is_planned_by_its_name(models):
    def tower_of(path):
        graph = rr.algorithms.sft({"path": path, "train_vision": "auto"})
        return rr.Experiment(graph, None).setup.resolved.outline("actor").shape.tower

    assert tower_of(models.actor) is None and tower_of("/models/Qwen3-8B") is None
    assert tower_of("/models/Qwen2.5-VL-7B-Instruct").trained
