"""Finds the images in rows, checks each, and leaves an `ImageFile` in its place.

A path stays where it is. Bytes go to a spool on disk, so a data set takes no memory for its images.
"""

import os
import socket
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from ...errors import JobError
from ...images.files import (
    MAX_IMAGE_BYTES,
    BadImage,
    FileSpan,
    ImageAllowance,
    ImageFile,
    check_image,
    inline_image,
    is_inline_text,
)
from ...images.spool import ImageSpool
from ..example import BrokenRow, Row
from ..templates.image_parts import BrokenImage, image_source, is_image_part, source_keys
from ..templates.messages import from_json
from .media import holds_media
from .text_files import Rows, plain_name

IMAGE_NAMES = ("images", "image")
_THREADS = min(8, os.cpu_count() or 1)
_ROWS_AT_ONCE = 8 * _THREADS


class RowImageReader:
    """`columns` is `data.columns`, which may name the column of images, or say that one is none."""

    def __init__(self, columns: Mapping[str, str | None]) -> None:
        self._named = [column for name in IMAGE_NAMES if (column := columns.get(name))]
        self._names = [name for name in IMAGE_NAMES if name not in columns and not self._named]
        self._lock = threading.Lock()
        self.spool: ImageSpool | None = None

    def read_rows(self, rows: Rows) -> Iterator[tuple[str, Row | BrokenRow]]:
        """Each row with its images, or what is wrong with one of those. Threads decode a few rows side by side."""
        with ThreadPoolExecutor(_THREADS) as threads:
            while batch := list(islice(rows, _ROWS_AT_ONCE)):
                yield from threads.map(lambda each: (each[0], self._read_row(*each)), batch)

    def _read_row(self, where: str, row: Row) -> Row | BrokenRow:
        file = Path(where.rpartition(":")[0])
        reading = _RowReading(self, file.parent if where.count(":") else Path())
        changed = {}
        try:
            for column, value in row.items():
                changed[column] = self._read_column(reading, column, value)
        except BrokenRow as error:
            return error
        is_same = all(changed[column] is value for column, value in row.items())
        return row if is_same else type(row)(changed)

    def _read_column(self, reading: "_RowReading", column: str, value: Any) -> Any:
        for named in self._named:
            outer, _, inner = named.partition(".")
            if plain_name(named) == plain_name(column):
                return reading.read_images(value, column)
            if outer == column and isinstance(value, dict) and inner in value:
                return value | {inner: reading.read_images(value[inner], named)}
        if plain_name(column) in self._names and (holds_media(_parsed(value)) or reading.names_file(value)):
            return reading.read_images(value, column)
        return reading.read_messages(value, column)

    def keep(self, content: bytes) -> FileSpan:
        with self._lock:
            self.spool = self.spool or ImageSpool()
        try:
            return self.spool.add(content)
        except OSError as error:
            raise JobError(
                f"The data's images cannot be kept in the temporary folder: {error.strerror}. Set TMPDIR to a "
                "larger one."
            ) from None


class _RowReading:
    """The images of one row, whose relative paths may start at `folder`."""

    def __init__(self, reader: RowImageReader, folder: Path) -> None:
        self._reader = reader
        self._folder = folder
        self._allowance = ImageAllowance()

    def names_file(self, value: Any) -> bool:
        """An image's file may have any suffix, or none."""
        listed = value if isinstance(value, list) else [value]
        names = [each for each in listed if isinstance(each, str)]
        return any(os.path.isfile(folder / name) for name in names for folder in (self._folder, Path()))  # noqa: PTH113

    def read_images(self, value: Any, column: str) -> ImageFile | list[ImageFile] | None:
        value = _parsed(value)
        if not isinstance(value, list | tuple):
            source = image_source(value)
            return None if source in (None, "") else self._read(source, f"the image in {column!r}")
        sources = [source for source in map(image_source, value) if source is not None]
        self._expect(len(sources))
        return [self._read(source, f"image {n} of {column!r}") for n, source in enumerate(sources, 1)]

    def read_messages(self, value: Any, column: str) -> Any:
        """Any value that is no list of messages with images stays as it is."""
        messages = _parsed(value) if isinstance(value, str) and '"image' in value else value
        if not isinstance(messages, list):
            return value
        read = [self._read_message(each, f"message {n} of {column!r}") for n, each in enumerate(messages, 1)]
        return value if all(new is old for new, old in zip(read, messages, strict=True)) else read

    def _read_message(self, message: Any, name: str) -> Any:
        if not isinstance(message, dict) or "role" not in message:
            return message
        if message.get("images"):
            message = message | {"images": self.read_images(message["images"], name)}
        parts = message.get("content")
        if not isinstance(parts, list) or not any(map(is_image_part, parts)):
            return message
        self._expect(sum(map(is_image_part, parts)))
        return message | {"content": [self._read_part(part, f"an image in {name}") for part in parts]}

    def _read_part(self, part: Any, name: str) -> Any:
        source = image_source(part) if is_image_part(part) else None
        if source is None:
            return part
        image = self._read(source, name)
        outer, *inner = source_keys(part)
        return part | {outer: {"url": image} if inner == ["url"] else image}

    def _expect(self, count: int) -> None:
        try:
            self._allowance.expect(count)
        except BadImage as error:
            raise BrokenImage(str(error)) from None

    def _read(self, source: Any, name: str) -> ImageFile:
        keep = self._reader.keep
        try:
            if isinstance(source, os.PathLike) or (isinstance(source, str) and not is_inline_text(source)):
                name += f", {os.fspath(source)[:200]},"
                path = self._find_file(os.fspath(source))
                content = path.read_bytes()
                image = check_image(content)
                place = FileSpan(socket.gethostname(), str(path), 0, len(content))
            else:
                image = inline_image(source)
                place = keep(image.read_bytes())
            self._allowance.admit(image)
        except BadImage as error:
            raise BrokenImage(f"{name} cannot be used: {error}") from None
        except OSError as error:
            raise BrokenImage(f"{name} cannot be read: {error.strerror}") from None
        return replace(image, content=place, thumbnail=keep(image.read_thumbnail()))

    def _find_file(self, given: str) -> Path:
        if given.startswith("file://"):
            given = unquote(urlsplit(given).path)
        elif "://" in given[:16]:
            raise BadImage("no address is fetched. Download it, and give its path")
        path = Path(given).expanduser()
        places = dict.fromkeys(
            os.path.realpath(each) for each in (self._folder / path, path) if "\0" not in given
        )
        found = [Path(place) for place in places if Path(place).is_file()]
        if not found:
            raise BadImage(f"there is no such file as {' or '.join(places)[:500]}")
        if len(found) > 1:
            raise BadImage(f"it could be {found[0]} or {found[1]}. Give its whole path")
        if found[0].stat().st_size > MAX_IMAGE_BYTES:
            raise BadImage(f"it is over the limit of {MAX_IMAGE_BYTES:,} bytes")
        return found[0]


def _parsed(value: Any) -> Any:
    """A CSV file has a list as JSON."""
    return from_json(value) if isinstance(value, str) and value.lstrip().startswith("[") else value
