"""Resolves the texts of a job file: it fills in environment variables, and makes paths absolute."""

import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from .data import resolve_source
from .settings.domains import as_job_key
from .settings.episode_keys import anchored_word, names_file
from .settings.generation import DRAFTER_WORDS
from .util.trees import flatten, map_texts
from .util.variables import variable_names, with_variables

_USER_CODE_KEYS = r"generation\.(tools(\.\d+)?(\.class_name)?|environment(\.class(\..+)?)?|agent)"
_COMMAND_KEY = r"generation\.tools(\.\d+)?\.mcp\.command"


class WrittenText(NamedTuple):
    """One in which a variable was filled in."""

    key: str
    resolved: str
    written: str


def text_as_written(texts: Sequence[WrittenText], key: str, resolved: str) -> str:
    """A short form gains parts as it is read, as `data` becomes `data.train`, so the keys need not be equal."""
    for text in reversed(texts):
        parts = iter(key.split("."))
        if text.resolved == resolved and all(part in parts for part in text.key.split(".")):
            return text.written
    return resolved


class JobTexts:
    """Those of one job and its overrides."""

    def __init__(self) -> None:
        self.written: list[WrittenText] = []
        # Texts with a variable that is not set, which an override may yet replace.
        self._unset: set[str] = set()
        # By the key of a judge, its model as a path.
        self._judge_paths: dict[str, str] = {}

    def resolve(self, value: Any, folder: Path, key: str) -> Any:
        """The value of a dotted key, whose paths are relative to `folder`."""
        return map_texts(partial(self._resolve_text, folder), value, key)

    def absolute(self, key: str, text: str) -> str:
        """A resolved text as a path from the working directory."""
        if text in self._unset:
            return text
        path = str(Path(text).expanduser().absolute())
        if (written := text_as_written(self.written, key, text)) != text:
            self.written.append(WrittenText(key, path, _written_path(written, text, Path.cwd())))
        return path

    def with_judges_anchored(self, settings: dict[str, Any]) -> dict[str, Any]:
        """A judge's model is a path only where the judge has no URL, which the overrides decide."""
        given = dict(flatten(settings))

        def anchored(key: str, text: str) -> str:
            judge = key.removesuffix(".model")
            if judge not in self._judge_paths or given.get(f"{judge}.url"):
                return text
            return self._judge_paths[judge]

        return map_texts(anchored, settings)

    def refuse_unset(self, settings: dict[str, Any]) -> None:
        for key, value in flatten(settings):
            if isinstance(value, str) and value in self._unset:
                with_variables(value, key)

    def _resolve_text(self, folder: Path, key: str, text: str) -> Any:
        if re.fullmatch(_COMMAND_KEY, as_job_key(key)):
            with suppress(ValueError):  # the settings will say what is wrong with it
                return self.resolve(shlex.split(text), folder, key)
        if any(name not in os.environ for name in variable_names(text)):
            self._unset.add(text)
            return text
        filled = with_variables(text, key)
        if re.fullmatch(r"rewards\.\d+\.judge(\.model)?", as_job_key(key)):
            path = _model_path(filled, folder)
            self._judge_paths[key.removesuffix(".model")] = path
            self._note_written(key, text, filled, path, folder)
        anchored = _anchored(filled, folder, as_job_key(key))
        self._note_written(key, text, filled, anchored, folder)
        return anchored

    def _note_written(self, key: str, text: str, filled: str, anchored: str, folder: Path) -> None:
        if filled != text:
            written = text if anchored == filled else _written_path(text, filled, folder)
            self.written.append(WrittenText(key, anchored, written))


def _model_path(value: str, folder: Path) -> str:
    here = folder / Path(value).expanduser()
    is_hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", value) and not here.exists()
    return value if is_hub_name else os.path.normpath(here)


def _written_path(written: str, filled: str, folder: Path) -> str:
    return written if Path(filled).expanduser().is_absolute() else str(folder / written)


def _anchored(value: str, folder: Path, key: str) -> str:
    """Absolute, if the key takes a path."""
    if re.match(r"\w+://", value):
        return value
    if re.fullmatch(rf"{_COMMAND_KEY}\.\d+", key):
        return anchored_word(value, folder)
    if key == "generation.drafter":
        return value if value.lower() in DRAFTER_WORDS else _model_path(value, folder)
    if key.startswith("generation.") and not re.fullmatch(_USER_CODE_KEYS, key):
        return value
    here = folder / Path(value).expanduser()
    if key.startswith("generation."):
        return str(here) if names_file(value) else value
    if re.fullmatch(r"data(\.(train|eval))?(\.\d+)?|evaluation\.sets\..+", key):
        return resolve_source(value, folder)
    if re.fullmatch(r"models\.\w+(\.path)?|rewards\.\d+\.model", key):
        return _model_path(value, folder)
    if re.fullmatch(r"algorithm(\.name)?|rewards\.\d+\.function", key):
        return str(here) if ".py:" in value else value
    if key == "data.chat_template" and value.endswith(".jinja"):
        return str(here)
    if key == "resume_from":  # a run's folder is relative to the working directory, as `output` is
        return os.path.normpath(here if here.exists() else Path(value).expanduser().absolute())
    if key == "workload.new_tokens" and not value.strip().isdigit():
        return os.path.normpath(here)
    return str(here) if key == "plan" and value not in ("search", "symmetric", "colocated") else value
