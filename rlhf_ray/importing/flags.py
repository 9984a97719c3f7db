"""Reads command lines of `--name value` flags, and peers' config files."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..errors import JobError
from ..util.yaml_text import MAX_BYTES, read_yaml

_FLAG = re.compile(r"--(?P<name>[A-Za-z][\w.-]*)(=(?P<value>.*))?", re.DOTALL)


def read_flags(words: Sequence[str]) -> dict[str, Any]:
    """By name: True for a flag alone, else its text, or a list of several. Of a repeated flag the last counts."""
    found: dict[str, list[str]] = {}
    values = None
    for word in words:
        flag = _FLAG.fullmatch(word)
        if flag:
            values = [] if flag["value"] is None else [flag["value"]]
            found[flag["name"].replace("-", "_")] = values
        elif values is None:
            raise JobError(f"The first argument is {word!r:.80}. Give only the flags, such as --name value.")
        else:
            values.append(word)
    settings: dict[str, Any] = {}
    for name, texts in found.items():
        if not texts:
            settings[name] = True
        else:
            settings[name] = texts[0] if len(texts) == 1 else texts
    return settings


def read_config_file(path: str | Path) -> dict[str, Any]:
    """YAML or JSON, also as Weights & Biases saves a run's config."""
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise JobError(f"The config file {path} cannot be read: {error.strerror}.") from None
    if Path(path).suffix == ".json" and len(content) <= MAX_BYTES:
        # JSON may be indented with tabs, which YAML refuses.
        try:
            content = json.dumps(json.loads(content), ensure_ascii=False).encode(errors="replace")
        except (ValueError, RecursionError) as error:
            raise JobError(f"The config file {path} is not valid JSON: {error}") from None
    config = read_yaml(content, str(path))
    if not isinstance(config, dict):
        raise JobError(f"The config file {path} must hold keys and values.")
    own = {name: value for name, value in config.items() if name not in ("_wandb", "wandb_version")}
    if own and all(isinstance(value, dict) and "value" in value for value in own.values()):
        return {name: value["value"] for name, value in own.items()}
    return config


def flatten_sections(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value under its dotted name. A list is one value, and an empty section is none."""
    for name, value in config.items():
        if isinstance(value, dict):
            yield from flatten_sections(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
