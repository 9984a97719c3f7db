"""A run's folder: the job, the plan, metrics, samples and checkpoints."""

import json
import logging
import math
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from planner.errors import PlanError
from planner.plan import Plan

from ..driver import manifest
from ..errors import JobError
from ..experiment.resolved_graph import RunOrigin
from ..experiment.setup import ExperimentSetup
from ..jobfile import Job
from ..models.exporting import export_listing
from ..util.files import atomic_file, flush_to_disk
from .folder_lock import locked_folder
from .run_record import RunRecord, code_of

log = logging.getLogger(__name__)

_OWN_NAMES = (
    "metrics.jsonl",
    "checkpoints",
    "export",
    "exports",
    "samples",
    "eval",
    "job.yaml",
    "plan.json",
    "events.jsonl",
    "trace.json",
    "report.html",
)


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

    def read_origin(self) -> RunOrigin | None:
        """The date and the Hub commits that this run began with, if it has begun."""
        if not self._has_begun():
            return None
        return RunRecord.read(self.path).origin

    @contextmanager
    def claimed(self, job: Job, setup: ExperimentSetup, accept_edits: bool = False) -> Iterator[None]:
        """Holds the folder for one run. One that has another job, or a live run, is refused and left untouched."""
        self._refuse_foreign_files()
        with locked_folder(self.path):
            self._refuse_without_checkpoints(job)
            stored = RunRecord.read(self.path) if self._has_begun() else None
            record = RunRecord.of(job, setup)
            if stored:
                record = stored.resumed_as(record, job, setup, self.path, accept_edits)
                record = replace(record, saved=bool(self.checkpoints()))
            if record != stored:
                self._write("run.json", record.to_json())
            if stored and stored.edited_files(record):
                self.note_event(max(map(step_of, self.checkpoints()), default=0), "edit")
            yield

    def refuse_edited_code(self, job: Job) -> None:
        """Before a run that is under way loads its code again."""
        stored = RunRecord.read(self.path)
        stored.refuse_edits(replace(stored, code=code_of(job)), self.path)

    def write_job(self, job: Job) -> None:
        self._write("job.yaml", yaml.safe_dump(job.as_written(exclude_none=True), sort_keys=False))

    def write_plan(self, plan: Plan) -> None:
        with atomic_file(self.path / "plan.json") as partial:
            plan.save(partial)

    def append_metrics(self, metrics: Mapping[str, float]) -> None:
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(_metrics_line(metrics))

    def lacks_evaluation(self, step: int) -> bool:
        """Whether that step has a line of metrics, and no evaluation in it."""
        lines = [line for line in self.metrics() if line["step"] == step]
        return bool(lines) and not any(name.startswith("eval_") for name in lines[-1])

    def add_to_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        lines = [{**line, **metrics} if line["step"] == step else line for line in self.metrics()]
        self._write("metrics.jsonl", "".join(map(_metrics_line, lines)))

    def metrics(self) -> list[dict[str, Any]]:
        """Without any line that a crash or a full disk cut short."""
        path = self.path / "metrics.jsonl"
        lines = []
        stored = path.read_bytes() if path.exists() else b""
        for line in stored.splitlines():
            with suppress(ValueError):
                lines.append(json.loads(line))
        return lines

    def note_event(self, step: int, kind: Literal["restart", "plan", "edit"]) -> None:
        """What happened after a step, for the report to mark."""
        with (self.path / "events.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, "event": kind}) + "\n")

    def write_samples(
        self, step: int, samples: pa.Table, kind: Literal["samples", "eval"] = "samples"
    ) -> None:
        with atomic_file(self.samples_file(step, kind)) as partial:
            pq.write_table(samples, partial)

    def samples_file(self, step: int, kind: Literal["samples", "eval"] = "samples") -> Path:
        """Where a step's samples go. It makes their folder."""
        (self.path / kind).mkdir(exist_ok=True)
        return self.path.absolute() / kind / f"{_name(step)}.parquet"

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / _name(step)

    def make_way_for_export(self, role: str, step: int | None) -> Path:
        """Where a step's export goes, or the run's last. What is there moves aside, unless it is ours and unchanged."""
        path = self.path / "export" / role if step is None else self.path / "exports" / _name(step) / role
        if export_listing.foreign_content(path):
            self._set_aside([path])
        return path

    def best_step(self, metric: str, among: Collection[int] | None = None) -> int | None:
        """Where it is highest, or lowest if it is a loss or a divergence. Of equal ones, the first."""
        sign = (
            -1 if metric.partition("/")[0].endswith(("loss", "kl", "truncation_rate", "tool_errors")) else 1
        )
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
        record = RunRecord.read(self.path)
        if not record.saved:
            self._write("run.json", replace(record, saved=True).to_json())
        best = best_by and self.best_step(best_by)
        for path in self.checkpoints()[keep:]:
            if step_of(path) == best:
                continue
            if manifest.foreign_content(path):
                self._set_aside([path])
            else:
                _delete(path)

    def rewind(self, step: int) -> None:
        """Moves aside all that belongs to the steps after `step`, which will be taken again."""
        for path in self.path.glob("checkpoints/.step-*"):
            if re.fullmatch(r"\.step-\d+\.(partial|replaced|old)", path.name):
                shutil.rmtree(path)
        later = []
        for folder in ("samples", "eval", "checkpoints", "exports"):
            for path in self.path.glob(f"{folder}/step-*"):
                if re.fullmatch(r"step-\d+(\.parquet)?", path.name) and step_of(path) > step:
                    later.append(path)
        lines = self.metrics()
        kept = [line for line in lines if line["step"] <= step] if step else []
        dropped = [line for line in lines if line["step"] > step]
        if later or dropped:
            aside = self._set_aside(later)
            (aside / "metrics.jsonl").write_text("".join(map(_metrics_line, dropped)), encoding="utf-8")
        self._write("metrics.jsonl", "".join(map(_metrics_line, kept)))

    def _set_aside(self, paths: Sequence[Path]) -> Path:
        """Returns the new folder that they are in. Nothing there is ever read or deleted."""
        folders = (self.path / "set-aside" / str(number) for number in count(1))
        aside = next(folder for folder in folders if not folder.exists())
        aside.mkdir(parents=True)
        for path in paths:
            target = aside / path.relative_to(self.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, target)
            if target.is_dir():
                log.info("%s has been moved to %s. Delete it if you do not need it.", path, target)
        return aside

    def _refuse_foreign_files(self) -> None:
        """A folder that is not yet a run may hold anything but what a run would write over."""
        if (self.path / "run.json").exists():
            return
        found = [name for name in _OWN_NAMES if (self.path / name).exists()]
        with suppress(PlanError):
            # As `rlhf-ray plan --out` writes it.
            if "plan.json" in found and Plan.load(self.path / "plan.json"):
                found.remove("plan.json")
        if found:
            raise JobError(
                f"output: {self.path} holds results or other files, but no run.json. A run would write over its "
                f"{found[0]}. Choose another folder."
            )

    def _refuse_without_checkpoints(self, job: Job) -> None:
        """A run that never got as far as a checkpoint starts again. One whose checkpoints were deleted must not."""
        if self.checkpoints() or not (self.path / "run.json").exists():
            return
        saved = RunRecord.read(self.path).saved
        if saved is None:
            last = max((line["step"] for line in self.metrics()), default=0)
            exported = any(self.path.glob("export/*")) or any(self.path.glob("exports/*"))
            saved = exported or last > (job.checkpoint_every or last)
        if saved:
            raise JobError(
                f"output: {self.path} holds a run whose checkpoints are gone, so it cannot go on, and it is left as it "
                "is. Choose another folder. To go on from its weights, give its export as the model's path."
            )

    def _write(self, name: str, text: str) -> None:
        with atomic_file(self.path / name) as partial:
            partial.write_text(text, encoding="utf-8")
            flush_to_disk(partial)

    def _has_begun(self) -> bool:
        is_run = (self.path / "run.json").exists()
        return is_run and bool(self.checkpoints() or any(line["step"] for line in self.metrics()))


def _metrics_line(metrics: Mapping[str, float | None]) -> str:
    line = {
        name: value if value is not None and math.isfinite(value) else None for name, value in metrics.items()
    }
    return json.dumps(line) + "\n"


def _delete(checkpoint: Path) -> None:
    """Hidden first, so that a half-deleted checkpoint is never seen."""
    shutil.rmtree(checkpoint.rename(checkpoint.with_name(f".{checkpoint.name}.old")))


def _name(step: int) -> str:
    return f"step-{step:06d}"


def step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))
