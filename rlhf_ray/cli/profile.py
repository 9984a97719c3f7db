"""`rlhf-ray profile`."""

from .arguments import JobFile, Overrides


def profile(job_file: JobFile, overrides: Overrides = None) -> None:
    """Measure the cluster at hand on the job's models, and cache a profile for `plan` and `train`."""
    from rich.console import Console

    from ..jobfile import load_job
    from ..profile.command import profile_job

    profile_job(load_job(job_file, overrides or []), Console())
