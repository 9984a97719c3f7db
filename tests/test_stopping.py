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
from rlhf_ray.data.decoding import ResponseDecoder
from rlhf_ray.models.describe import describe_model
from rlhf_ray.rewards import RewardSample, classifier_ids

from . import harness, scores, tiny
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
    return setup.resolved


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


@pytest.mark.parametrize("prompt", ["Q:", [user("Q")], [user("Q"), assistant("So")]])
def test_a_reward_model_of_ours_reads_the_tokens_that_it_was_trained_on(prompt):
    tokenizer = tiny.tokenizer(bos=True)
    (pair,) = load_dataset(
        [{"prompt": prompt, "chosen": " yes", "rejected": " no"}], "pairs", tokenizer
    ).take([0])
    (example,) = examples([{"prompt": prompt}], "prompts", tokenizer)
    (ids,) = classifier_ids([RewardSample(example, np.empty(0), " yes", " yes")], tokenizer, None, True)
    assert ids.tolist() == pair.sequences[0].ids.tolist() and ids[-1] == tiny.EOS_ID


def test_an_exported_reward_model_says_that_it_was_trained_here(models, pool, tmp_path):
    pairs = [{"prompt": "Q", "chosen": "yes", "rejected": "no"}]
    with harness.start(rr.Experiment(rr.algorithms.reward_model(models.actor), pairs), pool) as run:
        run.export("reward", tmp_path / "ours")
    assert describe_model(str(tmp_path / "ours"), head="classifier").scores_at_turn_end
    assert not describe_model(models.reward, head="classifier").scores_at_turn_end
