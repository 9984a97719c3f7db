"""A run as one self-contained page. Importing this loads nothing heavy."""

from pathlib import Path

from ..errors import JobError
from ..util.files import atomic_file

__all__ = ["write_report"]


MAX_RUNS = 8  # that one page can tell apart


def write_report(run: Path, *others: Path, out: Path | None = None) -> Path:
    """Writes a page of whatever a run has written so far, or one that compares several, and gives its path."""
    for each in (run, *others):
        if not any((each / name).is_file() for name in ("run.json", "metrics.jsonl")):
            raise JobError(
                f"{each} is not a run: it has no run.json. Give the `output` folder of `rlhf-ray train`."
            )
    if len(others) >= MAX_RUNS:
        raise JobError(f"A report compares at most {MAX_RUNS} runs, and there are {len(others) + 1}.")
    from .page import comparison_page, report_page

    text = comparison_page([run, *others]) if others else report_page(run)
    out = out or (Path("comparison.html") if others else run / "report.html")
    with atomic_file(out) as partial:
        partial.write_text(text, encoding="utf-8", errors="replace")
    return out
