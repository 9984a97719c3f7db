"""Writes the job, and prints what the user should know of it."""

import os
import tempfile
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path

from rich.console import Console
from rich.text import Text

from planner.errors import PlanError

from ..errors import JobError
from ..jobfile import load_job
from ..util.redaction import redact
from . import openrlhf, trl, verl
from .draft import JobDraft
from .job_text import format_job
from .project import ImportedProject
from .quote import make_quote
from .quote_text import describe_quote

IMPORTERS: dict[str, Callable[[Sequence[str], Path], ImportedProject]] = {
    "verl": verl.import_project,
    "openrlhf": openrlhf.import_project,
    "trl": trl.import_project,
}


def import_job(peer: str, words: Sequence[str], job_file: Path, device: str | None = None) -> ImportedProject:
    """Writes the job that the peer's arguments mean. Raises JobError, with nothing written, if there is none."""
    if os.path.lexists(job_file):
        raise JobError(f"{job_file} exists, and is left as it is. Give another --out, or remove that file.")
    project = IMPORTERS[peer](words, job_file.absolute().parent)
    draft = project.draft
    if device:
        draft.set("cluster.device", device, remark="--device")
    for variable in draft.secrets:
        draft.note(
            f"A key is not in the job, which reads it from the environment variable {variable}. Set that."
        )
    os.environ.update(draft.secrets)
    text = format_job(draft)
    _check_job(draft, text)
    try:
        job_file.parent.mkdir(parents=True, exist_ok=True)
        with job_file.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise JobError(f"Cannot write {job_file}: {error.strerror}.") from None
    return project


def print_summary(console: Console, draft: JobDraft, job_file: Path) -> None:
    settings = draft.settings
    planned = len(settings.list_planned())
    idle = len(settings.list_idle())
    counts = {
        "carried over": len(settings.given) - planned - idle,
        "left to the planner": planned,
        "without effect on what is trained": idle,
    }
    account = ", ".join(f"{count:,} {fate}" for fate, count in counts.items() if count)
    console.print(
        Text(f"Wrote {job_file}. Its comments name each of your settings: {account or 'there are none'}.")
    )
    for note in draft.notes:
        console.print(Text(textwrap.fill(note, console.width, initial_indent="- ", subsequent_indent="  ")))


def print_quote(
    console: Console, project: ImportedProject, job_file: Path, response_tokens: int | None
) -> None:
    """The job stands, even if it cannot be planned here."""
    try:
        quote = make_quote(job_file, project, response_tokens)
    except (JobError, PlanError) as error:
        console.print(
            Text(f"\nThere is no quote, since the job cannot be planned here: {redact(str(error))}")
        )
        return
    console.print()
    console.print(describe_quote(quote, project, job_file), crop=False)


def _check_job(draft: JobDraft, text: str) -> None:
    """A value that the job refuses is named as the user gave it."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "job.yaml")
        file.write_text(text, encoding="utf-8")
        try:
            job = load_job(file)
            job.experiment()
            if job.cluster.device:
                job.cluster.resolve()
        except (JobError, PlanError) as error:
            sources = []
            for key, entry in draft.entries.items():
                if key in str(error):
                    sources += [name for name in entry.sources if name in draft.settings.given]
            origin = f" That comes from {', '.join(map(draft.settings.spell, sources))}." if sources else ""
            raise JobError(f"No job was written. {error}{origin}") from None
