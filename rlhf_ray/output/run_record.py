"""run.json: all that decides a run's result, so that it resumes as the same run or not at all."""

import hashlib
import json
import logging
import re
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import yaml

from ..data.rows.domains import rows_by_domain
from ..errors import JobError
from ..experiment.resolved_graph import RunOrigin, hub_name
from ..experiment.row_sets import train_key
from ..experiment.setup import ExperimentSetup
from ..jobfile import Job
from ..models.checkpoint.identity import ModelIdentity, model_fingerprint
from ..settings.domains import as_job_key
from ..settings.secrets import holds_credential, shown_value
from ..util.code_digests import code_digests
from ..util.trees import flatten

log = logging.getLogger(__name__)

VERSION = 1

# What a resumed run may change: none of it alters the steps already taken.
_FREE_KEYS = {
    "steps",
    "epochs",
    "whole_batches",
    "eval_every",
    "checkpoint_every",
    "checkpoint_minutes",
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
    r"generation\.(engine|drafter|timeout|concurrency|max_failure_rate|tools\.\d+\.mcp\.(api_key_env|env(\..+)?))|"
    r"workload\..+|data\.(train|eval)(\..+)?|"  # a fingerprint stands for the training rows
    r"data\.(invalid|columns\.(completion|(image|video|audio)s?))|"  # the rows' fingerprint has what they change
    r"rewards\.\d+\.(timeout|retries|patience|processes|all_nodes|max_failure_rate|api_key_env|judge\.concurrency)"
)
_MODEL_KEYS = re.compile(r"models\.\w+\.(path|revision)|rewards\.\d+\.(model|revision)")
_URL_KEYS = re.compile(
    r"rewards\.\d+\.(judge\.)?url|generation\.(tools\.\d+\.mcp\.url|environment\.class(\..+)?)"
)
_CODE_KEYS = re.compile(
    r"algorithm\.name|rewards\.\d+\.function|data\.chat_template"
    r"|generation\.(tools\.\d+(\.class_name|\.mcp\.command\.\d+)?|environment\.class(\..+)?|agent)"
)
_ROWS = "data.train"
_CREDENTIAL = "a credential"


