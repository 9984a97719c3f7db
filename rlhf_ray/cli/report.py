"""`rlhf-ray report`."""

from pathlib import Path
from typing import Annotated

import typer

from ..errors import JobError
from ..report import write_report


def report(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="A run's output folder, or several to compare.")
    ],
    out: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Where to write the page.")] = None,
) -> None:
    """Write RUN/report.html, with curves, samples and timelines; or comparison.html for several runs."""
    try:
        print(write_report(*runs, out=out))
    except OSError as error:
        raise JobError(f"Cannot write the report of {runs[0]}: {error.strerror}: {error.filename}.") from None
