"""The workloads of the speed benchmarks. TRL's process imports this too, so it needs no other package."""

import json
import re
import zlib
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Literal

Row = dict[str, Any]
LEARNING_RATE = 1e-6
IMAGE_EDGE = 512  # one tile of SmolVLM's


@dataclass(frozen=True)
class Workload:
    title: str
    algorithm: Literal["grpo", "sft", "dpo"]
    rows: int
    trl_micro_batches: tuple[int, ...]  # to try, in samples or pairs
    samples: int = 1
    new_tokens: int = 0  # exactly
    kl_coef: float = 0.0
    prompt_words: int | None = None  # only so many words of a question, as plain text


WORKLOADS = {
    "groups": Workload("GRPO, groups", "grpo", 4, (8, 16), samples=8, new_tokens=32, kl_coef=0.04),
    "long": Workload("GRPO, long", "grpo", 8, (8, 16), samples=2, new_tokens=96, prompt_words=6),
    "sft": Workload("SFT", "sft", 16, (2, 4)),
    "dpo": Workload("DPO", "dpo", 8, (1, 2)),
}
IMAGES = Workload("GRPO, images", "grpo", 2, (8,), samples=8, new_tokens=32)


def batch(workload: Workload, questions: Path, pairs: Path) -> list[Row]:
    """The rows of every step. They are sorted by length, which spares a trainer that pads."""
    with (pairs if workload.algorithm == "dpo" else questions).open(encoding="utf-8") as file:
        rows = [_row(workload, json.loads(line)) for line in islice(file, workload.rows)]
    if len(rows) < workload.rows:
        raise SystemExit(f"{workload.title} needs {workload.rows} rows, but {file.name} has {len(rows)}.")
    return sorted(rows, key=lambda row: len(json.dumps(row)))


def checksum(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that costs nothing and ties no group, so that no sample's backward pass can be skipped."""
    return [zlib.crc32(" ".join(map(str, ids)).encode()) / 2**32 for ids in completion_ids]


def peak_bytes() -> int:
    """This process's largest resident size so far, on Linux."""
    found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def _row(workload: Workload, given: Row) -> Row:
    if workload.algorithm == "dpo":
        return {key: given[key] for key in ("prompt", "chosen", "rejected")}
    if workload.prompt_words:
        return {"prompt": " ".join(given["question"].split()[: workload.prompt_words])}
    row = {"prompt": [{"role": "user", "content": given["question"]}]}
    if workload.algorithm == "sft":
        row["completion"] = [{"role": "assistant", "content": given["answer"]}]
    return row
