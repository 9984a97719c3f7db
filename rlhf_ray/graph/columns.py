"""Values as they are stored: by sample in memory, as Arrow between processes, as tensors in the maths."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa

from ..util.lazy import torch
from .nodes import SampleId, Value

Columns = dict[str, dict[SampleId, Any]]  # by a value's key


def align_samples(columns: Columns, values: Sequence[Value]) -> tuple[list[SampleId], list[list]]:
    """The samples that `values` cover, in order, and each value's entry for each of them."""
    widest = max(value.per_row for value in values)
    fewest = min((columns[value.key] for value in values if value.per_row == widest), key=len)
    ids = sorted(fewest)
    firsts = [(row, 0) for row, _ in ids]
    entries = []
    for value in values:
        wanted = ids if value.per_row > 1 else firsts
        entries.append([columns[value.key][id] for id in wanted])
    return ids, entries


def merge_columns(parts: Iterable[Columns]) -> Columns:
    merged: Columns = {}
    for part in parts:
        for key, column in part.items():
            merged.setdefault(key, {}).update(column)
    return merged


def to_table(columns: Columns) -> pa.Table:
    """Columns of numbers or arrays that cover the same samples, as one ragged table."""
    ids = list(next(iter(columns.values())))
    rows, samples = np.array(ids, np.int32).reshape(-1, 2).T
    arrays = {key: _to_arrow([column[id] for id in ids]) for key, column in columns.items()}
    return pa.table({"row": rows, "sample": samples, **arrays})


def from_tables(tables: Iterable[pa.Table], keys: Iterable[str] | None = None) -> Columns:
    columns: Columns = {}
    wanted = None if keys is None else set(keys)
    for table in tables:
        ids = list(zip(table["row"].to_pylist(), table["sample"].to_pylist(), strict=True))
        for key in table.column_names[2:]:
            if wanted is None or key in wanted:
                entries = _from_arrow(table[key].combine_chunks())
                columns.setdefault(key, {}).update(zip(ids, entries, strict=True))
    return columns


def collate(entries: Sequence[Any]) -> torch.Tensor | list:
    """Numbers become a tensor [samples], None being NaN. Arrays become [samples, longest], padded with 0."""
    if all(isinstance(entry, np.ndarray) for entry in entries):
        padded = np.zeros((len(entries), max(map(len, entries))), entries[0].dtype)
        for row, entry in zip(padded, entries, strict=True):
            row[: len(entry)] = entry
        return torch.from_numpy(padded)
    if all(entry is None or isinstance(entry, Real | np.bool_) for entry in entries):
        return torch.from_numpy(np.array(entries, np.float32))
    return list(entries)


def mean_of_known(entries: Iterable[Any]) -> float:
    """Over all samples or tokens that have a value."""
    numbers = np.concatenate([np.asarray(entry, np.float64).reshape(-1) for entry in entries])
    numbers = numbers[~np.isnan(numbers)]
    return float(numbers.mean()) if len(numbers) else float("nan")


def _to_arrow(entries: list) -> pa.Array:
    if not isinstance(entries[0], np.ndarray):
        return pa.array(entries)
    offsets = np.concatenate([[0], np.cumsum([len(entry) for entry in entries])])
    return pa.LargeListArray.from_arrays(offsets, np.concatenate(entries))


def _from_arrow(array: pa.Array) -> list:
    if not pa.types.is_large_list(array.type):
        return array.to_pylist()
    flat = array.values.to_numpy(zero_copy_only=False, writable=True)
    offsets = array.offsets.to_pylist()
    return [flat[start:stop] for start, stop in pairwise(offsets)]
