"""Turns a job's rewards into nodes: a placed call for each model, a map for each function or URL, and their sum."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .. import settings
from ..errors import JobError
from ..rewards.account import (
    RewardAccount,
    blame_unfinished,
    named_numbers,
    values_of_reward,
    weighted_total,
    with_failures_last,
)
from ..rewards.replies import ScoreFailure
from ..rewards.signatures import declared_convention
from .columns import mean_of_known
from .definition import GraphDefinition
from .nodes import GenerateNode, MapContext, MapScope, RewardValues, Value
from .reward_model_nodes import add_reward_model
from .reward_samples import reward_samples, scored_values
from .trajectory import TrajectorySummary

MAX_REWARDS = 128

_SERVER_CONVENTIONS = {"url": "openrlhf", "judge": "text"}  # what they read of a sample


class RewardVerdict(NamedTuple):
    """What one reward said of one sample."""

    score: float
    failure: ScoreFailure | None = None
    extras: dict[str, Any] | None = None
    unfinished: bool = False  # whether its episode was cut at a limit before it had a reward


class _Part(NamedTuple):
    """One of the rewards that are summed. Its `value` has a verdict for each sample, or a reward model's score."""

    name: str
    weight: float
    value: Value
    scores: bool = True  # tools give no reward, but their episodes may fail


def add_rewards(graph: GraphDefinition, sampler: GenerateNode, given: Sequence[Any], log: bool) -> Value:
    """Adds the nodes that score a generate call's samples, and returns their weighted sum."""
    configs = settings.parse_settings(list[settings.Reward], given, "rewards")
    if len(configs) > MAX_REWARDS:
        raise JobError(f"rewards: there are {len(configs)}, over the limit of {MAX_REWARDS}.")
    own = sampler.generation.reward_source
    if not configs and not own:
        raise JobError("rewards is required: give at least one `model`, `function` or `url`.")
    parts = []
    for config in configs:
        add = add_reward_model if config.model else _add_function
        name, outputs = add(graph, sampler, config)
        parts.append(_Part(name, config.weight, outputs[0]))
    if sampler.generation.has_episodes:
        (verdicts,) = graph.add_map("episode_reward", _episode_verdicts, [sampler.output("summary")])
        parts.append(_Part(own or "tools", 1.0, verdicts, scores=bool(own)))
    if configs:
        graph.scored_samplers.add(sampler.name)
    # A sample that is alone in its row is compared with the rest of its step.
    scope: MapScope = "group" if sampler.generation.samples_per_prompt > 1 else "batch"
    compute = _RewardSum(tuple(parts), by_row=scope == "group", log=log)
    inputs = [part.value for part in parts]
    values = RewardValues(*graph.add_map("reward", compute, inputs, outputs=3, scope=scope))
    graph.rewards[values.total] = values
    if log:
        graph.logs["reward"] = values.total
        graph.logged_reward = values
        graph.reward_names = [part.name for part in parts[: len(configs)]]
    return values.total


def takes_parts(config: settings.Reward) -> bool:
    """Whether a reward may score a step's samples as they end. TRL's and OpenRLHF's functions expect them all."""
    if config.function is None or config.chunk_size:
        return True
    return declared_convention(config.function) == "verl"


def _add_function(
    graph: GraphDefinition, sampler: GenerateNode, config: settings.Reward
) -> tuple[str, tuple[Value, ...]]:
    target = config.function if isinstance(config.function, str) else getattr(config.function, "__name__", "")
    name = config.name or re.sub(r"\W", "", target.rpartition(":")[2]) or config.kind
    name = graph.free_name(name + "{}")
    if config.all_nodes and not takes_parts(config):
        raise JobError(
            f"Reward {name} has all_nodes, but it gets a whole step in one call. Give it a chunk_size."
        )
    graph.reward_functions[name] = config
    convention = declared_convention(config.function) if config.function else _SERVER_CONVENTIONS[config.kind]
    outputs = graph.add_map(
        name,
        partial(_call_scorer, sampler.name, name, convention),
        scored_values(graph, sampler),
        outputs=2,
        scope="sample" if takes_parts(config) else "batch",
        remote=True,
    )
    return name, outputs


