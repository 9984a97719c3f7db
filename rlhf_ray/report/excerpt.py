"""The samples that a written page holds: all of a small run, and of a large one some groups of some steps."""

import json
import time
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from .samples import describe_columns, read_whole_samples
from .step_file import KEY_COLUMNS, UNREADABLE, StepFile, list_steps, prompt_key

BUDGET_BYTES = {"samples": 4_300_000, "eval": 1_500_000}
LEAST_STEPS = {"samples": 9, "eval": 5}  # that share the budget
MAX_STEPS = 200
MAX_STEP_SAMPLES = 1024
MAX_CHARACTERS = 8000  # of one text
READING_SECONDS = 20.0  # after which only a folder's first and last step are still read


def dump_json(value: Any) -> str:
    """JSON that can stand inside a script element, which no text in it can close."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    return text.replace("<", "\\u003c")


def read_excerpt(run: Path, kind: str) -> dict[int, dict[str, Any]]:
    """By rising step, a table whose samples are whole. Each table's `shared` has its prompts and images, once each."""
    names = list_steps(run / kind)
    left = BUDGET_BYTES[kind]
    share = left // min(LEAST_STEPS[kind], len(names) or 1)
    deadline = time.monotonic() + READING_SECONDS
    tables: dict[int, dict[str, Any]] = {}
    held_keys: set[str] = set()
    for step in islice(spread_evenly(list(names)), MAX_STEPS):
        if len(tables) >= 2 and time.monotonic() > deadline:
            break
        try:
            with StepFile(run / kind / names[step]) as file:
                table = _read_step(file, min(share, left), held_keys)
        except (*UNREADABLE, ValueError, LookupError, TypeError):
            continue
        if left < share and len(table["samples"]) < table["total"]:
            break
        if table["samples"]:
            tables[step] = table
            held_keys.update(sample["key"] for sample in table["samples"])
            left -= _measure_bytes(table)
    return dict(sorted(tables.items()))


def spread_evenly(items: Sequence[Any]) -> Iterator[Any]:
    """The last, the first, the middle, the quarters and so on: wherever this is cut off, it covers the whole."""
    yield from items[-1:]
    yield from items[:-1][:1]
    gaps = [(0, len(items) - 1)]
    for low, high in gaps:
        if high - low > 1:
            middle = (low + high) // 2
            yield items[middle]
            gaps += [(low, middle), (middle, high)]


def _read_step(file: StepFile, budget: int, held_keys: set[str]) -> dict[str, Any]:
    """As many whole groups as fit. If not even one does, a part of it."""
    groups = _rank_groups(file, held_keys)
    indices = [index for group in groups for index in group]
    samples = {sample["index"]: sample for sample in read_whole_samples(file, indices, MAX_CHARACTERS)}
    columns = describe_columns(file)
    budget -= _measure_bytes(columns) + 100
    shared: dict[str, int] = {}
    held: list[dict[str, Any]] = []
    for group in groups:
        fitting = []
        for index in group:
            budget -= _share_repeats(samples[index], shared)
            if budget >= 0:
                fitting.append(samples[index])
        if budget >= 0 or not held:
            held += fitting
        if budget < 0:
            break
    held.sort(key=lambda sample: sample["index"])
    used = max((place for sample in held for place in (sample["prompt"], *sample["images"])), default=-1)
    return {
        "columns": columns,
        "total": file.sample_count,
        "samples": held,
        "shared": list(shared)[: used + 1],
    }


def _rank_groups(file: StepFile, held_keys: set[str]) -> list[list[int]]:
    """The indices of each group that may be held, the most wanted first.

    These are the groups with the best and the worst sample, then prompts that the page can follow from another step,
    and then others from all over the step.
    """
    groups: dict[str, list[int]] = {}
    rewarded_keys = []
    rewards = []
    for index, sample in file.read_samples([*KEY_COLUMNS, "reward"]):
        key = prompt_key(sample)
        groups.setdefault(key, []).append(index)
        if "reward" in sample:
            rewarded_keys.append(key)
            rewards.append(sample["reward"])
    extremes = [rewarded_keys[np.argmax(rewards)], rewarded_keys[np.argmin(rewards)]] if rewards else []
    followed = [key for key in groups if key in held_keys]
    ranked: list[list[int]] = []
    room = MAX_STEP_SAMPLES
    for key in dict.fromkeys([*extremes, *followed, *spread_evenly(list(groups))]):
        if ranked and len(groups[key]) > room:
            break
        ranked.append(groups[key][:room])
        room -= len(ranked[-1])
    return ranked


def _share_repeats(sample: dict[str, Any], shared: dict[str, int]) -> int:
    """Moves the sample's prompt and images into `shared`, and returns the bytes that it adds to the page."""
    places = []
    added = 0
    for text in (sample["texts"].pop("prompt", ""), *sample["images"]):
        if text not in shared:
            shared[text] = len(shared)
            added += _measure_bytes(text) + 1
        places.append(shared[text])
    sample["prompt"], *sample["images"] = places
    return added + _measure_bytes(sample) + 1


def _measure_bytes(value: Any) -> int:
    return len(dump_json(value).encode(errors="replace"))
