"""The job that an import is making: its keys, and where each came from."""

import inspect
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from .. import algorithms
from ..data import resolve_source
from ..jobfile import Job
from ..settings import DataSettings, Generation, Model, StrictSettings
from ..settings.secrets import is_surely_secret
from ..util.trees import map_values
from .peer_settings import PeerSettings

_SECTION_CLASSES: dict[str, type[StrictSettings]] = {"data": DataSettings, "generation": Generation, "": Job}
_NO_DEFAULT = object()
PEER_VARIABLE = re.compile(r"\$\{oc\.env:(\w+)\}")


class DraftEntry(NamedTuple):
    value: Any
    sources: tuple[str, ...]  # the peer's settings
    remark: str  # in their place, for what the peer always does


@dataclass
class JobDraft:
    """`folder` is where the job file will be."""

    settings: PeerSettings
    folder: Path
    entries: dict[str, DraftEntry] = field(default_factory=dict)  # by dotted key
    notes: list[str] = field(default_factory=list)  # how the run will still differ, and what it needs
    secrets: dict[str, str] = field(default_factory=dict)  # by the variable that stands in the job for each

    def set(self, key: str, value: Any, *sources: str, remark: str = "") -> None:
        """Adds a key, unless it would only repeat a default that we and the peer share."""
        self.settings.carried.update(sources)
        is_changed = any(map(self.settings.is_changed, sources))
        default = self._find_default(key)
        if value == default and (value is None or not is_changed):
            return
        self.entries[key] = DraftEntry(map_values(self._protect_value, value, key), sources, remark)

    def carry(self, key: str, source: str, kind: Any) -> None:
        """Sets a key to the value of the peer's setting, which must be of that type."""
        self.set(key, self.settings.read(source, kind), source)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def locate_file(self, path: str) -> str:
        """A path from the working directory, as the job must write it."""
        if self.folder == Path.cwd() or path.startswith("~"):
            return path
        return os.path.normpath(Path(path).absolute())

    def locate_model(self, path: str) -> str:
        is_hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", path) and not Path(path).exists()
        return path if is_hub_name else self.locate_file(path)

    def locate_rows(self, source: str) -> str:
        is_hub_name = not Path(source).is_absolute() and resolve_source(source, Path.cwd()) == source
        return source if is_hub_name else self.locate_file(source)

    def _protect_value(self, key: str, value: Any) -> Any:
        """A secret becomes a variable, and what only looks like a variable stays text."""
        if type(value) not in (str, int):
            return value
        text = str(value)
        if self.settings.table.has_references and PEER_VARIABLE.search(text):
            for name in PEER_VARIABLE.findall(text):
                self.secrets[name] = os.environ.get(name, "")
            return PEER_VARIABLE.sub(r"${env:\1}", text)
        if not is_surely_secret(key, text):
            return text.replace("${env:", "$${env:") if isinstance(value, str) else value
        name = "REWARD_" + re.sub(r"\W", "_", key.rpartition(".")[2], flags=re.ASCII).upper()
        while self.secrets.setdefault(name, text) != text:
            name += "_2"
        return f"${{env:{name}}}"

    def _find_default(self, key: str) -> Any:
        section, _, name = key.rpartition(".")
        if section == "algorithm" and name != "name":
            build = getattr(algorithms, self.entries["algorithm.name"].value)
            default = inspect.signature(build).parameters[name].default
        elif key == "generation.samples_per_prompt":
            return _NO_DEFAULT
        elif re.fullmatch(r"models\.\w+", section):
            default = Model.model_fields[name].default
        elif section in _SECTION_CLASSES:
            default = _SECTION_CLASSES[section].model_fields[name].get_default(call_default_factory=True)
        else:
            return _NO_DEFAULT
        return list(default) if isinstance(default, tuple) else default
