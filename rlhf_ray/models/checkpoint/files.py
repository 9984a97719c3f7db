"""Finding a model's files, in a folder or on the Hub. The cache comes first, so a partial one works offline."""

import json
from pathlib import Path
from typing import Any

from ...errors import JobError

_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def find_model_file(
    path: str, name: str, revision: str | None = None, *, download: bool = True
) -> Path | None:
    """One file of a model; None if it has no such file, or the Hub cannot be reached."""
    if Path(path).is_dir():
        return Path(path, name) if Path(path, name).is_file() else None
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(path, name, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        return Path(hf_hub_download(path, name, revision=revision)) if download and cached is None else None
    except errors.GatedRepoError:
        raise JobError(f"Model {path} is gated. Accept its terms on the Hub, and set HF_TOKEN.") from None
    except errors.RevisionNotFoundError:
        raise JobError(f"Model {path} has no revision {revision!r} on the Hub.") from None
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


def config_file(path: str, revision: str | None = None) -> Path:
    """For a model of the Hub, it is in the folder named after the commit."""
    if file := find_model_file(path, "config.json", revision):
        return file
    if Path(path).is_dir():
        raise JobError(f"Model folder {path} has no config.json. Give a folder that `save_pretrained` wrote.")
    if Path(path).is_absolute():
        raise JobError(f"Model {path} is not a folder.")
    raise JobError(
        f"Model {path} is not a folder, and neither the Hub nor its cache has a config.json under that name"
        f"{f' at the revision {revision}' if revision else ''}. Check the spelling, {_network()} and, for a "
        "private model, HF_TOKEN."
    )


def read_config(path: str, revision: str | None = None) -> dict[str, Any]:
    return read_json(config_file(path, revision))


def weight_files(path: str, revision: str | None = None) -> list[Path]:
    """Every file of weights, downloaded if need be."""
    candidates = (
        find_model_file(path, name, revision, download=download)
        for download in (False, True)
        for name in _WEIGHTS
    )
    first = next(filter(None, candidates), None)
    if first is None and any(_exists(path, name, revision) is not False for name in _WEIGHTS):
        raise JobError(
            f"The weights of {path} are not in the cache, and the Hub does not give them. Check {_network()}."
        )
    if first is None:
        raise JobError(f"Model {path} has no weights: it needs one of {', '.join(_WEIGHTS)}.")
    if first.suffix != ".json":
        return [first]
    files = []
    for name in sorted(set(read_json(first).get("weight_map", {}).values())):
        file = find_model_file(path, name, revision)
        if file is None:
            advice = (
                "Copy it again." if Path(path).is_dir() else f"It is not in the cache: check {_network()}."
            )
            raise JobError(f"Model {path} lacks {name}, which {first.name} lists. {advice}")
        files.append(file)
    return files


def generation_config(path: str, revision: str | None = None) -> dict[str, Any]:
    """As transformers has it: generation_config.json, and config.json's token ids where that does not give them."""
    name, config = "generation_config.json", read_config(path, revision)
    file = find_model_file(path, name, revision)
    if file is None and (exists := _exists(path, name, revision)) is not False:
        problem = f"The {name} of {path} is not in the cache, and the Hub does not give it"
        if exists:
            raise JobError(f"{problem}. It lists the tokens that end a response. Check {_network()}.")
        # Some mirrors answer for a file that a model lacks as for one out of reach.
        folder = config_file(path, revision).parent
        raise JobError(
            f"{problem}. Without it, responses may not stop where they should. Check {_network()}. If the model has "
            f"no such file, as many base models have none, give its folder as the path: {folder}"
        )
    stated = (config.get("text_config") or {}) | {
        key: value for key, value in config.items() if value is not None
    }
    keys = ("eos_token_id",) if file else ("bos_token_id", "eos_token_id", "pad_token_id")
    return {key: stated[key] for key in keys if stated.get(key) is not None} | (
        read_json(file) if file else {}
    )


def stated_stop_ids(generation: dict[str, Any]) -> list[int]:
    stated = generation.get("eos_token_id")
    return [token for token in (stated if isinstance(stated, list) else [stated]) if isinstance(token, int)]


def _exists(path: str, name: str, revision: str | None) -> bool | None:
    """Whether a model has a file that was not found, as far as the cache knows; None if it does not know."""
    if Path(path).is_dir():
        return False
    from huggingface_hub import errors, get_cached_repo_tree, try_to_load_from_cache

    try:
        if try_to_load_from_cache(path, name, revision=revision) is not None:
            return False
        return any(file.path == name for file in get_cached_repo_tree(path, revision=revision))
    except (errors.CachedRepoTreeNotFoundError, errors.HFValidationError):
        return None


def _network() -> str:
    from huggingface_hub import is_offline_mode

    return "the network (HF_HUB_OFFLINE is set)" if is_offline_mode() else "the network"
