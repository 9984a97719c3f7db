"""A separate, killable process that holds a user's reward function."""

import contextlib
import pickle
import signal
import subprocess
import threading
from collections.abc import Callable
from multiprocessing import Pipe
from typing import Any

from ..errors import JobError, RunError
from ..util.processes import kill_tree, start_program
from .conventions import RewardInput, timed_out
from .replies import ScoreFailure, ScoreReply
from .worker import AT_BREAKPOINT

LOAD_SECONDS = 300.0
DEBUGGING_SECONDS = 86_400.0


class RewardProcess:
    """Starts again by itself after a timeout or a crash."""

    def __init__(self, setup: bytes, output: int | None, is_edited: Callable[[], bool]) -> None:
        """It prints to the descriptor `output`. Without one it has the terminal, for a debugger."""
        self._setup = setup
        self._output = output
        self._is_edited = is_edited
        self._lock = threading.Lock()  # `close` may come from another thread
        self._child: subprocess.Popen[bytes] | None = None
        self._closed = False

    def launch(self) -> None:
        with self._lock:
            if self._closed:
                raise RunError("was closed.")
            self._connection, theirs = Pipe()
            with theirs:
                self._child = start_program(
                    f"{__package__}.worker",
                    theirs.fileno(),
                    reads_input=self._output is None,
                    output=self._output,
                )
        self._send(self._setup)

    def loaded(self) -> tuple[bool, bool]:
        """Wait for the function, and say whether it takes one sample and whether it is async."""
        reply = self._receive(LOAD_SECONDS, f"It took more than {LOAD_SECONDS:g} s.")
        if isinstance(reply, JobError):
            self._kill()
            raise reply
        if isinstance(reply, ScoreFailure):
            raise JobError(f"it did not load. {reply.reason}")
        return reply

    def call(self, calls: list[RewardInput], step: int, timeout: float) -> ScoreReply | ScoreFailure:
        child = self._child
        if child is None or child.poll() is not None:
            self._kill()
            if self._is_edited():
                raise RunError(
                    "must be loaded again after a timeout or a crash, but its code has been edited since the run "
                    "began. Undo the edit, or resume with --accept-edits."
                )
            self.launch()
            try:
                self.loaded()
            except JobError as error:
                raise RunError(f"could not be started again: {error}") from None
        self._send(pickle.dumps((calls, step)))
        reply = self._receive(timeout, timed_out(timeout))
        if isinstance(reply, RunError):
            raise reply
        return reply

    def close(self) -> None:
        self._closed = True
        self._kill()

    def _send(self, request: bytes) -> None:
        with contextlib.suppress(OSError):  # a dead process shows when we wait for its reply
            self._connection.send_bytes(request)

    def _receive(self, timeout: float, if_late: str) -> Any:
        try:
            while self._connection.poll(min(timeout, 1e6)):
                if (message := self._connection.recv()) != AT_BREAKPOINT:
                    return message
                timeout = DEBUGGING_SECONDS
        except (EOFError, OSError):
            status = self._kill(grace_seconds=1)
            how = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
            return ScoreFailure(f"Its process died with {how}.")
        self._kill()
        return ScoreFailure(if_late)

    def _kill(self, grace_seconds: float = 0) -> int:
        with self._lock:
            child, self._child = self._child, None
            if child is None:
                return 0
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(grace_seconds)
            kill_tree(child.pid)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(10)
            return child.returncode or 0
