"""`rlhf-ray report`."""

from pathlib import Path
from typing import Annotated

import typer

from ..errors import JobError
from ..report import write_report


def report(run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's output folder.")]) -> None:
    """Write RUN/report.html: curves, samples, and the predicted beside the measured timeline."""
    try:
        print(write_report(run))
    except OSError as error:
        raise JobError(f"Cannot write the report of {run}: {error.strerror}: {error.filename}.") from None
