"""The tools of an MCP server, over its standard streams or over HTTP."""

import asyncio
import os
import sys
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from importlib.util import find_spec
from typing import Any

from ..errors import JobError
from .results import ToolResult, as_text

CONNECT_SECONDS = 120.0
CHECK_SECONDS = 5.0  # in which a server that has let a call time out must show that it lives
_MODEL_ERRORS = (-32600, -32601, -32602, -32603)  # JSON-RPC's own codes. Any other is the connection's.


class McpServer:
    """It connects when it is first needed, and again after an outage. A command is then started anew."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        if not find_spec("mcp"):
            raise JobError("an MCP server needs the package mcp. Run `pip install mcp` on every node.")
        self._config, self.name = config, config.get("url") or " ".join(config["command"])
        self._connection: asyncio.Task | None = None

    async def schemas(self) -> list[dict[str, Any]]:
        from mcp.types import PaginatedRequestParams

        found: list[dict[str, Any]] = []
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                page: dict[str, Any] = {}
                while not page or page.get("nextCursor"):
                    params = PaginatedRequestParams(cursor=page["nextCursor"]) if page else None
                    page = await self._ask("list_tools", params=params)
                    found += page["tools"]
        except Exception as error:
            raise JobError(f"the MCP server {self.name} did not list its tools: {_reason(error)}") from None
        functions = (
            {
                "name": tool["name"],
                "description": tool["description"] or "",
                "parameters": tool["inputSchema"],
            }
            for tool in found
        )
        return [{"type": "function", "function": function} for function in functions]

    async def call(self, name: str, arguments: dict[str, Any], seconds: float) -> ToolResult:
        try:
            async with asyncio.timeout(seconds):
                result = await self._ask("call_tool", name, arguments)
        except Exception as error:
            if getattr(getattr(error, "error", None), "code", None) in _MODEL_ERRORS:
                return ToolResult(as_text(f"Error: {error}"), error=True)
            await self._drop_if_dead()
            late = f"it timed out after {seconds:g} s. If it needs longer, raise generation.timeout."
            return ToolResult(
                "",
                True,
                f"MCP server {self.name}: {late if isinstance(error, TimeoutError) else _reason(error)}",
            )
        texts = [part.get("text") or part.get("resource", {}).get("text") or "" for part in result["content"]]
        return ToolResult(
            as_text("\n".join(texts) or result.get("structuredContent") or ""), bool(result["isError"])
        )

    async def close(self) -> None:
        if connection := self._connection:
            self._connection = None
            self._closing.set()
            if not self._session.done() or not (await asyncio.wait([connection], timeout=CHECK_SECONDS))[0]:
                connection.cancel()
                await asyncio.wait([connection], timeout=CHECK_SECONDS)

    async def _ask(self, method: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if self._connection is None or self._connection.done():
            self._session: asyncio.Future = asyncio.get_running_loop().create_future()
            self._closing = asyncio.Event()
            self._connection = asyncio.create_task(self._hold(self._session, self._closing))
        connection, session = self._connection, self._session

        async def request() -> Any:
            return await getattr(await asyncio.shield(session), method)(*args, **kwargs)

        asking = asyncio.create_task(request())
        try:
            await asyncio.wait([asking, connection], return_when=asyncio.FIRST_COMPLETED)
            if not asking.done():
                raise ConnectionError(
                    "the connection was closed" if connection.cancelled() else connection.result()
                )
            return asking.result().model_dump(by_alias=True)
        finally:
            asking.cancel()

    async def _hold(self, connected: asyncio.Future, closing: asyncio.Event) -> str:
        """The library wants one task to open and close a connection. Returns why it ended."""
        from mcp import ClientSession

        try:
            async with AsyncExitStack() as stack:
                read, write, *_ = await stack.enter_async_context(await self._transport(stack))
                session = await stack.enter_async_context(ClientSession(read, write))
                await session.initialize()
                connected.set_result(session)
                await closing.wait()
        except Exception as error:
            return _reason(error)
        return "the connection was closed"

    async def _transport(self, stack: AsyncExitStack) -> Any:
        from mcp.client import stdio, streamable_http

        if "command" in self._config:
            program, *args = self._config["command"]
            program = sys.executable if program in ("python", "python3") else program  # the one that has mcp
            server = stdio.StdioServerParameters(command=program, args=args, env=dict(os.environ))
            return stdio.stdio_client(server, errlog=sys.__stderr__)  # type: ignore[arg-type]
        variable = self._config.get("api_key_env")
        if variable and variable not in os.environ:
            raise ValueError(f"its api_key_env is {variable}, which is not set")
        headers = {"Authorization": f"Bearer {os.environ[variable].strip()}"} if variable else None
        client = await stack.enter_async_context(streamable_http.create_mcp_http_client(headers))
        return streamable_http.streamable_http_client(self._config["url"], http_client=client)

    async def _drop_if_dead(self) -> None:
        connection = self._connection
        if connection is None or connection.done() or not self._session.done():
            return
        with suppress(Exception):
            await asyncio.wait_for(self._ask("list_tools"), CHECK_SECONDS)
            return
        if self._connection is connection:
            await self.close()


def _reason(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) or type(error).__name__
