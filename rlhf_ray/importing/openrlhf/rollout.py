"""OpenRLHF's data, sampling and run, as the keys under `data`, `generation` and `evaluation`, and the top level."""

from pathlib import Path

from pydantic import PositiveInt

from ..common_keys import (
    MOST_TURNS,
    count_whole_batches,
    set_checkpoints,
    set_output,
    set_sampling,
    set_trackers,
)
from ..draft import JobDraft


def import_data(draft: JobDraft) -> None:
    settings = draft.settings
    _import_sources(draft, "data.train", "data.prompt_dataset", "data.prompt_split")
    if settings.read("data.prompt_probs"):
        shares = str(settings.read("data.prompt_probs")).split(",")
        draft.set(
            "data.weights", settings.parse("data.prompt_probs", shares, list[float]), "data.prompt_probs"
        )
    if settings.is_changed("data.max_samples"):
        draft.carry("data.max_rows", "data.max_samples", PositiveInt)
        if "," in settings.read("data.prompt_dataset", str):
            settings.refuse("data.max_samples", "Our limit is for each source. Join them, or leave it out.")

    sources = {"prompt": "data.input_key", "label": "data.label_key", "images": "data.image_key"}
    columns = {}
    for ours, source in sources.items():
        if settings.read(source, str | None) not in (None, ours):
            columns[ours] = settings.read(source, str)
    draft.set("data.columns", columns, *[sources[ours] for ours in columns])
    draft.carry("data.chat", "data.apply_chat_template", bool)
    draft.set("data.overlong", "truncate", remark="OpenRLHF cuts the start of a long prompt")


def import_generation(draft: JobDraft) -> None:
    settings = draft.settings
    draft.carry("generation.samples_per_prompt", "rollout.n_samples_per_prompt", PositiveInt)
    total_tokens = settings.read("data.max_len", PositiveInt)
    new_tokens = settings.read("rollout.max_new_tokens", PositiveInt | None)
    if settings.read("train.agent_func_path"):
        # An episode goes on until it has no room. The limit on a response only keeps that much from the prompt.
        draft.set("generation.max_new_tokens", total_tokens - 1, "data.max_len")
        draft.set("generation.max_total_tokens", total_tokens, "data.max_len")
        if new_tokens:
            draft.set(
                "data.max_prompt_tokens", total_tokens - new_tokens, "data.max_len", "rollout.max_new_tokens"
            )
        draft.set("generation.max_observation_tokens", total_tokens, "data.max_len")
        draft.set("generation.max_episode_tokens", total_tokens - 1, "data.max_len")
        draft.set("generation.max_turns", min(MOST_TURNS, total_tokens), remark="OpenRLHF has no such limit")
    elif new_tokens:
        if new_tokens >= total_tokens:
            settings.refuse("rollout.max_new_tokens", "It leaves a prompt no room in --data.max_len.")
        draft.set("generation.max_new_tokens", new_tokens, "rollout.max_new_tokens")
        draft.set("data.max_tokens", total_tokens, "data.max_len")
    else:
        draft.set("generation.max_new_tokens", total_tokens - 1, "data.max_len")
        draft.set("generation.max_total_tokens", total_tokens, "data.max_len")
    set_sampling(draft, "generation", temperature="rollout.temperature", top_p="rollout.top_p")

    if settings.read("eval.dataset"):
        _import_sources(draft, "data.eval", "eval.dataset", "eval.split")
        draft.carry("evaluation.temperature", "eval.temperature", float)
        draft.carry("evaluation.samples_per_prompt", "eval.n_samples_per_prompt", PositiveInt)
        if settings.is_changed("data.max_samples"):
            draft.carry("evaluation.max_rows", "data.max_samples", PositiveInt)
        if settings.read("eval.steps", int) > 0:
            draft.carry("eval_every", "eval.steps", int)


def import_trainer(draft: JobDraft) -> None:
    settings = draft.settings
    draft.carry("batch_size", "rollout.batch_size", PositiveInt)
    draft.carry("epochs", "train.num_episodes", PositiveInt)
    if not settings.read("algo.dynamic_filtering_enable", bool):
        count_whole_batches(draft)
    draft.carry("seed", "train.seed", int)
    set_checkpoints(draft, settings.read("ckpt.save_steps", int), "ckpt.save_steps", "ckpt.max_num")
    set_output(draft, settings.read("ckpt.output_dir", str), "ckpt.output_dir")

    if settings.read("logger.wandb.key"):
        sources = {"project": "project", "entity": "org", "group": "group", "name": "run_name"}
        options = {ours: settings.read(f"logger.wandb.{theirs}") for ours, theirs in sources.items()}
        set_trackers(draft, ["wandb"], {"wandb": options}, "logger.wandb.project")
        draft.note("The key of Weights & Biases is not in the job. Run `wandb login`, or set WANDB_API_KEY.")
    elif settings.read("logger.tensorboard_dir"):
        options = {"log_dir": settings.read("logger.tensorboard_dir", str)}
        set_trackers(draft, ["tensorboard"], {"tensorboard": options}, "logger.tensorboard_dir")


def _import_sources(draft: JobDraft, key: str, source: str, split_source: str) -> None:
    settings = draft.settings
    split = settings.read(split_source, str)
    found = []
    for name in settings.read_required(source).split(","):
        if "@" in name:
            settings.refuse(
                source, "We read no data_dir after an @. Download that folder, and give its path."
            )
        located = draft.locate_rows(name.strip())
        is_file = Path(located).suffix in (".json", ".jsonl", ".csv", ".parquet", ".arrow")
        found.append(
            located if is_file or (split == "train" and key == "data.train") else f"{located}:{split}"
        )
    draft.set(key, found[0] if len(found) == 1 else found, source)
