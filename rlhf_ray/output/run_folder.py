"""A run's folder: the job, the plan, metrics, samples and checkpoints."""

import fcntl
import json
import logging
import math
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from planner.plan import Plan

from ..errors import JobError, RunError
from ..jobfile import Job
from ..util.files import atomic_file, flush_to_disk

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
}
_FREE_INNER_KEYS = re.compile(
    r"generation\.engine|rewards\.\d+\.(timeout|retries|processes|max_failure_rate|api_key_env)"
)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def id(self) -> str:
        """Stays the same when the run resumes."""
        return self._record()["id"]

    def refuse_temporary(self) -> None:
        if "/runtime_resources/working_dir_files/" in f"{self.path.resolve()}/":
            raise JobError(
                f"output: {self.path} is in Ray's temporary copy of the working directory, which Ray deletes and "
                "other nodes do not see. Give output=/a/folder that all nodes share."
            )

    @contextmanager
    def claimed(self, identity: Mapping[str, Any]) -> Iterator[None]:
        """Holds the folder for one run. One that has another job, or a live run, is refused and left untouched."""
        record = self.path / "run.json"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if not record.exists() and any(
                (self.path / name).exists() for name in ("metrics.jsonl", "checkpoints", "export", "samples")
            ):
                raise JobError(f"output: {self.path} holds results, but no run.json. Choose another folder.")
            lock = (self.path / ".lock").open("a")
        except OSError as error:
            raise JobError(f"output: cannot write to {self.path}: {error.strerror}.") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise JobError(
                    f"output: a live run is using {self.path}. Stop it, or choose another folder."
                ) from None
            except OSError as error:
                log.warning("%s cannot be locked (%s): start no second run in it.", self.path, error.strerror)
            if record.exists() and (self.checkpoints() or any(line["step"] for line in self.metrics())):
                self._refuse_other_job(identity)
            else:
                fresh = {"version": VERSION, "id": uuid.uuid4().hex, "job": identity}
                self._write("run.json", json.dumps(fresh, indent=1))
            yield

    def write_job(self, job: Job) -> None:
        self._write(
            "job.yaml", yaml.safe_dump(job.model_dump(mode="json", exclude_none=True), sort_keys=False)
        )

    def write_plan(self, plan: Plan) -> None:
        with atomic_file(self.path / "plan.json") as partial:
            plan.save(partial)

    def append_metrics(self, metrics: Mapping[str, float]) -> None:
        line = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def metrics(self) -> list[dict[str, Any]]:
        """Without any line that a crash or a full disk cut short."""
        path, lines = self.path / "metrics.jsonl", []
        stored = path.read_bytes() if path.exists() else b""
        for line in stored.splitlines():
            with suppress(ValueError):
                lines.append(json.loads(line))
        return lines

    def write_samples(self, step: int, samples: pa.Table) -> None:
        (self.path / "samples").mkdir(exist_ok=True)
        with atomic_file(self.path / "samples" / f"{_name(step)}.parquet") as partial:
            pq.write_table(samples, partial)

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / _name(step)

    def checkpoints(self) -> list[Path]:
        """Newest first."""
        found = (path for path in self.path.glob("checkpoints/*") if re.fullmatch(r"step-\d+", path.name))
        return sorted(found, key=_step, reverse=True)

    def save(self, step: int, write: Callable[[Path], None], keep: int) -> None:
        """Has `write` make a checkpoint, and only then deletes those beyond the newest `keep`."""
        flush_to_disk(self.path / "metrics.jsonl")  # no step of a checkpoint may lose its line
        try:
            write(self.checkpoint(step))
        except (RunError, OSError) as error:
            full = re.search("No space left on device|Disk quota exceeded|File too large", str(error))
            if not full:
                raise
            raise RunError(
                f"The checkpoint of step {step} does not fit in {self.path}: {full[0]}. Those before it are "
                "intact. Make room, and the same command resumes."
            ) from None
        for path in self.checkpoints()[keep:]:
            _delete(path)

    def rewind(self, step: int) -> None:
        """Forgets the steps after `step`, which will be taken again."""
        kept = [line for line in self.metrics() if line["step"] <= step] if step else []
        self._write("metrics.jsonl", "".join(json.dumps(line) + "\n" for line in kept))
        for path in self.path.glob("samples/step-*.parquet"):
            if re.fullmatch(r"step-\d+", path.stem) and _step(path) > step:
                path.unlink()
        for path in self.path.glob("checkpoints/.step-*"):
            shutil.rmtree(path)
        for path in self.checkpoints():
            if _step(path) > step:
                _delete(path)

    def _write(self, name: str, text: str) -> None:
        with atomic_file(self.path / name) as partial:
            partial.write_text(text, encoding="utf-8")
            flush_to_disk(partial)

    def _record(self) -> dict[str, Any]:
        path = self.path / "run.json"
        try:
            stored = json.loads(path.read_bytes())
            if (version := stored["version"]) == VERSION:
                return {"id": stored["id"], "job": dict(stored["job"])}
        except (ValueError, KeyError, TypeError):
            raise JobError(f"output: {path} is damaged. Restore it, or choose another folder.") from None
        raise JobError(f"output: {self.path} has version {version}, and this release reads {VERSION}.")

    def _refuse_other_job(self, identity: Mapping[str, Any]) -> None:
        stored = self._record()
        for key in sorted(stored["job"].keys() | identity.keys()):
            if stored["job"].get(key) != identity.get(key):
                raise JobError(
                    f"output: {self.path} holds a different job: its {key} is {stored['job'].get(key, 'the default')}, "
                    f"and here it is {identity.get(key, 'the default')}. Choose another folder."
                )


def job_identity(job: Job, data_fingerprint: str) -> dict[str, Any]:
    """What makes two jobs the same, by dotted key. Defaults are left out, so that later releases may add keys.

    A file counts by its name alone, since each Ray job submission unpacks into another folder, and a
    reward server may move.
    """
    given = job.model_dump(mode="json", exclude_defaults=True, exclude=_FREE_KEYS)
    given["data"] = given.get("data", {}) | {
        "train": f"rows with the fingerprint {data_fingerprint}",
        "eval": {},
    }
    return {
        key: "a URL" if re.fullmatch(r"rewards\.\d+\.url", key) else value
        for key, value in _flatten(given, "")
        if not _FREE_INNER_KEYS.fullmatch(key)
    }


def _flatten(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for name, inner in items:
            yield from _flatten(inner, f"{key}.{name}".lstrip("."))
    else:
        yield key, Path(value).name if isinstance(value, str) and value.startswith("/") else value


def _delete(checkpoint: Path) -> None:
    """Hidden first, so that a half-deleted checkpoint is never seen."""
    shutil.rmtree(checkpoint.rename(checkpoint.with_name(f".{checkpoint.name}.old")))


def _name(step: int) -> str:
    return f"step-{step:06d}"


def _step(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))
