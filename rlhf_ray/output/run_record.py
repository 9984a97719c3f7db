"""run.json: all that decides a run's result, so that it resumes as the same run or not at all."""

import json
import logging
import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import yaml

from ..errors import JobError
from ..experiment.resolved_graph import hub_name
from ..experiment.setup import ExperimentSetup
from ..jobfile import Job
from ..models.identity import model_fingerprint

log = logging.getLogger(__name__)

VERSION = 1

# What a resumed run may change: none of it alters the steps already taken.
_FREE_KEYS = {
    "steps",
    "epochs",
    "eval_every",
    "checkpoint_every",
    "keep_checkpoints",
    "max_restarts",
    "trackers",
    "output",
    "cluster",
    "workload",
    "plan",
    "replan",
    "streaming",
    "evaluation",
    "keep_best",
    "export_every",
}
_FREE_INNER_KEYS = re.compile(
    r"generation\.(engine|timeout|concurrency|max_failure_rate|tools\.\d+\.mcp\.api_key_env)|"
    r"data\.invalid|rewards\.\d+\.(timeout|retries|processes|max_failure_rate|api_key_env|judge\.concurrency)"
)
_MODEL_KEYS = re.compile(r"models\.\w+\.(path|revision)|rewards\.\d+\.(model|revision)")
_ROWS = "data.train"


@dataclass(frozen=True)
class RunRecord:
    """The first release wrote only `id` and `job`."""

    id: str
    job: dict[str, Any]  # by dotted key, without defaults, so that later releases may add keys
    started: str  # the time that chat templates see
    models: dict[str, str] = field(default_factory=dict)  # by role, the fingerprint of its content
    commits: dict[str, str] = field(default_factory=dict)  # by Hub name and revision
    lenient: bool = False  # begun by the first release, which accepted rows that lose a part

    @classmethod
    def of(cls, job: Job, setup: ExperimentSetup) -> Self:
        """A file counts by its name alone, since each Ray job unpacks into another folder, and a server may move."""
        resolved, given = (
            setup.resolved,
            job.model_dump(mode="json", exclude_defaults=True, exclude=_FREE_KEYS),
        )
        rows = {"train": f"rows with the fingerprint {setup.train.fingerprint}", "eval": {}}
        keys = {
            key: "a URL"
            if re.fullmatch(r"rewards\.\d+\.(judge\.)?url|generation\.tools\.\d+\.mcp\.url", key)
            else _without_folder(value)
            for key, value in flatten(given | {"data": given.get("data", {}) | rows})
            if not _FREE_INNER_KEYS.fullmatch(key)
        }
        commits = {
            hub_name(resolved.models[role].config): spec.commit
            for role, spec in resolved.specs.items()
            if spec.commit
        }
        return cls(uuid.uuid4().hex, keys, resolved.started.isoformat(), resolved.fingerprints, commits)

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / "run.json"
        try:
            stored = json.loads(path.read_bytes())
            if (version := stored["version"]) == VERSION:
                started = stored.get("started") or datetime.fromtimestamp(path.stat().st_mtime).isoformat()
                datetime.fromisoformat(started)
                models, commits = dict(stored.get("models", {})), dict(stored.get("commits", {}))
                return cls(
                    stored["id"],
                    dict(stored["job"]),
                    started,
                    models,
                    commits,
                    stored.get("lenient", not models),
                )
        except (ValueError, KeyError, TypeError):
            raise JobError(f"output: {path} is damaged. Restore it, or choose another folder.") from None
        raise JobError(f"output: {folder} has version {version}, and this release reads {VERSION}.")

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)}, indent=1)

    def apply_to(self, setup: ExperimentSetup) -> None:
        setup.resolved.started, setup.resolved.commits = datetime.fromisoformat(self.started), self.commits
        setup.lenient = self.lenient

    def resumed_as(self, current: Self, job: Job, setup: ExperimentSetup, folder: Path) -> Self:
        """The record to keep when the job of `current` goes on with this run. Raises JobError if it is another job."""
        is_first_release = not self.models
        # That release's tokens of such rows cannot be made again, so its fingerprint of them says nothing.
        excused = {_ROWS} if is_first_release and not setup.train.as_first_release else set()
        for key in sorted((self.job.keys() | current.job.keys()) - excused):
            if not _MODEL_KEYS.fullmatch(key) and self.job.get(key) != current.job.get(key):
                raise _other_job(
                    folder, key, self.job.get(key, "the default"), current.job.get(key, "the default")
                )
        if is_first_release:
            self._refuse_other_paths(current, job, folder)
            self._announce_upgrade(current, setup)
            return replace(current, id=self.id, started=self.started, lenient=True)
        for role, fingerprint in current.models.items():
            if self.models.get(role) != fingerprint:
                raise JobError(
                    f"output: {folder} holds a different job: it began with another {role} model than "
                    f"{setup.resolved.specs[role].path}, whose weights or config differ. Choose another folder."
                )
        return replace(self, commits=self.commits | current.commits)

    def _refuse_other_paths(self, current: Self, job: Job, folder: Path) -> None:
        """By content where the folder that the run last read is still there, and otherwise by name."""
        last: dict[str, Any] = {}
        with suppress(OSError, yaml.YAMLError):
            last = dict(flatten(yaml.safe_load((folder / "job.yaml").read_bytes())))
        given = dict(flatten(job.model_dump(mode="json")))
        for key in filter(_MODEL_KEYS.fullmatch, sorted(self.job.keys() | current.job.keys())):
            paths = [str(keys.get(key)) for keys in (last, given)]
            if paths[0] != paths[1] and all(Path(path, "config.json").is_file() for path in paths):
                if model_fingerprint(paths[0]) != model_fingerprint(paths[1]):
                    raise _other_job(folder, key, *paths)
            elif self.job.get(key) != current.job.get(key) and not key.endswith("revision"):
                raise _other_job(
                    folder, key, self.job.get(key, "the default"), current.job.get(key, "the default")
                )

    def _announce_upgrade(self, current: Self, setup: ExperimentSetup) -> None:
        said = [
            "An earlier release began this run, and knew its models by name. From now on their content counts."
        ]
        if self.job.get(_ROWS) != current.job[_ROWS]:
            said.append(
                "Its rows now give other tokens than they did, so they could not be checked against the run's."
            )
        if setup.train.tolerated:
            said.append(f"It keeps {setup.train.tolerated}")
        log.warning("%s", " ".join(said))


def flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each plain value under its dotted key."""
    if isinstance(value, dict | list):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flatten(inner, f"{key}.{name}".lstrip("."))
    else:
        yield key, value


def _without_folder(value: Any) -> Any:
    return Path(value).name if isinstance(value, str) and value.startswith("/") else value


def _other_job(folder: Path, key: str, stored: object, given: object) -> JobError:
    return JobError(
        f"output: {folder} holds a different job: its {key} is {stored}, and here it is {given}. Choose another folder."
        + _way_on(folder)
    )


def _way_on(folder: Path) -> str:
    newest = max(
        folder.glob("checkpoints/step-*"), key=lambda path: (len(path.name), path.name), default=None
    )
    return (
        f" To go on from its checkpoint with this change, also give resume_from={newest}." if newest else ""
    )
