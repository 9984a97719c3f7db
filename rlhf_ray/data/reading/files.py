"""Reads one file of any known type, a row at a time."""

from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

from ...errors import JobError
from ..example import DecodedRow
from .text_files import Rows, check_nesting, csv_rows, json_rows

_COMPRESSED = (".gz", ".bz2", ".zst")
_BATCH_ROWS = 1024
_BATCH_BYTES = 32 * 2**20


def file_type(path: Path) -> str:
    """The suffix that tells the format: `.jsonl` for `a.JSONL.gz`."""
    return (Path(path.stem) if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


def read_file(path: Path, header_names: Collection[str]) -> Rows:
    import pyarrow

    reader = READERS.get(file_type(path))
    if reader is None:
        raise JobError(f"{path} is not a known type of data file. Save it as one of {', '.join(READERS)}.")
    try:
        yield from reader(path, header_names)
    except (OSError, UnicodeError, pyarrow.ArrowException) as error:
        raise JobError(f"{path} cannot be read as a {''.join(path.suffixes[-2:])} file: {error}") from error


def arrow_rows(batches: Iterable[Any], name: str) -> Rows:
    """The rows of Arrow tables or record batches. They have no lines, so rows are counted, from 1."""
    from .arrow_values import column_decoders

    number = 0
    for batch in batches:
        decoders = column_decoders(batch.schema)
        for start in range(0, len(batch), _BATCH_ROWS):
            for row in batch.slice(start, _BATCH_ROWS).to_pylist():
                number += 1
                where = f"{name}:row {number}"
                try:
                    decoded = {column: decode(row[column]) for column, decode in decoders.items()}
                except (ValueError, RecursionError) as error:
                    raise JobError(f"{where}: a value of Arrow's JSON type is not JSON: {error}.") from None
                if any(value != row[column] for column, value in decoded.items()):
                    check_nesting(row := DecodedRow(row | decoded), where)
                yield where, row


def _parquet_rows(path: Path, _: Collection[str]) -> Rows:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        # Rows with images are far larger than others.
        row_bytes = path.stat().st_size // max(1, file.metadata.num_rows)
        rows = min(_BATCH_ROWS, max(1, _BATCH_BYTES // max(1, row_bytes)))
        yield from arrow_rows(file.iter_batches(rows, use_threads=False), str(path))


def _ipc_rows(path: Path, _: Collection[str]) -> Rows:
    import pyarrow

    with pyarrow.OSFile(str(path)) as file:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        if is_stream:
            batches = pyarrow.ipc.open_stream(file)
        else:
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        yield from arrow_rows(batches, str(path))


READERS: dict[str, Callable[[Path, Collection[str]], Rows]] = {
    ".jsonl": json_rows,
    ".ndjson": json_rows,
    ".json": json_rows,
    ".parquet": _parquet_rows,
    ".arrow": _ipc_rows,
    ".csv": csv_rows,
    ".tsv": csv_rows,
}