@dataclass(frozen=True)
class RunRecord:
    """The first release wrote only `id` and `job`. The last three fields came with version 0.2."""

    id: str
    job: dict[str, Any]  # by dotted key, without defaults, so that later releases may add keys
    started: str  # the time that chat templates see
    models: dict[str, str] = field(default_factory=dict)  # by role, the fingerprint of its content
    commits: dict[str, str] = field(default_factory=dict)  # by Hub name and revision
    lenient: bool = False  # begun by the first release, which accepted rows that lose a part
    whole_models: dict[str, str] = field(default_factory=dict)  # by role, as `whole` in ModelIdentity
    code: dict[str, dict[str, str]] | None = None  # as `code_of` gives it
    saved: bool | None = None  # whether it has ever had a checkpoint

    @classmethod
    def of(cls, job: Job, setup: ExperimentSetup) -> Self:
        """A file counts by its name alone, since each Ray job unpacks into another folder, and a server may move."""
        resolved = setup.resolved
        given = _with_trained_domains(job.model_dump(mode="json", exclude_defaults=True, exclude=_FREE_KEYS))
        written = dict(
            flatten(_with_trained_domains(job.as_written(exclude_defaults=True, exclude=_FREE_KEYS)))
        )
        keys = {}
        for key, value in flatten(given):
            if not _FREE_INNER_KEYS.fullmatch(as_job_key(key)):
                keys[key] = _recorded_value(key, value, written[key])
        for domain, rows in rows_by_domain(setup.train).items():
            keys[train_key(domain)] = f"rows with the fingerprint {rows.fingerprint}"
        if job.domains:
            keys["domains"] = f"{', '.join(resolved.domain_shares)}, in this order"
        commits = {
            hub_name(resolved.models[role].config): spec.commit
            for role, spec in resolved.specs.items()
            if spec.commit
        }
        return cls(
            id=uuid.uuid4().hex,
            job=keys,
            started=resolved.origin.started.isoformat(),
            models={role: identity.sampled for role, identity in resolved.fingerprints.items()},
            commits=commits,
            whole_models={role: identity.whole for role, identity in resolved.fingerprints.items()},
            code=code_of(job),
            saved=False,
        )

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / "run.json"
        try:
            stored = json.loads(path.read_bytes())
            version = stored["version"]
            if version == VERSION:
                started = stored.get("started") or datetime.fromtimestamp(path.stat().st_mtime).isoformat()
                datetime.fromisoformat(started)
                models = dict(stored.get("models", {}))
                commits = dict(stored.get("commits", {}))
                return cls(
                    id=stored["id"],
                    job=dict(stored["job"]),
                    started=started,
                    models=models,
                    commits=commits,
                    lenient=stored.get("lenient", not models),
                    whole_models=dict(stored.get("whole_models", {})),
                    code=stored.get("code"),
                    saved=stored.get("saved"),
                )
        except (ValueError, KeyError, TypeError):
            raise JobError(f"output: {path} is damaged. Restore it, or choose another folder.") from None
        raise JobError(f"output: {folder} has version {version}, and this release reads {VERSION}.")

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)}, indent=1)

    @property
    def origin(self) -> RunOrigin:
        """What a run that goes on from this one keeps of it."""
        started = datetime.fromisoformat(self.started)
        return RunOrigin(started=started, commits=self.commits, lenient=self.lenient, has_begun=True)

    def identity_of(self, role: str) -> ModelIdentity:
        return ModelIdentity(self.models[role], self.whole_models.get(role, ""))

    def began_with(self, role: str, model: ModelIdentity) -> bool:
        """True also where the record does not say."""
        return role not in self.models or self.identity_of(role).matches(model)

    def changed_keys(self, other: Self) -> list[str]:
        keys = sorted(self.job.keys() | other.job.keys())
        return [key for key in keys if not _is_same_value(self.job.get(key), other.job.get(key))]

    def edited_files(self, other: Self) -> dict[str, list[str]]:
        """By the job's key. There are none if either record is too old to say."""
        if self.code is None or other.code is None:
            return {}
        found = {}
        for key, digests in self.code.items():
            theirs = other.code.get(key, {})
            changed = [name for name, digest in digests.items() if theirs.get(name, digest) != digest]
            # Files that are only gone, or only new, belong to a package that is now installed another way.
            if digests.keys() - theirs.keys():
                changed += sorted(theirs.keys() - digests.keys())
            if changed:
                found[key] = changed
        return found

    def refuse_edits(self, current: Self, folder: Path) -> None:
        edited = self.edited_files(current)
        if edited:
            files = "; ".join(f"{', '.join(names)} ({key})" for key, names in edited.items())
            raise JobError(
                f"output: {folder} holds a run whose code has changed since: {files}. If the edit was meant for this "
                "run, add --accept-edits. Otherwise undo it, or choose another folder." + _way_on(folder)
            )

    def resumed_as(
        self, current: Self, job: Job, setup: ExperimentSetup, folder: Path, accept_edits: bool = False
    ) -> Self:
        """The record to keep when the job of `current` goes on with this run. Raises JobError if it is another job."""
        is_first_release = not self.models
        # That release's tokens of such rows cannot be made again, so its fingerprint of them says nothing.
        excused = {_ROWS} if is_first_release and not setup.train.as_first_release else set()
        for key in self.changed_keys(current):
            if key not in excused and not _MODEL_KEYS.fullmatch(as_job_key(key)):
                raise _other_job(
                    folder, key, self.job.get(key, "the default"), current.job.get(key, "the default")
                )
        if is_first_release:
            self._refuse_other_paths(current, job, folder)
            self._announce_upgrade(current, setup)
            return replace(current, id=self.id, started=self.started, lenient=True, saved=self.saved)
        for role in current.models:
            if role not in self.models or not self.began_with(role, current.identity_of(role)):
                raise JobError(
                    f"output: {folder} holds a different job: it began with another {role} model than "
                    f"{setup.resolved.specs[role].path}, whose weights or config differ. Choose another folder."
                )
        if not accept_edits:
            self.refuse_edits(current, folder)
        return replace(
            self,
            job=current.job,
            commits=self.commits | current.commits,
            whole_models=current.whole_models | self.whole_models,
            code=current.code,
        )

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
            elif key in self.changed_keys(current) and not key.endswith("revision"):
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


def code_of(job: Job) -> dict[str, dict[str, str]]:
    """By each key that names code, the hashes of its files."""
    found = {}
    for key, value in flatten(job.model_dump(mode="json")):
        if isinstance(value, str) and _CODE_KEYS.fullmatch(as_job_key(key)):
            digests = code_digests(value, is_class_path=key.endswith("class_name"))
            if digests:
                found[key] = digests
    return found


def _with_trained_domains(settings: dict[str, Any]) -> dict[str, Any]:
    """Without those that are only evaluated. An empty value takes the place of the job's own, so it has to show."""
    domains = {}
    for name, domain in settings.get("domains", {}).items():
        if domain.get("weight") == 0:
            continue
        domains[name] = _with_empty_shown(domain)
        for section in domain.keys() & {"generation", "data"}:
            domains[name][section] = _with_empty_shown(domain[section])
    return settings | {"domains": domains}


def _with_empty_shown(section: dict[str, Any]) -> dict[str, Any]:
    return {key: "none" if value in (None, [], {}) else value for key, value in section.items()}


def _recorded_value(key: str, value: Any, written: Any) -> Any:
    """A server may move and a credential may be renewed. What came from a variable is known by its hash alone."""
    if not isinstance(value, str):
        return value
    if _URL_KEYS.fullmatch(as_job_key(key)) and re.match(r"(https?|wss?)://", value):
        return "a URL"
    if holds_credential(key, written):
        return _CREDENTIAL
    return _without_folder(value) if written == value else _hashed(_without_folder(value))


def _hashed(value: Any) -> str:
    return f"a text with the hash {hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]}"


def _is_same_value(first: Any, second: Any) -> bool:
    """Either may have been written out, and the other come from a variable."""
    if _CREDENTIAL in (first, second):
        return True
    return first == second or _hashed(first) == second or first == _hashed(second)


def _without_folder(value: Any) -> Any:
    return Path(value).name if isinstance(value, str) and value.startswith("/") else value


def _other_job(folder: Path, key: str, stored: object, given: object) -> JobError:
    stored = shown_value(key, stored)
    given = shown_value(key, given)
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
