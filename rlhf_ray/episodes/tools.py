"""Python tools: plain functions as TRL takes them, and verl's functions, classes and tool config."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from ..errors import JobError
from ..util.user_code import load_file, load_object
from ..util.yaml_text import read_yaml
from .results import ToolResult, as_reward, as_text


class FunctionTool:
    def __init__(self, function: Callable, verl_schema: Any = None) -> None:
        self._function, self._verl_schema = function, verl_schema

    def schema(self) -> dict[str, Any]:
        return _plain(self._verl_schema) if self._verl_schema else function_schema(self._function)

    def call(
        self, arguments: dict[str, Any], row: Mapping[str, Any], wait: Callable[[Any], Any]
    ) -> ToolResult:
        returned = wait(self._function(**arguments))
        return _verl_result(returned) if self._verl_schema else ToolResult(as_text(returned))


class VerlTool:
    """A `BaseTool`. As in verl, an instance is created and released around each call."""

    def __init__(self, kind: type, config: dict[str, Any], schema: dict[str, Any] | None) -> None:
        self._kind, self._config, self._schema = kind, config, schema
        self._tool: Any = None  # made in the process that calls it, since it may start threads

    def schema(self) -> dict[str, Any]:
        return _plain(self._instance().tool_schema)

    def call(
        self, arguments: dict[str, Any], row: Mapping[str, Any], wait: Callable[[Any], Any]
    ) -> ToolResult:
        tool, name = self._instance(), self.schema()["function"]["name"]
        given = row.get("tools_kwargs") or (row.get("extra_info") or {}).get("tools_kwargs") or {}
        kwargs = given.get(name) or {}
        created = wait(tool.create(create_kwargs=kwargs.get("create_kwargs") or {}))
        instance = created[0] if isinstance(created, tuple) else created
        try:
            return _verl_result(
                wait(tool.execute(instance, arguments, **(kwargs.get("execute_kwargs") or {})))
            )
        finally:
            wait(tool.release(instance, **(kwargs.get("release_kwargs") or {})))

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


def function_schema(function: Callable) -> dict[str, Any]:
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


def _verl_result(returned: Any) -> ToolResult:
    response, reward, *_ = (*returned, None) if isinstance(returned, tuple) else (returned, None)
    return ToolResult(as_text(getattr(response, "text", response) or ""), reward=as_reward(reward) or 0.0)


def _plain(schema: Any) -> dict[str, Any]:
    return schema if isinstance(schema, dict) else schema.model_dump(exclude_unset=True, exclude_none=True)
