"""The generations that the page shows: the best and the worst, of the first step and of the last."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

EACH = 2  # of the best, and of the worst
MAX_PROMPT_CHARACTERS, MAX_RESPONSE_CHARACTERS = 500, 1500


@dataclass(frozen=True)
class ShownSample:
    rank: str  # "best", "worst", or nothing where there are no rewards
    row: int
    reward: float | None
    prompt: str
    response: str


def read_samples(folder: Path) -> dict[int, list[ShownSample]]:
    """By step. Only two files are opened, however long the run."""
    files = sorted(folder.glob("step-*.parquet"), key=lambda file: (len(file.name), file.name))
    return {rows[0]["step"]: _choose(rows) for rows in map(_first_rows, (files, reversed(files))) if rows}


def _first_rows(files: Iterable[Path]) -> list[dict[str, Any]]:
    for file in files:
        try:
            with pq.ParquetFile(file) as opened:
                if rows := opened.read(["step", "row", "prompt", "response", "reward"]).to_pylist():
                    return rows
        except (OSError, pa.ArrowException):  # damaged, or just deleted by a resume
            continue
    return []


def _choose(rows: list[dict[str, Any]]) -> list[ShownSample]:
    scored = [row for row in rows if row["reward"] is not None and math.isfinite(row["reward"])]
    scored.sort(key=lambda row: -row["reward"])
    best = min(EACH, (len(scored) + 1) // 2)
    ranked = [("best", row) for row in scored[:best]] + [("worst", row) for row in scored[best:][-EACH:]]
    return [
        ShownSample(
            rank,
            row["row"],
            row["reward"] if rank else None,
            _clipped(row["prompt"], MAX_PROMPT_CHARACTERS),
            _clipped(row["response"], MAX_RESPONSE_CHARACTERS),
        )
        for rank, row in ranked or [("", row) for row in rows[: 2 * EACH]]
    ]


def _clipped(text: str, limit: int) -> str:
    """Both ends matter: a question and an answer usually come last."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[… {len(text) - limit:,} characters …]\n{text[-limit // 2 :]}"
