"""`rlhf-ray check`."""

from .arguments import JobFile, Overrides


def check(job_file: JobFile, overrides: Overrides = None) -> None:
    """Read all the data, try the function and URL rewards, and show one example with its trained tokens marked."""
    from rich.console import Console

    from ..jobfile import load_job
    from ..launch.check_job import check_job

    check_job(load_job(job_file, overrides or []), Console())
