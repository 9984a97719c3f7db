"""`rlhf-ray train`."""

from typing import Annotated

import typer

from ..util.imports import without_collections
from .arguments import JobFile, Overrides


def train(
    job_file: JobFile,
    overrides: Overrides = None,
    accept_edits: Annotated[
        bool,
        typer.Option("--accept-edits", help="Resume although a reward, tool or template has been edited."),
    ] = False,
) -> None:
    """Plan a job and run it. With the same output folder, it resumes."""
    with without_collections():
        from ..jobfile import load_job
        from ..launch.progress import progress_bar

        job = load_job(job_file, overrides or [])
        from ..launch.launcher import launch
    with progress_bar() as progress:
        launch(job, progress, accept_edits)
