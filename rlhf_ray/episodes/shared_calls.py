"""The inside of the process that `SharedTools` keeps. Each connection is one call, and hanging up cancels it."""

import asyncio
import inspect
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from ..forking.wire import frame_message, read_message
from ..images.files import ImageFile, map_images
from .results import ToolResult
from .tools import Tool

# The host limits the calls at work, so these need not.
_MAX_THREADS = 4096
_BACKLOG = 4096


class SharedCalls:
    """Sync functions run in threads, and async ones on the one event loop."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools = tools
        self._threads = ThreadPoolExecutor(_MAX_THREADS)

    async def listen(self, path: str) -> asyncio.Server:
        return await asyncio.start_unix_server(self._answer_call, path, backlog=_BACKLOG)

    async def _answer_call(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer):
            request = await read_message(reader)
            if request is None:
                return
            running = asyncio.create_task(self._run_tool(*request))
            hung_up = asyncio.create_task(reader.read())
            await asyncio.wait([running, hung_up], return_when=asyncio.FIRST_COMPLETED)
            hung_up.cancel()
            if not running.cancel():
                writer.write(frame_message(running.result()))

    async def _run_tool(self, number: int, arguments: dict[str, Any], row: dict[str, Any]) -> ToolResult:
        loop = asyncio.get_running_loop()
        try:
            row = map_images(row, ImageFile.open)
            result = await loop.run_in_executor(self._threads, self._tools[number].call, arguments, row)
            return await result if inspect.isawaitable(result) else result
        except Exception as error:
            return ToolResult.of_error(error, arguments)
