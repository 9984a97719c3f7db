"""The command line. Each command imports what it needs when it runs, so that none pays for another's libraries."""

import io
import logging
import sys
import traceback

from ..errors import JobError, RunError
from ..util.redaction import redact
from ..util.shadowing import refuse_shadowed_planner


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The terminal's encoding may lack characters of the data.
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("rlhf_ray")
    log.handlers = [logging.StreamHandler(_Stderr())]
    log.propagate = False
    log.setLevel(logging.INFO)
    wrong_input: tuple[type[Exception], ...] = (JobError,)
    try:
        refuse_shadowed_planner()  # before anything imports that package
        from planner.errors import PlanError

        from .app import app

        wrong_input += (PlanError,)
        app(prog_name="rlhf-ray")
    except wrong_input as error:
        _fail(error, 2)
    except (RunError, OSError) as error:
        _fail(error, 1)
    except Exception:
        sys.stderr.write(redact(traceback.format_exc()))
        sys.exit(1)


def _fail(error: Exception, status: int) -> None:
    print(f"Error: {redact(str(error))}", file=sys.stderr)
    sys.exit(status)


class _Stderr:
    """Whatever `sys.stderr` is at the time: the progress bar replaces it, to keep lines above itself. No secret
    is written.
    """

    def write(self, text: str) -> None:
        sys.stderr.write(redact(text))

    def flush(self) -> None:
        sys.stderr.flush()
