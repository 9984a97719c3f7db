"""Calls a user's function at its scope, and stores what it returns by sample."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from ..util.lazy import torch
from .columns import collate
from .nodes import MapContext, MapScope


@dataclass(frozen=True)
class ScopedFunction:
    function: Callable[..., Any]
    scope: MapScope
    outputs: int
    stateful: bool

    def __call__(self, context: MapContext, *inputs: list) -> list[list]:
        results: list[list] = [[] for _ in range(self.outputs)]
        for part in self._parts(context):
            entries = [column[part] for column in inputs]
            if self.scope == "sample":
                arguments = [_as_tensor(column[0]) for column in entries]
            else:
                arguments = [collate(column) for column in entries]
            returned = self.function(*arguments, **({"state": context.state} if self.stateful else {}))
            if self.outputs == 1:
                returned = (returned,)
            elif not isinstance(returned, tuple) or len(returned) != self.outputs:
                raise ValueError(f"it must return a tuple of {self.outputs}, as its `outputs` says")
            for result, output in zip(results, returned, strict=True):
                result += [_stored(output)] if self.scope == "sample" else _split(output, entries)
        return results

    def _parts(self, context: MapContext) -> list[slice]:
        count = len(context.ids)
        if self.scope == "batch":
            return [slice(0, count)]
        if self.scope == "sample":
            return [slice(index, index + 1) for index in range(count)]
        groups = [list(group) for _, group in groupby(range(count), lambda index: context.ids[index][0])]
        return [slice(group[0], group[-1] + 1) for group in groups]


def _as_tensor(entry: Any) -> Any:
    return torch.tensor(entry) if isinstance(entry, np.ndarray) else entry


def _stored(entry: Any) -> Any:
    if isinstance(entry, torch.Tensor):
        entry = entry.detach().numpy()
    if isinstance(entry, np.ndarray) and entry.ndim:
        return entry.astype(np.float32) if entry.dtype == np.float64 else entry
    return entry.item() if isinstance(entry, np.ndarray | np.generic) else entry


def _split(output: Any, inputs: list[list]) -> list:
    """One entry per sample. Per-token rows lose their padding."""
    count = len(inputs[0])
    if not isinstance(output, list) and np.ndim(output) == 0:
        return [_stored(output)] * count
    if len(output) != count:
        raise ValueError(f"it returned {len(output)} results for {count} samples")
    entries = [_stored(entry) for entry in output]
    if isinstance(output, list) or output.ndim == 1:
        return entries
    for column in inputs:
        if isinstance(column[0], np.ndarray) and max(map(len, column)) == output.shape[1]:
            return [entry[: len(like)] for entry, like in zip(entries, column, strict=True)]
    raise ValueError("a per-token result needs a per-token input of the same width, such as `rollout.mask`")
