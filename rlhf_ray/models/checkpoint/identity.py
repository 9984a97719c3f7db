"""What tells one model from another: its content, wherever it lies and however it is cut into files."""

import hashlib
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...errors import JobError
from ...util.files import atomic_file, cache_folder
from .files import read_config, weight_files

# A larger model's fingerprint has samples of every tensor.
_READ_BYTES, _LEAST_TENSOR_BYTES, _SAMPLES = 2**26, 2**15, 4
_HUB = "hub:"
_READERS = 16
_BLOCK_BYTES = 2**23
_INCIDENTAL_KEYS = ("_name_or_path", "transformers_version", "use_cache")


class _Stored(NamedTuple):
    label: str  # its name, type and shape
    file: Path
    start: int
    size: int


class ModelIdentity(NamedTuple):
    sampled: str  # `model_fingerprint`, which is all that runs before version 0.2 stored
    whole: str  # a hash of every byte; of a Hub model, after `hub:`, one of the Hub's own hashes

    def matches(self, other: "ModelIdentity") -> bool:
        """A Hub model and a folder have only their samples to compare."""
        comparable = (
            self.whole and other.whole and self.whole.startswith(_HUB) == other.whole.startswith(_HUB)
        )
        return self.sampled == other.sampled and (self.whole == other.whole or not comparable)


def identify_model(path: str, commit: str | None = None) -> ModelIdentity:
    """It fetches the weights of a Hub model, and raises JobError if it cannot."""
    sampled = model_fingerprint(path, commit)
    files = weight_files(path, commit)
    # The Hub's cache links to files named by their hash.
    if commit and all(file.is_symlink() for file in files):
        return ModelIdentity(sampled, _HUB + _joined_digest([file.resolve().name for file in files]))
    try:
        with ThreadPoolExecutor(_READERS) as readers:
            by_file = list(readers.map(_tensor_digests, files))
    except OSError as error:
        raise JobError(f"The weights of {path} cannot be read: {error}") from None
    return ModelIdentity(sampled, _joined_digest([digest for each in by_file for digest in each]))


def file_stamps(path: str) -> list[tuple[str, int, int]]:
    """The name, size and time of each of a folder's weight files. Nodes that see the same see the same files."""
    files = weight_files(path, None) if Path(path).is_dir() else []
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]


def is_same_model(
    path: str, commit: str | None, identity: ModelIdentity, stamps: list[tuple[str, int, int]]
) -> bool | JobError:
    """For another node to run, whose answer should not come as a traceback. It reads a whole copy only."""
    try:
        if model_fingerprint(path, commit) != identity.sampled:
            return False
        return file_stamps(path) == stamps or identify_model(path, commit).matches(identity)
    except JobError as problem:
        return problem


def model_fingerprint(path: str, revision: str | None = None) -> str:
    """A hash of the config and of samples of the weights. It fetches a Hub model, or raises JobError."""
    config = {key: value for key, value in read_config(path, revision).items() if key not in _INCIDENTAL_KEYS}
    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
    try:
        tensors = sorted(tensor for file in weight_files(path, revision) for tensor in _stored(file))
        share = max(_LEAST_TENSOR_BYTES, _READ_BYTES // max(1, len(tensors)))
        whole = sum(tensor.size for tensor in tensors) <= _READ_BYTES
        for tensor in tensors:
            digest.update(tensor.label.encode())
            for block in _blocks(tensor, tensor.size if whole else share):
                digest.update(block)
    except (OSError, ValueError, KeyError, TypeError) as error:
        if isinstance(error, JobError):
            raise
        raise JobError(f"The weights of {path} cannot be read: {error}") from None
    return digest.hexdigest()[:16]


def _joined_digest(digests: list[str]) -> str:
    return hashlib.sha256("".join(sorted(digests)).encode()).hexdigest()[:32]


def _tensor_digests(file: Path) -> list[str]:
    """A file is read once, and then known by its place, size and times."""
    status = file.stat()
    stamp = f"{file.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    cached = cache_folder() / "weights" / f"{hashlib.sha256(os.fsencode(stamp)).hexdigest()[:32]}.json"
    with suppress(OSError, ValueError):
        return json.loads(cached.read_bytes())
    digests = []
    with file.open("rb") as opened:
        for tensor in _stored(file):
            digest = hashlib.sha256(tensor.label.encode())
            opened.seek(tensor.start)
            for offset in range(0, tensor.size, _BLOCK_BYTES):
                digest.update(opened.read(min(_BLOCK_BYTES, tensor.size - offset)))
            digests.append(digest.hexdigest())
    if status.st_size > _READ_BYTES:
        with suppress(OSError):
            cached.parent.mkdir(parents=True, exist_ok=True)
            with atomic_file(cached) as partial:
                partial.write_text(json.dumps(digests), encoding="utf-8")
    return digests


def _stored(file: Path) -> Iterator[_Stored]:
    """A pickle counts as one tensor."""
    if file.suffix != ".safetensors":
        yield _Stored(file.name, file, 0, file.stat().st_size)
        return
    with file.open("rb") as opened:
        length = min(int.from_bytes(opened.read(8), "little"), file.stat().st_size)
        header = json.loads(opened.read(length))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        start, stop = entry["data_offsets"]
        yield _Stored(f"{name} {entry['dtype']} {entry['shape']}", file, 8 + length + start, stop - start)


def _blocks(tensor: _Stored, most: int) -> Iterator[bytes]:
    """All of it, or blocks spread evenly from its start to its end."""
    count, size = (1, tensor.size) if tensor.size <= most else (_SAMPLES, most // _SAMPLES)
    with tensor.file.open("rb") as opened:
        for number in range(count):
            opened.seek(tensor.start + (tensor.size - size) * number // max(1, count - 1))
            yield opened.read(size)
