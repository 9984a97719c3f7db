"""What a user sees of a step: above all its metrics. They are made from metadata, and from the rewards."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from planner.dataflow.graph import SELECT
from planner.engines.drafting import DraftTally

from ..experiment.resolved_graph import ResolvedGraph
from ..experiment.run_lengths import StepLengths
from ..graph.columns import mean_of_known
from ..graph.nodes import BATCH, GenerateNode, MapNode, TrainNode, Value
from ..graph.trajectory import TrajectorySummary
from ..rewards.account import logged_accuracies
from ..worker.object_store import load_entries
from .domain_metrics import domain_metrics, sample_metrics
from .events import TaskEvent, task_seconds
from .record import EndedStep
from .step_samples import StepSamples


class _TableField:
    """A dataclass's field that is given a table or a `StepSamples`, and always gives a table."""

    def __get__(self, step: Any, _: Any = None) -> pa.Table | None:
        if step is None:
            raise AttributeError  # so the field has no default
        given = step.sample_source
        return given.fetch_table() if isinstance(given, StepSamples) else given

    def __set__(self, step: Any, given: pa.Table | StepSamples | None) -> None:
        vars(step)["sample_source"] = given


@dataclass(frozen=True, repr=False)
class Step:
    """One step of a run, as `run.steps()` yields it."""

    number: int  # from 1
    metrics: dict[str, float]  # as in a line of metrics.jsonl
    # Of the graph's first generate call, as in samples/. A large run fetches them when they are first read.
    samples: _TableField = _TableField()
    # The rest is not public.
    events: list[TaskEvent] = field(default_factory=list)  # when each task ran
    waits: list[float] = field(default_factory=list)  # each episode's seconds in user code
    lengths: StepLengths | None = None
    drafts: dict[str, DraftTally] = field(default_factory=dict)  # by generate call

    @property
    def pending_samples(self) -> StepSamples | None:
        """Its samples, without fetching them."""
        return vars(self)["sample_source"]

    def __repr__(self) -> str:
        return f"Step(number={self.number}, metrics={self.metrics})"


def step_metrics(resolved: ResolvedGraph, ended: EndedStep) -> dict[str, float]:
    graph = resolved.graph
    found = {name: mean_of_known(ended.entries(value)) for name, value in graph.logs.items()}
    if "reward" in graph.logs:
        rewards = load_entries(ended.entries(graph.logs["reward"]), graph.logs["reward"].key)
        squares = [(np.asarray(reward, np.float64) - found["reward"]) ** 2 for reward in rewards]
        found["reward_std"] = mean_of_known(squares) ** 0.5
    seconds = task_seconds(ended.record.events)
    for name, node in resolved.nodes.items():
        if name != "step" and (not isinstance(node, MapNode) or name in graph.reward_functions):
            found[f"{name}_seconds"] = seconds.get(name, 0.0)
    for name, node in resolved.nodes.items():
        prefix = f"{node.role}_" if isinstance(node, TrainNode) and node.role != resolved.lead else ""
        found |= {prefix + key: value for key, value in ended.metrics_of(name).items()}
    found |= ended.metrics_of(SELECT)
    if graph.logged_reward:
        accounts = ended.entries(graph.logged_reward.account)
        for name, mean in logged_accuracies(accounts, resolved.evaluation.pass_on).items():
            found[f"reward/{name}"] = mean
    for state in ended.record.states.values():
        for key, value in state.items():
            if not key.startswith("_") and isinstance(value, int | float):
                found[key] = value
    if resolved.samplers:
        _add_sampler_metrics(found, resolved, ended)
    else:
        found["tokens"] = sum(map(len, ended.entries(Value(BATCH, "tokens"))))
    return found | domain_metrics(resolved, ended) | {"reallocated_bytes": ended.record.sent_bytes}


def step_lengths(sampler: GenerateNode, ended: EndedStep) -> StepLengths:
    summaries = _summaries(sampler, ended)
    turns = sum(summary.episode.turns if summary.episode else 1 for summary in summaries)
    return StepLengths(
        tokens=np.array([summary.tokens_after_prompt for summary in summaries]),
        group_size=sampler.generation.samples_per_prompt,
        sampled_tokens=sum(summary.sampled_tokens for summary in summaries),
        turns=turns if sampler.generation.has_episodes else None,
    )


def episode_waits(sampler: GenerateNode, ended: EndedStep) -> list[float]:
    """They follow the clock, so they are neither among the metrics nor in the samples."""
    if not sampler.generation.has_episodes:
        return []
    return [
        summary.episode.wait_seconds if summary.episode else 0.0 for summary in _summaries(sampler, ended)
    ]


def _add_sampler_metrics(found: dict[str, float], resolved: ResolvedGraph, ended: EndedStep) -> None:
    sampler = resolved.samplers[0]
    summaries = _summaries(sampler, ended)
    found |= sample_metrics(summaries, sampler.generation.has_episodes)

    if (sampler.staleness or sampler.carry) and "logprob_gap" in found:
        found["staleness_gap"] = found["logprob_gap"]  # the trainer's, whose weights have moved on
    found |= ended.metrics_of(sampler.name)
    drafts = ended.record.drafts.get(sampler.name)
    if drafts and drafts.tried:
        found["draft_acceptance"] = drafts.accepted / drafts.tried
    versions = [group.weight_versions[sampler.name] for group in ended.batch.groups.values()]
    found["weight_version"] = min(versions)
    if sampler.carry:
        found["staleness"] = ended.batch.step - 1 - mean_of_known(versions)
        found["unfinished_samples"] = sum(len(group.unfinished(sampler)) for group in ended.batch.held)
    if resolved.trained:
        found.setdefault("kl", 0.0)  # there is no reference model
        found.setdefault("reward_failures", 0)
    found["tokens"] = sum(summary.tokens for summary in summaries)


def _summaries(sampler: GenerateNode, ended: EndedStep) -> list[TrajectorySummary]:
    return ended.entries(sampler.output("summary"))
