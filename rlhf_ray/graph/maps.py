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
    """A map's `compute`, for a function that takes one sample, one group or the whole batch."""

    function: Callable[..., Any]
    scope: MapScope
    outputs: int
    stateful: bool
    padded: bool = True

    def __call__(self, context: MapContext, *inputs: list) -> list[list]:
        results: list[list] = [[] for _ in range(self.outputs)]
        for part in self._parts(context):
            entries = [column[part] for column in inputs]
            for result, output in zip(results, self._call_function(context, entries), strict=True):
                if self.scope == "sample":
                    result.append(_as_entry(output))
                else:
                    result += _split_by_sample(output, entries)
        return results

    def _call_function(self, context: MapContext, entries: list[list]) -> tuple:
        if self.scope == "sample":
            arguments = [_as_tensor(column[0]) for column in entries]
        else:
            arguments = [collate(column, self.padded) for column in entries]
        keywords = {"state": context.state} if self.stateful else {}
        returned = self.function(*arguments, **keywords)
        if self.outputs == 1:
            return (returned,)
        if not isinstance(returned, tuple) or len(returned) != self.outputs:
            raise ValueError(f"it must return a tuple of {self.outputs}, as its `outputs` says")
        return returned

    def _parts(self, context: MapContext) -> list[slice]:
        count = len(context.ids)
        if self.scope == "batch":
            return [slice(0, count)]
        if self.scope == "sample":
            return [slice(index, index + 1) for index in range(count)]
        parts = []
        for _, members in groupby(range(count), lambda index: context.ids[index][0]):
            indices = list(members)
            parts.append(slice(indices[0], indices[-1] + 1))
        return parts


def _as_tensor(entry: Any) -> Any:
    return torch.tensor(entry) if isinstance(entry, np.ndarray) else entry


def _as_entry(output: Any) -> Any:
    if isinstance(output, torch.Tensor):
        output = output.detach().numpy()
    if isinstance(output, np.ndarray) and output.ndim:
        return output.astype(np.float32) if output.dtype == np.float64 else output
    if isinstance(output, np.ndarray | np.generic):
        return output.item()
    return output


def _split_by_sample(output: Any, inputs: list[list]) -> list:
    """One entry per sample. Per-token rows lose their padding."""
    count = len(inputs[0])
    if not isinstance(output, list) and np.ndim(output) == 0:
        return [_as_entry(output)] * count
    if len(output) != count:
        raise ValueError(f"it returned {len(output)} results for {count} samples")
    entries = [_as_entry(entry) for entry in output]
    if isinstance(output, list) or output.ndim == 1:
        return entries
    for column in inputs:
        if isinstance(column[0], np.ndarray) and max(map(len, column)) == output.shape[1]:
            # A view would keep all the padding alive.
            return [entry[: len(like)].copy() for entry, like in zip(entries, column, strict=True)]
    raise ValueError("a per-token result needs a per-token input of the same width, such as `rollout.mask`")
