"""Describing and checking models: what is refused, what goes to the stock path, and what just works."""

import json
import pickle
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from jobs.benchmarks.flows import fixed_work, grpo
from planner.estimator.estimate import estimate
from planner.geometry.layout import Layout, Placement
from planner.geometry.shards import parameter_count
from planner.hardware.cluster import Cluster
from planner.shapes import families
from planner.shapes.model import ModelShape
from rlhf_ray.errors import JobError
from rlhf_ray.models.checks import check_weights
from rlhf_ray.models.describe import describe_model
from rlhf_ray.models.spec import LoraSpec
from tests import tiny
from tests.engines import plain, ranks


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def assert_matches_transformers(folder):
    spec, batch = describe_model(folder, head="lm"), ranks.sequences()
    check_weights(spec)
    found = ranks.joined([ranks.run_infer(ranks.alone(), spec, batch, "logprobs")])
    plain.assert_close(found, plain.logprobs(plain.load(folder).requires_grad_(False), batch))
    return spec


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_defaults_are_those_of_transformers(family):
    config = transformers.AutoConfig.for_model(family)
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(config.get_text_config()).num_parameters()
    shape = ModelShape.from_config({"model_type": family})
    assert shape == replace(ModelShape.from_config(config.to_dict()), tower=None)
    assert parameter_count(shape) == count


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_guard_passes(tmp_path, family):
    spec = describe_model(tiny.save_model(tmp_path, family), head="value")
    check_weights(spec)
    assert spec.notice is None
    assert "numerics" in vars(pickle.loads(pickle.dumps(spec)))


LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"rope_scaling": {"rope_type": "llama3", **LLAMA3}}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "relu2", "head_dim": 4}),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}),
        (
            "gemma3_text",
            {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "attn_logit_softcapping": 1.0},
        ),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False}),
        ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "rotary_pct": 0.5}),
        ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [1]}),
        ("deepseek_v3", {"rope_interleave": False, "attention_bias": True, "norm_topk_prob": False}),
        ("nemotron_h", {"moe_latent_size": None, "use_conv_bias": False}),
    ],
)
def test_config_options(tmp_path, family, options):
    assert assert_matches_transformers(tiny.save_model(tmp_path, family, **options)).shape.splittable


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("nemotron_h", {"use_bias": True}, "use_bias"),
    ],
)
def test_an_option_that_we_lack_goes_to_the_stock_path(tmp_path, family, options, reason):
    spec = assert_matches_transformers(tiny.save_model(tmp_path, family, **options))
    assert not spec.shape.splittable
    assert reason in spec.notice


def test_the_guard_catches_a_wrong_family(tmp_path, monkeypatch):
    monkeypatch.setitem(families.FAMILIES, "mistral", replace(families.FAMILIES["mistral"], windows="none"))
    with pytest.raises(JobError, match="does not match transformers"):
        check_weights(describe_model(tiny.save_model(tmp_path, "mistral", sliding_window=9), head="lm"))


def test_sharded_pickled_and_unprefixed_checkpoints(tmp_path):
    original = plain.load(tiny.save_model(tmp_path / "one", "gpt2"))
    original.save_pretrained(tmp_path / "sharded", max_shard_size="60KB")
    assert_matches_transformers(tmp_path / "sharded")
    original.config.save_pretrained(tmp_path / "pickled")
    torch.save(original.transformer.state_dict(), tmp_path / "pickled" / "pytorch_model.bin")
    assert_matches_transformers(tmp_path / "pickled")
    min((tmp_path / "sharded").glob("*.safetensors")).unlink()
    with pytest.raises(JobError, match="lacks model-00001"):
        check_weights(describe_model(tmp_path / "sharded", head="lm"))


