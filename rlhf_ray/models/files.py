"""Finding a model's files, in a folder or on the Hub. The cache comes first, so a partial one works offline."""

import json
from pathlib import Path
from typing import Any

from ..errors import JobError

_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def find_model_file(path: str, name: str, *, download: bool = True) -> Path | None:
    """One file of a model; None if it has no such file, or the Hub cannot be reached."""
    if Path(path).is_dir():
        return Path(path, name) if Path(path, name).is_file() else None
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(path, name)
        if isinstance(cached, str):
            return Path(cached)
        return Path(hf_hub_download(path, name)) if download and cached is None else None
    except errors.GatedRepoError:
        raise JobError(f"Model {path} is gated. Accept its terms on the Hub, and set HF_TOKEN.") from None
    except (errors.EntryNotFoundError, errors.RepositoryNotFoundError, errors.HFValidationError):
        return None
    except OSError as error:
        raise JobError(f"Could not fetch {name} of model {path}: {error}") from None


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise JobError(f"{file} cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise JobError(f"{file} must hold a JSON object.")
    return content


def read_config(path: str) -> dict[str, Any]:
    file = find_model_file(path, "config.json")
    if file is not None:
        return read_json(file)
    if Path(path).is_dir():
        raise JobError(f"Model folder {path} has no config.json. Give a folder that `save_pretrained` wrote.")
    raise JobError(
        f"Model {path} is not a folder, and neither the Hub nor its cache has a config.json under that name. "
        "Check the spelling, the network and, for a private model, HF_TOKEN."
    )


def weight_files(path: str) -> list[Path]:
    """Every file of weights, downloaded if need be."""
    candidates = (
        find_model_file(path, name, download=download) for download in (False, True) for name in _WEIGHTS
    )
    first = next(filter(None, candidates), None)
    if first is None:
        hint = "" if Path(path).is_dir() else " If the Hub has them, check the network."
        raise JobError(f"Model {path} has no weights: it needs one of {', '.join(_WEIGHTS)}.{hint}")
    if first.suffix != ".json":
        return [first]
    files = []
    for name in sorted(set(read_json(first).get("weight_map", {}).values())):
        file = find_model_file(path, name)
        if file is None:
            raise JobError(f"Model {path} lacks {name}, which {first.name} lists. Download or copy it again.")
        files.append(file)
    return files
