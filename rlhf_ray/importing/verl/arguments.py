"""Reads Hydra's overrides and config files as verl's command does, without Hydra."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ...errors import JobError
from ...util.trees import map_texts
from ..draft import PEER_VARIABLE
from ..flags import flatten_sections, read_config_file
from ..peer_settings import PeerSettings, set_nested
from .table import ACTOR, DEFAULTS, ENGINE_DEFAULTS, RENAMED, TABLE

# verl's own config files, and the `model_engine` of each.
BUILT_IN_CONFIGS = {"ppo_trainer": "dp", "ppo_megatron_trainer": "megatron"}
MOST_INCLUDES = 8

_CONFIG_FLAGS = {
    "--config-name": "name",
    "-cn": "name",
    "--config-path": "folder",
    "-cp": "folder",
    "--config-dir": "folder",
    "-cd": "folder",
    "--config": "file",
}
_OVERRIDE = re.compile(r"(?P<sign>~|\+{0,2})(?P<name>[\w.@/-]+)(=(?P<text>.*))?", re.DOTALL)
_REFERENCE = re.compile(r"\$\{(?:[^{}]|\{[^{}]*\})*\}")
_MARK = "_reference_"
_MARKED = re.compile(f"{_MARK}([0-9a-f]+){_MARK}")
_GOES_TO_REWARD = re.compile(r"custom_reward_function\.reward_kwargs\.|sandbox_fusion\.url")
_OLD_REWARD_SECTIONS = ("reward_model.", "custom_reward_function.", "sandbox_fusion.")


def read_arguments(words: Sequence[str]) -> PeerSettings:
    config_flags, overrides = _split_words(words)
    given = _read_named_config(config_flags)
    from_file = set(given)
    for word in overrides:
        from_file -= _apply_override(given, word)
    defaults = DEFAULTS | ENGINE_DEFAULTS.get(find_engine(given), {})
    tree: dict[str, Any] = {}
    for name, value in (defaults | given).items():
        set_nested(tree, name, value)
    resolver = _ReferenceResolver(tree)
    given = {name: resolver.resolve(name, value) for name, value in given.items()}
    defaults = {name: resolver.resolve(name, value) for name, value in defaults.items()}
    given, spellings = _rename_old_settings(given)
    from_file |= {name for name, old in spellings.items() if old in from_file}
    return PeerSettings(TABLE, given, defaults, from_file, spellings)


def find_engine(given: dict[str, Any]) -> str:
    """The `model_engine`. A resolved config has only the actor's strategy."""
    strategy = given.get(f"{ACTOR}.strategy")
    if strategy in ("megatron", "veomni", "torchtitan"):
        return str(strategy)
    return str(given.get("model_engine", "dp"))


