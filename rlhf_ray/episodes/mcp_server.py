"""An MCP server of a job, over its standard streams or over HTTP, and the ways to reach it."""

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
_MIN_SECRET_CHARACTERS = 8  # a shorter argument may be any word of a message


class McpServer:
    """Its `name` has no password, query or arguments, so messages may show it."""

    def __init__(self, config: Mapping[str, Any], output: TextIO) -> None:
        """A command's standard error goes to `output`."""
        if not find_spec("mcp"):
            raise JobError("an MCP server needs the package mcp. Run `pip install mcp` on every node.")
        self.is_command = "command" in config
        self._config = config
        self._output = output
        self._watchdog: ProcessWatchdog | None = None
        self._has_handshake = True
        # Each connection starts a command anew, and many starts at once would all be late.
        self._starts = asyncio.Semaphore((os.cpu_count() or 1) if self.is_command else 256)
        if self.is_command:
            self.name = config["command"][0]
            self._secrets = config["command"][1:]
        else:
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
            if not hasattr(mcp, "Client"):  # mcp 1
                read, write, *_ = await stack.enter_async_context(await self._transport(stack, see_response))
                session = await stack.enter_async_context(mcp.ClientSession(read, write))
                await session.initialize()
                return session
            if self._has_handshake:
                try:
                    client = mcp.Client(await self._transport(stack, see_response), mode="legacy", cache=None)
                    return await stack.enter_async_context(client)
                except* mcp.MCPError as refusal:
                    if refusal.subgroup(
                        lambda error: getattr(error, "code", 0) == mcp.types.CONNECTION_CLOSED
                    ):
                        raise
            client = mcp.Client(await self._transport(stack, see_response), mode="auto", cache=None)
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

    async def _transport(self, stack: AsyncExitStack, see_response: Callable[[Any], Awaitable[None]]) -> Any:
        from mcp.client import stdio, streamable_http

        if self.is_command:
            program, *args = self._config["command"]
            if program in ("python", "python3"):
                program = sys.executable  # the one that has mcp
            self._watchdog = self._watchdog or ProcessWatchdog()
            variables = self._named_variables() | self._watchdog.environment  # the SDK adds its own few
            server = stdio.StdioServerParameters(command=program, args=args, env=variables)
            return stdio.stdio_client(server, errlog=self._output)
        headers = {}
        if self._config.get("api_key_env"):
            key = _read_variable(self._config["api_key_env"], "api_key_env")
            headers["Authorization"] = f"Bearer {key.strip()}"
        client = await stack.enter_async_context(streamable_http.create_mcp_http_client(headers))
        client.timeout = None  # the job's own limit holds
        client.event_hooks = {"response": [see_response]}
        return streamable_http.streamable_http_client(self._config["url"], http_client=client)

    def _named_variables(self) -> dict[str, str]:
        named = self._config.get("env", {})
        if isinstance(named, Mapping):
            return dict(named)
        return {name: _read_variable(name, "env") for name in named}


def _read_variable(name: str, key: str) -> str:
    if name not in os.environ:
        raise ValueError(f"its {key} names {name}, which is not set")
    return os.environ[name]
