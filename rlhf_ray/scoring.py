"""Turns a job's rewards into nodes: a placed call for each model, a map for each function or URL, and their sum."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from . import rewards as scorers
from . import settings
from .columns import mean
from .errors import JobError
from .nodes import Context, Sequences, Value

if TYPE_CHECKING:
    from .experiment import Experiment
    from .graph import Graph, Rollout
    from .models.spec import ModelSpec


def add_rewards(graph: Graph, rollout: Rollout, given: Sequence[Any], log: bool) -> Value:
    configs = settings.parse(list[settings.Reward], given, "rewards")
    if not configs:
        raise JobError("rewards is required: give at least one `model`, `function` or `url`.")
    parts = [(_add_model if config.model else _add_function)(graph, rollout, config) for config in configs]
    names = [name for name, _ in parts]
    compute = partial(_total, names, [config.weight for config in configs], log)
    inputs = [value for _, values in parts for value in values]
    (total,) = graph._map("reward", compute, inputs, scope="batch")
    if log:
        graph.log("reward", total)
    return total


@contextmanager
def started_scorers(experiment: Experiment) -> Iterator[dict[str, scorers.Reward]]:
    """The graph's function and URL rewards by node, loaded and checked against the data's columns."""
    columns = experiment._train.column_names
    started: dict[str, scorers.Reward] = {}
    with ExitStack() as stack:
        for name, config in experiment._program.graph._rewards.items():
            scorer: scorers.Reward
            if config.function is None:
                scorer = scorers.HttpReward(str(config.url), columns, name=name, **config.options)
            else:
                steps = experiment._last_step() or 0
                scorer = scorers.FunctionReward(
                    config.function, columns, name=name, max_steps=steps, **config.options
                )
            stack.callback(scorer.close)
            scorer.start()
            started[name] = scorer
        yield started


def label_index(spec: ModelSpec, label: int | str | None) -> int:
    """Of two classes, the second counts by default: it is the positive one by convention."""
    names = [name.lower() for name in spec.label_names]
    if label is None and len(names) <= 2:
        return len(names) - 1
    if isinstance(label, int) and 0 <= label < len(names):
        return label
    if str(label).lower() in names:
        return names.index(str(label).lower())
    raise JobError(
        f"rewards: `label` must pick a class of {spec.path}, by its index or as one of "
        f"{', '.join(spec.label_names)}, but it is {label!r}."
    )


def _add_model(graph: Graph, rollout: Rollout, config: settings.Reward) -> tuple[str, tuple[Value, ...]]:
    # A graph that scores two rollouts holds each reward model once.
    role = next((role for role, known in graph._classifiers.items() if known == config), None)
    if role is None:
        count = len(graph._classifiers) + 1
        role = config.name or ("reward" if count == 1 else f"reward_{count}")
        options = {key: value for key, value in config.options.items() if key != "label"}
        graph.model(role, config.model, head="classifier", **options)
        graph._classifiers[role] = config
    encode = partial(_classifier_input, rollout.model.role, role)
    tokens, trained = graph._map(f"{role}_input", encode, [rollout.tokens, rollout.response], outputs=2)
    logits = graph._models[role].infer(Sequences(tokens, trained))
    return role, graph._map(f"{role}_score", partial(_pick_label, role, config.label), [logits], outputs=2)


def _add_function(graph: Graph, rollout: Rollout, config: settings.Reward) -> tuple[str, tuple[Value, ...]]:
    target = getattr(config.function, "__name__", config.function if isinstance(config.function, str) else "")
    name = (
        config.name or re.sub(r"\W", "", target.rpartition(":")[2]) or ("url" if config.url else "function")
    )
    name = graph._free_name(name + "{}")
    graph._rewards[name] = config
    compute = partial(_call_scorer, rollout.model.role, name)
    scope: Any = "sample" if config.url or config.chunk_size else "batch"
    return name, graph._map(name, compute, [rollout.response], outputs=2, scope=scope)


def _samples(context: Context, actor: str, responses: list[np.ndarray]) -> list[scorers.Sample]:
    decode = partial(context.tokenizers[actor].batch_decode, [ids.tolist() for ids in responses])
    texts = zip(decode(skip_special_tokens=True), decode(skip_special_tokens=False), strict=True)
    return [
        scorers.Sample(context.examples[row], ids, plain, marked)
        for (row, _), ids, (plain, marked) in zip(context.ids, responses, texts, strict=True)
    ]


def _call_scorer(actor: str, name: str, context: Context, responses: list[np.ndarray]) -> list[list]:
    scores = context.rewards[name].score(_samples(context, actor, responses), context.step)
    context.metrics.update({f"reward/{name}/{key}": value for key, value in scores.metrics.items()})
    return [scores.values.tolist(), scores.failed.tolist()]


def _classifier_input(
    actor: str, role: str, context: Context, tokens: list[np.ndarray], responses: list[np.ndarray]
) -> list[list]:
    limit = context.specs[role].shape.max_positions or 2**31
    if context.tokenizers[role] is context.tokenizers[actor]:
        ids = [sequence[-limit:] for sequence in tokens]
    else:
        ids = scorers.classifier_ids(_samples(context, actor, responses), context.tokenizers[role], limit)
    return [ids, [np.zeros(len(sequence), bool) for sequence in ids]]


def _pick_label(
    role: str, label: int | str | None, context: Context, outputs: list[np.ndarray]
) -> list[list]:
    scores = scorers.classifier_scores(outputs, label_index(context.specs[role], label))
    return [scores.tolist(), (~np.isfinite(scores)).tolist()]


def _total(names: list[str], weights: list[float], log: bool, context: Context, *parts: list) -> list[list]:
    scores, failed = [np.array(part) for part in parts[::2]], [np.array(part) for part in parts[1::2]]
    if log:
        context.metrics["reward_failures"] = int(np.sum(failed))
    if log and len(names) > 1:
        context.metrics.update(
            {f"reward/{name}": mean(part) for name, part in zip(names, scores, strict=True)}
        )
    return [scorers.combine(scores, failed, weights).tolist()]
