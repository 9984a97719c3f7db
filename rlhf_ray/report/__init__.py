"""A run as one self-contained page. Importing this loads nothing heavy."""

from pathlib import Path

from ..errors import JobError
from ..util.files import atomic_file

__all__ = ["write_report"]


def write_report(run: Path) -> Path:
    """Writes `run`/report.html from whatever the run has written so far, and gives its path."""
    if not any((run / name).is_file() for name in ("run.json", "metrics.jsonl")):
        raise JobError(
            f"{run} is not a run: it has no run.json. Give the `output` folder of `rlhf-ray train`."
        )
    from .page import report_page

    text = report_page(run)
    with atomic_file(run / "report.html") as partial:
        partial.write_text(text, encoding="utf-8", errors="replace")
    return run / "report.html"
