"""The scheduling API: one step of an algorithm, written as calls on models. Nothing runs until it is started."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal, get_args, overload

import numpy as np

from . import scoring, settings
from .engines.messages import Output, Unit
from .errors import JobError
from .maps import Scoped
from .nodes import BATCH, Context, Generate, Infer, Map, Node, Scope, Sequences, Train, Value

Head = Literal["lm", "value", "classifier"]
DataKind = Literal["prompts", "texts", "pairs"]
REQUIRED = object()


class Graph:
    """Models, and the calls and maps of one step. Edges follow from the values that each one takes."""

    def __init__(self) -> None:
        self._models: dict[str, ModelHandle] = {}
        self._nodes: dict[str, Node] = {}
        self._data_kind: DataKind | None = None
        self._required_columns: set[str] = set()
        self._rewards: dict[str, settings.Reward] = {}  # functions and URLs, by the node that calls them
        self._classifiers: dict[str, settings.Reward] = {}  # reward models, by role
        self._logs: dict[str, Value] = {}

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

    def column(self, name: str, default: Any = REQUIRED) -> Value:
        """Another column of the data, as the file has it."""
        if default is REQUIRED:
            self._required_columns.add(name)
        read = partial(_read_column, name, None if default is REQUIRED else default)
        return self._map(f"column_{name}", read, [Value(BATCH, "row")])[0]

    def model(
        self,
        role: str,
        model: str | os.PathLike | Mapping[str, Any] | settings.Model | None = None,
        *,
        head: Head = "lm",
        like: ModelHandle | None = None,
        **changes: Any,
    ) -> ModelHandle:
        """Adds a model, given its path or its settings as under `models` in a job file.

        A "value" head gives one number, and is made afresh unless the checkpoint has one; a "classifier" keeps
        the checkpoint's head. `like` supplies the default path, and is what `ema` follows.
        """
        if not re.fullmatch(r"\w+", role) or role in self._models:
            raise JobError(f"A model needs a role of its own, in letters and digits, but got {role!r}.")
        if head not in get_args(Head):
            raise JobError(f"models.{role}: {settings.unknown('head', head, get_args(Head))}")
        config = settings.parse(settings.Model, model, f"models.{role}").but(**changes)
        if config.path is None:
            if like is None:
                raise JobError(f"models.{role}.path is required.")
            config = config.but(**like.config.model_dump(include={"path", "trust_remote_code", "stock"}))
        if config.ema is not None and (like is None or head != like.head):
            raise JobError(f"models.{role}.ema is for a reference model, which follows the actor.")
        follows = None
        if like and config.ema is not None:
            follows, config = like.role, config.but(lora=like.config.lora)
        self._models[role] = ModelHandle(self, role, config, head, follows)
        return self._models[role]

    def reference(self, actor: ModelHandle, model: Any = None) -> ModelHandle:
        """The model `ref`: the actor as it starts, unless `model` says otherwise.

        With LoRA that is the actor without its adapters, which takes no memory of its own.
        """
        config = settings.parse(settings.Model, model, "models.ref")
        if actor.config.lora and config.ema is None and config.path in (None, actor.config.path):
            return ModelHandle(self, "ref", actor.config, actor.head, base_of=actor.role)
        return self.model("ref", config, like=actor)

    @overload
    def map(
        self, function: Callable, *values: Value, scope: Scope = ..., state: Mapping | None = ...
    ) -> Value: ...
    @overload
    def map(
        self,
        function: Callable,
        *values: Value,
        outputs: int,
        scope: Scope = ...,
        state: Mapping | None = ...,
    ) -> tuple[Value, ...]: ...
    def map(
        self,
        function: Callable,
        *values: Value,
        outputs: int | None = None,
        scope: Scope = "sample",
        state: Mapping | None = None,
    ) -> Value | tuple[Value, ...]:
        """Adds a weightless step.

        At the scope "sample", `function` is called for each sample. At "group" (the samples of one row) and
        "batch" it gets numbers as tensors [samples], per-token values as [samples, tokens] padded with 0, and
        all else as lists, and returns the same. It returns a tuple if `outputs` is more than 1.

        `state` is a dict of numbers, passed as the keyword `state`. What the function changes in it is kept
        for the next step, logged and checkpointed.
        """
        name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        if scope not in get_args(Scope):
            raise JobError(f"map({name}): {settings.unknown('scope', scope, get_args(Scope))}")
        if state is not None and scope != "batch":
            raise JobError(f"map({name}) has a state, so its scope must be 'batch', not {scope!r}.")
        compute = Scoped(function, scope, outputs or 1, state is not None)
        results = self._map(name, compute, values, outputs or 1, scope, state)
        return results[0] if outputs is None else results

    def reward(self, rollout: Rollout, rewards: Sequence[Any], *, log: bool = True) -> Value:
        """The weighted sum of rewards given as under `rewards` in a job file. It is NaN where it is missing."""
        return scoring.add_rewards(self, rollout, rewards, log)

    def log(self, name: str, value: Value) -> None:
        """Reports the mean of a value with each step. One named `reward` is evaluated and stored with samples."""
        self._check([value], f"log({name!r})")
        self._logs[name] = value

    def _data(self, kind: DataKind, per_row: int) -> Sequences:
        if self._data_kind not in (None, kind):
            raise JobError(f"A graph reads its data one way, not as both {self._data_kind} and {kind}.")
        self._data_kind = kind
        return Sequences(Value(BATCH, "tokens", per_row), Value(BATCH, "trained", per_row))

    def _map(
        self,
        name: str,
        compute: Callable[..., list[list]],
        values: Sequence[Value],
        outputs: int = 1,
        scope: Scope = "sample",
        state: Mapping | None = None,
    ) -> tuple[Value, ...]:
        name = self._free_name(re.sub(r"\W+", "_", name).strip("_") + "{}")
        self._check(values, f"map({name})")
        per_row = max(value.per_row for value in values)
        results = tuple(Value(name, str(index), per_row) for index in range(outputs))
        self._nodes[name] = Map(name, compute, tuple(values), results, scope, dict(state or {}))
        return results

    def _free_name(self, pattern: str) -> str:
        names = (pattern.format(f"_{count}" if count > 1 else "") for count in range(1, len(self._nodes) + 3))
        return next(name for name in names if name not in self._nodes and name not in (BATCH, "end"))

    def _check(self, values: Sequence[Value], where: str) -> None:
        for value in values:
            if not isinstance(value, Value) or (value.node != BATCH and value.node not in self._nodes):
                raise JobError(
                    f"{where} takes values of this graph, such as `rollout.text`, but got {value!r:.80}. "
                    "Bind constants with functools.partial."
                )
        if not values or len({value.per_row for value in values} - {1}) > 1:
            raise JobError(
                f"{where} needs at least one value, and all with the same samples per row, or one."
            )


@dataclass(frozen=True)
class Rollout(Sequences):
    """Prompts with the responses that a model drew. The responses are the trained tokens."""

    model: ModelHandle = field(kw_only=True, compare=False, repr=False)
    response: Value = field(kw_only=True)  # token ids
    logprobs: Value = field(kw_only=True)  # as the sampler gave them
    truncated: Value = field(kw_only=True)  # whether the response was cut at the limit

    @cached_property
    def text(self) -> Value:
        """The responses, without special tokens."""
        return self.model.graph._map("text", partial(_decode, self.model.role), [self.response])[0]

    @cached_property
    def mask(self) -> Value:
        """True for each response token, so False in the padding."""
        return self.model.graph._map("mask", _ones, [self.response])[0]


@dataclass(frozen=True)
class ModelHandle:
    """A model in a graph. Each method adds a call, which a plan gives its own devices and layout."""

    graph: Graph = field(repr=False)
    role: str
    config: settings.Model
    head: Head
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
        """Draws responses. Settings are those under `generation` in a job file.

        The call is named `<role>_gen`, or `<role>_<label>_gen`.
        """
        if self.head != "lm" or self.base_of:
            raise JobError(f"{self.role} cannot generate: only a language model with its own weights can.")
        if prompts != self.graph.prompts:
            raise JobError(f"{self.role}.generate() continues `graph.prompts`.")
        if samples is not None:
            changes["samples_per_prompt"] = samples
        config = settings.parse(settings.Generation, generation or {}, "generation").but(**changes)
        node = Generate(self._name("gen", label), self.role, prompts.tokens, config, max_staleness)
        self.graph._nodes[node.name] = node
        tokens, trained, response, logprobs, kept, truncated = node.outputs
        return Rollout(
            tokens,
            trained,
            node.name,
            kept if config.top_k or config.top_p < 1 else None,
            model=self,
            response=response,
            logprobs=logprobs,
            truncated=truncated,
        )

    def infer(self, sequences: Sequences, output: Output | None = None, *, label: str | None = None) -> Value:
        """A forward pass, named `<role>_inf`.

        By default a language model gives "logprobs" and a value head gives "values", one for each trained token.
        "scores" are a head's outputs at the last token.
        """
        possible: dict[Head, list[Output]] = {
            "lm": ["logprobs"],
            "value": ["values", "scores"],
            "classifier": ["scores"],
        }
        output = output or possible[self.head][0]
        if output not in possible[self.head]:
            raise JobError(f"{self.role} gives {' or '.join(possible[self.head])}, not {output!r}.")
        name = self._name("inf", label)
        role = self.base_of or self.role
        node = Infer(name, role, self._plain(sequences, name), output, base_only=self.base_of is not None)
        self.graph._nodes[name] = node
        return node.outputs[0]

    def train(
        self,
        loss: Callable[..., Any],
        sequences: Sequences,
        *,
        unit: Unit = "token",
        minibatches: int = 1,
        epochs: int = 1,
        needed: Value | None = None,
        skip: Callable[[Mapping[str, float]], bool] | None = None,
        **values: Value,
    ) -> None:
        """Updates the model `epochs` x `minibatches` times a step, in the call `<role>_train`.

        `loss(outputs, **values)` sees a micro-batch and returns one term per `unit`: [samples, tokens], [samples]
        or [groups]. The loss is their mean over the whole mini-batch, however that is split. It may also return
        a dict of metrics, and `skip(metrics)` vetoes an update. Where `needed` is false, a sample has no gradient
        and need not run.
        """
        name = f"{self.role}_train"
        if name in self.graph._nodes or self.base_of or self.follows or self.head == "classifier":
            raise JobError(f"{self.role} cannot take this train call: it is frozen, or has one already.")
        if unit not in get_args(Unit):
            raise JobError(f"{name}: {settings.unknown('unit', unit, get_args(Unit))}")
        if min(minibatches, epochs) < 1:
            raise JobError(f"{name}: minibatches and epochs must be at least 1.")
        own = isinstance(sequences, Rollout) and sequences.model.role == self.role
        sampled = sequences.logprobs if isinstance(sequences, Rollout) and own else None
        plain = self._plain(sequences, name)
        node = Train(name, self.role, plain, loss, values, unit, minibatches, epochs, needed, skip, sampled)
        self.graph._check(node.inputs, name)
        self.graph._nodes[name] = node

    def _name(self, kind: str, label: str | None) -> str:
        return self.graph._free_name("_".join(filter(None, [self.role, label])) + "{}_" + kind)

    def _plain(self, sequences: Sequences, where: str) -> Sequences:
        """Without a rollout's reference to the graph, which workers have no use for."""
        on_prompts = self.graph._data_kind == "prompts"
        if not isinstance(sequences, Sequences) or (on_prompts and sequences.tokens.node == BATCH):
            raise JobError(f"{where} reads a rollout, `graph.texts` or `graph.pairs`, not {sequences!r:.80}.")
        return Sequences(sequences.tokens, sequences.trained, sequences.sampler, sequences.kept)


def _read_column(name: str, default: Any, context: Context, _: list) -> list[list]:
    entries = (context.examples[row].columns.get(name) for row, _ in context.ids)
    return [[default if entry is None else entry for entry in entries]]


def _decode(role: str, context: Context, responses: list[np.ndarray]) -> list[list]:
    return [
        context.tokenizers[role].batch_decode([ids.tolist() for ids in responses], skip_special_tokens=True)
    ]


def _ones(_: Context, responses: list[np.ndarray]) -> list[list]:
    return [[np.ones(len(response), bool) for response in responses]]