def _split_words(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    config_flags = {}
    overrides = []
    remaining = iter(words)
    for word in remaining:
        flag, has_value, value = word.partition("=")
        if flag in _CONFIG_FLAGS:
            config_flags[_CONFIG_FLAGS[flag]] = value if has_value else next(remaining, "")
        elif not has_value and word.endswith((".yaml", ".yml", ".json")):
            config_flags["file"] = word
        elif word.strip():
            overrides.append(word)
    return config_flags, overrides


def _read_named_config(config_flags: dict[str, str]) -> dict[str, Any]:
    if "file" in config_flags:
        return _read_with_includes(Path(config_flags["file"]), MOST_INCLUDES)
    name = config_flags.get("name", "ppo_trainer").removesuffix(".yaml")
    file = Path(config_flags.get("folder", "."), f"{name}.yaml")
    if name in BUILT_IN_CONFIGS and not ("folder" in config_flags and file.is_file()):
        return _settings_of_built_in(name)
    return _read_with_includes(file, MOST_INCLUDES)


def _settings_of_built_in(name: str) -> dict[str, Any]:
    engine = BUILT_IN_CONFIGS[name]
    return {} if engine == "dp" else {"model_engine": engine}


def _read_with_includes(file: Path, depth: int) -> dict[str, Any]:
    """Follows a `defaults` list to verl's own configs, and to files beside this one."""
    if not depth:
        raise JobError(f"{file} is included through more than {MOST_INCLUDES} files, or includes itself.")
    config = read_config_file(file)
    includes = config.pop("defaults", None) or []
    if not isinstance(includes, list):
        raise JobError(f"{file}: `defaults` must be a list.")
    found: dict[str, Any] = {}
    for include in includes if "_self_" in includes else [*includes, "_self_"]:
        name = include.removesuffix(".yaml") if isinstance(include, str) else ""
        if name == "_self_":
            found.update(flatten_sections(config))
        elif name in BUILT_IN_CONFIGS:
            found |= _settings_of_built_in(name)
        elif isinstance(include, dict) and list(include) == ["override model_engine"]:
            found["model_engine"] = include["override model_engine"]
        elif re.fullmatch(r"[\w.-]+", name):
            found |= _read_with_includes(file.with_name(f"{name}.yaml"), depth - 1)
        else:
            raise JobError(
                f"{file}: its `defaults` has {include!r:.80}, which only Hydra can follow. Run verl's command with "
                "`--cfg job --resolve > config.yaml`, and import that file."
            )
    return found


def _apply_override(given: dict[str, Any], word: str) -> set[str]:
    """Returns the names that it has set."""
    override = _OVERRIDE.fullmatch(word)
    if not override or word.startswith("-") or (override["text"] is None and override["sign"] != "~"):
        shown = word.partition("=")[0]
        raise JobError(f"verl's arguments are name=value, or a config file, but one is {shown!r:.80}.")
    name = override["name"]
    value = None if override["sign"] == "~" else _decode_value(override["text"])
    if not isinstance(value, dict):
        for inner in [each for each in given if each.startswith(f"{name}.")]:
            del given[inner]
    values = dict(flatten_sections({name: value}))
    given.update(values)
    return set(values)


def _decode_value(text: str) -> Any:
    """OmegaConf has Hydra's grammar for values. Their references stay as they are, to be resolved later."""
    escaped = _REFERENCE.sub(lambda reference: _MARK + reference[0].encode().hex() + _MARK, text)
    try:
        holder = OmegaConf.create({"text": escaped, "value": "${oc.decode:${text}}"})
        value = _as_plain(holder["value"])
    except (OmegaConfBaseException, RecursionError):
        return text
    return map_texts(lambda _, each: _MARKED.sub(lambda mark: bytes.fromhex(mark[1]).decode(), each), value)


def _as_plain(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


class _ReferenceResolver:
    """Fills in `${name}` and `${oc.env:NAME}`, from all settings and defaults."""

    def __init__(self, tree: dict[str, Any]) -> None:
        try:
            self._config = OmegaConf.create(tree)
        except OmegaConfBaseException as error:
            raise JobError(f"{error.full_key} cannot be read: {str(error).splitlines()[0]}") from None

    def resolve(self, name: str, value: Any) -> Any:
        """A reference to what we do not hold stays text. It is refused if the job needs that setting."""
        if "${" not in str(value):
            return value
        if _GOES_TO_REWARD.search(name) and PEER_VARIABLE.search(str(value)):
            # It may be a key, so the job reads that variable too.
            return value
        # A reference may be relative to the setting's own section.
        beside = name + "_to_resolve"
        with suppress(OmegaConfBaseException, RecursionError):
            OmegaConf.update(self._config, beside, value, merge=False)
            return _as_plain(OmegaConf.select(self._config, beside, throw_on_missing=True))
        return value


def _rename_old_settings(given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """As in verl, an old name that has a value goes before the new one. It also returns each old name by its new."""
    current = {}
    spellings = {}
    for name, value in given.items():
        old = next((start for start in RENAMED if name.startswith(start)), None)
        if value is None and name.startswith(_OLD_REWARD_SECTIONS):
            continue
        if old:
            spellings[RENAMED[old] + name.removeprefix(old)] = name
        else:
            current[name] = value
    return current | {new: given[old] for new, old in spellings.items()}, spellings
