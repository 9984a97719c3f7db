"""The handles that a graph gives out: a model, whose methods add calls, and the rollout that it draws."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, get_args

import numpy as np

from .. import settings
from ..engines.messages import InferOutput, LossUnit
from ..errors import JobError
from ..models.spec import HeadKind
from .nodes import (
    BATCH,
    GenerateNode,
    InferNode,
    MapContext,
    Sequences,
    TrainNode,
    Value,
)
from .reward_samples import text_of
from .trajectory import TrajectorySummary
from .turns import turn_numbers
from .value_graph import ValueGraph


@dataclass(frozen=True)
class Rollout(Sequences):
    """Prompts with the responses that a model drew. The responses are the trained tokens.

    `generate` gives one, and `infer`, `train` and `graph.reward` take it. Its fields are values for maps and losses.
    """

    model: ModelHandle = field(kw_only=True, compare=False, repr=False)
    response: Value = field(kw_only=True)  # token ids; in an episode, the sampled ones alone
    logprobs: Value = field(kw_only=True)  # as the sampler gave them
    truncated: Value = field(kw_only=True)  # whether the response was cut at the limit

    masked: Value | None = field(default=None, kw_only=True)  # the samples that `train` leaves out

    def without(self, masked: Value) -> Rollout:
        """Takes a value that is true for some samples, and returns a rollout on which `train` leaves those out.

        Their tokens do not count in the loss's mean.
        """
        return replace(self, masked=masked)

    @cached_property
    def text(self) -> Value:
        """The responses, as rewards get them. Of an episode, the model's own turns."""
        graph = self.model.graph.definition
        return text_of(graph, graph.sampler_of(self.response))

    @cached_property
    def mask(self) -> Value:
        """True for each response token, so False in the padding."""
        return self.model.graph.definition.add_map("mask", _all_true, [self._summary], remote=True)[0]

    @cached_property
    def length(self) -> Value:
        """The number of sampled tokens in each response."""
        name = f"{self.sampler}_length"
        return self.model.graph.definition.add_map(name, _sampled_tokens, [self._summary])[0]

    @cached_property
    def max_length(self) -> Value:
        """The most tokens that each response could have had: the `max_new_tokens` of its domain."""
        graph = self.model.graph.definition
        by_domain = graph.sampler_of(self.response).generation.by_domain
        limits = {domain: generation.max_new_tokens for domain, generation in by_domain.items()}
        return graph.add_map(f"{self.sampler}_max_length", partial(_limits_of, limits), [self._summary])[0]

    @cached_property
    def turn(self) -> Value:
        """For each response token, the number of its turn, from 0. A response that is no episode has one turn."""
        name = f"{self.sampler}_turn"
        return self.model.graph.definition.add_map(name, turn_numbers, [self._summary], remote=True)[0]

    @property
    def _summary(self) -> Value:
        return replace(self.response, field="summary")


