"""The two ways in which a command fails, and so its exit status."""


class JobError(ValueError):
    """A wrong job or input, found before training starts. Exit status 2, with no traceback."""


class RunError(RuntimeError):
    """A run that failed. Exit status 1."""


class StepError(RunError):
    """A step cannot be finished, as when its rewards fail. The workers are sound, so the step before can be saved."""


class WorkerLostError(RunError):
    """A worker or its node died or hung. Unlike an error in the job, trying again can help."""
