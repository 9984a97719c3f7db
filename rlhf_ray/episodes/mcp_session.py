"""One session with an MCP server.

Invariants:

- Each episode has its own, so that none sees what another has left there.
- Only what a working server answers to a call is the model's error. Any failure of the connection is an outage.
"""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any

from ..errors import JobError
from .mcp_content import read_result
from .mcp_server import CONNECT_SECONDS, McpServer
from .process_pool import UserCodeFailure
from .results import ToolResult, as_text

CLOSE_SECONDS = 5.0
# JSON-RPC keeps these codes for the connection and the protocol. MCP uses one of them for a missing resource.
_CONNECTION_CODES = {-32700, *range(-32099, -32000)} - {-32002}
# Many servers give any error of a tool this code, and the SDK gives it to a lost connection.
_SERVER_ERROR = -32000
_LOST = ("Connection closed", "HTTP request failed", "SSE stream")
_BAD_RESULT = re.compile("Invalid structured content|Tool .* did not return structured content")
# With these, a server may refuse what the model wrote.
_ARGUMENT_STATUSES = (400, 413, 422)
_INVALID_PARAMS = -32602


class McpSession:
    """A session that connects on first use, and never again: a new one would have lost the episode's state."""

    def __init__(self, server: McpServer) -> None:
        self._server = server
        self._connection: asyncio.Task[str] | None = None
        self._client: asyncio.Future = asyncio.get_running_loop().create_future()
        self._closing = asyncio.Event()
        self._http_outage = ""

    async def list_schemas(self) -> list[dict[str, Any]]:
        """Raises JobError if the server does not give them."""
        try:
            tools = await self._send_request(_list_tools, CONNECT_SECONDS)
        except Exception as error:
            reason = self._describe_error(error)
            raise JobError(f"the MCP server {self._server.name} did not list its tools: {reason}") from None
        schemas = []
        for tool in tools:
            function = {
                "name": tool["name"],
                "description": tool["description"] or "",
                "parameters": tool["inputSchema"],
            }
            schemas.append({"type": "function", "function": function})
        return schemas

    async def call_tool(self, name: str, arguments: dict[str, Any], seconds: float) -> ToolResult:
        """Raises UserCodeFailure if a command's tool times out, as a Python tool would."""
        try:
            json.dumps(arguments, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            # The SDK would drop the connection.
            problem = "an argument has half of a surrogate pair, which is no character."
            return ToolResult(f"Error: {problem}", error=True)
        try:
            returned = await self._send_request(lambda client: client.call_tool(name, arguments), seconds)
        except Exception as error:
            if _is_tools_own(error) and not self._http_outage:
                return ToolResult(as_text(f"Error: {error}"), error=True)
            reason = self._describe_error(error)
            if isinstance(error, TimeoutError):
                reason = f"it timed out after {seconds:g} s. If it needs longer, raise generation.timeout."
                if self._server.is_command:
                    raise UserCodeFailure(f"The tool {name} of {self._server.name}: {reason}") from None
            return ToolResult("", error=True, outage=f"MCP server {self._server.name}: {reason}")
        return read_result(returned.model_dump(by_alias=True))

    async def aclose(self) -> None:
        if self._connection is None:
            return
        self._closing.set()
        if self._client.done():
            await asyncio.wait([self._connection], timeout=CLOSE_SECONDS)
        self._connection.cancel()
        await asyncio.wait([self._connection], timeout=CLOSE_SECONDS)

    async def _send_request(self, request: Callable[[Any], Awaitable[Any]], seconds: float) -> Any:
        """Gives the result of `request(client)`. `seconds` count from when it is connected."""
        if self._connection is None:
            self._connection = asyncio.create_task(self._hold_connection())

        async def ask_client() -> Any:
            client = await asyncio.shield(self._client)
            async with asyncio.timeout(seconds):
                return await request(client)

        asking = asyncio.create_task(ask_client())
        try:
            await asyncio.wait([asking, self._connection], return_when=asyncio.FIRST_COMPLETED)
            if asking.done():
                return asking.result()
            if self._connection.cancelled():
                raise ConnectionError("the connection was closed")
            raise ConnectionError(self._connection.result())
        finally:
            asking.cancel()

    async def _hold_connection(self) -> str:
        """The SDK wants one task to open and close a connection. Returns why it ended."""
        try:
            async with AsyncExitStack() as stack:
                client = await self._server.connect(stack, self._see_response)
                # A server of a later revision may have refused the handshake.
                self._http_outage = ""
                self._client.set_result(client)
                await self._closing.wait()
        except TimeoutError:
            return f"it did not answer within {CONNECT_SECONDS:g} s"
        except Exception as error:
            return self._describe_error(error)
        return "the connection was closed"

    async def _see_response(self, response: Any) -> None:
        """The SDK reports a failure of HTTP with the same codes as a tool's own error, so only this can tell."""
        status = response.status_code
        if response.request.method != "POST" or status < 400 or status in _ARGUMENT_STATUSES:
            return
        if status == 500 and b'"jsonrpc"' in await response.aread():
            # The server has run the call.
            return
        self._http_outage = f"it answered {status} {response.reason_phrase}"
        if status == 404 and "mcp-session-id" in response.request.headers:
            self._http_outage = "it has lost the session, as it does when it restarts"

    def _describe_error(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        return self._http_outage or self._server.hide_secrets(str(error)) or type(error).__name__


async def _list_tools(client: Any) -> list[dict[str, Any]]:
    """An empty cursor is a cursor. But some servers send it on their last page, and then start over or refuse it."""
    tools: dict[str, dict[str, Any]] = {}
    cursors: list[str | None] = []
    cursor = None
    while cursor not in cursors:
        cursors.append(cursor)
        try:
            page = (await client.list_tools(cursor=cursor)).model_dump(by_alias=True)
        except Exception as error:
            if cursor == "" and _error_code(error) == _INVALID_PARAMS:
                break
            raise
        tools |= {tool["name"]: tool for tool in page["tools"]}
        cursor = page["nextCursor"]
    return list(tools.values())


def _is_tools_own(error: Exception) -> bool:
    """Whether the server is well, and has answered the call with this."""
    code = _error_code(error)
    if code is None:
        return isinstance(error, RuntimeError) and bool(_BAD_RESULT.match(str(error)))
    if code == _SERVER_ERROR:
        return not str(error).startswith(_LOST)
    return code not in _CONNECTION_CODES


def _error_code(error: Exception) -> int | None:
    """Its code in JSON-RPC, if it is such an error."""
    details = getattr(error, "error", None)
    return getattr(details, "code", None)
