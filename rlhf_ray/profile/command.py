"""`rlhf-ray profile`. Importing this loads neither torch nor Ray."""

from pathlib import Path
from typing import Annotated

import typer


def profile(
    job_file: Annotated[Path, typer.Argument(metavar="JOB.yaml", help="The job file.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Overrides: dotted keys with YAML values."),
    ] = None,
) -> None:
    """Measure the cluster at hand on the job's models, and cache a profile for `plan` and `train`."""
    from rich.console import Console

    from ..job import load_job
    from .job import profile_job

    profile_job(load_job(job_file, overrides or []), Console())
