"""Turns what a user names (a file, glob, folder, Hub data set or list) into one stream of rows."""

import difflib
import glob
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from ...errors import JobError
from .files import READERS, arrow_rows, file_type, read_file
from .text_files import Rows, check_nesting

Source = str | Path | Sequence[str | Path] | Sequence[Mapping[str, Any]]

_HUB_NAME = re.compile(r"(\w[\w.-]*)/[\w.-]+(:[\w.-]+)?(:[\w.+%\[\]:-]+)?")
_SPLIT_IN_NAME = re.compile(r"(?<![a-z])(train|validation|valid|val|dev|eval|test)(?![a-z])")
_HELD_OUT = ("validation", "valid", "val", "dev", "eval", "test")
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}


def resolve_source(source: str, folder: Path) -> str:
    """`source` as a job file in `folder` means it: a Hub name as it is, anything else as a path."""
    return source if _is_hub_name(source, folder) else str(folder / Path(source).expanduser())


def read_rows(source: Source, header_names: Collection[str], held_out: bool) -> Rows:
    """Every row with its place. A line with one of `header_names` is the header of a CSV file."""
    parts: list[Iterable] = []
    for number, item in enumerate([source] if isinstance(source, str | Path) else source, 1):
        # All names are looked up before any file is read, so that a typo in the last is reported at once.
        if isinstance(item, str) and _is_hub_name(item, Path()):
            parts.append(_hub_rows(item, held_out))
        elif isinstance(item, str | Path):
            parts += [read_file(file, header_names) for file in _find_files(str(item), held_out)]
        elif isinstance(item, Mapping):
            check_nesting(row := {str(key): value for key, value in item.items()}, f"row {number}")
            parts.append([(f"row {number}", row)])
        else:
            raise JobError(f"Item {number} of the data is a {type(item).__name__}; give a path or a dict.")
    return chain.from_iterable(parts)


def _is_hub_name(source: str, folder: Path) -> bool:
    """`owner/name`, unless it could well be a path: it ends like a data file, or `owner` is a folder."""
    match = _HUB_NAME.fullmatch(source)
    return match is not None and file_type(Path(source)) not in READERS and not (folder / match[1]).exists()


def _find_files(source: str, held_out: bool) -> list[Path]:
    path = Path(source).expanduser()
    if path.is_dir():
        return _folder_files(path, None, held_out)
    if path.exists():
        return [path]
    folder, _, split = str(path).rpartition(":")
    if folder and Path(folder).is_dir():
        return _folder_files(Path(folder), split, held_out)
    if any(character in source for character in "*?["):
        matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207
        if files := [match for match in matches if match.is_file() and _is_data(match)]:
            return files
        raise JobError(f"No data file matches {source}.")
    beside = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    near = difflib.get_close_matches(path.name, beside, n=1)
    raise JobError(f"{source}: file not found." + (f" Did you mean {near[0]}?" if near else ""))


def _folder_files(folder: Path, split: str | None, held_out: bool) -> list[Path]:
    """The data files of one split: a folder with train and test files must not be trained on whole."""
    if (folder / "dataset_dict.json").is_file():
        splits = [entry.name for entry in sorted(folder.iterdir()) if entry.is_dir()]
        return _folder_files(folder / _choose_split(str(folder), splits, split, held_out), None, held_out)
    if (folder / "state.json").is_file() and (shards := _saved_shards(folder)):
        return shards
    by_split: dict[str, list[Path]] = {}
    for file in sorted(folder.rglob("*")):
        inner = file.relative_to(folder)
        if file.is_file() and _is_data(file) and not any(part.startswith(".") for part in inner.parts):
            named = _SPLIT_IN_NAME.search(str(inner).lower())
            by_split.setdefault(named[1] if named else "train", []).append(file)
    if not by_split:
        raise JobError(f"The folder {folder} has no data files ({', '.join(READERS)}).")
    return by_split[_choose_split(str(folder), list(by_split), split, held_out)]


def _saved_shards(folder: Path) -> list[Path]:
    """The files of a data set that `save_to_disk` wrote. Other Arrow files beside them are caches."""
    try:
        state = json.loads((folder / "state.json").read_bytes())
        return [folder / shard["filename"] for shard in state["_data_files"]]
    except (ValueError, KeyError, TypeError):
        return []


def _is_data(file: Path) -> bool:
    return file_type(file) in READERS and file.name not in _METADATA


def _choose_split(source: str, splits: Sequence[str], wanted: str | None, held_out: bool) -> str:
    if wanted is None and len(splits) == 1:
        return splits[0]
    choices = [wanted] if wanted else _HELD_OUT if held_out else ["train"]
    for choice in choices:
        if choice in splits:
            return choice
    raise JobError(
        f"{source} has no split {choices[0]!r}. It has {', '.join(splits)}: name one as {source}:SPLIT."
    )


def _hub_rows(source: str, held_out: bool) -> Rows:
    """Rows of `owner/name`, `owner/name:split` or `owner/name:config:split`."""
    try:
        import datasets
    except ImportError:
        raise JobError(
            f"{source}: file not found. If it is a Hub data set, run: pip install datasets"
        ) from None
    name, *rest = re.split(r":(?![^\[]*\])", source)  # not at the colon of train[:100]
    config, split = [None, None, *rest][-2:]
    try:
        loaded = datasets.load_dataset(name, config, split=split)
    except Exception as error:  # datasets has no common base class for its errors
        raise JobError(
            f"{source}: file not found, and it does not load as a Hub data set "
            f"(owner/name, owner/name:split or owner/name:config:split): {error}"
        ) from error
    if split is None:
        loaded = loaded[_choose_split(name, list(loaded), None, held_out)]
    batches: Iterator[Any] = loaded.with_format("arrow").iter(batch_size=1024)
    yield from arrow_rows(batches, source)
