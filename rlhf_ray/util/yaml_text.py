"""Reads YAML as job files need it, and refuses what would take long to expand."""

import re
from typing import Any

import yaml

from ..errors import JobError

MAX_BYTES = 2**20
MAX_VALUES = 200_000  # with every alias written out
MAX_DEPTH = 64


def read_yaml(text: str | bytes, what: str) -> Any:
    if len(text) > MAX_BYTES:
        raise JobError(f"{what} is over the limit of {MAX_BYTES // 2**20} MiB. Put its rows in a data file.")
    try:
        loader = _Loader(text)
        if (root := loader.get_single_node()) is None:
            return None
        _refuse_large(root, what)
        return loader.construct_document(root)
    except JobError:
        raise
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = ' Inside braces or brackets, write "${env:NAME}" in quotes.' if "${env:" in str(text) else ""
        raise JobError(f"{what}{line}: not valid YAML: {error.problem}.{advice}") from None
    except RecursionError:
        raise _too_deep(what) from None
    except (yaml.YAMLError, ValueError) as error:
        raise JobError(f"{what}: not valid YAML in UTF-8: {str(error).splitlines()[0]}") from None


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, and reads 1e-5 as a number, which YAML 1.1 takes for text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"the key {key.value!r} is repeated", problem_mark=key.start_mark
                )
            seen.add(key.value if isinstance(key, yaml.ScalarNode) else None)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def _refuse_large(root: yaml.Node, what: str) -> None:
    pending, values, characters = [(root, 0)], 1, 0
    while pending:
        node, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise _too_deep(what)
        if isinstance(node, yaml.ScalarNode):
            characters += len(node.value)
        else:
            inner = (
                [part for pair in node.value for part in pair]
                if isinstance(node, yaml.MappingNode)
                else node.value
            )
            pending += [(part, depth + 1) for part in inner]
            values += len(inner)
        if values > MAX_VALUES or characters > 16 * MAX_BYTES:
            raise JobError(
                f"{what} is over the limit of {MAX_VALUES:,} values and {16 * MAX_BYTES // 2**20} MiB of text, once "
                "its aliases are written out."
            )


def _too_deep(what: str) -> JobError:
    return JobError(
        f"{what} is nested beyond the limit of {MAX_DEPTH} levels, or an alias in it contains itself."
    )
