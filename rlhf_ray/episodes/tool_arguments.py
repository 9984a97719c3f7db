"""A tool's parameters whose types JSON lacks, such as pydantic models, dataclasses and enums."""

import enum
import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import pydantic

_JSON_TYPES = (str, int, float, bool, type(None), list, tuple, set, dict, object, Any)
_REFERENCE = "#/$defs/"
_ANY = pydantic.TypeAdapter[Any](Any)


class TypedParameters:
    """Such parameters of one function. Its other arguments reach it as the model wrote them, as in TRL and verl."""

    def __init__(self, function: Callable) -> None:
        self._adapters: dict[str, pydantic.TypeAdapter] = {}
        for name, hint in _type_hints(function).items():
            if name != "return" and _needs_conversion(hint):
                try:
                    self._adapters[name] = pydantic.TypeAdapter(hint)
                except pydantic.PydanticUserError:
                    # Nothing can make it from JSON, so the tool has to.
                    continue

    def convert_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Raises ValueError, with a text for the model, if one does not fit its type."""
        converted = dict(arguments)
        for name, adapter in self._adapters.items():
            if name not in arguments:
                continue
            try:
                # Strict models take an enum or a date from JSON text, but not from Python's values.
                converted[name] = adapter.validate_json(_ANY.dump_json(arguments[name]))
            except pydantic.ValidationError as error:
                problems = [_describe_problem(name, problem) for problem in error.errors()]
                raise ValueError("; ".join(problems)) from None
        return converted

    def complete_schema(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """transformers shows such a type as a bare `object`, from which no model could tell its fields."""
        if not self._adapters:
            return parameters
        wanted: Any = [(name, "validation", adapter) for name, adapter in self._adapters.items()]
        schemas, shared = pydantic.TypeAdapter.json_schemas(wanted)
        definitions = shared.get("$defs", {})
        properties = dict(parameters["properties"])
        for (name, _), schema in schemas.items():
            described = _inline_definitions(schema, definitions)
            for key, value in properties[name].items():
                if key in ("description", "default"):
                    described[key] = value
            properties[name] = described
        completed = {key: value for key, value in parameters.items() if key != "$defs"}
        completed["properties"] = properties
        # A reference is left only where a type holds itself.
        if _REFERENCE in str(properties):
            completed["$defs"] = definitions
        return completed


def _type_hints(function: Callable) -> dict[str, Any]:
    try:
        return typing.get_type_hints(function, include_extras=True)
    except (NameError, TypeError):
        # It has a name that only a type checker sees, or is a callable object.
        parameters = inspect.signature(function).parameters.values()
        return {each.name: each.annotation for each in parameters if each.annotation is not each.empty}


def _needs_conversion(hint: Any) -> bool:
    origin = typing.get_origin(hint)
    if origin is Annotated:
        return _needs_conversion(hint.__origin__)
    if origin is Literal:
        return any(isinstance(value, enum.Enum) for value in typing.get_args(hint))
    if origin is not None:
        return any(map(_needs_conversion, typing.get_args(hint)))
    return inspect.isclass(hint) and hint not in _JSON_TYPES


def _describe_problem(name: str, problem: Mapping[str, Any]) -> str:
    place = ".".join(map(str, [name, *problem["loc"]]))
    return f"{place}: {problem['msg']}"


def _inline_definitions(schema: Any, definitions: Mapping[str, Any], within: tuple[str, ...] = ()) -> Any:
    """A copy without titles, and with definitions in the place of references, which many templates do not follow."""
    if isinstance(schema, list):
        return [_inline_definitions(each, definitions, within) for each in schema]
    if not isinstance(schema, dict):
        return schema
    plain = {}
    for key, value in schema.items():
        if key in ("default", "const", "enum", "examples"):
            plain[key] = value
        elif key == "properties":
            plain[key] = {
                name: _inline_definitions(each, definitions, within) for name, each in value.items()
            }
        elif key not in ("title", "discriminator"):
            plain[key] = _inline_definitions(value, definitions, within)
    name = plain.get("$ref", "").removeprefix(_REFERENCE)
    if name not in definitions or name in within:
        return plain
    del plain["$ref"]
    return _inline_definitions(definitions[name], definitions, (*within, name)) | plain
