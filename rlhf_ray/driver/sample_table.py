"""A step's samples as the table that `samples/` holds."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ..episodes.summary import split_episode
from ..experiment.resolved_graph import ResolvedGraph
from ..graph.columns import align_samples, mean_of_known
from ..graph.nodes import GenerateNode, SampleId, Value
from ..rewards.account import RewardAccount
from ..rewards.conventions import label, label_columns
from ..rewards.replies import MAX_EXTRA_CHARACTERS
from ..util.redaction import redact
from .record import StepRecord


def step_samples(resolved: ResolvedGraph, sampler: GenerateNode, record: StepRecord, step: int) -> pa.Table:
    values = [sampler.output("response"), sampler.output("truncated")]
    ids, (responses, truncated) = align_samples(record.read(values), values)
    examples = [record.examples[row] for row, _ in ids]
    oldest = int(record.metrics[sampler.name]["weight_version"])
    versions = record.weight_versions or [oldest] * len(record.examples)
    prompts, extra = [example.sequences[0].ids for example in examples], {}
    if sampler.generation.has_episodes:
        episodes, values = (
            record.episodes(sampler).values(),
            [sampler.output("tokens"), sampler.output("trained")],
        )
        split = map(split_episode, *align_samples(record.read(values), values)[1])
        prompts, responses, masks = map(list, zip(*split, strict=True))
        prompt_texts = resolved.tokenizers[sampler.role].batch_decode([prompt.tolist() for prompt in prompts])
        texts, starts = [episode.text for episode in episodes], record.column(sampler.output("starts").key)
        conversations = (json.dumps(episode.messages, ensure_ascii=False) for episode in episodes)
        extra = {
            "loss_mask": pa.array(masks, pa.list_(pa.bool_())),
            "turns": pa.array([len(episode.texts) for episode in episodes], pa.int64()),
            "messages": [text.encode(errors="replace").decode() for text in conversations],
        }
        if sampler.generation.agent:
            extra["context_starts"] = pa.array([starts[id] for id in ids], pa.list_(pa.int32()))
    else:
        prompt_texts = [example.prompt_text for example in examples]
        texts = resolved.decoders[sampler.name].texts(examples, responses)
    return pa.table(
        {
            "step": pa.array([step] * len(ids), pa.int64()),
            "row": pa.array([example.row for example in examples], pa.int64()),
            "prompt": prompt_texts,
            "prompt_ids": pa.array(prompts, pa.list_(pa.int32())),
            "response": texts,
            "response_ids": pa.array(responses, pa.list_(pa.int32())),
            "reward": _numbers(record, resolved.graph.logs.get("reward"), ids),
            "truncated": truncated,
            "weight_version": pa.array([versions[row] for row, _ in ids], pa.int64()),
            **extra,
            **_diagnostics(resolved, record, ids),
        }
    )


def _diagnostics(resolved: ResolvedGraph, record: StepRecord, ids: list[SampleId]) -> dict[str, pa.Array]:
    """What tells why a sample has its reward, and what it has taught."""
    graph, examples = resolved.graph, [record.examples[row] for row, _ in ids]
    truths = (label(example.columns, label_columns(list(example.columns))) for example in examples)
    sources = (
        example.data_source or Path(example.where.rpartition(":")[0]).name or None for example in examples
    )
    found = {"ground_truth": _texts(truths), "data_source": _texts(sources)}
    found |= {name: _numbers(record, value, ids) for name, value in graph.kept.items() if value in record}
    if accounts := record.accounts(graph.logged_reward, ids):
        found |= _account_columns(accounts)
    return found


def _account_columns(accounts: list[RewardAccount]) -> dict[str, pa.Array]:
    found = {}
    for name in accounts[0].scores:
        scores = [account.scores[name] for account in accounts]
        found[f"reward/{name}"] = pa.array(scores, pa.float64(), from_pandas=True)
    found["reward_extras"] = _texts(account.extras or None for account in accounts)
    found["failure"] = _texts(map(_failure_kind, accounts))
    found["failure_reason"] = _texts(map(_failure_reasons, accounts))
    return found


def _failure_kind(account: RewardAccount) -> str | None:
    if account.at_fault:
        return "sample"
    return "outage" if account.failures else None


def _failure_reasons(account: RewardAccount) -> str | None:
    """A traceback ends with its cause, so a long one loses its start."""
    reasons = [
        f"{name}: {redact(failure.reason)[-MAX_EXTRA_CHARACTERS:]}"
        for name, failure in account.failures.items()
    ]
    return "\n".join(reasons) or None


def _numbers(record: StepRecord, value: Value | None, ids: list[SampleId]) -> pa.Array:
    column = record.column(value.key) if value and value in record else {}
    entries = (column.get(id, column.get((id[0], 0))) for id in ids)
    means = [mean_of_known([entry]) if isinstance(entry, np.ndarray | bool) else entry for entry in entries]
    return pa.array(means, pa.float64(), from_pandas=True)


def _texts(values: Iterable[Any]) -> pa.Array:
    """What is not text becomes JSON."""
    texts = (
        each if each is None or isinstance(each, str) else json.dumps(each, ensure_ascii=False, default=str)
        for each in values
    )
    return pa.array([text and text.encode(errors="replace").decode() for text in texts], pa.string())