@dataclass(frozen=True)
class ModelHandle:
    """A model in a graph. Each method adds a call, which a plan gives its own devices and layout."""

    graph: ValueGraph = field(repr=False)
    role: str
    config: settings.Model
    head: HeadKind
    follows: str | None = None
    base_of: str | None = None  # the LoRA model whose frozen weights these are

    def generate(
        self,
        prompts: Sequences,
        generation: settings.Generation | Mapping[str, Any] | None = None,
        *,
        samples: int | None = None,
        max_staleness: int = 0,
        label: str | None = None,
        **changes: Any,
    ) -> Rollout:
        """Adds a call that draws responses, named `<role>_gen`.

        Args:
            prompts: `graph.prompts`.
            generation: Settings as under `generation` in a job file.
            samples: Short for the setting `samples_per_prompt`.
            max_staleness: By how many steps the weights that generate may lag behind training. With
                `partial_rollouts` it is the most steps that a trained token may be old, of which the setting
                `weight_lag` are a lag.
            label: Tells two such calls apart, as `<role>_<label>_gen`.
            **changes: Settings that replace those of `generation`, such as `temperature=0`.

        Returns:
            The prompts with their responses.

        Raises:
            JobError: The model has no language-model head, or a setting is wrong.
        """
        if self.head != "lm" or self.base_of:
            raise JobError(f"{self.role} cannot generate: only a language model with its own weights can.")
        if prompts != self.graph.prompts:
            raise JobError(f"{self.role}.generate() continues `graph.prompts`.")
        if max_staleness > settings.MAX_STALENESS:
            raise JobError(f"max_staleness is {max_staleness:,}, over the limit of {settings.MAX_STALENESS}.")
        if samples is not None:
            changes["samples_per_prompt"] = samples
        config = settings.parse_settings(settings.Generation, generation or {}, "generation").but(**changes)
        lag = _weight_lag(config, max_staleness)
        node = GenerateNode(
            name=self.graph.definition.call_name(self.role, "gen", label),
            role=self.role,
            prompts=prompts.tokens,
            generation=config,
            staleness=lag,
            carry=max_staleness - lag,
        )
        self.graph.definition.nodes[node.name] = node
        return Rollout(
            tokens=node.output("tokens"),
            trained=node.output("trained"),
            sampler=node.name,
            kept=node.output("kept") if config.top_k or config.top_p < 1 else None,
            starts=node.output("starts") if config.reward_source else None,
            routes=node.output("routes") if config.routing_replay else None,
            images=node.output("images") if config.has_episodes else None,
            model=self,
            response=node.output("response"),
            logprobs=node.output("logprobs"),
            truncated=node.output("truncated"),
        )

    def infer(
        self, sequences: Sequences, output: InferOutput | None = None, *, label: str | None = None
    ) -> Value:
        """Adds a forward pass, named `<role>_inf`.

        Args:
            sequences: A rollout, `graph.texts` or `graph.pairs`.
            output: "logprobs" or "values" for each trained token, or "scores", the head's outputs at the last
                token. By default, the first of these that the model's head gives.
            label: Tells two such calls apart, as `<role>_<label>_inf`.

        Returns:
            That output for each sample.

        Raises:
            JobError: The model's head does not give that output.
        """
        possible: dict[HeadKind, list[InferOutput]] = {
            "lm": ["logprobs"],
            "value": ["values", "scores"],
            "classifier": ["scores"],
        }
        output = output or possible[self.head][0]
        if output not in possible[self.head]:
            raise JobError(f"{self.role} gives {' or '.join(possible[self.head])}, not {output!r}.")
        name = self.graph.definition.call_name(self.role, "inf", label)
        role = self.base_of or self.role
        node = InferNode(
            name=name,
            role=role,
            sequences=self._detach_sequences(sequences, name),
            output=output,
            base_only=self.base_of is not None,
        )
        self.graph.definition.nodes[name] = node
        return node.outputs[0]

    def train(
        self,
        loss: Callable[..., Any],
        sequences: Sequences,
        *,
        unit: LossUnit = "token",
        minibatches: int = 1,
        epochs: int = 1,
        needed: Value | None = None,
        skip: Callable[[Mapping[str, float]], bool] | None = None,
        **values: Value,
    ) -> None:
        """Adds the call `<role>_train`, which updates the model `epochs` x `minibatches` times a step.

        Args:
            loss: Called as `loss(outputs, **values)` on a micro-batch. It returns one term for each unit, or
                those terms and a dict of metrics. The loss is their mean over the whole mini-batch.
            sequences: A rollout, `graph.texts` or `graph.pairs`.
            unit: The terms are [samples, tokens] for "token", [samples] for "sample", and [groups] for "group".
            minibatches: The parts into which a step's rows are cut, each with an update of its own.
            epochs: Passes over those parts.
            needed: Where this is 0 or false, a sample has no gradient, and counts in the mean without running.
            skip: Gets an update's metrics, and returns true to leave the weights as they are.
            **values: Further inputs of `loss`, as tensors [samples] or [samples, tokens].

        Raises:
            JobError: The model is frozen, or has a train call already.
        """
        name = f"{self.role}_train"
        if name in self.graph.definition.nodes or self.base_of or self.follows or self.head == "classifier":
            raise JobError(f"{self.role} cannot take this train call: it is frozen, or has one already.")
        if unit not in get_args(LossUnit):
            raise JobError(f"{name}: {settings.unknown_name('unit', unit, get_args(LossUnit))}")
        if min(minibatches, epochs) < 1:
            raise JobError(f"{name}: minibatches and epochs must be at least 1.")
        if minibatches * epochs > settings.MAX_UPDATES:
            raise JobError(
                f"{name}: minibatches times epochs is over the limit of {settings.MAX_UPDATES:,} a step."
            )
        sampled = None
        if isinstance(sequences, Rollout) and sequences.model.role == self.role:
            sampled = sequences.logprobs
        node = TrainNode(
            name=name,
            role=self.role,
            sequences=self._detach_sequences(sequences, name),
            loss=loss,
            arguments=values,
            unit=unit,
            minibatches=minibatches,
            epochs=epochs,
            needed=needed,
            skip=skip,
            sampled_logprobs=sampled,
            masked=sequences.masked if isinstance(sequences, Rollout) else None,
        )
        self.graph.definition.check_values(node.inputs, name)
        self.graph.definition.nodes[name] = node

    def _detach_sequences(self, sequences: Sequences, where: str) -> Sequences:
        """The sequences without a rollout's reference to the graph, which workers have no use for."""
        on_prompts = self.graph.definition.data_kind == "prompts"
        if not isinstance(sequences, Sequences) or (on_prompts and sequences.tokens.node == BATCH):
            raise JobError(f"{where} reads a rollout, `graph.texts` or `graph.pairs`, not {sequences!r:.80}.")
        routes = sequences.routes if isinstance(sequences, Rollout) and sequences.model is self else None
        return Sequences(
            tokens=sequences.tokens,
            trained=sequences.trained,
            sampler=sequences.sampler,
            kept=sequences.kept,
            starts=sequences.starts,
            routes=routes,
            images=sequences.images,
        )


def _weight_lag(generation: settings.Generation, max_staleness: int) -> int:
    """The steps by which the weights that generate lag. Partial rollouts spread a sample over the others."""
    if not generation.partial_rollouts:
        if generation.weight_lag:
            raise JobError(
                "generation.weight_lag says how much of algorithm.max_staleness is a lag beside partial_rollouts, "
                "which is off. Without them all of it is a lag, so leave weight_lag out."
            )
        return max_staleness
    if max_staleness <= generation.weight_lag:
        raise JobError(
            f"generation.partial_rollouts needs algorithm.max_staleness of {generation.weight_lag + 1} or more: the "
            "most steps that a trained token may be old."
        )
    return generation.weight_lag


def _all_true(_: MapContext, summaries: list[TrajectorySummary]) -> list[list]:
    return [[np.ones(summary.sampled_tokens, bool) for summary in summaries]]


def _limits_of(limits: Mapping[str, int], context: MapContext, _: list) -> list[list]:
    return [[limits.get(context.examples[row].domain) or limits[""] for row, _number in context.ids]]


def _sampled_tokens(_: MapContext, summaries: list[TrajectorySummary]) -> list[list]:
    return [[summary.sampled_tokens for summary in summaries]]
