"""`rlhf-ray check`."""

from typing import Annotated

import typer

from .arguments import JobFile, Overrides


def check(
    job_file: JobFile,
    overrides: Overrides = None,
    response: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT", help="Score this response, with the reward models too. Its tool calls are run."
        ),
    ] = None,
    call_tools: Annotated[
        bool, typer.Option("--call-tools", help="Really call the job's tools, with made-up arguments.")
    ] = False,
) -> None:
    """Read all the data, try the function and URL rewards, and show one example with its trained tokens marked."""
    from rich.console import Console

    from ..jobfile import load_job
    from ..launch.check_job import check_job

    check_job(load_job(job_file, overrides or []), Console(), response, call_tools)
