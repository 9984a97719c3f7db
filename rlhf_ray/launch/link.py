"""How the launcher and its controller talk: two processes of one node, through a private folder.

A socket carries the launch spec one way, and the controller's log and progress the other. Unlike an actor it costs
no process, and each side hears at once when the other dies.
"""

import logging
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import Any

from ..errors import WorkerLostError

log = logging.getLogger(__name__)

Progress = Callable[[dict[str, float], int], None]  # a line of metrics, and the last step's number


class LauncherLink:
    """The launcher's end. It serves one controller after another, each with the same `launch_spec`."""

    def __init__(
        self,
        folder: Path,
        environment: dict[str, str],
        launch_spec: Any,
        progress: Progress,
        max_restarts: int,
    ) -> None:
        self.starts = 0
        self.finished = False
        self.error: Exception | None = None  # with which the latest controller ended, unless it just died
        self._folder, self._launch_spec, self._progress = folder, launch_spec, progress
        self._surroundings = (environment, str(Path.cwd()), list(sys.path))
        self._max_restarts, self._closing = max_restarts, False
        self._listener = Listener(str(folder / "socket"), "AF_UNIX")
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def ask_to_stop(self) -> None:
        """Safe in a signal handler."""
        (self._folder / "stop").touch()

    def interrupt(self) -> None:
        """Likewise. The controller does not finish its step."""
        self.ask_to_stop()
        (self._folder / "interrupt").touch()

    def close(self) -> None:
        """Waits until the last controller's last words are in, except on Ctrl-C."""
        self._closing = True
        Client(self._listener.address, "AF_UNIX").close()  # wakes the thread
        self._thread.join(0.5 if isinstance(sys.exception(), KeyboardInterrupt) else 5)
        self._listener.close()

    def _serve(self) -> None:
        while not self._closing:
            with self._listener.accept() as connection:
                if self._closing:
                    return
                if self.starts:
                    cause = "" if self.error else "The controller died. "
                    log.warning("%sRestart %d of at most %d.", cause, self.starts, self._max_restarts)
                self.starts, self.error = self.starts + 1, None
                with suppress(EOFError, OSError):
                    self._attend(connection)

    def _attend(self, connection: Connection) -> None:
        connection.send((self.starts - 1, self._surroundings))
        connection.send(self._launch_spec)
        while True:
            match connection.recv():
                case ("log", level, text):
                    log.log(level, "%s", text)
                case ("progress", metrics, last):
                    with suppress(OSError, SystemExit):  # nobody reads it any more: rich exits on that
                        self._progress(metrics, last)
                case ("end", error):
                    self.finished, self.error = error is None, error
                    if isinstance(error, WorkerLostError) and self.starts <= self._max_restarts:
                        log.warning("%s", str(error).splitlines()[0])
                    return


class ControllerLink(logging.Handler):
    """The controller's end. The process takes on the launcher's environment and folder, and dies with it."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder, self._ended = folder, False
        self._connection = Client(str(folder / "socket"), "AF_UNIX")
        self.restarts, (environment, working_folder, import_path) = self._connection.recv()
        os.environ.update({name: value for name, value in environment.items() if not name.startswith("RAY_")})
        os.chdir(working_folder)
        sys.path += [entry for entry in import_path if entry not in sys.path]

    def launch_spec(self) -> Any:
        launch_spec = self._connection.recv()
        threading.Thread(target=self._die_with_launcher, daemon=True).start()
        return launch_spec

    def emit(self, record: logging.LogRecord) -> None:
        self._send("log", record.levelno, record.getMessage())

    def progress(self, metrics: dict[str, float], last: int) -> None:
        self._send("progress", metrics, last)

    def should_stop(self) -> bool:
        return (self._folder / "stop").exists()

    def interrupted(self) -> bool:
        return (self._folder / "interrupt").exists()

    def end(self, error: Exception | None) -> None:
        self._ended = True
        if error and not isinstance(error, WorkerLostError):
            (self._folder / "final").touch()
        self._send("end", error)

    def _send(self, *message: Any) -> None:
        assert self.lock
        with self.lock, suppress(OSError):
            self._connection.send(message)

    def _die_with_launcher(self) -> None:
        """The launcher holds the run folder's lock, so without it nothing more may be written there."""
        self._connection.poll(None)
        if not self._ended:
            os._exit(1)


def failed_for_good(folder: Path) -> bool:
    """Whether a controller ended with an error that would only come again."""
    return (folder / "final").exists()
