"""Python tools: plain functions as TRL takes them, and verl's functions and classes.

Each kind has a `schema`, as its framework would show it, and a `call` that gives a result or an awaitable of one.
"""

import inspect
import re
import sys
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, Protocol, cast

from ..errors import JobError
from ..forking.ray_joining import WantsRay, ray_mode
from ..images.files import inline_image, is_pil_image
from .observed_images import content_with_images
from .results import ToolResult, as_reward, as_text
from .tool_arguments import TypedParameters
from .tool_reports import NO_OUTPUT, reported_outage


class Tool(Protocol):
    def call(
        self, arguments: dict[str, Any], row: Mapping[str, Any]
    ) -> ToolResult | Awaitable[ToolResult]: ...


class FunctionTool:
    """A function, or a method of TRL's environment."""

    def __init__(self, function: Callable, verl_schema: Any = None) -> None:
        self._function = function
        self._verl_schema = verl_schema
        self._typed = TypedParameters(function)
        self.is_for_verl = verl_schema is not None

    def schema(self) -> dict[str, Any]:
        if self._verl_schema:
            return _schema_as_dict(self._verl_schema)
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
        result = _read_verl_result(returned)
        # Only verl's classes may give no reward.
        return result._replace(reward=result.reward or 0.0)


class VerlTool:
    """One of verl's `BaseTool` classes. As in verl, an instance is created and released around each call."""

    is_for_verl = True

    def __init__(self, tool_class: type, config: dict[str, Any], schema: dict[str, Any] | None) -> None:
        self._tool_class = tool_class
        self._config = config
        self._schema = schema
        # It is made in the process that calls it, since it may start threads.
        self._tool: Any = None

    def schema(self) -> dict[str, Any]:
        # Its actors are not started for what the job has said already.
        with suppress(WantsRay), ray_mode("diverted" if self._schema else "joining"):
            return _schema_as_dict(self._tool_instance().tool_schema)
        return _schema_as_dict(self._schema_object())

    async def call(self, arguments: dict[str, Any], row: Mapping[str, Any]) -> ToolResult:
        kwargs_by_tool = row.get("tools_kwargs")
        if not kwargs_by_tool:
            extra_info = row.get("extra_info") or {}
            kwargs_by_tool = extra_info.get("tools_kwargs") or {}
        tool = self._tool_instance()
        kwargs = kwargs_by_tool.get(_schema_as_dict(tool.tool_schema)["function"]["name"]) or {}
        kwargs = {**kwargs, "create_kwargs": _with_image(kwargs.get("create_kwargs") or {}, row)}
        result = await self._execute_call(arguments, kwargs)
        if result.text == NO_OUTPUT and hasattr(tool, "sandbox_fusion_url"):
            # Only a program that is sure to finish tells whether the model's was to blame.
            probe = await self._execute_call({"code": "print(1)", "language": "python"}, kwargs)
            if probe.text == NO_OUTPUT:
                return result._replace(outage=f"The sandbox at {tool.sandbox_fusion_url} runs no program.")
        return result

    async def _execute_call(self, arguments: dict[str, Any], kwargs: Mapping[str, Any]) -> ToolResult:
        tool = self._tool_instance()
        created = await _resolve_awaitable(tool.create(create_kwargs=kwargs["create_kwargs"]))
        instance = created[0] if isinstance(created, tuple) else created
        try:
            returned = tool.execute(instance, arguments, **(kwargs.get("execute_kwargs") or {}))
            return _read_verl_result(await _resolve_awaitable(returned))
        finally:
            await _resolve_awaitable(tool.release(instance, **(kwargs.get("release_kwargs") or {})))

    def _tool_instance(self) -> Any:
        if self._tool is None:
            self._tool = self._tool_class(config=self._config, tool_schema=self._schema_object())
        return self._tool

    def _schema_object(self) -> Any:
        """The job's schema in the form that the class expects."""
        schema = self._schema
        if not schema:
            return schema
        verl_schemas = sys.modules.get("verl.tools.schemas")
        if verl_schemas:
            return verl_schemas.OpenAIFunctionToolSchema.model_validate(schema)
        # A class in verl's manner that does without verl.
        return SimpleNamespace(function=SimpleNamespace(**schema["function"]), model_dump=lambda **_: schema)


def _function_schema(function: Callable) -> dict[str, Any]:
    """The schema of transformers, as TRL and verl show it. It wants every argument in the docstring, and we do not."""
    import pydantic
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    name = getattr(function, "__name__", "")
    if not re.fullmatch(r"[\w.-]+", name):
        raise JobError(f"the tool {function!r:.80} has no name. Write it with `def`.")
    for parameter in inspect.signature(function).parameters.values():
        has_name = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if not has_name or parameter.annotation is parameter.empty:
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


def _read_verl_result(returned: Any) -> ToolResult:
    """As in verl, a dict becomes JSON, and any other value what `str` gives."""
    response = returned
    reward = None
    metrics = None
    if isinstance(returned, tuple):
        if not 1 <= len(returned) <= 3:
            raise TypeError(f"it returned {len(returned)} values, and not (response, reward, metrics).")
        response = returned[0]
        reward = as_reward(returned[1]) if len(returned) > 1 else None
        metrics = returned[2] if len(returned) > 2 else None
    # verl's ToolResponse has a text, after any images.
    if content := content_with_images(_verl_parts(response)):
        return ToolResult(as_text(content.text), reward=reward, images=content.images)
    if hasattr(response, "text"):
        response = "" if response.text is None else response.text
    if not isinstance(response, dict):
        response = str(response)
    text = as_text(response)
    return ToolResult(text, outage=reported_outage(text, metrics), reward=reward)


def _with_image(create_kwargs: Mapping[str, Any], row: Mapping[str, Any]) -> Mapping[str, Any]:
    """The data loaders of verl's recipes give a tool its image so: decoded, and by default the row's first."""
    image = create_kwargs.get("image")
    if isinstance(image, dict) and image.get("bytes"):
        image = inline_image(image["bytes"]).open()
    image = image or _first_image(dict(row))
    return {**create_kwargs, "image": image} if image else create_kwargs


def _first_image(value: Any) -> Any:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return next(filter(None, map(_first_image, value)), None)
    return value if is_pil_image(value) else None


def _verl_parts(response: Any) -> Any:
    images = getattr(response, "image", None)
    if not (images and hasattr(response, "text")):
        return response
    images = images if isinstance(images, list) else [images]
    return [*({"type": "image", "image": image} for image in images), response.text or ""]


async def _resolve_awaitable(returned: Any) -> Any:
    return await returned if inspect.isawaitable(returned) else returned


def _schema_as_dict(schema: Any) -> dict[str, Any]:
    return schema if isinstance(schema, dict) else schema.model_dump(exclude_unset=True, exclude_none=True)
