"""Tells a reward function's convention by the names of its parameters, without running the user's code."""

import ast
import inspect
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any


def convention_of_names(names: Sequence[str]) -> str:
    """`trl`, `verl`, `verl_batch` or `openrlhf`."""
    if "solution_str" in names or "predict_str" in names:
        return "verl"
    if "solution_strs" in names:
        return "verl_batch"
    if "completions" in names or "completion_ids" in names:
        return "trl"
    if list(names[:1]) in (["queries"], ["query"]) or list(names[1:3]) == ["prompts", "labels"]:
        return "openrlhf"
    return "trl"


def convention_of(function: Callable[..., Any]) -> str | None:
    """None if it cannot be given a response, as a class or a factory of rewards cannot."""
    if inspect.isclass(function):
        return None
    names = []
    takes_any_keyword = False
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            takes_any_keyword = True
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            names.append(parameter.name)
    return _convention_if_any(names, takes_any_keyword)


def declared_convention(target: str | Callable[..., Any]) -> str | None:
    """Of a callable, or of `FILE.py:name` or `package.module:name`.

    None if only loading it would tell, as for a decorated function or a factory, or if it cannot be read. Loading
    reports that.
    """
    try:
        if not isinstance(target, str):
            return convention_of(target)
        place, _, name = target.rpartition(":")
        source = ast.parse(_source_file(place).read_bytes())
    except (OSError, SyntaxError, TypeError, ValueError):
        return None
    bindings = [node for node in _module_scope(source) if _binds(node, name)]
    if len(bindings) != 1 or bindings[0] not in source.body:
        return None
    function = bindings[0]
    if not isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef) or function.decorator_list:
        return None
    parameters = [*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs]
    return _convention_if_any([each.arg for each in parameters], function.args.kwarg is not None)


def _convention_if_any(names: Sequence[str], takes_any_keyword: bool) -> str | None:
    convention = convention_of_names(names)
    if convention != "trl" or takes_any_keyword or "completions" in names or "completion_ids" in names:
        return convention
    return None


def _module_scope(node: ast.AST) -> Iterator[ast.AST]:
    """All nodes but those inside functions and classes."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield from _module_scope(child)


def _binds(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return node.name == name
    if isinstance(node, ast.alias):
        return (node.asname or node.name) in (name, "*")
    return isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store)


def _source_file(place: str) -> Path:
    """importlib's own `find_spec` would import the packages around a module."""
    if place.endswith(".py"):
        return Path(place).expanduser()
    folders = None
    for part in place.split("."):
        spec = PathFinder.find_spec(part, folders)
        if spec is None:
            raise FileNotFoundError(place)
        folders = list(spec.submodule_search_locations or [])
    return Path(str(spec and spec.origin))