def _call_scorer(
    sampler: str, name: str, convention: str | None, context: MapContext, *inputs: list
) -> list[list]:
    """Gives each sample's verdict, and its failure. The function is spared an episode that has failed."""
    samples = reward_samples(context, sampler, inputs, convention)
    places = [place for place, sample in enumerate(samples) if not (sample.episode and sample.episode.failed)]
    scorable = [samples[place] for place in places]
    scores = context.rewards[name].score(scorable, context.step, context.whole_step)
    for key, value in scores.metrics.items():
        context.metrics[f"reward/{name}/{key}"] = value
        context.weights[f"reward/{name}/{key}"] = scores.metric_counts[key]
    verdicts = [RewardVerdict(math.nan)] * len(samples)
    for number, place in enumerate(places):
        verdicts[place] = RewardVerdict(
            float(scores.values[number]), scores.failures[number], scores.extras[number]
        )
    return [verdicts, [verdict.failure for verdict in verdicts]]


def _episode_verdicts(_: MapContext, summaries: list[TrajectorySummary]) -> list[list]:
    verdicts = []
    for summary in summaries:
        episode = summary.episode
        assert episode
        score = math.nan if episode.reward is None else episode.reward
        unfinished = summary.truncated and episode.reward is None
        verdicts.append(RewardVerdict(score, episode.failure, unfinished=unfinished))
    return [verdicts]


@dataclass(frozen=True)
class _RewardSum:
    """The map that sums a rollout's rewards, and gives the fields of RewardValues."""

    parts: tuple[_Part, ...]
    by_row: bool  # whether a failed sample is ranked in its row's group, and not among all
    log: bool

    def __call__(self, context: MapContext, *columns: list) -> list[list]:
        accounts = [self._account_of(entries) for entries in zip(*columns, strict=True)]
        groups = [row for row, _ in context.ids] if self.by_row else None
        accounts = blame_unfinished(accounts, groups)
        at_fault = [account.at_fault for account in accounts]
        if self.log:
            self._log_metrics(context, accounts, groups)
        totals = with_failures_last(named_numbers(accounts, None), at_fault, groups)
        return [totals.tolist(), at_fault, accounts]

    def _account_of(self, entries: Sequence[RewardVerdict | float]) -> RewardAccount:
        account = RewardAccount(math.nan, {})
        weights = []
        unfinished = None
        for part, entry in zip(self.parts, entries, strict=True):
            verdict = entry if isinstance(entry, RewardVerdict) else _model_verdict(entry)
            name = part.name if part.name not in account.scores else f"{part.name}_2"
            if part.scores:
                account.scores[name] = math.nan if verdict.failure else verdict.score
                weights.append(part.weight)
                if verdict.unfinished:
                    unfinished = name
            if verdict.failure:
                account.failures[name] = verdict.failure
            if verdict.extras:
                account.extras[name] = verdict.extras
        if account.failures:
            # The sum of the others would rank it by chance.
            return account
        total = weighted_total(list(account.scores.values()), weights)
        return replace(account, total=total, unfinished=unfinished)

    def _log_metrics(
        self, context: MapContext, accounts: list[RewardAccount], groups: list[int] | None
    ) -> None:
        context.metrics["reward_failures"] = sum(bool(account.failures) for account in accounts)
        names = list(accounts[0].scores)
        if len(names) == 1:
            return
        for name in names:
            values = values_of_reward(accounts, name, groups)
            context.metrics[f"reward/{name}"] = mean_of_known(values)
            context.weights[f"reward/{name}"] = int(np.count_nonzero(~np.isnan(values)))


def _model_verdict(score: float) -> RewardVerdict:
    if math.isfinite(score):
        return RewardVerdict(score)
    return RewardVerdict(math.nan, ScoreFailure(f"The reward model gave {score}.", outage=True))
