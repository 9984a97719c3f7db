"""Turns a job's rewards into nodes: a placed call for each model, a map for each function or URL, and their sum."""

import json
import re
from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from .. import rewards as scorers
from .. import settings
from ..episodes.summary import EpisodeSummary
from ..errors import JobError
from .columns import mean_of_known
from .definition import GraphDefinition
from .nodes import GenerateNode, MapContext, Value
from .reward_model_nodes import add_reward_model
from .reward_samples import reward_samples, scored_values

MAX_REWARDS = 128


def add_rewards(graph: GraphDefinition, sampler: GenerateNode, given: Sequence[Any], log: bool) -> Value:
    configs = settings.parse_settings(list[settings.Reward], given, "rewards")
    if len(configs) > MAX_REWARDS:
        raise JobError(f"rewards: there are {len(configs)}, over the limit of {MAX_REWARDS}.")
    own = sampler.generation.reward_source
    if not configs and not own:
        raise JobError("rewards is required: give at least one `model`, `function` or `url`.")
    parts = [
        (add_reward_model if config.model else _add_function)(graph, sampler, config) for config in configs
    ]
    names: list[str | None] = [name for name, _ in parts]
    weights = [config.weight for config in configs]
    if sampler.generation.has_episodes:  # tools give no reward, but may fail
        parts.append(
            ("", graph.add_map("episode_reward", _episode_reward, [sampler.output("episode")], outputs=2))
        )
        names, weights = [*names, own], [*weights, 1.0]
    if configs:
        graph.scored_samplers.add(sampler.name)
    compute = partial(_total, names, weights, log)
    inputs = [value for _, values in parts for value in values[:2]]
    (total,) = graph.add_map("reward", compute, inputs, scope="group")
    if log:
        graph.logs["reward"] = total
        graph.kept |= {
            f"reward/{name}": values[0] for name, (_, values) in zip(names, parts, strict=True) if name
        }
        graph.reward_extras |= {name: values[2] for name, values in parts if len(values) > 2}
    return total


def _add_function(
    graph: GraphDefinition, sampler: GenerateNode, config: settings.Reward
) -> tuple[str, tuple[Value, ...]]:
    target = getattr(config.function, "__name__", config.function if isinstance(config.function, str) else "")
    name = config.name or re.sub(r"\W", "", target.rpartition(":")[2]) or config.kind
    name = graph.free_name(name + "{}")
    graph.reward_functions[name] = config
    compute = partial(_call_scorer, sampler.name, name)
    scope: Any = "sample" if config.function is None or config.chunk_size else "batch"
    return name, graph.add_map(name, compute, scored_values(sampler), outputs=3, scope=scope)


def _call_scorer(sampler: str, name: str, context: MapContext, *inputs: list) -> list[list]:
    """A failed episode has no reward anyway, and the function is spared it."""
    samples = reward_samples(context, sampler, inputs)
    whole = np.array([not (sample.episode and sample.episode.failed) for sample in samples])
    values, failed = np.full(len(samples), np.nan), np.zeros(len(samples), bool)
    scores = context.rewards[name].score(list(compress(samples, whole)), context.step)
    values[whole], failed[whole] = scores.values, scores.failed
    context.metrics.update({f"reward/{name}/{key}": value for key, value in scores.metrics.items()})
    extras = iter(scores.extras)
    return [
        values.tolist(),
        failed.tolist(),
        [json.dumps(next(extras) if scored else {}) for scored in whole],
    ]


def _episode_reward(_: MapContext, episodes: list[str]) -> list[list]:
    found = [EpisodeSummary.from_json(episode) for episode in episodes]
    return [
        [np.nan if one.reward is None else one.reward for one in found],
        [bool(one.failure) for one in found],
    ]


def _total(
    names: list[str | None], weights: list[float], log: bool, context: MapContext, *parts: list
) -> list[list]:
    scores, failed = [np.array(part) for part in parts[::2]], [np.array(part) for part in parts[1::2]]
    if log:
        context.metrics["reward_failures"] = int(np.sum(failed))
    named = [(name, part) for name, part in zip(names, scores, strict=True) if name]
    if log and len(named) > 1:
        for name, part in named:
            context.metrics[f"reward/{name}"] = mean_of_known(part)
            context.weights[f"reward/{name}"] = int((~np.isnan(part)).sum())
    return [scorers.combine_scores(scores, failed, weights).tolist()]
