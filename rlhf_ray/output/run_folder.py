"""A run's folder: the job, the plan, metrics, samples and checkpoints."""

import fcntl
import json
import logging
import math
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from planner.plan import Plan

from ..errors import JobError
from ..experiment.setup import ExperimentSetup
from ..jobfile import Job
from ..util.files import atomic_file, flush_to_disk
from .run_record import RunRecord

log = logging.getLogger(__name__)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def id(self) -> str:
        """Stays the same when the run resumes."""
        return RunRecord.read(self.path).id

    def refuse_temporary(self) -> None:
        if "/runtime_resources/working_dir_files/" in f"{self.path.resolve()}/":
            raise JobError(
                f"output: {self.path} is in Ray's temporary copy of the working directory, which Ray deletes and "
                "other nodes do not see. Give output=/a/folder that all nodes share."
            )

    def recall(self, setup: ExperimentSetup) -> None:
        """Before an experiment reads its files: gives it the date and the Hub commits that this run began with."""
        if self._has_begun():
            RunRecord.read(self.path).apply_to(setup)

    @contextmanager
    def claimed(self, job: Job, setup: ExperimentSetup) -> Iterator[None]:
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
            stored = RunRecord.read(self.path) if self._has_begun() else None
            current = RunRecord.of(job, setup)
            if (kept := stored.resumed_as(current, job, setup, self.path) if stored else current) != stored:
                self._write("run.json", kept.to_json())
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

    def note_event(self, step: int, kind: Literal["restart", "plan"]) -> None:
        """What happened after a step, for the report to mark."""
        with (self.path / "events.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, "event": kind}) + "\n")

    def write_samples(
        self, step: int, samples: pa.Table, kind: Literal["samples", "eval"] = "samples"
    ) -> None:
        (self.path / kind).mkdir(exist_ok=True)
        with atomic_file(self.path / kind / f"{_name(step)}.parquet") as partial:
            pq.write_table(samples, partial)

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / _name(step)

    def exports(self, step: int) -> Path:
        return self.path / "exports" / _name(step)

    def best_step(self, metric: str, among: Collection[int] | None = None) -> int | None:
        """Where it is highest, or lowest if it is a loss or a divergence. Of equal ones, the first."""
        sign = -1 if metric.partition("/")[0].endswith(("loss", "kl", "truncation_rate")) else 1
        steps = {step_of(path) for path in self.checkpoints()} if among is None else among
        lines = [line for line in self.metrics() if line["step"] in steps and line.get(metric) is not None]
        return max(lines, key=lambda line: sign * line[metric])["step"] if lines else None

    def checkpoints(self) -> list[Path]:
        """Newest first."""
        found = (path for path in self.path.glob("checkpoints/*") if re.fullmatch(r"step-\d+", path.name))
        return sorted(found, key=step_of, reverse=True)

    def save(self, step: int, write: Callable[[Path], None], keep: int, best_by: str | None = None) -> None:
        """Has `write` make a checkpoint, and only then deletes those beyond the newest `keep`, but for the best."""
        flush_to_disk(self.path / "metrics.jsonl")  # no step of a checkpoint may lose its line
        write(self.checkpoint(step))
        best = best_by and self.best_step(best_by)
        for path in self.checkpoints()[keep:]:
            if step_of(path) != best:
                _delete(path)

    def rewind(self, step: int) -> None:
        """Forgets the steps after `step`, which will be taken again."""
        kept = [line for line in self.metrics() if line["step"] <= step] if step else []
        self._write("metrics.jsonl", "".join(json.dumps(line) + "\n" for line in kept))
        for path in [*self.path.glob("samples/step-*.parquet"), *self.path.glob("eval/step-*.parquet")]:
            if re.fullmatch(r"step-\d+", path.stem) and step_of(path) > step:
                path.unlink()
        for path in self.path.glob("checkpoints/.step-*"):
            shutil.rmtree(path)
        for path in [*self.checkpoints(), *self.path.glob("exports/step-[0-9]*[0-9]")]:
            if step_of(path) > step:
                _delete(path)

    def _write(self, name: str, text: str) -> None:
        with atomic_file(self.path / name) as partial:
            partial.write_text(text, encoding="utf-8")
            flush_to_disk(partial)

    def _has_begun(self) -> bool:
        is_run = (self.path / "run.json").exists()
        return is_run and bool(self.checkpoints() or any(line["step"] for line in self.metrics()))


def _delete(checkpoint: Path) -> None:
    """Hidden first, so that a half-deleted checkpoint is never seen."""
    shutil.rmtree(checkpoint.rename(checkpoint.with_name(f".{checkpoint.name}.old")))


def _name(step: int) -> str:
    return f"step-{step:06d}"


def step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))
