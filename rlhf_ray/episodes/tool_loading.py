"""Finds the Python tools that a job names: functions, files, classes and verl's tool config.

It runs in the fork server alone, since it imports the user's code.
"""

import inspect
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..errors import JobError
from ..util.user_code import load_file, load_object
from ..util.yaml_text import read_yaml
from .tools import FunctionTool, VerlTool


def load_tools(entry: Any) -> Iterator[FunctionTool | VerlTool]:
    """The tools of one entry under `generation.tools`, or of a list of them. Raises JobError if it has none."""
    if isinstance(entry, Mapping):
        yield _load_verl_class(entry)
    elif isinstance(entry, str) and entry.endswith((".yaml", ".yml")):
        yield from load_tools(_read_verl_config(Path(entry)))
    elif isinstance(entry, str) and entry.endswith(".py"):
        yield from load_tools(_load_marked_functions(entry))
    elif isinstance(entry, str):
        yield from load_tools(load_object(entry, by_value=False))
    elif isinstance(entry, list | tuple):
        for listed in entry:
            yield from load_tools(listed)
    elif inspect.isclass(entry) and hasattr(entry, "execute"):
        yield VerlTool(entry, config={}, schema=None)
    elif callable(entry) and not inspect.isclass(entry):
        yield FunctionTool(entry, verl_schema=_find_verl_schema(entry))
    else:
        raise JobError(f"{entry!r:.80} is neither a function nor a tool class written for verl.")


def _load_verl_class(entry: Mapping[str, Any]) -> VerlTool:
    if "${oc." in str(entry):
        entry = _resolve_interpolations(entry, "a tool class")
    target = entry["class_name"]
    if ":" not in target:
        # verl writes package.module.Name.
        target = ":".join(target.rsplit(".", 1))
    tool_class = load_object(target, by_value=False)
    return VerlTool(tool_class, config=entry.get("config") or {}, schema=entry.get("tool_schema"))


def _load_marked_functions(path: str) -> list[Any]:
    module = load_file(path)
    marked = [tool.fn for tool in _verl_registry() if tool.fn.__module__ == module.__name__]
    if not marked:
        raise JobError(f"{path} has no function with verl's @function_tool. Name one, as {path}:search.")
    return marked


def _find_verl_schema(function: Any) -> Any:
    """None unless it has verl's @function_tool."""
    for tool in _verl_registry():
        if tool.fn is function:
            return tool.tool_schema
    return None


def _verl_registry() -> list[Any]:
    module = sys.modules.get("verl.tools.function_tool")
    return list(module.FUNCTION_TOOL_REGISTRY.values()) if module else []


def _read_verl_config(path: Path) -> list[Mapping[str, Any]]:
    """Its entries, whose classes may be in modules beside it."""
    try:
        config = read_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise JobError(f"{path} cannot be read: {error.strerror}.") from None
    if isinstance(config, dict) and "${" in str(config):
        config = _resolve_interpolations(config, str(path))
    entries = config.get("tools") if isinstance(config, dict) else None
    if not isinstance(entries, list) or not all(map(_names_a_class, entries)):
        raise JobError(
            f"{path} is not verl's tool config, which has a list `tools`, each with a `class_name`."
        )
    sys.path.append(str(path.parent))
    return entries


def _names_a_class(entry: Any) -> bool:
    return isinstance(entry, dict) and "class_name" in entry


def _resolve_interpolations(config: Mapping[str, Any], where: str) -> Any:
    """The config as verl reads it, with `${oc.env:NAME}` and references to other keys resolved."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        parsed = OmegaConf.create(dict(config), flags={"allow_objects": True})
        return OmegaConf.to_container(parsed, resolve=True)
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        raise JobError(f"{where}: {error.full_key} cannot be resolved: {reason}") from None
