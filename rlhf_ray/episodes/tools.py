"""Python tools: plain functions as TRL takes them, and verl's functions, classes and tool config."""

import inspect
import re
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from ..errors import JobError
from ..util.user_code import load_file, load_object
from ..util.yaml_text import read_yaml
from .results import ToolResult, as_reward, as_text
from .tool_arguments import TypedParameters


class FunctionTool:
    """A function, or a method of TRL's environment."""

    def __init__(self, function: Callable, verl_schema: Any = None) -> None:
        self._function = function
        self._verl_schema = verl_schema
        self._typed = TypedParameters(function)
        self.is_for_verl = verl_schema is not None

    def schema(self) -> dict[str, Any]:
        if self._verl_schema:
            return _plain(self._verl_schema)
        schema = _function_schema(self._function)
        schema["function"]["parameters"] = self._typed.complete_schema(schema["function"]["parameters"])
        return schema

    def call(self, arguments: dict[str, Any], row: Mapping[str, Any]) -> ToolResult | Awaitable[ToolResult]:
        returned = self._function(**self._typed.convert_arguments(arguments))
        if inspect.isawaitable(returned):
            return self._await_result(returned)
        return self._read_result(returned)

    async def _await_result(self, returned: Awaitable[Any]) -> ToolResult:
        return self._read_result(await returned)

    def _read_result(self, returned: Any) -> ToolResult:
        if not self.is_for_verl:
            return ToolResult.of_value(returned)
        result = _verl_result(returned)
        return result._replace(reward=result.reward or 0.0)  # only verl's classes may give none


class VerlTool:
    """A `BaseTool`. As in verl, an instance is created and released around each call."""

    is_for_verl = True

    def __init__(self, kind: type, config: dict[str, Any], schema: dict[str, Any] | None) -> None:
        self._kind = kind
        self._config = config
        self._schema = schema
        self._tool: Any = None  # made in the process that calls it, since it may start threads

    def schema(self) -> dict[str, Any]:
        return _plain(self._instance().tool_schema)

    def call(self, arguments: dict[str, Any], row: Mapping[str, Any]) -> Awaitable[ToolResult]:
        by_tool = row.get("tools_kwargs") or (row.get("extra_info") or {}).get("tools_kwargs") or {}
        kwargs = by_tool.get(self.schema()["function"]["name"]) or {}
        return self._execute(arguments, kwargs)

    async def _execute(self, arguments: dict[str, Any], kwargs: Mapping[str, Any]) -> ToolResult:
        tool = self._instance()
        created = await _awaited(tool.create(create_kwargs=kwargs.get("create_kwargs") or {}))
        instance = created[0] if isinstance(created, tuple) else created
        try:
            returned = tool.execute(instance, arguments, **(kwargs.get("execute_kwargs") or {}))
            return _verl_result(await _awaited(returned))
        finally:
            await _awaited(tool.release(instance, **(kwargs.get("release_kwargs") or {})))

    def _instance(self) -> Any:
        if self._tool is None:
            schema: Any = self._schema
            if schema and (verl := sys.modules.get("verl.tools.schemas")):
                schema = verl.OpenAIFunctionToolSchema.model_validate(schema)
            elif schema:  # a class in verl's manner that does without verl
                schema = SimpleNamespace(
                    function=SimpleNamespace(**schema["function"]), model_dump=lambda **_: self._schema
                )
            self._tool = self._kind(config=self._config, tool_schema=schema)
        return self._tool


