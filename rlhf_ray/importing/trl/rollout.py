"""TRL's rewards, data, sampling and logging, as the keys of a job."""

import os
from pathlib import Path
from typing import Any

from pydantic import Json, PositiveInt

from ...errors import JobError
from ...util.trees import as_list
from ..common_keys import note_package, set_output, set_sampling, set_trackers
from ..draft import JobDraft

# The rewards that TRL's command knows by name, and the arguments that it gives each.
NAMED_REWARDS: dict[str, dict[str, Any]] = {
    "accuracy_reward": {},
    "reasoning_accuracy_reward": {},
    "think_format_reward": {},
    "get_soft_overlong_punishment": {"max_completion_len": 1280, "soft_punish_cache": 256},
}
Options = dict[str, Any] | Json[dict[str, Any]] | None


def import_rewards(draft: JobDraft) -> None:
    settings = draft.settings
    rewards: list[dict[str, Any]] = []
    if settings.read("reward_model_name_or_path"):
        rewards.append({"model": draft.locate_model(settings.read("reward_model_name_or_path", str))})
    for name in as_list(settings.read("reward_funcs", str | list[str] | None) or []):
        rewards.append(_locate_function(draft, name))
    if not rewards:
        raise JobError(
            "--reward_funcs or --reward_model_name_or_path is required. If your script passes its functions in "
            "Python, name them here, as in --reward_funcs my_rewards.correct."
        )
    if settings.read("reward_weights") is not None:
        weights = settings.parse("reward_weights", as_list(settings.read("reward_weights")), list[float])
        if len(weights) != len(rewards):
            raise JobError(f"--reward_weights has {len(weights)} numbers, for {len(rewards)} rewards.")
        for reward, weight in zip(rewards, weights, strict=True):
            reward["weight"] = weight
    draft.set("rewards", rewards, "reward_model_name_or_path", "reward_funcs", "reward_weights")


def _locate_function(draft: JobDraft, name: str) -> dict[str, Any]:
    if name in NAMED_REWARDS:
        note_package(draft, "trl", "trl math_verify")
        kwargs = {"kwargs": dict(NAMED_REWARDS[name])} if NAMED_REWARDS[name] else {}
        return {"function": f"trl.rewards:{name}", **kwargs}
    module, dot, function = name.rpartition(".")
    if not dot:
        raise JobError(
            f"--reward_funcs has {name!r:.80}. Give module.function, or one of {', '.join(NAMED_REWARDS)}."
        )
    # TRL looks in the working directory first.
    file = module.replace(".", "/") + ".py"
    return {"function": f"{draft.locate_file(file) if Path(file).is_file() else module}:{function}"}


def import_data(draft: JobDraft) -> None:
    settings = draft.settings
    evaluates = settings.read("eval_strategy", str) != "no"
    if settings.read("datasets"):
        mixture = settings.read("datasets", list[dict[str, Any]])
        draft.set("data.train", [_locate_part(draft, part) for part in mixture], "datasets")
    else:
        name = settings.read_required("dataset_name")
        config = settings.read("dataset_config", str | None)
        train = _locate_split(draft, name, config, settings.read("dataset_train_split", str))
        draft.set("data.train", train, "dataset_name", "dataset_config", "dataset_train_split")
        if evaluates:
            held_out = _locate_split(draft, name, config, settings.read("dataset_test_split", str))
            draft.set("data.eval", held_out, "eval_strategy", "dataset_test_split")
    if not settings.read("shuffle_dataset", bool):
        draft.set("data.shuffle", False, "shuffle_dataset")
    draft.set(
        "data.chat_template_kwargs",
        settings.read("chat_template_kwargs", Options) or {},
        "chat_template_kwargs",
    )
    if "max_prompt_length" in settings.given and settings.read("max_prompt_length"):
        # Earlier releases cut the start of a longer prompt.
        draft.carry("data.max_prompt_tokens", "max_prompt_length", PositiveInt)
        draft.set("data.overlong", "truncate", "max_prompt_length")


def _locate_part(draft: JobDraft, part: dict[str, Any]) -> str:
    others = [name for name, value in part.items() if value and name not in ("path", "name", "split")]
    if others or "path" not in part:
        draft.settings.refuse(
            "datasets", "We take the path, name and split of each. See data.train and data.weights."
        )
    return _locate_split(draft, str(part.get("path")), part.get("name"), part.get("split") or "train")


def _locate_split(draft: JobDraft, name: str, config: str | None, split: str) -> str:
    located = draft.locate_rows(name)
    if Path(name).is_file():
        return located
    if config:
        if Path(name).is_dir():
            draft.settings.refuse(
                "dataset_config", "We read no configs of a folder. Give the folder of that one."
            )
        return f"{located}:{config}:{split}"
    return located if split == "train" else f"{located}:{split}"


def import_generation(draft: JobDraft) -> None:
    settings = draft.settings
    draft.carry("generation.samples_per_prompt", "num_generations", PositiveInt)
    settings.read_required("max_completion_length", PositiveInt)
    draft.carry("generation.max_new_tokens", "max_completion_length", PositiveInt)
    if settings.peek("use_vllm", bool) and settings.peek("vllm_max_model_length"):
        draft.carry("generation.max_total_tokens", "vllm_max_model_length", PositiveInt)
    set_sampling(draft, "generation", temperature="temperature", top_p="top_p", top_k="top_k")
    our_names = {
        "min_new_tokens": "min_new_tokens",
        "min_tokens": "min_new_tokens",
        "stop": "stop",
        "stop_strings": "stop",
        "stop_token_ids": "stop_token_ids",
    }
    for name, value in (settings.read("generation_kwargs", Options) or {}).items():
        if name in our_names:
            draft.set(f"generation.{our_names[name]}", value, "generation_kwargs")
        else:
            settings.refuse("generation_kwargs", f"Of these we take only {', '.join(our_names)}.")
    if "data.eval" in draft.entries:
        source = (
            "num_generations" if settings.read("num_generations_eval") is None else "num_generations_eval"
        )
        draft.carry("evaluation.samples_per_prompt", source, PositiveInt)


def import_trainer(draft: JobDraft) -> None:
    settings = draft.settings
    draft.carry("seed", "seed", int)
    if settings.read("output_dir"):
        set_output(draft, settings.read("output_dir", str), "output_dir")
    options = {
        "wandb": {
            "project": os.environ.get("WANDB_PROJECT", "huggingface"),
            "name": settings.read("run_name"),
        },
        "tensorboard": {},
        "mlflow": {},
    }
    names = as_list(settings.read("report_to", str | list[str] | None) or [])
    set_trackers(draft, names, options, "report_to")
    if settings.peek("push_to_hub", bool):
        draft.note("Nothing is pushed to the Hub. Upload the run's export/actor folder yourself.")
    if settings.given.get("env"):
        draft.note("The config's `env` is not in the job. Set those variables where you run it.")
