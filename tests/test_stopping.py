"""Training, sampling, rewards and exports agree on where a turn ends, and on its text."""

import json
from pathlib import Path

import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import WordLevel

import rlhf_ray as rr
from rlhf_ray.data import load_dataset
from rlhf_ray.data.responses.decoding import ResponseDecoder
from rlhf_ray.models.describe import TRAINED_HERE, describe_model
from rlhf_ray.rewards.models import classifier_ids, query_ids
from rlhf_ray.rewards.scores import RewardSample

from . import harness, plain, scores, tiny
from .data.rows import assistant, examples, user


@pytest.fixture
def base(tmp_path):
    """Its EOS is 0, and its template ends a turn with 2."""
    path = tiny.save_model(tmp_path / "base", eos_token_id=0)
    tokenizer = tiny.tokenizer()
    tokenizer.eos_token = tiny.BOS
    tokenizer.save_pretrained(path)
    return Path(path)


def checked(model, rows, **generation):
    setup = rr.Experiment(rr.algorithms.grpo(str(model), [scores.vowels], generation), rows).setup
    setup.check()
    return setup.prepared


def test_an_export_stops_at_the_token_that_it_was_tuned_to_end_with(base, pool, tmp_path):
    experiment = rr.Experiment(rr.algorithms.sft(str(base)), [{"messages": [user("Q"), assistant("A")]}])
    with harness.start(experiment, pool) as run:
        run.export("actor", tmp_path / "tuned")
    assert transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "tuned"
    ).generation_config.eos_token_id == [0, 2]


def test_sampling_stops_at_the_templates_end_of_turn_in_a_conversation_alone(base):
    assert checked(base, [{"prompt": [user("Q")]}]).samplings["actor_gen"].stop_ids == (0, 2)
    assert checked(base, [{"prompt": "Q"}]).samplings["actor_gen"].stop_ids == (0,)


@pytest.mark.parametrize("stated", [None, {"eos_token_id": [9, 2]}])
def test_sampling_stops_where_transformers_does(stated, tmp_path):
    path = Path(tiny.save_model(tmp_path, eos_token_id=[2, 5]))
    (path / "generation_config.json").unlink()
    if stated:
        (path / "generation_config.json").write_text(json.dumps(stated))
    wanted = transformers.AutoModelForCausalLM.from_pretrained(path).generation_config.eos_token_id
    assert set(checked(path, [{"prompt": "Q"}]).samplings["actor_gen"].stop_ids) == set(wanted) != {2}


def test_a_response_keeps_the_space_after_its_prompt():
    words = ["<unk>", "▁a", "▁The", "▁sky", "▁is", "▁blue"]
    backend = Tokenizer(WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    assert tokenizer.decode([5]) == "blue"
    prompts = ["The sky is", [user("The "), assistant("sky is")], [user("The sky is")]]
    rows, blue = examples([{"prompt": each} for each in prompts], "prompts", tokenizer), [np.array([5])] * 3
    assert ResponseDecoder(tokenizer).texts(rows, blue) == [" blue", " blue", "blue"]
    assert ResponseDecoder(tokenizer).continuations(blue) == [" blue"] * 3


def test_special_tags_reach_rewards_and_other_special_tokens_do_not(tmp_path):
    path, tokenizer = tiny.save_model(tmp_path), tiny.tokenizer()
    tokenizer.add_special_tokens(
        {"additional_special_tokens": ["<think>", "</think>", "<answer>", "</answer>"]}
    )
    tokenizer.save_pretrained(path)
    text = "<think>a</think><answer>b</answer>"
    rows, response = [{"prompt": "Q"}], [np.array(tokenizer.encode(f"{tiny.START}{text}{tiny.EOS}"))]
    for skip, wanted in ((False, tiny.START + text), (True, text)):
        decoder = checked(path, rows, skip_special_tokens=skip).decoders["actor_gen"]
        assert decoder.texts(examples(rows, "prompts", tokenizer), response) == [wanted]


@pytest.mark.parametrize("prompt", ["Q:", [user("Q")], [user("Q"), assistant("So")]])
def test_a_reward_model_of_ours_reads_the_tokens_that_it_was_trained_on(prompt):
    tokenizer = tiny.tokenizer(bos=True)
    (pair,) = load_dataset(
        [{"prompt": prompt, "chosen": " yes", "rejected": " no"}], "pairs", tokenizer
    ).take([0])
    (example,) = examples([{"prompt": prompt}], "prompts", tokenizer)
    (ids,) = classifier_ids([RewardSample(example, np.empty(0), " yes", " yes")], tokenizer, None, True)
    trained = pair.sequences[0].ids.tolist()
    assert ids.tolist() == trained and ids[-1] == tiny.EOS_ID

    # As /get_reward has them: cut before their end, with it, and with what a template puts after it.
    queries = [example.prompt_text + " yes" + ending for ending in ("", tiny.EOS, f"{tiny.EOS}\n")]
    assert [ids.tolist() for ids in query_ids(queries, tokenizer, True)] == [trained] * 3


def test_a_job_reads_a_cut_response_at_the_trained_token_and_counts_cut_inputs(models, pool, tmp_path):
    path = Path(tiny.save_model(tmp_path, labels=1, max_position_embeddings=12))
    config = json.loads((path / "config.json").read_text())
    (path / "config.json").write_text(json.dumps(config | {TRAINED_HERE: True}))
    rows = [{"prompt": "Q:"}, {"prompt": "0123456789"}]

    def experiment(max_new_tokens):
        generation = {"max_new_tokens": max_new_tokens, "min_new_tokens": max_new_tokens}
        return rr.Experiment(
            rr.algorithms.generate(models.actor, generation, [{"model": str(path)}]), rows, batch_size=2
        )

    with harness.start(experiment(4), pool) as run:
        (step,) = run.steps(1)
    model = plain.classifier(path)
    for sample in step.samples.to_pylist():
        ids = [*sample["prompt_ids"], *sample["response_ids"], tiny.EOS_ID][-12:]
        assert sample["reward"] == pytest.approx(plain.head(model, ids)[-1].item(), abs=1e-5)
    assert step.metrics["reward/reward/inputs_cut"] == 0.5
    with pytest.raises(
        rr.JobError, match=r"generation\.max_new_tokens allows 12 tokens, and the reward model"
    ):
        experiment(12).setup.check()


def test_an_exported_reward_model_says_that_it_was_trained_here(models, pool, tmp_path):
    pairs = [{"prompt": "Q", "chosen": "yes", "rejected": "no"}]
    with harness.start(rr.Experiment(rr.algorithms.reward_model(models.actor), pairs), pool) as run:
        run.export("reward", tmp_path / "ours")
    assert describe_model(str(tmp_path / "ours"), head="classifier").scores_at_turn_end
    assert not describe_model(models.reward, head="classifier").scores_at_turn_end
