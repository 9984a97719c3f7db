"""The half of `Graph` that takes and gives values alone, and so is all that a model's handle needs of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, get_args, overload

from .. import settings
from ..data.example import DataKind
from ..errors import JobError
from .definition import GraphDefinition
from .maps import ScopedFunction
from .nodes import (
    BATCH,
    KeptValue,
    MapContext,
    MapScope,
    Sequences,
    Value,
)

REQUIRED = object()


class ValueGraph:
    """The data, maps and logs of one step."""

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

    @cached_property
    def domain(self) -> Value:
        """The name of each row's domain. It is empty in a job without domains."""
        return self.definition.add_map("domain", _read_domain, [Value(BATCH, "row")])[0]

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

    def keep(self, name: str, value: Value, *, mean: bool = True) -> None:
        """Stores a value with the samples, as a column of numbers.

        Args:
            name: The column's name.
            value: A number for each sample, or numbers for each token, of which the mean is stored.
            mean: If false, each sample's numbers are stored as a list.
        """
        self.definition.check_values([value], f"keep({name!r})")
        self.definition.kept[name] = KeptValue(value, mean)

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


def _read_domain(context: MapContext, _: list) -> list[list]:
    return [[context.examples[row].domain for row, _number in context.ids]]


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
