"""A run as a page to explore, written to one file or served. Importing this loads nothing heavy."""

from pathlib import Path

from ..errors import JobError
from ..util.files import atomic_file

__all__ = ["DEFAULT_PORT", "serve_report", "write_report"]

DEFAULT_PORT = 8320
MAX_RUNS = 8  # that one page can tell apart


def write_report(run: Path, *others: Path, out: Path | None = None) -> Path:
    """Writes a page of whatever a run has written so far, or one that compares several, and gives its path."""
    for each in (run, *others):
        _check_is_run(each)
    if len(others) >= MAX_RUNS:
        raise JobError(f"A report compares at most {MAX_RUNS} runs, and there are {len(others) + 1}.")
    from .page import comparison_page, written_page

    if others:
        text = comparison_page([run, *others])
        out = out or Path("comparison.html")
    else:
        text = written_page(run)
        out = out or run / "report.html"
    with atomic_file(out) as partial:
        partial.write_text(text, encoding="utf-8", errors="replace")
    return out


def serve_report(run: Path, port: int = DEFAULT_PORT) -> None:
    """Serves the page of a run on loopback until it is interrupted. Port 0 is any free one."""
    _check_is_run(run)
    from .server import serve_run

    serve_run(run, port)


def _check_is_run(run: Path) -> None:
    if not any((run / name).is_file() for name in ("run.json", "metrics.jsonl")):
        raise JobError(
            f"{run} is not a run: it has no run.json. Give the `output` folder of `rlhf-ray train`."
        )