@pytest.mark.parametrize("stock", [False, True])
def test_bad_weights_are_refused(tmp_path, stock):
    def refused(message):
        with pytest.raises(JobError, match=message):
            check_weights(describe_model(tmp_path, head="lm", stock=stock))

    tiny.save_model(tmp_path)
    edit_config(tmp_path, intermediate_size=38)
    refused("mlp")
    edit_config(tmp_path, intermediate_size=37)
    file = tmp_path / "model.safetensors"
    save_file(
        {name: value.clone() for name, value in load_file(file).items() if name != "model.norm.weight"}, file
    )
    refused("model.norm.weight")
    file.write_bytes(file.read_bytes()[:-10])
    refused("truncated")
    file.unlink()
    refused("no weights")


def test_a_tie_that_the_checkpoint_contradicts_is_refused(tmp_path):
    tiny.save_model(tmp_path)
    edit_config(tmp_path, tie_word_embeddings=True)
    with pytest.raises(JobError, match="tie_word_embeddings"):
        check_weights(describe_model(tmp_path, head="lm"))


def test_heads(tmp_path):
    lm, one, two = (tiny.save_model(tmp_path / str(labels), labels=labels) for labels in (None, 1, 2))
    assert [describe_model(path, head="value").fresh_head for path in (lm, one, two)] == [True, False, True]
    assert describe_model(two, head="classifier").label_names == ("LABEL_0", "LABEL_1")
    with pytest.raises(JobError, match="not a sequence classifier"):
        describe_model(lm, head="classifier")
    with pytest.raises(JobError, match="lm_head"):
        check_weights(describe_model(one, head="lm"))
    batch = ranks.sequences()
    scores = [
        ranks.run_infer(ranks.alone(), describe_model(two, head="value", seed=seed), batch, "scores")[0]
        for seed in (0, 0, 1)
    ]
    assert scores[0] == scores[1] != scores[2]


def test_wrong_descriptions_are_refused(tmp_path):
    with pytest.raises(JobError, match=r"no config\.json"):
        describe_model(tmp_path, head="lm")
    with pytest.raises(JobError, match="not a folder"):
        describe_model(tmp_path / "no" / "such", head="lm")
    tiny.config("mixtral").save_pretrained(tmp_path)
    with pytest.raises(JobError, match="Choose among q, k, v, out"):
        describe_model(tmp_path, head="lm", lora=LoraSpec(2, targets=("up_proj",)))
    edit_config(tmp_path, quantization_config={"quant_method": "awq"})
    with pytest.raises(JobError, match="quantized"):
        describe_model(tmp_path, head="lm")
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(JobError, match="JSON"):
        describe_model(tmp_path, head="lm")


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_when_allowed(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder, batch = tmp_path / "model", ranks.sequences()
    expected = plain.logprobs(plain.load(tiny.save_model(folder)).requires_grad_(False), batch)
    (folder / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    edit_config(folder, model_type="own", auto_map=classes)
    with pytest.raises(JobError, match="trust_remote_code"):
        describe_model(folder, head="lm")
    spec = describe_model(folder, head="lm", trust_remote_code=True)
    plain.assert_close(ranks.joined([ranks.run_infer(ranks.alone(), spec, batch, "logprobs")]), expected)


def test_a_known_family_is_described_without_torch(tmp_path):
    tiny.config("qwen3").save_pretrained(tmp_path)
    script = (
        "import sys; from rlhf_ray.models.describe import describe_model; describe_model(sys.argv[1], head='lm'); "
        "assert not {'torch', 'transformers', 'ray'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=60)


@pytest.mark.parametrize(
    "kind", ["cohere2", "gemma4_text", "jamba", "falcon_h1", "mamba2", "zamba2", "bloom", "blt"]
)
def test_other_architectures_get_a_plan_and_a_notice(tmp_path, kind):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    spec = describe_model(tmp_path, head="lm")
    assert "stock forward pass" in spec.notice
    at = Placement(range(8), Layout(dp=8))
    plan = estimate(
        grpo(spec.shape, fixed_work(8, 16, 16)),
        Cluster(1, 8, "h100"),
        dict.fromkeys(("actor_gen", "ref_inf", "actor_train"), at),
    )
    assert min(plan.peak_memory_gib) > 2 * parameter_count(spec.shape) / 2**30
