"""Streams the rows of JSON and CSV files, each with its line.

pyarrow only decompresses here. Its own parsers give a column one type, which turns 42 beside "42" into
an error and "007" into 7, and they do not know the line that a row came from.
"""

import ast
import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from ...errors import JobError
from ..example import Row

Rows = Iterator[tuple[str, Row]]  # (where, row)

MAX_ROW_SIZE = 32 * 2**20  # characters in a text file, bytes once read
MAX_NESTING = 64
TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_SIZE >> 20} MiB"

_TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels"
_BLOCK = 2**20
_HEADER_LINES = 30
_UNDECODED = re.compile("[\x00\udc80-\udcff]")
_NEXT = re.compile(r"[^\s\ufeff\x1a]")  # files joined with `cat` have byte-order marks inside
_MESSAGES_CELL = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")
_DECODER = json.JSONDecoder()


def plain_name(name: str) -> str:
    """A column name without the case and spacing that people vary."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def check_nesting(row: Row, where: str) -> None:
    level: list[Any] = [row]
    for _ in range(MAX_NESTING):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        level = list({id(item): item for item in inner if isinstance(item, dict | list | tuple)}.values())
        if not level:
            return
    raise JobError(f"{where}: {_TOO_DEEP}.")


def json_rows(path: Path, _: Collection[str]) -> Rows:
    """Objects one after another (JSON Lines, indented or not), in an array, or in {"data": [...]}."""
    with _open_text(path) as file:
        stream = _JsonStream(file, path)
        if stream.take("["):
            yield from _array_rows(stream)
            return
        first = True
        while stream.peek():
            where = stream.where
            row = stream.read_row(where)
            if first and not stream.peek() and _is_table(row.get("data")):
                yield from ((f"{path}:row {n}", item) for n, item in enumerate(row["data"], 1))
            else:
                yield where, row
            first = False


def csv_rows(path: Path, header_names: Collection[str]) -> Rows:
    """Cells stay text, exactly as written, apart from lists of chat messages."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    with _open_text(path) as file:
        lines = _read_lines(file, path)
        head = list(islice(lines, _HEADER_LINES))
        if not any(line.strip() for line in head):
            return
        above, delimiter = _find_header(head, header_names, path)
        spaced = head[above].count(f"{delimiter} ") == head[above].count(delimiter) > 0  # typed as "a, b"
        reader = csv.reader(
            chain(head[above:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True
        )
        where = f"{path}:{above + 1}"
        try:
            header = _read_header(next(reader), where)
            while True:
                where = f"{path}:{above + reader.line_num + 1}"
                cells = next(reader, None)
                if cells is None:
                    return
                bare = [cell.strip("\ufeff\x1a \t\n") for cell in cells]
                if not any(bare) or bare[: len(header)] == header:  # blank, or the header of a joined file
                    continue
                if len(cells) < len(header) or any(bare[len(header) :]):
                    raise JobError(
                        f"{where}: the row has {len(cells)} cells and the header {len(header)}. Fill it in, "
                        f"or put double quotes around a cell that contains {delimiter!r} or a line break."
                    )
                if bare[0].casefold().rstrip(":") in ("total", "totals", "grand total"):
                    raise JobError(f"{where}: this is a spreadsheet's total, not an example. Delete the row.")
                yield (
                    where,
                    {name: _read_cell(cell) for name, cell in zip(header, cells, strict=False) if name},
                )
        except csv.Error as error:
            raise JobError(
                f"{where}: broken CSV ({error}). A quoted cell must end in a quote, and double any inside."
            ) from None


def _open_text(path: Path) -> TextIO:
    import pyarrow

    compression = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}.get(path.suffix.lower())
    stream = io.BufferedReader(pyarrow.input_stream(str(path), compression=compression))
    encoding = json.detect_encoding(stream.peek(4))
    return io.TextIOWrapper(stream, encoding, errors="surrogateescape")


def _check_decoded(text: str, path: Path, first_line: int) -> None:
    if text.isascii() and "\x00" not in text:
        return
    bad = _UNDECODED.search(text)
    if bad:
        line = first_line + text.count("\n", 0, bad.start())
        raise JobError(
            f"{path}:{line}: the byte 0x{ord(bad[0]) & 0xFF:02x} is not UTF-8 text. "
            "Save the file with the encoding UTF-8."
        )


class _JsonStream:
    """A window on a JSON file, which may be a single line of any length."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file = file
        self._path = path
        self._text = ""
        self._at = 0
        self._line = 1

    @property
    def where(self) -> str:
        return f"{self._path}:{self._line}"

    def peek(self) -> str:
        """Skip white space and give the next character, or "" at the end."""
        while True:
            match = _NEXT.search(self._text, self._at)
            if match:
                self._advance(match.start())
                return match[0]
            self._advance(len(self._text))
            if not self._read_more():
                return ""

    def take(self, character: str) -> bool:
        found = self.peek() == character
        if found:
            self._at += 1
        return found

    def read_row(self, where: str) -> Row:
        if self.peek() != "{":
            found = self._text[self._at : self._at + 40].partition("\n")[0]
            raise JobError(f'{where}: expected a JSON object such as {{"prompt": "..."}}, found {found!r}.')
        while True:
            try:
                row, end = _DECODER.raw_decode(self._text, self._at)
                break
            except RecursionError:
                raise JobError(f"{where}: {_TOO_DEEP}.") from None
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so more text cannot mend an error with a line break after it.
                if self._text.find("\n", error.pos) < 0:
                    if len(self._text) - self._at > MAX_ROW_SIZE and _ends_early(error):
                        raise JobError(f"{where}: {TOO_LARGE}.") from None
                    if _ends_early(error) and self._read_more():
                        continue
                near = self._text[max(self._at, error.pos - 30) : error.pos + 10]
                raise JobError(f"{where}: broken JSON ({error.msg}) near {near!r}.") from None
            except ValueError as error:  # an integer of thousands of digits
                raise JobError(f"{where}: broken JSON ({error}).") from None
        if self._text.count("[", self._at, end) + self._text.count("{", self._at, end) > MAX_NESTING:
            check_nesting(row, where)
        self._advance(end)
        return row

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        rest = self._text[self._at :]
        more = self._file.read(max(_BLOCK, len(rest)))  # doubling keeps a long row linear
        if more:
            _check_decoded(more, self._path, self._line + rest.count("\n"))
            self._text = rest + more
            self._at = 0
        return bool(more)


def _ends_early(error: json.JSONDecodeError) -> bool:
    return error.msg.startswith("Unterminated") or len(error.doc) - error.pos < 16


def _array_rows(stream: _JsonStream) -> Rows:
    number = 0
    while not stream.take("]"):
        if not stream.peek():
            raise JobError(
                f"{stream.where}: the file ends before the ] that closes its array. Is it cut short?"
            )
        number += 1
        where = f"{stream.where} (row {number})"
        yield where, stream.read_row(where)
        stream.take(",")
    if stream.peek():
        raise JobError(
            f"{stream.where}: text follows the end of the array. Give one array, or one object a line, "
            'such as {"messages": [...]}.'
        )


def _is_table(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _read_lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_SIZE + 1), ""), 1):
        if len(line) > MAX_ROW_SIZE:
            raise JobError(f"{path}:{number}: {TOO_LARGE}.")
        _check_decoded(line, path, number)
        yield line


def _find_header(head: list[str], names: Collection[str], path: Path) -> tuple[int, str]:
    """The lines above the header, and the delimiter. The header is the first line that names a column."""
    delimiters = "\t,;|" if ".tsv" in path.name.lower() else ",;\t|"
    for above, line in enumerate(head):
        splits = {
            mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True)) for mark in delimiters
        }
        known = [mark for mark, cells in splits.items() if any(plain_name(cell) in names for cell in cells)]
        if known:
            return above, max(known, key=lambda mark: len(splits[mark]))
    first = next(line for line in head if line.strip()).strip()
    raise JobError(
        f"{path}: none of the first {_HEADER_LINES} lines is a header with a known column; the first is "
        f"{first[:200]!r}. Add a header, or name your column: data.columns: {{prompt: NAME}}."
    )


def _read_header(cells: list[str], where: str) -> list[str]:
    header = [cell.strip() for cell in cells]
    while not header[-1]:
        header.pop()
    for name in filter(None, header):
        if header.count(name) > 1:
            raise JobError(f"{where}: the header has the column {name!r} twice. Rename one.")
    return header


def _read_cell(text: str) -> Any:
    """Messages are parsed, whether written as JSON or, by pandas, as Python."""
    if _MESSAGES_CELL.match(text):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(text.strip())
            except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
                continue
        raise csv.Error("a cell starts like a list of messages but is not JSON")
    return text
