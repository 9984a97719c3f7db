"""What a user sees of a step: above all its metrics."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from ..experiment.resolved_graph import ResolvedGraph
from ..graph.columns import mean_of_known
from ..graph.nodes import BATCH, MapNode, TrainNode, Value
from ..rewards.account import logged_accuracies
from .events import TaskEvent, task_seconds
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
    if "reward" in logs:
        squares = (
            (np.float64(reward) - found["reward"]) ** 2 for reward in columns[logs["reward"].key].values()
        )
        found["reward_std"] = mean_of_known(squares) ** 0.5
    seconds = task_seconds(record.events)
    timed = [
        name
        for name, node in resolved.nodes.items()
        if not isinstance(node, MapNode) or name in resolved.graph.reward_functions
    ]
    found |= {f"{name}_seconds": seconds.get(name, 0.0) for name in timed if name != "step"}
    for name, node in resolved.nodes.items():
        prefix = f"{node.role}_" if isinstance(node, TrainNode) and node.role != resolved.lead else ""
        found |= {prefix + key: value for key, value in record.metrics.get(name, {}).items()}
    if reward := resolved.graph.logged_reward:
        accounts = list(record.column(reward.account.key).values())
        for name, mean in logged_accuracies(accounts, resolved.evaluation.pass_on).items():
            found[f"reward/{name}"] = mean
    for name, state in record.states.items():
        if name != BATCH:
            found |= {
                key: each for key, each in state.items() if key[0] != "_" and isinstance(each, int | float)
            }
    for sampler in resolved.samplers[:1]:
        response, truncated = sampler.output("response"), sampler.output("truncated")
        columns = record.read([response, truncated])
        found["response_tokens"] = mean_of_known(map(len, columns[response.key].values()))
        found["max_response_tokens"] = max(map(len, columns[response.key].values()))
        found["truncation_rate"] = mean_of_known(columns[truncated.key].values())
        if sampler.generation.has_episodes:
            episodes = record.episodes(sampler).values()
            found["turns"] = mean_of_known(len(episode.texts) for episode in episodes)
            found["tool_calls"] = mean_of_known(episode.tool_calls for episode in episodes)
            found["tool_errors"] = mean_of_known(episode.tool_errors for episode in episodes)
            found["observations_cut"] = mean_of_known(episode.observations_cut for episode in episodes)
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
