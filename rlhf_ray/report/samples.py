"""A step's samples in the two forms that the page shows: a line of the table, and the whole sample.

A line has `index`, `key`, which names its prompt, and `values`, in which a text is only its start.
A whole sample also has `texts`, `turns` and `images`.
"""

import base64
import json
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from os.path import commonprefix
from typing import Any

from ..data.templates.messages import message_text
from ..util.redaction import without_secrets
from .step_file import StepFile, StoredSample, prompt_key

PREVIEW_CHARACTERS = 120
MAX_IMAGES = 16  # of one sample
LEAST_TURN_CHARACTERS = 300
PROMPTS_COMPARED = 256  # to find the start that all share

# Why a sample was cut or failed comes early, so that it is in view however many columns there are. From there to
# `advantage`, the terms are in the order in which they apply. Other columns follow in the file's order.
_FIRST_COLUMNS = (
    *("set", "domain", "row", "prompt", "response", "reward"),
    *("cut_by", "failure_reason", "failure"),
    *("overlong_penalty", "shaped_reward", "kl_penalty", "baseline", "baseline_failed", "group_std"),
    *("return", "value", "advantage_mean", "advantage_std"),
    *("advantage", "masked", "tokens", "characters", "truncated", "turns"),
    *("tool_reward", "tool_calls", "tool_errors"),
)


def describe_columns(file: StepFile) -> dict[str, str]:
    """The type of each column of the table, in the order in which they are shown."""
    types = file.column_types() | dict.fromkeys(file.list_columns(), "text")
    types.pop("messages", None)
    types["characters"] = "number"
    if file.can_count_tokens():
        types["tokens"] = "number"
    return {name: types[name] for name in (*_FIRST_COLUMNS, *types) if name in types}


def read_table(file: StepFile) -> dict[str, Any]:
    """A line for each sample of the step."""
    opening = _find_shared_opening(file)
    lines = []
    for index, sample in _read_columns(file, list(describe_columns(file))):
        lines.append(_make_line(index, sample, opening))
    return {"columns": describe_columns(file), "total": file.sample_count, "samples": lines}


def read_whole_samples(file: StepFile, indices: Collection[int], limit: int) -> Iterator[dict[str, Any]]:
    """A text of more than `limit` characters loses its middle. An episode's turns share twice that many."""
    opening = _find_shared_opening(file)
    for index, sample in _read_columns(file, [*describe_columns(file), "messages", "images"], indices):
        turns = _clip_turns(_read_turns(sample.pop("messages", "")), 2 * limit)
        images = [base64.b64encode(image).decode() for image in sample.pop("images", [])[:MAX_IMAGES]]
        texts = {name: _clip(value, limit) for name, value in sample.items() if isinstance(value, str)}
        if turns:
            texts.pop("response", None)
        yield {**_make_line(index, sample, opening), "texts": texts, "turns": turns, "images": images}


def search_samples(file: StepFile, text: str, column: str = "") -> list[int]:
    """The indices of the samples that have this text, in any case, in one column or else anywhere."""
    columns = [name for name, kind in describe_columns(file).items() if kind == "text"]
    if column and column not in columns:
        return []
    wanted = text.lower()
    found = []
    for index, sample in _read_columns(file, [column] if column else [*columns, "messages"]):
        turns = _read_turns(sample.pop("messages", ""))
        texts = [*sample.values(), *(turn["text"] for turn in turns)]
        if any(wanted in each.lower() for each in texts):
            found.append(index)
    return found


def _read_columns(
    file: StepFile, columns: Sequence[str], indices: Collection[int] | None = None
) -> Iterator[tuple[int, StoredSample]]:
    """As the file's own reader, but by the names of the table's columns, and with lists as text."""
    stored = ["response_ids" if name == "tokens" else name for name in columns]
    lists = file.list_columns()
    for index, sample in file.read_samples(stored, indices):
        for name in lists:
            if entries := sample.pop(name, None):
                sample[name] = _format_list(entries)
        yield index, sample


def _format_list(entries: list[Any]) -> str:
    if isinstance(entries[0], str):
        return without_secrets("\n".join(map(str, entries)))
    return ", ".join(f"{entry:.4g}" if isinstance(entry, float) else str(entry) for entry in entries)


def _make_line(index: int, sample: StoredSample, opening: str) -> dict[str, Any]:
    values = {**sample, "characters": len(sample.get("response", ""))}
    values = {name: values[name] for name in _FIRST_COLUMNS if name in values} | values
    if "prompt" in values:
        values["prompt"] = values["prompt"].removeprefix(opening)
    for name, value in values.items():
        if isinstance(value, str):
            values[name] = value[:PREVIEW_CHARACTERS]
    return {"index": index, "key": prompt_key(sample), "values": values}


def _find_shared_opening(file: StepFile) -> str:
    """What the prompts start with, such as a system message and tools. The table shows what comes after it."""
    samples = islice(file.read_samples(["prompt"]), PROMPTS_COMPARED)
    prompts = list({sample.get("prompt", "") for _, sample in samples})
    shared = commonprefix(prompts)  # noqa: RUF071 (these are no paths)
    if len(prompts) == 1:
        # Nothing differs, so the last lines are shown.
        return shared[: shared.rfind("\n", 0, -PREVIEW_CHARACTERS) + 1]
    # Back to the start of the line, if that is near, so that the question is shown from its start.
    return shared[: max(shared.rfind("\n") + 1, len(shared) - PREVIEW_CHARACTERS // 3)]


def _read_turns(stored: str) -> list[dict[str, Any]]:
    """An episode's messages from the first that was sampled. Those before it are in the prompt."""
    turns: list[dict[str, Any]] = []
    for message in json.loads(stored or "[]"):
        trained = message["role"] == "assistant" and message.get("weight") != 0
        if trained or turns:
            text = "\n".join(filter(None, [message.get("reasoning_content"), message_text(message)]))
            turns.append({"role": message["role"], "text": without_secrets(text), "trained": trained})
    return turns


def _clip_turns(turns: list[dict[str, Any]], limit: int) -> list[dict[str, Any]]:
    """A long episode loses the middle of its long turns, and a very long one the turns in its middle."""
    each_end = limit // LEAST_TURN_CHARACTERS // 2
    if len(turns) > 2 * each_end:
        gap = {"role": "…", "text": f"{len(turns) - 2 * each_end} more messages", "trained": False}
        turns = [*turns[:each_end], gap, *turns[-each_end:]]
    if sum(len(turn["text"]) for turn in turns) <= limit:
        return turns
    return [turn | {"text": _clip(turn["text"], limit // len(turns))} for turn in turns]


def _clip(text: str, limit: int) -> str:
    """Both ends matter: a question and an answer usually come last."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters are left out …]\n{text[-half:]}"
