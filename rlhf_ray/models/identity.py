"""What tells one model from another: its content, wherever it lies and however it is cut into files."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import JobError
from .files import read_config, weight_files

# A larger model is read in samples of every tensor, since training changes nearly all of a tensor's bytes.
_READ_BYTES, _LEAST_TENSOR_BYTES, _SAMPLES = 2**26, 2**15, 4
_INCIDENTAL_KEYS = ("_name_or_path", "transformers_version", "use_cache")


class _Stored(NamedTuple):
    label: str  # its name, type and shape
    file: Path
    start: int
    size: int


def model_fingerprint(path: str, revision: str | None = None) -> str:
    """A hash of the config and the weights. It fetches those of a Hub model, and raises JobError if it cannot."""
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


def fingerprint_or_problem(path: str, revision: str | None) -> str | JobError:
    """For another node to run, whose answer should not come as a traceback."""
    try:
        return model_fingerprint(path, revision)
    except JobError as problem:
        return problem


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