def load_tools(entry: Any) -> Iterator[FunctionTool | VerlTool]:
    """Those of one entry under `generation.tools`."""
    if isinstance(entry, Mapping):
        if "${oc." in str(entry):
            entry = _interpolated(entry, "a tool class")
        target = entry["class_name"]
        target = target if ":" in target else ":".join(target.rsplit(".", 1))
        yield VerlTool(
            load_object(target, by_value=False), entry.get("config") or {}, entry.get("tool_schema")
        )
    elif isinstance(entry, str) and entry.endswith((".yaml", ".yml")):
        for listed in _verl_config(Path(entry)):
            yield from load_tools(listed)
    elif isinstance(entry, str) and entry.endswith(".py"):
        module = load_file(entry)
        marked = [each.fn for each in _verl_registry() if each.fn.__module__ == module.__name__]
        if not marked:
            raise JobError(
                f"{entry} has no function with verl's @function_tool. Name one, as {entry}:search."
            )
        yield from load_tools(marked)
    elif isinstance(entry, str):
        yield from load_tools(load_object(entry, by_value=False))
    elif isinstance(entry, list | tuple):
        for listed in entry:
            yield from load_tools(listed)
    elif inspect.isclass(entry) and hasattr(entry, "execute"):
        yield VerlTool(entry, {}, None)
    elif callable(entry) and not inspect.isclass(entry):
        yield FunctionTool(
            entry, next((each.tool_schema for each in _verl_registry() if each.fn is entry), None)
        )
    else:
        raise JobError(f"{entry!r:.80} is neither a function nor a tool class written for verl.")


def _function_schema(function: Callable) -> dict[str, Any]:
    """That of transformers, as TRL and verl show it. It wants every argument in the docstring, and we do not."""
    import pydantic
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    name = getattr(function, "__name__", "")
    if not re.fullmatch(r"[\w.-]+", name):
        raise JobError(f"the tool {function!r:.80} has no name. Write it with `def`.")
    for parameter in inspect.signature(function).parameters.values():
        if parameter.annotation is parameter.empty or parameter.kind not in (
            parameter.POSITIONAL_OR_KEYWORD,
            parameter.KEYWORD_ONLY,
        ):
            raise JobError(
                f"the tool {name} takes {parameter}, but each argument needs a name and a type hint."
            )
    try:
        return get_json_schema(function)
    except (DocstringParsingException, TypeHintParsingException):
        found = pydantic.TypeAdapter[Any](cast(Any, function)).json_schema()
    found.pop("additionalProperties", None)
    for each in found["properties"].values():
        each.pop("title", None)
    described = {"name": name, "description": inspect.getdoc(function) or "", "parameters": found}
    return {"type": "function", "function": described}


def _verl_config(path: Path) -> list[Mapping[str, Any]]:
    """Its classes may be in modules beside it."""
    try:
        config = read_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise JobError(f"{path} cannot be read: {error.strerror}.") from None
    if isinstance(config, dict) and "${" in str(config):
        config = _interpolated(config, str(path))
    listed = config.get("tools") if isinstance(config, dict) else None
    if not isinstance(listed, list) or not all(
        isinstance(each, dict) and "class_name" in each for each in listed
    ):
        raise JobError(
            f"{path} is not verl's tool config, which has a list `tools`, each with a `class_name`."
        )
    sys.path.append(str(path.parent))
    return listed


def _verl_registry() -> list[Any]:
    module = sys.modules.get("verl.tools.function_tool")
    return list(module.FUNCTION_TOOL_REGISTRY.values()) if module else []


def _interpolated(config: Mapping[str, Any], where: str) -> Any:
    """As verl reads it, with `${oc.env:NAME}` and references to other keys resolved."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        parsed = OmegaConf.create(dict(config), flags={"allow_objects": True})
        return OmegaConf.to_container(parsed, resolve=True)
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        raise JobError(f"{where}: {error.full_key} cannot be resolved: {reason}") from None


def _verl_result(returned: Any) -> ToolResult:
    """As in verl, a dict becomes JSON, and any other value what `str` gives."""
    response = returned
    reward = None
    if isinstance(returned, tuple):
        if not 1 <= len(returned) <= 3:
            raise TypeError(f"it returned {len(returned)} values, and not (response, reward, metrics).")
        response = returned[0]
        reward = as_reward(returned[1]) if len(returned) > 1 else None
    if hasattr(response, "text"):  # a ToolResponse
        response = "" if response.text is None else response.text
    return ToolResult(as_text(response if isinstance(response, dict) else str(response)), reward=reward)


async def _awaited(returned: Any) -> Any:
    return await returned if inspect.isawaitable(returned) else returned


def _plain(schema: Any) -> dict[str, Any]:
    return schema if isinstance(schema, dict) else schema.model_dump(exclude_unset=True, exclude_none=True)
