"""An MCP server of a job, over its standard streams or over HTTP, and the ways to reach it.

Invariants:

- Each connection to a command starts that command anew, and nothing that it starts outlives `close`.
- No message shows the password, the query or the arguments of a server.
"""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from importlib.util import find_spec
from typing import Any, TextIO
from urllib.parse import unquote, urlsplit

from ..errors import JobError
from ..util.processes import ProcessWatchdog

CONNECT_SECONDS = 120.0
# A shorter argument may be any word of a message.
_MIN_SECRET_CHARACTERS = 8
_HTTP_STARTS_AT_ONCE = 256


class McpServer:
    """One entry `mcp` of a job's tools. Messages may show its `name`."""

    def __init__(self, config: Mapping[str, Any], output: TextIO) -> None:
        """A command's standard error goes to `output`."""
        if not find_spec("mcp"):
            raise JobError("an MCP server needs the package mcp. Run `pip install mcp` on every node.")
        self.is_command = "command" in config
        self._config = config
        self._output = output
        self._watchdog: ProcessWatchdog | None = None
        self._has_handshake = True
        if self.is_command:
            # Many commands that start at once would all be late.
            self._starts = asyncio.Semaphore(os.cpu_count() or 1)
            self.name = config["command"][0]
            self._secrets = config["command"][1:]
        else:
            self._starts = asyncio.Semaphore(_HTTP_STARTS_AT_ONCE)
            url = urlsplit(config["url"])
            self.name = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
            self._secrets = [url.query, url.password or "", unquote(url.password or "")]
            self._secrets += [pair.partition("=")[2] for pair in url.query.split("&")]

    async def connect(self, stack: AsyncExitStack, see_response: Callable[[Any], Awaitable[None]]) -> Any:
        """The SDK's client on a new connection, which lasts as long as `stack`.

        The handshake comes first, since only the revisions before 2026-07-28 have sessions.
        """
        import mcp

        async with self._starts, asyncio.timeout(CONNECT_SECONDS):
            # Version 1 of the SDK has only sessions.
            if not hasattr(mcp, "Client"):
                transport = await self._make_transport(stack, see_response)
                read, write, *_ = await stack.enter_async_context(transport)
                session = await stack.enter_async_context(mcp.ClientSession(read, write))
                await session.initialize()
                return session
            if self._has_handshake:
                try:
                    transport = await self._make_transport(stack, see_response)
                    return await stack.enter_async_context(mcp.Client(transport, mode="legacy", cache=None))
                except* mcp.MCPError as refusal:
                    if refusal.subgroup(_is_closed_connection):
                        raise
            transport = await self._make_transport(stack, see_response)
            client = mcp.Client(transport, mode="auto", cache=None)
            await stack.enter_async_context(client)
            self._has_handshake = client.session.initialize_result is not None
            return client

    def hide_secrets(self, text: str) -> str:
        """For the SDK's messages, which may quote the URL or the command."""
        for secret in sorted(self._secrets, key=len, reverse=True):
            if len(secret) >= _MIN_SECRET_CHARACTERS:
                text = text.replace(secret, "***")
        return text

    def close(self) -> None:
        """Kills what its commands have left running."""
        if self._watchdog:
            self._watchdog.close()
            self._watchdog = None

    async def _make_transport(
        self, stack: AsyncExitStack, see_response: Callable[[Any], Awaitable[None]]
    ) -> Any:
        from mcp.client import stdio, streamable_http

        if self.is_command:
            program, *args = self._config["command"]
            if program in ("python", "python3"):
                # This is the one that has mcp.
                program = sys.executable
            self._watchdog = self._watchdog or ProcessWatchdog()
            # The SDK adds a few of its own.
            variables = self._named_variables() | self._watchdog.environment
            server = stdio.StdioServerParameters(command=program, args=args, env=variables)
            return stdio.stdio_client(server, errlog=self._output)
        headers = {}
        if self._config.get("api_key_env"):
            key = _read_variable(self._config["api_key_env"], "api_key_env")
            headers["Authorization"] = f"Bearer {key.strip()}"
        client = await stack.enter_async_context(streamable_http.create_mcp_http_client(headers))
        # The job's own limit holds.
        client.timeout = None
        client.event_hooks = {"response": [see_response]}
        return streamable_http.streamable_http_client(self._config["url"], http_client=client)

    def _named_variables(self) -> dict[str, str]:
        named = self._config.get("env", {})
        if isinstance(named, Mapping):
            return dict(named)
        return {name: _read_variable(name, "env") for name in named}


def _is_closed_connection(error: BaseException) -> bool:
    import mcp

    return getattr(error, "code", 0) == mcp.types.CONNECTION_CLOSED


def _read_variable(name: str, key: str) -> str:
    if name not in os.environ:
        raise ValueError(f"its {key} names {name}, which is not set")
    return os.environ[name]
