"""All that a job's episodes can call on: its Python code in processes, and its MCP servers."""

import asyncio
import pickle
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cloudpickle

from ..data.tool_calls import ToolCall
from ..errors import JobError
from ..settings import Generation
from ..settings.episode_keys import is_mcp_server
from .episode import EpisodeFailure
from .fork_server import framed
from .mcp_server import McpServer
from .process_pool import LOAD_SECONDS, ProcessPool
from .results import EpisodeInterface, ToolResult, UserCodeSpec


class Toolbox:
    def __init__(self, generation: Generation, code: bytes, concurrency: int = 1) -> None:
        """`code` is what `packed_code` gives."""
        self.processes, self._has_code = ProcessPool(code), bool(code)
        self._servers = [McpServer(tool["mcp"]) for tool in generation.tools if is_mcp_server(tool)]
        self._timeout, self._calls = generation.timeout, asyncio.Semaphore(concurrency)

    async def start(self) -> None:
        """Raises JobError if any of it is out of reach."""
        if self._has_code:
            await self.processes.start()
        for server in self._servers:
            await server.schemas()

    async def describe(self) -> EpisodeInterface:
        found = EpisodeInterface([], {}, None, False)
        if self._has_code:
            async with self.processes.lease() as process:
                try:
                    found = await process.call("", LOAD_SECONDS, "describe")
                except EpisodeFailure as failure:
                    raise JobError(str(failure).removeprefix(" failed:").strip()) from None
        for number, server in enumerate(self._servers):
            for schema in await server.schemas():
                found.schemas.append(schema)
                found.owners[schema["function"]["name"]] = number
        for name, count in Counter(schema["function"]["name"] for schema in found.schemas).items():
            if count > 1:
                raise JobError(f"{count} tools have the name {name!r}. Rename all but one.")
        return found

    async def call(
        self, interface: EpisodeInterface, call: ToolCall, row: dict[str, Any], seed: int
    ) -> ToolResult:
        """Of a tool that is not the environment's."""
        async with self._calls:
            if isinstance(owner := interface.owners[call.name], int):
                return await self._servers[owner].call(call.name, call.arguments, self._timeout)
            async with self.processes.lease() as process:
                number = list(interface.owners).index(call.name)
                what = f"The tool {call.name}"
                return await process.call(what, self._timeout, "call_tool", number, call.arguments, row, seed)

    async def close(self) -> None:
        self.processes.close()
        await asyncio.gather(*(server.close() for server in self._servers))


def packed_code(generation: Generation) -> bytes:
    """Only a fork server unpacks it, with the import path of this process. It is empty if there is no Python code."""
    own = [tool for tool in generation.tools if not is_mcp_server(tool)]
    if not (own or generation.reward_source):
        return b""
    try:
        spec = cloudpickle.dumps(
            UserCodeSpec(own, generation.environment, generation.agent, generation.max_turns)
        )
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise JobError(f"it cannot be sent to another process ({error}). Give it as FILE.py:name.") from None
    return framed(([str(Path(folder).absolute()) for folder in sys.path], spec))


def describe_interface(generation: Generation) -> EpisodeInterface:
    """Loads the user's code in a process of its own, and asks each server."""

    async def describe() -> EpisodeInterface:
        toolbox = Toolbox(generation, packed_code(generation))
        try:
            return await toolbox.describe()
        finally:
            await toolbox.close()

    try:
        with ThreadPoolExecutor(1) as thread:  # the caller may have a loop running, as a notebook has
            return thread.submit(asyncio.run, describe()).result()
    except JobError as error:
        raise JobError(f"{generation.episode_keys}: {error}") from None
