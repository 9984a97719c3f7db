"""A run's folder: the job, the plan, metrics, samples and checkpoints."""

import fcntl
import json
import math
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from planner.plan import Plan

from .errors import JobError
from .files import atomic_file
from .job import Job

VERSION = 1

# What a resumed run may change: none of it alters the steps already taken.
_FREE_KEYS = {
    "steps",
    "epochs",
    "eval_every",
    "checkpoint_every",
    "keep_checkpoints",
    "output",
    "cluster",
    "workload",
    "plan",
}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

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
            if record.exists() and (self.checkpoints() or any(line["step"] for line in self.metrics())):
                self._refuse_other_job(json.loads(record.read_bytes()), identity)
            self._write("run.json", json.dumps({"version": VERSION, "job": identity}, indent=1))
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
        """Without a last line that a crash cut short."""
        path = self.path / "metrics.jsonl"
        lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    def write_samples(self, step: int, samples: pa.Table) -> None:
        (self.path / "samples").mkdir(exist_ok=True)
        with atomic_file(self.path / "samples" / f"{_name(step)}.parquet") as partial:
            pq.write_table(samples, partial)

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / _name(step)

    def checkpoints(self) -> list[Path]:
        """Newest first."""
        return sorted(self.path.glob("checkpoints/step-*"), key=_step, reverse=True)

    def prune(self, keep: int) -> None:
        for path in self.checkpoints()[keep:]:
            shutil.rmtree(path.rename(path.with_name(f".{path.name}.old")))

    def rewind(self, step: int) -> None:
        """Forgets the steps after `step`, which will be taken again."""
        kept = [line for line in self.metrics() if line["step"] <= step] if step else []
        self._write("metrics.jsonl", "".join(json.dumps(line) + "\n" for line in kept))
        for path in self.path.glob("samples/step-*.parquet"):
            if _step(path) > step:
                path.unlink()
        for path in self.path.glob("checkpoints/.step-*"):
            shutil.rmtree(path)
        for path in self.checkpoints():
            if _step(path) > step:
                shutil.rmtree(path)

    def _write(self, name: str, text: str) -> None:
        with atomic_file(self.path / name) as partial:
            partial.write_text(text, encoding="utf-8")

    def _refuse_other_job(self, stored: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
        if stored["version"] != VERSION:
            raise JobError(
                f"output: {self.path} has version {stored['version']}, and this release reads {VERSION}."
            )
        for key in sorted(stored["job"].keys() | identity.keys()):
            if stored["job"].get(key) != identity.get(key):
                raise JobError(
                    f"output: {self.path} holds a different job: its {key} is {stored['job'].get(key, 'the default')}, "
                    f"and here it is {identity.get(key, 'the default')}. Choose another folder."
                )


def identity(job: Job, data_fingerprint: str) -> dict[str, Any]:
    """What makes two jobs the same, by dotted key. Defaults are left out, so that later releases may add keys.

    A file counts by its name alone, since each Ray job submission unpacks into another folder.
    """
    given = job.model_dump(mode="json", exclude_defaults=True, exclude=_FREE_KEYS)
    given["data"] = given.get("data", {}) | {
        "train": f"rows with the fingerprint {data_fingerprint}",
        "eval": {},
    }
    return dict(_flatten(given, ""))


def _flatten(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten(inner, f"{key}.{name}".lstrip("."))
    else:
        yield key, Path(value).name if isinstance(value, str) and value.startswith("/") else value


def _name(step: int) -> str:
    return f"step-{step:06d}"


def _step(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))
