"""Our table of defaults, and the update of an imported job, against the installed TRL."""

import dataclasses
import importlib
import json
import shlex
from pathlib import Path

import pytest
import torch
import yaml

from rlhf_ray.importing.command import import_job
from rlhf_ray.importing.trl import launch
from rlhf_ray.importing.trl.models import QUERY_AND_VALUE_TYPES
from rlhf_ray.importing.trl.table import COMMAND_DEFAULTS, TABLE
from rlhf_ray.jobfile import load_job

from .. import harness, plain, scores, tiny

pytestmark = pytest.mark.slow

SHARED = (
    "--reward_funcs tests.scores.vowels --use_cpu --bf16 False --learning_rate 0.01 --adam_epsilon 1e-3 "
    "--num_generations 4 --per_device_train_batch_size 4 --gradient_accumulation_steps 2 --max_completion_length 7 "
    "--temperature 0.9 --no_shuffle_dataset --save_strategy no --max_steps 4 --logging_steps 1 "
    "--gradient_checkpointing False"
)
CASES = {
    "defaults with a KL term": "grpo --beta 0.5 --weight_decay 0.1 --warmup_steps 2",
    "two passes": "grpo --beta 0.5 --loss_type grpo --scale_rewards batch --num_iterations 2 --epsilon 0.02 "
    "--epsilon_high 0.03 --delta 1.05 --lr_scheduler_type constant",
    "truncated ones masked": "grpo --mask_truncated_completions --loss_type dr_grpo --scale_rewards none "
    "--lr_scheduler_type cosine --reward_weights 0.5",
    "cispo": "grpo --loss_type cispo --epsilon_high 1.02 --num_iterations 2 --lr_scheduler_type constant",
    "rloo": "rloo --max_grad_norm 0",
}


def parser_of(command):
    return importlib.import_module(f"trl.scripts.{command}").make_parser()


def defaults_of(command):
    found = {}
    for kind in parser_of(command).dataclass_types:
        for field in dataclasses.fields(kind):
            has_factory = field.default_factory is not dataclasses.MISSING
            found[field.name] = field.default_factory() if has_factory else field.default
    return found


@pytest.mark.parametrize("command", COMMAND_DEFAULTS)
def test_our_defaults_are_those_of_trl(command):
    theirs = defaults_of(command)
    ours = (
        TABLE.defaults
        | COMMAND_DEFAULTS[command]
        | {name: each.values[0] for name, each in TABLE.unsupported.items()}
    )
    shared = ours.keys() & theirs.keys()
    assert {name: ours[name] for name in shared} == {name: theirs[name] for name in shared}
    others = theirs.keys() - ours.keys()
    assert [
        name for name in others if not (TABLE.planned.fullmatch(name) or TABLE.idle.fullmatch(name))
    ] == []
    assert ours.keys() - {"mixed_precision"} <= defaults_of("grpo").keys() | defaults_of("rloo").keys()


def test_what_we_know_of_pefts_targets_and_of_trls_accelerate_configs():
    import trl
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as targets

    assert {tuple(targets[kind]) for kind in QUERY_AND_VALUE_TYPES} == {("q_proj", "v_proj")}
    stages = {}
    for file in Path(trl.__file__).with_name("accelerate_configs").glob("*.yaml"):
        config = yaml.safe_load(file.read_text())
        assert config["num_processes"] == launch.BUILT_IN_PROCESSES
        is_fsdp = config["distributed_type"] == "FSDP"
        stages[file.stem] = 3 if is_fsdp else config.get("deepspeed_config", {}).get("zero_stage", 0)
    assert stages == launch.BUILT_IN_CONFIGS


def train_with_trl(command, words, samples):
    """TRL's own trainer, from the same command line, with our samples in place of those that it would draw."""
    import datasets
    import trl

    _, config, model, _ = parser_of(command).parse_args_and_config(words)
    steps = iter(plain.by_step(samples))

    class Replaying(trl.GRPOTrainer if command == "grpo" else trl.RLOOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            step = next(steps)
            assert [list(ids) for ids in prompt_ids] == [sample["prompt_ids"] for sample in step]
            responses = [sample["response_ids"] for sample in step]
            return (responses, None, None) if command == "grpo" else responses

    rows = datasets.Dataset.from_list(harness.PROMPTS)
    trainer = Replaying(
        model=model.model_name_or_path, reward_funcs=[scores.vowels], args=config, train_dataset=rows
    )
    trainer.train()
    assert next(steps, None) is None
    return trainer


@pytest.fixture(scope="module")
def actor(tmp_path_factory):
    """Its end token is likely enough for some responses to stop early."""
    path = tiny.save_model(tmp_path_factory.mktemp("trl") / "actor", attention_dropout=0)
    model = plain.language_model(path)
    with torch.no_grad():
        model.lm_head.weight[tiny.EOS_ID] *= 6
        # We never draw the rows beyond the tokenizer's, which TRL counts in its softmax.
        model.resize_token_embeddings(tiny.TOKENS)
    model.save_pretrained(path)
    return path


@pytest.mark.parametrize("case", CASES)
def test_an_imported_job_makes_the_update_that_trl_makes(case, actor, pool, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, harness.PROMPTS)))
    command, *flags = shlex.split(CASES[case])
    paths = [
        "--model_name_or_path",
        actor,
        "--dataset_name",
        tmp_path / "rows.jsonl",
        "--output_dir",
        tmp_path / "out",
    ]
    words = [*map(str, paths), *shlex.split(SHARED), *flags]
    import_job("trl", [command, *words], tmp_path / "job.yaml")
    job = load_job(tmp_path / "job.yaml")
    ours = harness.train(job.experiment(), pool, steps=job.steps)
    assert {sample["truncated"] for sample in ours.samples} == {False, True}

    trainer = train_with_trl(command, words, ours.samples)
    rewards = [line["reward"] for line in trainer.state.log_history if "reward" in line]
    assert rewards == pytest.approx([line["reward"] for line in ours.metrics], rel=1e-5)
    theirs = trainer.model
    start = plain.language_model(actor)
    assert (theirs.lm_head.weight - start.lm_head.weight).abs().max() > 5e-3
    harness.assert_weights(ours.weights["actor"], theirs)
