"""An export is the trained model, as plain transformers and PEFT see it."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from planner.geometry.layout import Layout
from rlhf_ray.engines.infer import infer
from rlhf_ray.engines.messages import SamplingParams, TokenBatch
from rlhf_ray.engines.replica import Replica
from rlhf_ray.engines.training.trainer import Trainer
from rlhf_ray.models.checks import check_weights
from rlhf_ray.models.describe import describe_model
from rlhf_ray.models.exporting.export import finish_export, write_shard
from rlhf_ray.models.layers import attention_mixers
from rlhf_ray.models.spec import LoraSpec
from tests import tiny

from . import plain, ranks, small_updates

pytestmark = pytest.mark.slow


def train_and_export(spec, folder, batch):
    """Gives the trained replica. A known family is written in two shards."""
    replica = Replica(spec, ranks.alone(), dtype=torch.float32)
    trainer = Trainer(replica, ranks.UNCLIPPED, ranks.ONE)
    for _ in range(2):
        trainer.update(batch, ranks.WEIGHTED, lr=1e-2)
    shards = {}
    for name, tensor in replica.weights().items():
        shards.setdefault(name.startswith("layers.1."), {})[name] = tensor
    weight_map = {}
    for index, tensors in enumerate(shards.values()):
        weight_map |= write_shard(spec, tensors, folder, index, len(shards))
    finish_export(spec, folder, weight_map)
    return replica


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "hybrid"])
def test_a_language_model(model, tmp_path, family):
    spec, batch = model(family), ranks.sequences()
    found = ranks.joined([infer(train_and_export(spec, tmp_path, batch), batch, "logprobs", ranks.ONE)])
    plain.assert_close(found, plain.logprobs(plain.load(tmp_path).requires_grad_(False), batch))
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template == tiny.CHAT_TEMPLATE
    assert transformers.GenerationConfig.from_pretrained(tmp_path).eos_token_id == tiny.EOS_ID
    if family != "hybrid":
        before, after = (stored_tensors(folder) for folder in (spec.path, tmp_path))
        untrained = [name for name in before if plain.UNTRAINED.search(name)]
        assert bool(untrained) == (family in tiny.VISION or "router_correction" in spec.family.parameters)
        assert all(torch.equal(before[name], after[name]) for name in untrained)


def stored_tensors(folder):
    """An export has the makers' names for Gemma's tower, which transformers shortens when it saves."""
    return {
        name.replace("vision_tower.vision_model.", "vision_tower."): each
        for file in Path(folder).glob("*.safetensors")
        for name, each in load_file(file).items()
    }


@pytest.mark.parametrize(("family", "stock"), [("qwen2", False), ("gpt_neox", False), ("gemma3_text", True)])
def test_a_value_head_becomes_a_classifier(model, tmp_path, family, stock):
    batch = ranks.sequences()
    for tokens in batch.tokens:
        tokens[-1] = tiny.EOS_ID  # which is also the model's pad id
    replica = train_and_export(model(family, head="value", stock=stock), tmp_path, batch)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    padded = tokenizer.pad({"input_ids": [tokens.tolist() for tokens in batch.tokens]}, return_tensors="pt")
    expected = plain.load(tmp_path, classifier=True)(**padded).logits.detach()
    plain.assert_close(ranks.joined([infer(replica, batch, "scores", ranks.ONE)]), expected)
    again = describe_model(tmp_path, head="classifier")
    check_weights(again)
    plain.assert_close(ranks.joined([ranks.run_infer(ranks.alone(), again, batch, "scores")]), expected)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("llama", ()),
        ("qwen3", ("q_proj", "v_proj", "up")),
        ("gpt2", ()),
        ("gpt_neox", ()),
        ("mixtral", ()),
        ("qwen3_next", ("q_proj", "in_proj_qkvz", "out_proj")),
        ("deepseek_v3", ("q_a_proj", "kv_b_proj", "o_proj")),
        ("nemotron_h", ("in_proj", "q_proj")),
        ("gemma3", ("q_proj", "down_proj")),
        ("phi3", ()),
        ("hybrid", ()),
    ],
)
def test_lora(model, tmp_path, family, targets):
    spec, batch = model(family, lora=LoraSpec(3, 12, targets)), ranks.sequences()
    replica = train_and_export(spec, tmp_path, batch)
    base = plain.load(spec.path).requires_grad_(False)
    frozen = ranks.joined([infer(replica, batch, "logprobs", ranks.ONE, base_only=True)])
    plain.assert_close(frozen, plain.logprobs(base, batch))
    found = ranks.joined([infer(replica, batch, "logprobs", ranks.ONE)])
    assert np.abs(np.concatenate(found) - np.concatenate(frozen)).max() > 0.1
    plain.assert_close(found, plain.logprobs(plain.load(tmp_path).requires_grad_(False), batch))
    adapted = pytest.importorskip("peft").PeftModel.from_pretrained(base, tmp_path / "adapter")
    plain.assert_close(found, plain.logprobs(adapted, batch))


def test_lora_trains_a_value_head_too(model, tmp_path):
    spec, batch = model(head="value", lora=LoraSpec(2)), ranks.sequences()
    found = ranks.joined([infer(train_and_export(spec, tmp_path, batch), batch, "scores", ranks.ONE)])
    base = transformers.AutoModelForSequenceClassification.from_pretrained(spec.path, num_labels=1)
    adapted = pytest.importorskip("peft").PeftModel.from_pretrained(base, tmp_path / "adapter")
    plain.assert_close(found, [adapted(plain.ids(tokens)).logits[0].detach() for tokens in batch.tokens])


def adapted_tokens(mesh, spec, weights):
    from planner.geometry.shards import rank_pieces
    from rlhf_ray.engines.generation.builtin import generate
    from rlhf_ray.models.loading import piece_view

    replica = Replica(spec, mesh, dtype=torch.float32, load=False)
    for piece in rank_pieces(spec.shape, mesh.layout, mesh.rank, trained_only=True):
        piece_view(replica.weights(), piece).copy_(
            weights[piece.tensor][tuple(slice(*span) for span in piece.box)]
        )
    prompts, keys = ranks.prompts_and_keys([4, 9], 1)
    responses = generate(replica, prompts, 1, keys, SamplingParams(6, temperature=0), ranks.placed(mesh))
    return {response.index: response.tokens.tolist() for response in responses}


def test_decoding_keeps_an_adapter_of_latent_attention_that_merging_would_round_away(model):
    spec = model("deepseek_v3", lora=LoraSpec(3, targets=("kv_b_proj",)))
    replica = Replica(spec, ranks.alone(), dtype=torch.bfloat16)
    weights = {name.removeprefix("layers.0."): tensor for name, tensor in replica.weights().items()}
    weights["kv_up"].sign_().mul_(0.1875)
    weights["kv_up_lora_a"].fill_(2**-6)

    def decoded_logprobs():
        found = ranks.run_generate(ranks.alone(), spec, [1], 4, SamplingParams(16), replica=replica)
        return np.concatenate([response.logprobs[1:] for response in found.values()])

    calls = []
    attend = attention_mixers._attend_to_latents
    before = decoded_logprobs()
    with pytest.MonkeyPatch.context() as patch:

        def adapted_in_decoding_alone(*arguments):
            weights["kv_up_lora_b"].fill_(2**-7)
            merged = torch.addmm(weights["kv_up"], weights["kv_up_lora_b"], weights["kv_up_lora_a"])
            calls.append(torch.equal(merged, weights["kv_up"]))
            return attend(*arguments)

        patch.setattr(attention_mixers, "_attend_to_latents", adapted_in_decoding_alone)
        after = decoded_logprobs()
    assert calls and all(calls)
    assert not np.array_equal(before, after)


@pytest.mark.parametrize("family", ["qwen2", "deepseek_v3"])
def test_a_generator_needs_only_the_adapters(pool, model, tmp_path, family):
    spec = model(family, lora=LoraSpec(3, 12))
    weights = train_and_export(spec, tmp_path, ranks.sequences()).weights()
    expected = [
        plain.greedy(plain.load(tmp_path), prompt, 6) for prompt in ranks.prompts_and_keys([4, 9], 1)[0]
    ]
    assert ranks.joined(pool.run(adapted_tokens, Layout(tp=4), spec, weights)) == expected


def test_an_encoder_classifier(pool, tmp_path):
    spec = describe_model(tiny.save_encoder_classifier(tmp_path / "encoder"), head="classifier")
    check_weights(spec)
    assert spec.label_names == ("NEGATIVE", "POSITIVE")
    tokens = [np.array([2, *range(10, 10 + length), 3], np.int32) for length in (1, 9, 4)]
    batch = TokenBatch(tokens, [np.zeros(len(one), bool) for one in tokens], np.zeros(3, int))
    finish_export(
        spec,
        tmp_path,
        write_shard(spec, Replica(spec, ranks.alone(), dtype=torch.float32).weights(), tmp_path, 0, 1),
    )
    assert json.loads((tmp_path / "config.json").read_text())["id2label"] == {
        "0": "NEGATIVE",
        "1": "POSITIVE",
    }
    expected = [plain.load(tmp_path, classifier=True)(plain.ids(one)).logits[0].detach() for one in tokens]
    plain.assert_close(
        ranks.joined(pool.run(ranks.run_infer, Layout(dp=2), spec, batch, "scores", zero=3)), expected
    )


def test_a_merged_export_in_bfloat16_keeps_small_updates_and_says_what_rounding_added(tmp_path, said):
    replica, risen = small_updates.train_ten_small_updates(tmp_path / "base")
    spec, export = replica.spec, tmp_path / "export"
    finish_export(spec, export, write_shard(spec, replica.weights(), export, 0, 1))

    def mean_logprob(model):
        return np.concatenate(plain.logprobs(model.float().requires_grad_(False), small_updates.BATCH)).mean()

    before = mean_logprob(plain.load(spec.path).bfloat16())
    assert mean_logprob(plain.load(export)) - before == pytest.approx(risen, rel=0.1)
    assert len(said) == 1 and "lost precision" in said[0] and "`adapter` folder" in said[0]

    peft = pytest.importorskip("peft")
    adapted = peft.PeftModel.from_pretrained(plain.load(spec.path).bfloat16().float(), export / "adapter")
    assert mean_logprob(adapted) - before == pytest.approx(risen, rel=0.1)
    rounded_to_nearest = adapted.merge_and_unload().bfloat16()
    assert mean_logprob(rounded_to_nearest) - before < 0.7 * risen
