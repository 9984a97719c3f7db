"""How a launcher stops its controller, and gives up on it. It imports neither torch nor the job."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..errors import RunError

log = logging.getLogger(__name__)


def gave_up(restarts: int, limit: int, cause: object) -> RunError:
    return RunError(
        f"The run failed after {restarts} restarts, and max_restarts is {limit}. The same command resumes it. "
        f"{cause}"
    )


@contextmanager
def stopping_on_sigterm(ask_to_stop: Callable[[], None]) -> Iterator[None]:
    """SIGTERM asks for a last checkpoint. Ray Train takes SIGINT, which this gives back."""

    def stop(*_: object) -> None:
        ask_to_stop()
        log.info("Stopping after this step, with a checkpoint.")

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = {
        signal.SIGTERM: signal.signal(signal.SIGTERM, stop),
        signal.SIGINT: signal.signal(signal.SIGINT, signal.default_int_handler),  # even in the background
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
