"""One killable process of a reward function.

Invariants:

- One thread at a time calls it. Closing its server, from any thread, ends the call that is under way.
- A timeout or a crash costs that call alone: the next gets a new process, unless the code has been edited meanwhile.
"""

import socket
from collections.abc import Callable
from contextlib import suppress

from ..errors import JobError, RunError
from ..forking.server import LOAD_SECONDS, ForkServer, ProcessHandle, describe_exit
from ..forking.wire import CallAnswer, MethodCall, frame_message, receive_answer
from .conventions import RewardInput, timed_out
from .replies import ScoreFailure, ScoreReply
from .worker import FunctionTraits


class RewardProcess:
    """A place for one process of a fork server that has a `RewardCode`."""

    def __init__(self, server: ForkServer, is_edited: Callable[[], bool]) -> None:
        self._server = server
        self._is_edited = is_edited
        self._connection: socket.socket | None = None
        self._handle: ProcessHandle | None = None

    def start_process(self) -> FunctionTraits:
        """Raises JobError if the function does not load, or cannot be called as a reward."""
        self._server.load_code()
        self._connection = self._server.request_process()
        try:
            self._handle = ProcessHandle(receive_answer(self._connection, LOAD_SECONDS))
        except (EOFError, OSError):
            self._end_process()
            raise JobError("no process could be started for it.") from None
        answer = self._call_method(MethodCall("bind_function", (), {}), LOAD_SECONDS)
        if answer.problem:
            self._end_process()
            raise JobError(answer.problem)
        return answer.result

    def score_samples(self, calls: list[RewardInput], step: int, timeout: float) -> ScoreReply | ScoreFailure:
        """Raises RunError if the run cannot go on."""
        if self._handle is None or not self._handle.is_running:
            self._restart_process()
        answer = self._call_method(MethodCall("score_samples", (calls, step), {}), timeout)
        if answer.problem:
            return ScoreFailure(answer.problem)
        if isinstance(answer.result, RunError):
            raise answer.result
        return answer.result

    def hang_up(self) -> None:
        """Closes its socket, and wakes a thread that waits there. Any thread may call it."""
        connection = self._connection
        if connection is not None:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            connection.close()

    def _restart_process(self) -> None:
        self._end_process()
        # The server has the old code, but a function may import more of it as it runs.
        if self._is_edited():
            raise RunError(
                "must be loaded again after a timeout or a crash, but its code has been edited since the run "
                "began. Undo the edit, or resume with --accept-edits."
            )
        try:
            self.start_process()
        except JobError as error:
            raise RunError(f"could not be started again: {error}") from None

    def _call_method(self, call: MethodCall, seconds: float) -> CallAnswer:
        """A timeout or a crash ends the process, and is the answer's problem."""
        connection = self._connection
        assert connection is not None
        request = frame_message(call)
        try:
            connection.settimeout(LOAD_SECONDS)
            connection.sendall(request)
            return receive_answer(connection, seconds)
        except TimeoutError:
            self._end_process()
            return CallAnswer(problem=timed_out(seconds))
        except (EOFError, OSError):
            status = self._end_process(has_hung_up=True)
            return CallAnswer(problem=f"Its process died with {describe_exit(status)}.")

    def _end_process(self, has_hung_up: bool = False) -> int | None:
        """Gives its exit status, if that is known."""
        status = None
        if self._handle is not None:
            status = self._server.reap_process(self._handle, has_hung_up)
            self._handle = None
        self.hang_up()
        return status
