"""The processes that run user code, as an event loop sees them. Each serves one episode, and ends with it."""

import asyncio
import os
import pickle
import resource
import socket
import subprocess
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, TextIO

import psutil

from ..errors import JobError
from ..util.processes import kill_tree, start_program
from .episode import Episode, EpisodeFailure
from .fork_server import HEADER, INTERRUPT, framed

LOAD_SECONDS = 300.0
GRACE_SECONDS = 2.0  # for a call to end once it is interrupted

_DEFAULTS = {
    "OMP_NUM_THREADS": "1",  # a pool of threads does not survive a fork
    "TOKENIZERS_PARALLELISM": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",  # it would send every episode, and its key, to OpenAI
    "no_proxy": ",".join(filter(None, [os.environ.get("NO_PROXY"), "127.0.0.1"])),
}


class UserCodeFailure(EpisodeFailure):
    """User code has raised, crashed or timed out, and not for an outage."""


@contextmanager
def noting_fault(episode: Episode) -> Iterator[None]:
    """Such a failure counts against the model once it has had a turn. Otherwise it would learn to cause one."""
    try:
        yield
    except UserCodeFailure:
        episode.summary.at_fault = bool(episode.summary.texts)
        raise


class UserProcess:
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, pid: int, server: subprocess.Popen
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._process = psutil.Process(pid)
        self._server = server
        self._reply: asyncio.Task | None = None  # of a call that has not returned

    @property
    def alive(self) -> bool:
        return not self._writer.is_closing() and not self._reader.at_eof()

    async def call(self, what: str, seconds: float | None, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Raises EpisodeFailure if it raises, dies or takes too long. `what` opens that message."""
        self._writer.write(framed((method, args, kwargs)))
        self._reply = asyncio.create_task(_receive(self._reader))
        if not (await asyncio.wait([self._reply], timeout=seconds))[0]:
            raise UserCodeFailure(await self.time_out(what, seconds))
        reply, self._reply = self._reply.result(), None
        if reply is None:
            self.kill()
            if self._server.poll() is not None:
                raise EpisodeFailure(f"{what} was lost with the process that had loaded its code.")
            raise UserCodeFailure(f"{what} ended its process, by a crash, an exit or a lack of memory.")
        if reply.problem:
            failure = EpisodeFailure if reply.outage else UserCodeFailure
            raise failure(f"{what} failed:\n{reply.problem}")
        return reply.result

    async def time_out(self, what: str, seconds: float | None) -> str:
        where = (await self.interrupt()).rpartition("\n")[0].rpartition('\n  File "')[0]
        message = f"{what} timed out after {seconds:g} s. If it needs longer, raise generation.timeout."
        return f"{message}\n{where}".strip()

    async def interrupt(self) -> str:
        """Ends the call that is running, if any, or else the process. Gives the traceback of where it was."""
        reply, self._reply = self._reply, None
        if reply is None:
            return ""
        with suppress(psutil.Error):
            self._process.send_signal(INTERRUPT)
        if (await asyncio.wait([reply], timeout=GRACE_SECONDS))[0] and reply.result():
            return reply.result().problem
        self.kill()
        return ""

    def kill(self) -> None:
        """With all that it has started."""
        if self._writer.is_closing():
            return
        id_is_anothers = not self._process.is_running() and psutil.pid_exists(self._process.pid)
        if not id_is_anothers:
            kill_tree(self._process.pid)
        self._writer.close()


class ProcessPool:
    """It grows as far as its users take processes at once, so they set the limits."""

    def __init__(self, code: bytes, output: TextIO) -> None:
        """What the code prints goes to `output`."""
        self._code = code
        self._output = output
        self._lock = asyncio.Lock()
        self._server: subprocess.Popen | None = None

    async def start(self) -> None:
        """Loads the code, unless it is loaded. Raises JobError if it cannot be."""
        async with self._lock:
            if self._server is None or self._server.poll() is not None:
                await self._launch()

    @asynccontextmanager
    async def lease(self) -> AsyncIterator[UserProcess]:
        """A new process, which is killed when the block ends."""
        process = await self._fork()
        try:
            yield process
        finally:
            try:
                await process.interrupt()  # so that a call under way can clean up
            finally:
                process.kill()

    def close(self) -> None:
        if server := self._server:
            self._server = None
            self._control.close()
            if server.poll() is None:
                kill_tree(server.pid)
                server.wait(10)

    async def _launch(self) -> None:
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):  # each process takes a socket
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._control, theirs = socket.socketpair()
        with theirs:
            self._server = start_program(
                f"{__package__}.fork_server",
                theirs.fileno(),
                output=self._output.fileno(),
                defaults=_DEFAULTS,
            )
        reader, writer = await asyncio.open_unix_connection(sock=self._control.dup())
        writer.write(self._code)
        try:
            problem = await asyncio.wait_for(_receive(reader), LOAD_SECONDS)
        except TimeoutError:
            problem = f"it took more than {LOAD_SECONDS:g} s to load."
        writer.close()
        if problem != "":
            self.close()
            raise JobError(problem or "its process died as it was loaded.")
        self._control.settimeout(LOAD_SECONDS)

    async def _fork(self) -> UserProcess:
        await self.start()
        server = self._server
        assert server is not None
        ours, theirs = socket.socketpair()
        async with self._lock:
            with theirs:
                socket.send_fds(self._control, [b"f"], [theirs.fileno()])
            reader, writer = await asyncio.open_unix_connection(sock=ours)
            if not (pid := await asyncio.wait_for(_receive(reader), LOAD_SECONDS)):
                raise EpisodeFailure("No process could be started for it. Lower generation.concurrency.")
        return UserProcess(reader, writer, pid, server)


async def _receive(reader: asyncio.StreamReader) -> Any:
    """None if the other end has gone."""
    try:
        return pickle.loads(await reader.readexactly(*HEADER.unpack(await reader.readexactly(HEADER.size))))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None
