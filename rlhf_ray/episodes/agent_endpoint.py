"""The OpenAI-compatible endpoint that agents call. It listens on loopback, and knows only the keys of live episodes."""

import asyncio
import hashlib
import secrets
import socket
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import uvicorn
from starlette.requests import HTTPConnection
from starlette.types import Receive, Scope, Send

from ..openai_api.app import AdmissionOptions, ApiApp, key_digest_of
from .agent_session import RETRYING, AgentSession
from .episode import Episode
from .process_pool import ProcessPool, noting_fault

MAX_REQUEST_MIB = 32


class AgentEndpoint:
    def __init__(self, processes: ProcessPool, model: str, timeout: float) -> None:
        self._processes, self._model, self._timeout = processes, model, timeout
        self._apps: dict[bytes, ApiApp] = {}  # by the digest of an episode's key
        nothing: Any = SimpleNamespace(routes={})
        self._locked = ApiApp(nothing, AdmissionOptions(secrets.token_bytes(32)))
        listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self._url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        options: dict[str, Any] = {"log_config": None, "access_log": False, "lifespan": "off", "ws": "none"}
        self._server = uvicorn.Server(
            uvicorn.Config(self._route, interface="asgi3", timeout_keep_alive=600, **options)
        )
        self._server.capture_signals = nullcontext  # type: ignore[assignment,method-assign]
        self._serving = asyncio.create_task(self._server.serve([listener]))

    async def __call__(self, episode: Episode) -> None:
        """Plays it."""
        key, session = secrets.token_urlsafe(32), AgentSession(episode, self._model)
        digest = hashlib.sha256(key.encode()).digest()
        self._apps[digest] = ApiApp(session, AdmissionOptions(digest, max_request_mib=MAX_REQUEST_MIB))
        try:
            async with self._processes.lease() as process:
                arguments = episode.example.source, self._url, key, self._model, episode.key
                agent = asyncio.create_task(process.call("The agent", None, "run_agent", *arguments))
                with noting_fault(episode):
                    await session.serve_agent(agent, process, self._timeout)
        finally:
            del self._apps[digest]

    async def close(self) -> None:
        self._server.should_exit = self._server.force_exit = True
        await asyncio.wait([self._serving], timeout=5)

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HTTPConnection(scope)
        RETRYING.set(request.headers.get("x-stainless-retry-count", "0") != "0")  # as OpenAI's clients say it
        await self._apps.get(key_digest_of(request), self._locked)(scope, receive, send)
