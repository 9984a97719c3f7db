"""Reads one step's Parquet file a few samples at a time, so that a step of any size fits in memory.

All text leaves here without the job's secrets.
"""

import math
import os
import re
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..util.redaction import without_secrets

KINDS = ("samples", "eval")  # the folders of step files
KEY_COLUMNS = ("set", "domain", "row")  # together they name a prompt
UNREADABLE = (OSError, pa.ArrowException)  # a file is damaged, or a resume has just set it aside

BATCH_SAMPLES = 128
BUFFER_BYTES = 2**20
# Decoding this many takes about a third of a second. A larger step has its lengths in characters alone.
MAX_COUNTED_TOKENS = 16_000_000
MAX_MEAN_ENTRIES = 128  # of the lists that are shown

StoredSample = dict[str, Any]  # by column, without the values that are null or not finite


def list_steps(folder: Path) -> dict[int, str]:
    """The name of each step's file, by rising step."""
    if not folder.is_dir():
        return {}
    names = {}
    with os.scandir(folder) as entries:
        for entry in entries:
            if found := re.fullmatch(r"step-(\d+)\.parquet", entry.name):
                names[int(found[1])] = entry.name
    return dict(sorted(names.items()))


def prompt_key(sample: StoredSample) -> str:
    """The same for all samples of a prompt, in any step: `12`, or `math/12` in a set or a domain."""
    return "/".join(str(sample[name]) for name in KEY_COLUMNS if sample.get(name, "") != "")


class StepFile:
    """An open file. A sample's index is its place in the file."""

    def __init__(self, path: Path) -> None:
        self._file = pq.ParquetFile(path, buffer_size=BUFFER_BYTES, pre_buffer=False)
        self._schema = self._file.schema_arrow
        self.sample_count: int = self._file.metadata.num_rows

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def column_types(self) -> dict[str, str]:
        """For each column that has one value a sample: "number", "boolean" or "text"."""
        types = {}
        for field in self._schema:
            if pa.types.is_integer(field.type) or pa.types.is_floating(field.type):
                types[field.name] = "number"
            elif pa.types.is_boolean(field.type):
                types[field.name] = "boolean"
            elif pa.types.is_string(field.type) or pa.types.is_large_string(field.type):
                types[field.name] = "text"
        types.pop("step", None)
        return types

    def list_columns(self) -> list[str]:
        """Those with a short list for each sample, such as `turn_rewards`, and not an entry for each token."""
        names = []
        for name, entries in self._list_entries.items():
            is_short = entries <= MAX_MEAN_ENTRIES * self.sample_count
            if is_short and not name.endswith(("_ids", "_mask")) and name != "images":
                names.append(name)
        return names

    def can_count_tokens(self) -> bool:
        """Whether `read_samples` may be asked for `response_ids` without a long wait."""
        return self._list_entries.get("response_ids", math.inf) <= MAX_COUNTED_TOKENS

    @cached_property
    def _list_entries(self) -> dict[str, int]:
        """For each column of lists, the entries of them all, which the file's footer tells."""
        metadata = self._file.metadata
        groups = [metadata.row_group(group) for group in range(metadata.num_row_groups)]
        entries = {}
        for place in range(metadata.num_columns):
            name, is_list, _ = metadata.schema.column(place).path.partition(".list.")
            if is_list:
                entries[name] = sum(group.column(place).num_values for group in groups)
        return entries

    def read_column(self, name: str) -> pa.ChunkedArray:
        """The whole of a column of numbers."""
        return self._file.read([name], use_threads=False)[name]

    def find_group(self, key: str) -> list[int]:
        """The indices of a prompt's samples."""
        row = key.rpartition("/")[2]
        if not re.fullmatch(r"[0-9]{1,18}", row) or "row" not in self._schema.names:
            return []
        same_row = pc.indices_nonzero(pc.equal(self.read_column("row"), int(row))).to_pylist()
        samples = self.read_samples(KEY_COLUMNS, same_row)
        return [index for index, sample in samples if prompt_key(sample) == key]

    def read_samples(
        self, columns: Sequence[str], indices: Collection[int] | None = None
    ) -> Iterator[tuple[int, StoredSample]]:
        """Each sample with its index, in the file's order, or only those of `indices`.

        A column that the file lacks is left out. `response_ids` comes as its length, under the name `tokens`.
        """
        names = [name for name in dict.fromkeys(columns) if name in self._schema.names]
        wanted = range(self.sample_count) if indices is None else set(indices)
        for start, batch in self._read_batches(names, wanted):
            kept = [index for index in range(start, start + batch.num_rows) if index in wanted]
            if not kept:
                continue
            if "response_ids" in names:
                lengths = pc.list_value_length(batch["response_ids"])
                batch = batch.drop_columns("response_ids").append_column("tokens", lengths)
            if len(kept) < batch.num_rows:
                batch = batch.take([index - start for index in kept])
            yield from zip(kept, _to_samples(batch), strict=True)

    def _read_batches(
        self, names: list[str], wanted: Collection[int]
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Each with the index of its first sample. A row group is read only as far as its last wanted sample."""
        end = 0
        for group in range(self._file.num_row_groups):
            start = end
            end += self._file.metadata.row_group(group).num_rows
            last = next((index for index in reversed(range(start, end)) if index in wanted), None)
            if last is None:
                continue
            for batch in self._file.iter_batches(BATCH_SAMPLES, [group], names):
                yield start, batch
                start += batch.num_rows
                if start > last:
                    break


def _to_samples(batch: pa.RecordBatch) -> list[StoredSample]:
    samples: list[StoredSample] = [{} for _ in range(batch.num_rows)]
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        for sample, value in zip(samples, column.to_pylist(), strict=True):
            if isinstance(value, str):
                sample[name] = without_secrets(value)
            elif value is not None and (not isinstance(value, float) or math.isfinite(value)):
                sample[name] = value
    return samples
