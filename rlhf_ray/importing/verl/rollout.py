"""verl's data and rollout settings, as the keys under `data`, `generation` and `evaluation`."""

import math

from pydantic import PositiveInt

from ...util.trees import as_list
from ..common_keys import MOST_TURNS, set_sampling
from ..draft import JobDraft
from .table import ACTOR, MODEL, ROLLOUT

TURNS = f"{ROLLOUT}.multi_turn"
CHARACTERS_PER_TOKEN = 3


def import_data(draft: JobDraft) -> None:
    settings = draft.settings
    _import_files(draft, "data.train", "data.train_files")
    if settings.read("data.train_max_samples", int) > 0:
        draft.carry("data.max_rows", "data.train_max_samples", int)
        if isinstance(draft.entries["data.train"].value, list):
            settings.refuse(
                "data.train_max_samples", "Our limit is for each file. Join them, or leave it out."
            )
        elif settings.read("data.shuffle", bool):
            draft.note("data.max_rows takes the file's first rows, where verl draws that many at random.")
    if not settings.read("data.shuffle", bool):
        draft.set("data.shuffle", False, "data.shuffle")

    columns = {}
    sources = {"prompt": "data.prompt_key", "images": "data.image_key", "data_source": "data.reward_fn_key"}
    for ours, source in sources.items():
        if settings.read(source, str) != ours:
            columns[ours] = settings.read(source, str)
    draft.set("data.columns", columns, *[sources[ours] for ours in columns])

    draft.set("data.max_prompt_tokens", *_read_length(draft, "prompt_length"))
    if settings.read("data.filter_overlong_prompts", bool):
        draft.set("data.overlong", "drop", "data.filter_overlong_prompts")
    else:
        overlong = settings.read_choice("data.truncation", {"error": "error", "left": "truncate"})
        draft.set("data.overlong", overlong, "data.truncation")
    draft.carry("data.chat_template", f"{MODEL}.custom_chat_template", str | None)
    template_source = "data.apply_chat_template_kwargs"
    template_options = settings.read_section(template_source)
    draft.set("data.chat_template_kwargs", template_options, remark=template_source)
    if "data.mm_processor_kwargs.max_pixels" in settings.given:
        draft.carry("data.max_image_pixels", "data.mm_processor_kwargs.max_pixels", PositiveInt)


def import_generation(draft: JobDraft) -> None:
    settings = draft.settings
    draft.carry("generation.samples_per_prompt", f"{ROLLOUT}.n", PositiveInt)
    response_tokens, length_source = _read_length(draft, "response_length")
    draft.set("generation.max_new_tokens", response_tokens, length_source)
    if settings.read(f"{ROLLOUT}.ignore_eos", bool):
        draft.set("generation.min_new_tokens", response_tokens, f"{ROLLOUT}.ignore_eos")
        draft.note("With ignore_eos, the end token is never drawn here. verl draws it, and goes on.")
    _import_total_length(draft, response_tokens)
    names = ("temperature", "top_p", "top_k")
    set_sampling(draft, "generation", **{name: f"{ROLLOUT}.{name}" for name in names})
    _import_precision(draft)
    _import_tools(draft, response_tokens, length_source)
    for backend in ("megatron", "veomni"):
        source = f"{ACTOR}.{backend}.router_replay.mode"
        if settings.read_choice(source, {"disabled": False, "R3": True}):
            draft.set("generation.routing_replay", True, source)

    if not settings.peek("trainer.val_before_train", bool) and settings.read("trainer.test_freq", int) <= 0:
        return
    _import_files(draft, "data.eval", "data.val_files")
    set_sampling(draft, "evaluation", **{name: f"{ROLLOUT}.val_kwargs.{name}" for name in names})
    if settings.read(f"{ROLLOUT}.val_kwargs.n", PositiveInt) > 1:
        draft.carry("evaluation.samples_per_prompt", f"{ROLLOUT}.val_kwargs.n", int)
    if settings.read("data.val_max_samples", int) > 0:
        draft.carry("evaluation.max_rows", "data.val_max_samples", int)


