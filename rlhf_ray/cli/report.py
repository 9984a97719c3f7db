"""`rlhf-ray report`."""

from pathlib import Path
from typing import Annotated

import typer

from ..errors import JobError
from ..report import DEFAULT_PORT, serve_report, write_report


def report(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="A run's output folder, or several to compare.")
    ],
    out: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Where to write the page.")] = None,
    serve: Annotated[
        bool, typer.Option("--serve", help="Serve all of a large or live run, to this machine alone.")
    ] = False,
    port: Annotated[
        int | None,
        typer.Option(
            min=0, max=65535, metavar="N", help=f"Of --serve. Default: {DEFAULT_PORT}. 0 is any free one."
        ),
    ] = None,
) -> None:
    """Write RUN/report.html, with curves, samples and timelines; or comparison.html for several runs."""
    if serve:
        if len(runs) > 1:
            raise JobError(f"--serve takes one run, and there are {len(runs)}. Compare runs without it.")
        if out:
            raise JobError("--serve writes no file, so it takes no --out. Leave one of them out.")
        serve_report(runs[0], DEFAULT_PORT if port is None else port)
        return
    if port is not None:
        raise JobError("--port is the port of --serve. Add --serve, or leave --port out.")
    try:
        print(write_report(*runs, out=out))
    except OSError as error:
        raise JobError(f"Cannot write the report of {runs[0]}: {error.strerror}: {error.filename}.") from None
