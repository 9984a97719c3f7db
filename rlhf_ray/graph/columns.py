"""Values as they are stored: by sample in memory, as Arrow between processes, and as tensors in the maths.

Arrays and texts stay in the table into which their maker put them. Others hold a `Stored` for each.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..util.lazy import torch
from .nodes import SampleId, Value

Columns = dict[str, dict[SampleId, Any]]  # by a value's key


class Stored(NamedTuple):
    """Stands for an array or a text in a table of the object store."""

    table: Any  # an ObjectRef, once the driver has it
    position: int  # in the table's column
    size: int  # its length
    total: float = 0.0  # of an array's numbers, without NaN, so that its mean needs no reading
    known: int = 0  # the count of those


def align_samples(columns: Columns, values: Sequence[Value]) -> tuple[list[SampleId], list[list]]:
    """The samples that `values` cover, in order, and each value's entry for each of them."""
    widest = max(value.per_row for value in values)
    fewest = min((columns[value.key] for value in values if value.per_row == widest), key=len)
    ids = sorted(fewest)
    return ids, [entries_for(columns, value, ids) for value in values]


def entries_for(columns: Columns, value: Value, ids: Sequence[SampleId]) -> list:
    """A value with one entry for a row gives that to each of its samples."""
    column = columns.get(value.key, {})
    if value.per_row > 1:
        return [column[id] for id in ids]
    return [column[id] if id in column else column[id[0], 0] for id in ids]


def merge_columns(parts: Iterable[Columns]) -> Columns:
    merged: Columns = {}
    for part in parts:
        for key, column in part.items():
            merged.setdefault(key, {}).update(column)
    return merged


def split_off_bulk(columns: Columns) -> tuple[Columns, pa.Table | None]:
    """Moves the arrays and texts into one table, and leaves a `Stored` for each. All columns have the same ids."""
    bulky = {key: column for key, column in columns.items() if _is_bulky(list(column.values()))}
    if not bulky:
        return columns, None
    ids = list(next(iter(bulky.values())))
    left = dict(columns)
    for key, column in bulky.items():
        left[key] = {id: _describe_entry(position, column[id]) for position, id in enumerate(ids)}
    return left, to_table(bulky)


def with_table(columns: Columns, table: Any) -> Columns:
    """What `split_off_bulk` has left, once its table has a reference."""
    found = dict(columns)
    for key, column in columns.items():
        if isinstance(next(iter(column.values()), None), Stored):
            found[key] = {id: Stored(table, *entry[1:]) for id, entry in column.items()}
    return found


def to_table(columns: Columns) -> pa.Table:
    """Columns of numbers, texts or arrays that cover the same samples, as one ragged table."""
    ids = list(next(iter(columns.values())))
    rows, samples = np.array(ids, np.int64).reshape(-1, 2).T
    arrays = {key: _to_arrow([column[id] for id in ids]) for key, column in columns.items()}
    return pa.table({"row": rows, "sample": samples, **arrays})


def from_tables(tables: Iterable[pa.Table]) -> Columns:
    """The arrays are views of the tables, and cannot be written to."""
    columns: Columns = {}
    for table in tables:
        ids = list(zip(table["row"].to_pylist(), table["sample"].to_pylist(), strict=True))
        for key in table.column_names[2:]:
            entries = read_entries(table[key], range(len(ids)))
            columns.setdefault(key, {}).update(zip(ids, entries, strict=True))
    return columns


def read_entries(column: pa.ChunkedArray, positions: Iterable[int]) -> list:
    if pa.types.is_large_list(column.type):
        return [column[position].values.to_numpy(zero_copy_only=False) for position in positions]
    return [column[position].as_py() for position in positions]


def collate(entries: Sequence[Any], padded: bool = True) -> torch.Tensor | list:
    """Numbers become a tensor [samples], None being NaN.

    Arrays become [samples, longest] with 0 after each or, unless they are `padded`, a list of tensors.
    """
    if all(isinstance(entry, np.ndarray) for entry in entries):
        if not padded:
            return [torch.tensor(entry) for entry in entries]
        matrix = np.zeros((len(entries), max(map(len, entries))), entries[0].dtype)
        for row, entry in zip(matrix, entries, strict=True):
            row[: len(entry)] = entry
        return torch.from_numpy(matrix)
    if all(entry is None or isinstance(entry, Real | np.bool_) for entry in entries):
        return torch.from_numpy(np.array(entries, np.float32))
    return list(entries)


def mean_of_known(entries: Iterable[Any]) -> float:
    """The mean over all samples or tokens that have a value."""
    total, count = sum_of_known(entries)
    return total / count if count else math.nan


def sum_of_known(entries: Iterable[Any]) -> tuple[float, int]:
    """The sum of all numbers but NaN and None, and their count."""
    total = 0.0
    count = 0
    for entry in entries:
        if isinstance(entry, Stored):
            total += entry.total
            count += entry.known
        elif isinstance(entry, int | float):
            if not math.isnan(entry):
                total += entry
                count += 1
        else:
            numbers = np.asarray(entry, np.float64)
            known = numbers[~np.isnan(numbers)]
            total += float(known.sum())
            count += known.size
    return total, count


def _is_bulky(entries: list) -> bool:
    if not entries:
        return False
    first = entries[0]
    if isinstance(first, np.ndarray) and first.dtype.kind in "biuf":
        return all(isinstance(each, np.ndarray) and each.ndim == 1 for each in entries)
    return isinstance(first, str | bytes) and all(type(each) is type(first) for each in entries)


def _describe_entry(position: int, entry: np.ndarray | str | bytes) -> Stored:
    if not isinstance(entry, np.ndarray):
        return Stored(None, position, len(entry))
    if entry.dtype.kind == "f":
        return Stored(None, position, len(entry), *sum_of_known([entry]))
    return Stored(None, position, len(entry), float(entry.sum()), len(entry))


def _to_arrow(entries: list) -> pa.Array:
    if isinstance(entries[0], np.ndarray):
        offsets = np.concatenate([[0], np.cumsum([len(entry) for entry in entries])])
        return pa.LargeListArray.from_arrays(offsets, np.concatenate(entries))
    if isinstance(entries[0], str):
        return pa.array(entries, pa.large_string())
    if isinstance(entries[0], bytes):
        return pa.array(entries, pa.large_binary())
    return pa.array(entries)
