"""Each export lists its own files. A folder is replaced only if it holds those, unchanged, and nothing else."""

import json
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...errors import JobError

LISTING = "rlhf_ray_export.json"
_CHECKSUM_BYTES = 2**26  # a larger file is known by its size and its time


def write_listing(folder: Path) -> None:
    (folder / LISTING).write_text(
        json.dumps({"files": _listed_files(folder)}, indent=1) + "\n", encoding="utf-8"
    )


def foreign_content(path: Path) -> str | None:
    """Why an export cannot take the place of what is at this path, if it cannot."""
    if not path.exists() and not path.is_symlink():
        return None
    if not path.is_dir():
        return "it is not a folder"
    if not any(path.iterdir()):
        return None
    try:
        listed = dict(json.loads((path / LISTING).read_bytes())["files"])
    except (OSError, ValueError, KeyError, TypeError):
        return f"it has files, and no {LISTING} to show that they are an export of ours"
    for name, description in _listed_files(path).items():
        if name not in listed:
            return f"it holds {name}, which the earlier export did not write"
        if description != listed[name]:
            return f"its {name} has changed since it was exported"
    return None


def refuse_to_replace(path: Path, models: Iterable[str]) -> None:
    """`models` are the paths that the job reads, which may be earlier exports themselves."""
    reason = foreign_content(path)
    if path.is_dir() and any(Path(model).is_dir() and path.samefile(model) for model in models):
        reason = "it is a model that this job reads"
    if reason:
        raise JobError(
            f"{path} is not an earlier export that may be replaced: {reason}. Export to a new or empty folder."
        )


def _listed_files(folder: Path) -> dict[str, dict[str, Any]]:
    found = {}
    for file in sorted(folder.rglob("*")):
        name = file.relative_to(folder).as_posix()
        if file.is_symlink():
            found[name] = {"link": str(file.readlink())}
        elif file.is_file() and name != LISTING:
            found[name] = _describe_file(file)
    return found


def _describe_file(file: Path) -> dict[str, Any]:
    status = file.stat()
    if status.st_size > _CHECKSUM_BYTES:
        return {"bytes": status.st_size, "modified": int(status.st_mtime)}
    return {"bytes": status.st_size, "crc32": zlib.crc32(file.read_bytes())}
