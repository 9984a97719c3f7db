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


class StopSignals:
    """SIGTERM asks for a checkpoint after this step, and the first Ctrl-C for one of the step before."""

    def __init__(self, ask_to_stop: Callable[[], None], interrupt: Callable[[], None]) -> None:
        """Both must be safe in a signal handler."""
        self.has_progress = False  # until then there is nothing to save
        self.interrupted = False
        self._ask_to_stop = ask_to_stop
        self._interrupt = interrupt

    @contextmanager
    def handled(self) -> Iterator[None]:
        """Raises KeyboardInterrupt at its end if there was a Ctrl-C."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = {
            signal.SIGTERM: signal.signal(signal.SIGTERM, self._on_sigterm),
            signal.SIGINT: signal.signal(signal.SIGINT, self._on_sigint),  # even in the background
        }
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)
        if self.interrupted:
            raise KeyboardInterrupt

    def takes_ctrl_c(self) -> bool:
        """Whether this Ctrl-C only asks the controller to save and stop."""
        if self.interrupted or not self.has_progress:
            return False
        self.interrupted = True
        self._interrupt()
        log.info("Stopping with a checkpoint. Press Ctrl-C again to stop at once, without one.")
        return True

    def _on_sigterm(self, *_: object) -> None:
        self._ask_to_stop()
        log.info("Stopping after this step, with a checkpoint.")

    def _on_sigint(self, *_: object) -> None:
        if not self.takes_ctrl_c():
            raise KeyboardInterrupt
