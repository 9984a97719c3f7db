"""All that a job's episodes can call on: its Python code in processes, and its MCP servers."""

import asyncio
import pickle
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from pathlib import Path
from typing import Any

import cloudpickle

from ..errors import JobError
from ..settings import Generation
from ..settings.episode_keys import is_mcp_server
from ..util.capped_output import CappedOutput
from .episode import EpisodeFailure
from .fork_server import framed
from .mcp_server import McpServer
from .mcp_session import McpSession
from .process_pool import LOAD_SECONDS, ProcessPool
from .results import EpisodeInterface, UserCodeSpec


class Toolbox:
    def __init__(self, generation: Generation, code: bytes, concurrency: int = 1) -> None:
        """`code` is what `packed_code` gives."""
        self._has_code = bool(code)
        self._output = CappedOutput("Tools, environments or agents")
        self.processes = ProcessPool(code, self._output.file)
        self.servers = [
            McpServer(tool["mcp"], self._output.file) for tool in generation.tools if is_mcp_server(tool)
        ]
        self.call_slots = asyncio.Semaphore(concurrency)

    async def start(self) -> None:
        """Raises JobError if any of it is out of reach."""
        if self._has_code:
            await self.processes.start()
        for server in self.servers:
            await _list_schemas(server)

    async def describe(self) -> EpisodeInterface:
        found = EpisodeInterface([], {}, None, False)
        if self._has_code:
            async with self.processes.lease() as process:
                try:
                    found = await process.call("", LOAD_SECONDS, "describe")
                except EpisodeFailure as failure:
                    raise JobError(str(failure).removeprefix(" failed:").strip()) from None
        for number, server in enumerate(self.servers):
            for schema in await _list_schemas(server):
                found.schemas.append(schema)
                found.owners[schema["function"]["name"]] = number
        for name, count in Counter(schema["function"]["name"] for schema in found.schemas).items():
            if count > 1:
                raise JobError(f"{count} tools have the name {name!r}. Rename all but one.")
        return found

    async def close(self) -> None:
        self.processes.close()
        for server in self.servers:
            server.close()
        self._output.close()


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
    """Loads the user's code in a process of its own, and asks each server. It calls no tool."""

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


async def _list_schemas(server: McpServer) -> list[dict[str, Any]]:
    async with aclosing(McpSession(server)) as session:
        return await session.list_schemas()
