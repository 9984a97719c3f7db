"""Some of a step's samples as the table that `samples/` holds. Every part of a step has the same columns."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray

from ..data import Example
from ..data.responses.decoding import ResponseDecoder
from ..data.templates.image_markup import readable_ids, stored_ids
from ..data.templates.image_parts import as_text_alone
from ..episodes.summary import MODEL_POSITIONS, EpisodeSummary, response_texts, split_episode
from ..graph.columns import Columns, Stored, entries_for, mean_of_known
from ..graph.nodes import KeptValue, SampleId, Value
from ..images.files import ImageFile
from ..images.tokens import unpack_images
from ..rewards.account import RewardAccount
from ..rewards.conventions import label, label_columns
from ..rewards.replies import MAX_EXTRA_CHARACTERS
from ..util.files import atomic_file
from ..util.redaction import redact
from .object_store import FETCH_SECONDS, load_columns


@dataclass(frozen=True)
class TableRequest:
    """What to make a table of. A value is None if the step has not computed it."""

    step: int
    sampler: str
    ids: list[SampleId]
    max_new_tokens: Mapping[str, int]  # by domain
    examples: Mapping[int, Example]  # by row
    weight_versions: Mapping[int, int]  # by row
    outputs: Mapping[str, Value]  # of the generate call, by field
    text: Value | None
    reward: Value | None
    account: Value | None
    reward_names: Sequence[str]  # in the accounts of any domain
    kept: Mapping[str, KeptValue]  # by the column's name
    masked: Value | None  # true for the samples that training leaves out
    columns: Columns  # of all those values
    has_images: bool = False  # whether any of the job's samples may have one
    has_cut_prompts: bool = False  # whether any of the job's rows was truncated as overlong
    sequence_limit: str = MODEL_POSITIONS  # the name of the least limit on a prompt and its response


def build_sample_table(request: TableRequest, decoder: ResponseDecoder) -> pa.Table:
    ids = request.ids
    examples = [request.examples[row] for row, _ in ids]
    bulky = [*request.outputs.values(), *filter(None, [request.text])]
    loaded = load_columns({value.key: request.columns[value.key] for value in bulky})
    fields = {name: entries_for(loaded, value, ids) for name, value in request.outputs.items()}

    tokenizer = decoder.tokenizer
    responses = fields["response"]
    summaries = fields.get("episode", [""] * len(ids))
    if request.text:
        decoded = entries_for(loaded, request.text, ids)
    else:
        decoded = response_texts(decoder, examples, responses, summaries)
    texts: dict[str, list] = {
        "prompt": _prompt_texts(request, tokenizer),
        "prompt_ids": [stored_ids(tokenizer, example.sequences[0].ids) for example in examples],
        "response": decoded,
        "response_ids": list(responses),
    }
    # A sample of a domain without episodes has no summary.
    episodes = [EpisodeSummary.from_json(summary) if summary else None for summary in summaries]
    episode_columns = _episode_columns(fields, episodes, texts, decoder) if "episode" in fields else {}
    columns = {
        "step": pa.array([request.step] * len(ids), pa.int64()),
        "row": pa.array([example.row for example in examples], pa.int64()),
        "prompt": pa.array(texts["prompt"], pa.string()),
        "prompt_ids": pa.array(texts["prompt_ids"], pa.list_(pa.int32())),
        "response": pa.array(texts["response"], pa.string()),
        "response_ids": pa.array(texts["response_ids"], pa.list_(pa.int32())),
        "reward": _number_column(request, request.reward),
        "truncated": pa.array(fields["truncated"], pa.bool_()),
        "cut_by": _text_column(_find_limits(request, fields, episodes)),
        "weight_version": pa.array([request.weight_versions[row] for row, _ in ids], pa.int64()),
        **episode_columns,
        "ground_truth": _text_column(map(_ground_truth, examples)),
        "data_source": _text_column(map(_data_source, examples)),
    }
    if request.has_images:
        columns["images"] = _thumbnail_column(examples, fields.get("images"))
    if examples[0].domain:
        columns["domain"] = _text_column(example.domain for example in examples)
    for name, kept in request.kept.items():
        if kept.mean:
            columns[name] = _number_column(request, kept.value)
        else:
            columns[name] = _list_column(request, kept.value)
    if request.masked:
        masked = entries_for(request.columns, request.masked, ids)
        columns["masked"] = pa.array(map(bool, masked), pa.bool_())
    if request.account:
        columns |= _account_columns(entries_for(request.columns, request.account, ids), request.reward_names)
    return pa.table(columns)


def write_parquet(file: Path, parts: Sequence[pa.Table | ray.ObjectRef]) -> None:
    """It holds one part at a time. The file is whole or absent."""
    tables = (part if isinstance(part, pa.Table) else ray.get(part, timeout=FETCH_SECONDS) for part in parts)
    first = next(tables)
    with atomic_file(file) as partial, pq.ParquetWriter(partial, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _prompt_texts(request: TableRequest, tokenizer: Any) -> list[str]:
    """As the model read them. Where a row may have lost its start, only its tokens tell that."""
    by_row = {}
    for row, example in request.examples.items():
        if request.has_cut_prompts:
            by_row[row] = tokenizer.decode(readable_ids(tokenizer, example.sequences[0].ids))
        else:
            by_row[row] = example.prompt_text
    return [by_row[row] for row, _ in request.ids]


def _episode_columns(
    fields: Mapping[str, list],
    episodes: Sequence[EpisodeSummary | None],
    texts: Mapping[str, list],
    decoder: ResponseDecoder,
) -> dict[str, pa.Array]:
    """The columns that only a job with episodes has. It puts each episode's own prompt and ids into `texts`."""
    masks = []
    for place, episode in enumerate(episodes):
        prompt, response, mask = split_episode(fields["tokens"][place], fields["trained"][place])
        masks.append(mask)
        if episode:
            texts["prompt"][place] = decoder.tokenizer.decode(readable_ids(decoder.tokenizer, prompt))
            texts["prompt_ids"][place] = stored_ids(decoder.tokenizer, prompt)
            texts["response_ids"][place] = stored_ids(decoder.tokenizer, response)
    columns = {
        "loss_mask": pa.array(masks, pa.list_(pa.bool_())),
        "turns": pa.array([len(episode.texts) if episode else 1 for episode in episodes], pa.int64()),
        "turn_rewards": pa.array(
            [episode and episode.turn_rewards for episode in episodes], pa.list_(pa.float64())
        ),
        "turn_tokens": pa.array(
            [episode and episode.turn_tokens for episode in episodes], pa.list_(pa.int32())
        ),
        **tool_columns(episodes),
        "messages": _text_column(
            episode and list(map(as_text_alone, episode.messages)) for episode in episodes
        ),
    }
    if "starts" in fields:
        columns["context_starts"] = pa.array(fields["starts"], pa.list_(pa.int32()))
    return columns


