"""Which drafters a job takes for vLLM, and which it refuses before any worker starts. None of this needs vLLM."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import rlhf_ray as rr
from planner.geometry.layout import Layout
from planner.shapes.catalog import known_config
from planner.shapes.model import ModelShape
from rlhf_ray.engines.vllm.settings import VllmSettings
from rlhf_ray.errors import JobError
from rlhf_ray.experiment.drafters import describe_drafter
from rlhf_ray.models import draft_heads
from rlhf_ray.models.spec import ModelSpec

from .. import tiny
from ..harness import CLUSTER, PROMPTS
from ..scores import vowels
from . import heads
from .conftest import EVEN

# The keys that matter of configs as their makers write them.
LLAMA_LAYER = {"model_type": "llama", "hidden_size": 4096, "num_hidden_layers": 1, "vocab_size": 128256}
AUTHORS_EAGLE3 = LLAMA_LAYER | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": 32000}
SPECFORGE = AUTHORS_EAGLE3 | {"architectures": ["LlamaForCausalLMEagle3"]}
SPECULATORS = {
    "architectures": ["Eagle3Speculator"],
    "speculators_model_type": "eagle3",
    "speculators_config": {"verifier": {"name_or_path": "meta-llama/Llama-3.1-8B-Instruct"}},
    "target_hidden_size": None,
    "transformer_layer_config": LLAMA_LAYER,
}
LLAMA = "meta-llama/Llama-3.1-8B"


def named(name, **changes):
    config = known_config(name) | changes
    return ModelSpec(name, ModelShape.from_config(config), json.dumps(config))


def describe(folder, config, target):
    (folder / "config.json").write_text(json.dumps(config))
    return describe_drafter(str(folder), target)


def experiment(actor, drafter, **generation):
    graph = rr.algorithms.grpo(actor, [vowels], {"max_new_tokens": 4, "drafter": drafter, **generation})
    return rr.Experiment(graph, PROMPTS)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return heads.save_target(tmp_path_factory.mktemp("target"))


@pytest.mark.parametrize("config", [AUTHORS_EAGLE3, SPECFORGE, SPECULATORS])
def test_a_published_head_suits_its_own_model_alone(tmp_path, config):
    assert describe(tmp_path, config, named(LLAMA)).kind == "head"
    assert draft_heads.head_method(config) == "eagle3"
    with pytest.raises(JobError, match=r"another model than .*hidden states of size 4096, and not 8192"):
        describe(tmp_path, config, named("meta-llama/Llama-3.1-70B"))
    with pytest.raises(JobError, match="128256 rows, and not 151936"):
        describe(tmp_path, config, named("Qwen/Qwen3-8B"))


@pytest.mark.parametrize(
    "config, message",
    [
        (SPECULATORS, "it was trained for meta-llama/Llama-3.1-8B-Instruct"),
        (SPECFORGE | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}}, "layer 29, of 16"),
        (SPECULATORS | {"speculators_model_type": "dflash"}, "a kind of head that does not run"),
        ({"medusa_num_heads": 4}, "a kind of head that does not run"),
        (LLAMA_LAYER | {"architectures": ["DominoDraftModel"]}, "a kind of head that does not run"),
    ],
)
def test_other_heads_are_refused(tmp_path, config, message):
    with pytest.raises(JobError, match=message):
        describe(tmp_path, config, named(LLAMA, num_hidden_layers=16))


def test_a_head_for_a_sibling_of_the_same_width_is_refused(tmp_path):
    config = SPECFORGE | {"hidden_size": 5120, "vocab_size": 151936, "intermediate_size": 25600}
    assert describe(tmp_path, config, named("Qwen/Qwen3-32B")).kind == "head"
    with pytest.raises(JobError, match="the sizes of qwen/qwen3-32b"):
        describe(tmp_path, config, named("Qwen/Qwen3-14B"))
    like_8b = config | {"hidden_size": 4096, "intermediate_size": 12288}
    assert describe(tmp_path, like_8b, named("Qwen/Qwen3-235B-A22B")).kind == "head"


def test_a_small_model_of_another_family_is_refused_by_its_name():
    assert describe_drafter("Qwen/Qwen2.5-0.5B", named("Qwen/Qwen2.5-7B"), by_name=True).kind == "model"
    with pytest.raises(JobError, match=r"another tokenizer .* 128,256 tokens, and not 151,936"):
        describe_drafter("meta-llama/Llama-3.2-1B", named("Qwen/Qwen3-8B"), by_name=True)


def test_its_weights_tell_a_first_eagle_head_from_a_model_of_one_layer(target, tmp_path):
    drafters = heads.save_eagle(tmp_path / "head"), heads.save_small_model(tmp_path / "small")
    kinds = [experiment(target, each).setup.resolved.drafters["actor_gen"].kind for each in drafters]
    assert kinds == ["head", "model"]


@pytest.mark.parametrize("name", ["deepseek-ai/DeepSeek-V3", "zai-org/GLM-4.5", "Qwen/Qwen3.5-9B"])
def test_mtp_plans_by_the_name_of_a_model_that_has_it(name):
    assert describe_drafter("mtp", named(name)).kind == "mtp"


@pytest.mark.parametrize("name", ["Qwen/Qwen3-235B-A22B", "moonshotai/Kimi-K2", "nvidia/Nemotron-H-8B"])
def test_mtp_is_refused_for_a_model_without_one(name):
    with pytest.raises(JobError, match=r"generation\.drafter: it is mtp, but .* has no MTP head"):
        describe_drafter("mtp", named(name))


def test_missing_and_damaged_weights_of_a_head_are_found_with_the_models_own(target, tmp_path):
    stripped = heads.save_target(tmp_path / "glm", "glm4_moe", num_nextn_predict_layers=1)
    with pytest.raises(JobError, match=r"the files of .* have no MTP head"):
        _ = experiment(stripped, "mtp").setup.resolved.checked_specs
    head = heads.save_eagle3(tmp_path / "head", target)
    weights = Path(head, "model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(JobError, match=r"generation\.drafter: .* is truncated"):
        _ = experiment(target, head).setup.resolved.checked_specs


def test_a_head_takes_vllm_and_no_other_engine(target, tmp_path):
    head = heads.save_eagle(tmp_path / "head")
    assert experiment(target, head).plan(CLUSTER).engines == {"actor_gen": "vllm"}
    with pytest.raises(
        JobError, match=r"drafter is a head, which needs vLLM, but generation\.engine is builtin"
    ):
        experiment(target, head, engine="builtin").plan(CLUSTER)


@pytest.mark.parametrize(
    "changes, message",
    [({"vocab_size": 320}, "embedding rows, and not 320"), ({"max_position_embeddings": 8}, "8 positions")],
)
def test_a_small_model_that_vllm_cannot_run_is_refused(target, tmp_path, changes, message):
    small = tiny.save_model(tmp_path, **EVEN, **changes)
    with pytest.raises(JobError, match=message):
        experiment(target, small, engine="vllm").plan(CLUSTER)


def test_an_engine_stays_for_shorter_drafts():
    target = named("Qwen/Qwen3-30B-A3B")
    running = VllmSettings(target, "bfloat16", Layout(), 100, 64, 4, 256, 64, True, draft_schedule=((8, 3),))
    assert running.serves(replace(running, draft_schedule=((2, 2), (16, 1))))
    assert not running.serves(replace(running, draft_schedule=((8, 4),)))
    assert not running.serves(replace(running, max_tokens=128))