def _import_files(draft: JobDraft, key: str, source: str) -> None:
    files = []
    for file in as_list(draft.settings.read_required(source, str | list[str])):
        if file.startswith("hdfs://"):
            draft.settings.refuse(source, "We do not read HDFS. Copy the files to a disk.")
        files.append(draft.locate_file(file))
    draft.set(key, files[0] if len(files) == 1 else files, source)


def _read_length(draft: JobDraft, name: str) -> tuple[int, str]:
    """The rollout's length, and the setting that it comes from. By default that is the data's."""
    settings = draft.settings
    own = f"{ROLLOUT}.{name}"
    inherited = f"data.max_{name}"
    settings.read(inherited, PositiveInt)
    return settings.read(own, PositiveInt), own if settings.is_changed(own) else inherited


def _import_total_length(draft: JobDraft, response_tokens: int) -> None:
    """The engine's own limit counts only where a sequence could pass it."""
    settings = draft.settings
    longest = settings.read(f"{ROLLOUT}.prompt_length", int) + response_tokens
    for source in (f"{ROLLOUT}.max_model_len", f"{ROLLOUT}.engine_kwargs.vllm.max_model_len"):
        if (settings.peek(source, int | None) or longest) < longest:
            draft.carry("generation.max_total_tokens", source, PositiveInt)


def _import_precision(draft: JobDraft) -> None:
    settings = draft.settings
    weights = f"{ROLLOUT}.quantization"
    draft.set("generation.weight_dtype", settings.read_choice(weights, {None: "auto", "fp8": "fp8"}), weights)
    for engine in ("vllm", "sglang"):
        cache = f"{ROLLOUT}.engine_kwargs.{engine}.kv_cache_dtype"
        if cache in settings.given:
            dtype = settings.read_choice(cache, {"auto": "auto", "fp8": "fp8", "fp8_e4m3": "fp8"})
            draft.set("generation.kv_cache_dtype", dtype, cache)


def _import_tools(draft: JobDraft, response_tokens: int, length_source: str) -> None:
    settings = draft.settings
    loop = settings.read_choice(
        f"{ROLLOUT}.agent.default_agent_loop", {"single_turn_agent": "single", "tool_agent": "tools"}
    )
    sources = [f"{TURNS}.tool_config_path", f"{TURNS}.function_tool_path"]
    sources = [source for source in sources if settings.read(source, str | None)]
    if not sources:
        return
    tools = [draft.locate_file(settings.read(source, str)) for source in sources]
    draft.set("generation.tools", tools, *sources)
    settings.read(f"{TURNS}.enable", bool)
    if loop == "single":
        draft.note("A row without an agent_name gets the tools here. verl would give it a single turn.")

    formats = {"hermes": "hermes", "qwen": "hermes", "gpt-oss": "gpt_oss", "qwen3_coder": "qwen3_coder"}
    draft.set("generation.tool_format", settings.read_choice(f"{TURNS}.format", formats), f"{TURNS}.format")
    # After the last observation that verl allows, the model has one more turn.
    limits = {f"{TURNS}.max_assistant_turns": 0, f"{TURNS}.max_user_turns": 1}
    turns = min(MOST_TURNS, response_tokens)
    for source, extra in limits.items():
        if settings.read(source, int | None):
            turns = min(turns, settings.read(source, int) + extra)
    draft.set("generation.max_turns", turns, *limits)
    draft.set("generation.max_episode_tokens", response_tokens, length_source)

    characters = settings.read(f"{TURNS}.max_tool_response_length", PositiveInt)
    observation_tokens = math.ceil(characters / CHARACTERS_PER_TOKEN)
    draft.set("generation.max_observation_tokens", observation_tokens, f"{TURNS}.max_tool_response_length")
    settings.require(
        f"{TURNS}.tool_response_truncate_side", ["middle"], "A long result loses its middle here."
    )
    calls = settings.read(f"{TURNS}.max_parallel_calls", PositiveInt)
    draft.note(
        f"verl cuts a tool's result at {characters:,} characters, and runs only the first {calls} of a turn's calls. "
        f"Here a result is cut at {observation_tokens:,} tokens, and all calls run."
    )
