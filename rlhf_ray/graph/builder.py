"""The scheduling API: one step of an algorithm, written as calls on models. Nothing runs until it is started."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, get_args, overload

import numpy as np

from .. import settings
from ..data.example import DataKind
from ..engines.messages import InferOutput, LossUnit
from ..errors import JobError
from ..models.spec import HeadKind
from . import reward_nodes
from .definition import GraphDefinition, ModelDefinition
from .maps import ScopedFunction
from .nodes import (
    BATCH,
    GenerateNode,
    InferNode,
    MapContext,
    MapScope,
    Sequences,
    TrainNode,
    Value,
)
from .reward_samples import text_of
from .trajectory import TrajectorySummary

REQUIRED = object()


class Graph:
    """The models, calls and maps of one step. Edges follow from the values that each call or map takes.

    Every method raises JobError if what it is given does not fit the graph.
    """

    def __init__(self) -> None:
        self.definition = GraphDefinition()  # for the other layers of this package

    @property
    def prompts(self) -> Sequences:
        """The data, read as prompts to continue."""
        return self._data("prompts", per_row=1)

    @property
    def texts(self) -> Sequences:
        """The data, read as texts or conversations to imitate."""
        return self._data("texts", per_row=1)

    @property
    def pairs(self) -> Sequences:
        """The data, read as preferences: each row is a group of the chosen, then the rejected sequence."""
        return self._data("pairs", per_row=2)

    def column(self, name: str, default: Any = REQUIRED, *, kind: type | None = None) -> Value:
        """Another column of the data, as the file has it.

        Args:
            name: The column's name.
            default: The value for rows that lack it. Without one, the data must have the column.
            kind: A type such as bool or float, to which each entry is converted. A row that has no such entry is
                refused before the run starts.

        Returns:
            A value with one entry for each row.
        """
        if default is REQUIRED:
            self.definition.required_columns.add(name)
        if kind is not None:
            self.definition.column_kinds[name] = kind if default is REQUIRED else kind | None
        read = partial(_read_column, name, None if default is REQUIRED else default, kind)
        return self.definition.add_map(f"column_{name}", read, [Value(BATCH, "row")])[0]

    def model(
        self,
        role: str,
        model: str | os.PathLike | Mapping[str, Any] | settings.Model | None = None,
        *,
        head: HeadKind = "lm",
        like: ModelHandle | None = None,
        **changes: Any,
    ) -> ModelHandle:
        """Adds a model.

        Args:
            role: Its name in plans, metrics and exports, such as "actor".
            model: Its path, or its settings as under `models` in a job file.
            head: "lm" predicts tokens. "value" gives one number, and is made afresh unless the checkpoint has
                such a head. "classifier" keeps the checkpoint's own head.
            like: The model whose path is the default, and which `ema` follows.
            **changes: Settings that replace those of `model`, such as `lr=1e-6`.

        Returns:
            A handle, whose methods add calls on the model.
        """
        self.definition.check_new_role(role)
        if head not in get_args(HeadKind):
            raise JobError(f"models.{role}: {settings.unknown_name('head', head, get_args(HeadKind))}")
        config = settings.parse_settings(settings.Model, model, f"models.{role}").but(**changes)
        if config.path is None:
            if like is None:
                raise JobError(f"models.{role}.path is required.")
            inherited = {"path", "trust_remote_code", "stock"} | ({"revision"} - config.model_fields_set)
            config = config.but(**like.config.model_dump(include=inherited))
        if config.ema is not None and (like is None or head != like.head):
            raise JobError(f"models.{role}.ema is for a reference model, which follows the actor.")
        follows = None
        if like and config.ema is not None:
            follows = like.role
            config = config.but(lora=like.config.lora)
        self.definition.models[role] = ModelDefinition(role, config, head, follows)
        return ModelHandle(self, role, config, head, follows)

    def reference(self, actor: ModelHandle, model: Any = None) -> ModelHandle:
        """Adds the reference model, with the role "ref".

        Args:
            actor: The policy. By default the reference is the actor as it starts. With LoRA that is the actor
                without its adapters, which takes no memory of its own.
            model: Another path, or settings as under `models.ref` in a job file.

        Returns:
            A handle, whose `infer` gives the reference's log-probs.
        """
        config = settings.parse_settings(settings.Model, model, "models.ref")
        is_actors = config.path is None or (config.path, config.revision) == (
            actor.config.path,
            actor.config.revision,
        )
        if actor.config.lora and config.ema is None and is_actors:
            return ModelHandle(self, "ref", actor.config, actor.head, base_of=actor.role)
        return self.model("ref", config, like=actor)

    @overload
    def map(
        self,
        function: Callable,
        *values: Value,
        scope: MapScope = ...,
        state: Mapping | None = ...,
        name: str | None = ...,
        padded: bool = ...,
        remote: bool = ...,
    ) -> Value: ...
    @overload
    def map(
        self,
        function: Callable,
        *values: Value,
        outputs: int,
        scope: MapScope = ...,
        state: Mapping | None = ...,
        name: str | None = ...,
        padded: bool = ...,
        remote: bool = ...,
    ) -> tuple[Value, ...]: ...
    def map(
        self,
        function: Callable,
        *values: Value,
        outputs: int | None = None,
        scope: MapScope = "sample",
        state: Mapping | None = None,
        name: str | None = None,
        padded: bool = True,
        remote: bool = False,
    ) -> Value | tuple[Value, ...]:
        """Adds a step that needs no model, such as computing advantages.

        Args:
            function: Takes one argument for each of `values`.
            *values: Its inputs.
            outputs: How many results it returns, as a tuple if more than 1.
            scope: With "sample", `function` is called for each sample. With "group" (the samples of one row)
                and "batch" (the whole step), it gets numbers as tensors [samples], per-token values as
                [samples, tokens] padded with 0, and all else as lists. It returns the same.
            state: Numbers that it gets as the keyword `state`, at the scope "batch". What it changes there is
                kept for the next step, logged and checkpointed.
            name: The key of its state in checkpoints, and its name in traces. By default it is the function's
                name, so give one to a map with a state if you may rename the function.
            padded: If false, per-token values come as a list with a tensor [tokens] for each sample, and go back
                so. Then one long response does not make all the others take its memory.
            remote: Whether a large run may call it in other processes, so that the driver need not read its
                per-token inputs. Such a function must pickle, and have no effect but its results and its `state`.

        Returns:
            Its result, or a tuple of its results if `outputs` is given.
        """
        name = name or getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        if scope not in get_args(MapScope):
            raise JobError(f"map({name}): {settings.unknown_name('scope', scope, get_args(MapScope))}")
        if state is not None and scope != "batch":
            raise JobError(f"map({name}) has a state, so its scope must be 'batch', not {scope!r}.")
        compute = ScopedFunction(function, scope, outputs or 1, stateful=state is not None, padded=padded)
        results = self.definition.add_map(
            name, compute, values, outputs=outputs or 1, scope=scope, state=state, remote=remote
        )
        return results[0] if outputs is None else results

    def reward(self, rollout: Rollout, rewards: Sequence[Any], *, log: bool = True) -> Value:
        """Scores a rollout.

        Args:
            rollout: The responses to score.
            rewards: Functions, or settings as under `rewards` in a job file.
            log: Whether the result is logged as `reward`.

        Returns:
            For each sample the weighted sum of the rewards, with that of its environment or agent. It is NaN
            where it is missing. A sample that made a reward fail gets the lowest of its group, or 0 if that is lower.
            With one sample a row, its group is the whole step.
        """
        return reward_nodes.add_rewards(
            self.definition, self.definition.sampler_of(rollout.response), rewards, log
        )

    def failed(self, reward: Value) -> Value:
        """Tells which samples made a reward fail, for `rank_failures_last` after the reward has been shaped.

        Args:
            reward: What `reward` returned.

        Returns:
            For each sample, whether it is at fault. An outage is no fault of the sample's.
        """
        return self.definition.reward_values(reward).at_fault

    def log(self, name: str, value: Value) -> None:
        """Reports the mean of a value in each step's metrics.

        Args:
            name: The metric's name. The value named "reward" is also evaluated, and stored with the samples.
            value: Numbers for each sample or token. NaN is left out of the mean.
        """
        self.definition.check_values([value], f"log({name!r})")
        self.definition.logs[name] = value

    def keep(self, name: str, value: Value) -> None:
        """Stores a value with the samples, as a column of numbers.

        Args:
            name: The column's name.
            value: A number for each sample, or numbers for each token, of which the mean is stored.
        """
        self.definition.check_values([value], f"keep({name!r})")
        self.definition.kept[name] = value

    def replace_tied_groups(self, reward: Value, *, max_batches: int = 10, on: str | None = None) -> None:
        """Turns on dynamic sampling: a step trains the oldest `batch_size` groups whose rewards are not all equal.

        All that `reward` needs runs again on further rows until there are enough. All else gets those groups alone.

        Args:
            reward: A number for each sample of a group.
            max_batches: A step looks at no more than this many times `batch_size` rows.
            on: The name of one of the rewards, or of a number that one logs, which decides a tie in place of their sum.

        Raises:
            JobError: The graph has it already, or draws no groups.
        """
        self.definition.add_group_filter(reward, max_batches, on)

    def _data(self, kind: DataKind, per_row: int) -> Sequences:
        if self.definition.data_kind not in (None, kind):
            raise JobError(
                f"A graph reads its data one way, not as both {self.definition.data_kind} and {kind}."
            )
        self.definition.data_kind = kind
        return Sequences(Value(BATCH, "tokens", per_row), Value(BATCH, "trained", per_row))


def _read_column(name: str, default: Any, kind: type | None, context: MapContext, _: list) -> list[list]:
    entries = []
    for row, _number in context.ids:
        entry = context.examples[row].columns.get(name)
        if entry is None:
            entry = default
        elif kind:
            entry = settings.parse_settings(kind, entry, name)
        entries.append(entry)
    return [entries]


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

    @property
    def _summary(self) -> Value:
        return replace(self.response, field="summary")


@dataclass(frozen=True)
class ModelHandle:
    """A model in a graph. Each method adds a call, which a plan gives its own devices and layout."""

    graph: Graph = field(repr=False)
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
            starts=node.output("starts") if config.agent else None,
            routes=node.output("routes") if config.routing_replay else None,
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
        node = InferNode(name, role, self._plain(sequences, name), output, base_only=self.base_of is not None)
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
        own = isinstance(sequences, Rollout) and sequences.model.role == self.role
        sampled = sequences.logprobs if isinstance(sequences, Rollout) and own else None
        node = TrainNode(
            name=name,
            role=self.role,
            sequences=self._plain(sequences, name),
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

    def _plain(self, sequences: Sequences, where: str) -> Sequences:
        """Without a rollout's reference to the graph, which workers have no use for."""
        on_prompts = self.graph.definition.data_kind == "prompts"
        if not isinstance(sequences, Sequences) or (on_prompts and sequences.tokens.node == BATCH):
            raise JobError(f"{where} reads a rollout, `graph.texts` or `graph.pairs`, not {sequences!r:.80}.")
        routes = sequences.routes if isinstance(sequences, Rollout) and sequences.model is self else None
        return Sequences(
            sequences.tokens, sequences.trained, sequences.sampler, sequences.kept, sequences.starts, routes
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


def _sampled_tokens(_: MapContext, summaries: list[TrajectorySummary]) -> list[list]:
    return [[summary.sampled_tokens for summary in summaries]]
