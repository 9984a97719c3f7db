"""What a user sees of a step: its metrics and its samples."""

import json
from dataclasses import dataclass, field

import pyarrow as pa

from ..episodes.summary import split_episode
from ..experiment.resolved_graph import ResolvedGraph
from ..graph.columns import align_samples, mean_of_known
from ..graph.nodes import BATCH, TrainNode, Value
from .events import TaskEvent
from .record import StepRecord


@dataclass(frozen=True)
class Step:
    """One step of a run, as `run.steps()` yields it."""

    number: int  # from 1
    metrics: dict[str, float]  # as in a line of metrics.jsonl
    samples: pa.Table | None = field(repr=False)  # of the graph's first generate call, as in samples/
    events: list[TaskEvent] = field(repr=False)  # when each task ran; not public
    waits: list[float] = field(
        default_factory=list, repr=False
    )  # each episode's seconds in user code; not public


def step_metrics(resolved: ResolvedGraph, record: StepRecord) -> dict[str, float]:
    found: dict[str, float] = {}
    logs = resolved.graph.logs
    columns = record.read(logs.values())
    found |= {name: mean_of_known(columns[value.key].values()) for name, value in logs.items()}
    for name, node in resolved.nodes.items():
        prefix = f"{node.role}_" if isinstance(node, TrainNode) and node.role != resolved.lead else ""
        found |= {prefix + key: value for key, value in record.metrics.get(name, {}).items()}
    for name, state in record.states.items():
        if name != BATCH:
            found |= {
                key: each for key, each in state.items() if key[0] != "_" and isinstance(each, int | float)
            }
    for sampler in resolved.samplers[:1]:
        response, truncated = sampler.output("response"), sampler.output("truncated")
        columns = record.read([response, truncated])
        found["response_tokens"] = mean_of_known(map(len, columns[response.key].values()))
        found["truncation_rate"] = mean_of_known(columns[truncated.key].values())
        if sampler.generation.has_episodes:
            episodes = record.episodes(sampler).values()
            found["turns"] = mean_of_known(len(episode.texts) for episode in episodes)
            found["tool_calls"] = mean_of_known(episode.tool_calls for episode in episodes)
            found["tool_errors"] = mean_of_known(episode.tool_errors for episode in episodes)
        stale = sampler.staleness or sampler.carry
        if stale and "logprob_gap" in found:  # the trainer's is from weights that have moved on
            found["staleness_gap"] = found["logprob_gap"]
        found |= record.metrics[sampler.name]
        if resolved.trained:
            found.setdefault("kl", 0.0)  # there is no reference model
            found.setdefault("reward_failures", 0)
    sequences = resolved.samplers[0].output("tokens") if resolved.samplers else Value(BATCH, "tokens")
    tokens = sum(map(len, record.read([sequences])[sequences.key].values()))
    return found | {"tokens": tokens, "reallocated_bytes": record.sent_bytes}


def episode_waits(resolved: ResolvedGraph, record: StepRecord) -> list[float]:
    """They follow the clock, so they are neither among the metrics nor in the samples."""
    samplers = [node for node in resolved.samplers[:1] if node.generation.has_episodes]
    return [episode.wait_seconds for node in samplers for episode in record.episodes(node).values()]


def step_samples(resolved: ResolvedGraph, record: StepRecord, step: int) -> pa.Table | None:
    if not resolved.samplers:
        return None
    sampler, reward = resolved.samplers[0], resolved.graph.logs.get("reward")
    values = [sampler.output("response"), sampler.output("truncated"), *filter(None, [reward])]
    ids, (responses, truncated, *rewards) = align_samples(record.read(values), values)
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
            "reward": pa.array(rewards[0] if rewards else [None] * len(ids), pa.float64(), from_pandas=True),
            "truncated": truncated,
            "weight_version": pa.array([versions[row] for row, _ in ids], pa.int64()),
            **extra,
        }
    )
