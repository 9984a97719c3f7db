"""The generations that the page shows: the best and the worst, of the first step and of the last."""

import base64
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..data.templates.messages import message_text
from ..util.redaction import without_secrets

EACH = 2  # of the best, and of the worst
MAX_PROMPT_CHARACTERS, MAX_RESPONSE_CHARACTERS = 500, 1500
MAX_IMAGES = 16  # of one sample
MAX_TURNS = 40  # messages of one episode, half from each end


class ShownTurn(NamedTuple):
    role: str
    text: str
    trained: bool


@dataclass(frozen=True)
class ShownSample:
    rank: str  # "best", "worst", or nothing where there are no rewards
    row: int
    reward: float | None
    prompt: str
    response: str
    turns: list[ShownTurn]  # of an episode
    remarks: str
    images: list[str]  # small JPEGs in base64


def read_samples(folder: Path) -> dict[int, list[ShownSample]]:
    """By step. Only two files are opened, however long the run."""
    files = sorted(folder.glob("step-*.parquet"), key=lambda file: (len(file.name), file.name))
    return {rows[0]["step"]: _choose(rows) for rows in map(_first_rows, (files, reversed(files))) if rows}


def _first_rows(files: Iterable[Path]) -> list[dict[str, Any]]:
    for file in files:
        try:
            with pq.ParquetFile(file) as opened:
                columns = [
                    name for name in opened.schema_arrow.names if name not in ("prompt_ids", "loss_mask")
                ]
                table = opened.read(columns)
                if "response_ids" in columns:
                    lengths = pc.list_value_length(table["response_ids"])
                    table = table.drop_columns("response_ids").append_column("tokens", lengths)
                if rows := table.to_pylist():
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
            _turns(json.loads(row.get("messages") or "[]")),
            _remarks(row),
            [base64.b64encode(image).decode() for image in (row.get("images") or ())[:MAX_IMAGES]],
        )
        for rank, row in ranked or [("", row) for row in rows[: 2 * EACH]]
    ]


def _remarks(row: dict[str, Any]) -> str:
    """Earlier releases stored fewer of these."""
    parts = [name for name in row if name.startswith("reward/")]
    numbers = [
        name for name in (*(parts if len(parts) > 1 else ()), "advantage") if row.get(name) is not None
    ]
    remarks = [
        row.get("set") or row.get("domain"),
        row.get("tokens") and f"{row['tokens']:,} tokens",
        row.get("truncated") and "truncated",
        row.get("failure") == "sample" and "made a reward fail",
        *(f"{name.removeprefix('reward/')} {row[name]:.3g}" for name in numbers),
        row.get("ground_truth") and f"ground truth {_clipped(row['ground_truth'], 80)}",
    ]
    return "".join(f" · {remark}" for remark in remarks if remark)


def _turns(messages: list[dict[str, Any]]) -> list[ShownTurn]:
    turns = []
    for message in messages:
        trained = message["role"] == "assistant" and message.get("weight") != 0
        text = "\n".join(filter(None, [message.get("reasoning_content"), message_text(message)]))
        limit = MAX_RESPONSE_CHARACTERS if trained else MAX_PROMPT_CHARACTERS
        turns.append(ShownTurn(message["role"], _clipped(text, limit), trained))
    if len(turns) > MAX_TURNS:
        turns[MAX_TURNS // 2 : -MAX_TURNS // 2] = [
            ShownTurn("…", f"{len(turns) - MAX_TURNS} more messages", False)
        ]
    return turns


def _clipped(text: str, limit: int) -> str:
    """Both ends matter: a question and an answer usually come last."""
    text = without_secrets(text)
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[… {len(text) - limit:,} characters …]\n{text[-limit // 2 :]}"