def tool_columns(episodes: Sequence[EpisodeSummary | None]) -> dict[str, pa.Array]:
    """A sample that is no episode has called no tool."""
    played = [episode or EpisodeSummary() for episode in episodes]
    rewards = [sum(episode.tool_rewards) if episode.tool_rewards else None for episode in played]
    return {
        "tool_reward": pa.array(rewards, pa.float64()),
        "tool_calls": pa.array([episode.tool_calls for episode in played], pa.int64()),
        "tool_errors": pa.array([episode.tool_errors for episode in played], pa.int64()),
        "tool_error_texts": pa.array([episode.tool_error_texts for episode in played], pa.list_(pa.string())),
        "observations_cut": pa.array([episode.observations_cut for episode in played], pa.int64()),
    }


def _find_limits(
    request: TableRequest, fields: Mapping[str, list], episodes: Sequence[EpisodeSummary | None]
) -> list[str | None]:
    """For each sample, the limit that has cut it, if one has."""
    limits: list[str | None] = []
    for place, (row, _) in enumerate(request.ids):
        episode = episodes[place]
        domain = request.examples[row].domain
        max_new_tokens = request.max_new_tokens.get(domain) or request.max_new_tokens[""]
        if not fields["truncated"][place]:
            limits.append(None)
        elif episode and episode.cut_by != MODEL_POSITIONS:
            limits.append(episode.cut_by or None)
        elif not episode and len(fields["response"][place]) >= max_new_tokens:
            limits.append("max_new_tokens")
        else:
            limits.append(request.sequence_limit)
    return limits


def _thumbnail_column(examples: Sequence[Example], brought: Sequence[np.ndarray] | None) -> pa.Array:
    """For each sample, its row's images and then its episode's, as small JPEGs. Parquet stores equal ones once."""
    read_thumbnail = cache(ImageFile.read_thumbnail)
    thumbnails = []
    for place, example in enumerate(examples):
        images = [*example.images, *(unpack_images(brought[place]) if brought else ())]
        thumbnails.append([read_thumbnail(image.file) for image in images])
    return pa.array(thumbnails, pa.list_(pa.binary()))


def _ground_truth(example: Example) -> Any:
    return label(example.columns, label_columns(list(example.columns)))


def _data_source(example: Example) -> str | None:
    return example.data_source or Path(example.where.rpartition(":")[0]).name or None


def _account_columns(accounts: list[RewardAccount], names: Sequence[str]) -> dict[str, pa.Array]:
    found = {}
    for name in names:
        scores = [account.scores.get(name) for account in accounts]
        found[f"reward/{name}"] = pa.array(scores, pa.float64(), from_pandas=True)
    found["reward_extras"] = _text_column(account.extras or None for account in accounts)
    found["failure"] = _text_column(map(_failure_kind, accounts))
    found["failure_reason"] = _text_column(map(_failure_reasons, accounts))
    return found


def _failure_kind(account: RewardAccount) -> str | None:
    if account.at_fault:
        return "sample"
    return "outage" if account.failures else None


def _failure_reasons(account: RewardAccount) -> str | None:
    """A traceback ends with its cause, so a long one loses its start."""
    reasons = []
    for name, failure in account.failures.items():
        reasons.append(f"{name}: {redact(failure.reason)[-MAX_EXTRA_CHARACTERS:]}")
    return "\n".join(reasons) or None


def _number_column(request: TableRequest, value: Value | None) -> pa.Array:
    """Of per-token numbers, each sample's mean."""
    if value is None:
        return pa.nulls(len(request.ids), pa.float64())
    numbers = []
    for entry in entries_for(request.columns, value, request.ids):
        numbers.append(mean_of_known([entry]) if isinstance(entry, Stored | np.ndarray | bool) else entry)
    return pa.array(numbers, pa.float64(), from_pandas=True)


def _list_column(request: TableRequest, value: Value) -> pa.Array:
    loaded = load_columns({value.key: request.columns[value.key]})
    lists = []
    for entry in entries_for(loaded, value, request.ids):
        lists.append(None if entry is None else np.asarray(entry, np.float64).ravel())
    return pa.array(lists, pa.list_(pa.float64()))


def _text_column(values: Iterable[Any]) -> pa.Array:
    """What is not text becomes JSON."""
    texts = []
    for value in values:
        if value is not None and not isinstance(value, str):
            value = json.dumps(value, ensure_ascii=False, default=str)
        texts.append(value and value.encode(errors="replace").decode())
    return pa.array(texts, pa.string())
