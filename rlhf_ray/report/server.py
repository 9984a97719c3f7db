"""`rlhf-ray report --serve`: answers the page's questions from the run folder, on loopback.

The routes are the methods of `static/served_source.js`. They read files in the event loop on purpose: one request is
answered at a time, so the memory in use is that of one step.
"""

import json
import math
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ..errors import JobError
from .curves import thin_chart
from .following import PromptFinder
from .page import content_policy, served_page
from .run_reader import RunReader
from .samples import read_table, read_whole_samples, search_samples
from .step_file import KINDS, UNREADABLE, StepFile, list_steps

HOST = "127.0.0.1"
MAX_GROUP_SAMPLES = 256
GROUP_CHARACTERS = 16_000_000  # which the texts of a group's samples share
SHUTDOWN_SECONDS = 5


def serve_run(run: Path, port: int) -> None:
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        raise JobError(
            f"Cannot listen on port {port}: {error.strerror}. Choose another with --port."
        ) from None
    with listener, suppress(KeyboardInterrupt):
        config = uvicorn.Config(
            build_app(run), log_level="warning", ws="none", timeout_graceful_shutdown=SHUTDOWN_SECONDS
        )
        print(f"The report of {run} is at http://{HOST}:{listener.getsockname()[1]}/", flush=True)
        uvicorn.Server(config).run([listener])


def build_app(run: Path) -> Starlette:
    routes = ReportRoutes(run)
    return Starlette(
        routes=[
            Route("/", routes.send_page),
            Route("/api/overview", routes.send_overview),
            Route("/api/chart", routes.send_chart),
            Route("/api/table", routes.send_table),
            Route("/api/search", routes.send_matches),
            Route("/api/group", routes.send_group),
            Route("/api/visits", routes.send_visits),
        ],
        # Another site could point a name of its own at this machine, and then read the run as its own.
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"])],
    )


class ReportRoutes:
    def __init__(self, run: Path) -> None:
        self._reader = RunReader(run)
        self._reader.refresh()
        self._finder = PromptFinder()

    async def send_page(self, request: Request) -> Response:
        self._reader.refresh()
        return _respond(served_page(self._reader), "text/html")

    async def send_overview(self, request: Request) -> Response:
        self._reader.refresh()
        return _respond_json(self._reader.read_overview())

    async def send_chart(self, request: Request) -> Response:
        name = _read_text(request, "name")
        if name not in self._reader.charts:
            raise HTTPException(404, f"The run has no metric {name!r}.")
        first = _read_number(request, "first")
        last = _read_number(request, "last")
        if first > last:
            raise HTTPException(400, "`first` must not be after `last`.")
        return _respond_json(thin_chart(self._reader.charts[name], first, last))

    async def send_table(self, request: Request) -> Response:
        with self._open_step(request) as file:
            table = read_table(file)
        return _respond_json(table)

    async def send_matches(self, request: Request) -> Response:
        with self._open_step(request) as file:
            found = search_samples(file, _read_text(request, "text"), request.query_params.get("column", ""))
        return _respond_json(found)

    async def send_group(self, request: Request) -> Response:
        with self._open_step(request) as file:
            indices = file.find_group(_read_key(request))[:MAX_GROUP_SAMPLES]
            samples = list(read_whole_samples(file, indices, GROUP_CHARACTERS // max(len(indices), 1)))
        return _respond_json(samples)

    async def send_visits(self, request: Request) -> Response:
        folder = self._find_folder(request)
        first = int(_read_number(request, "first"))
        return _respond_json(self._finder.find_visits(folder, list_steps(folder), _read_key(request), first))

    def _find_folder(self, request: Request) -> Path:
        kind = _read_text(request, "kind")
        if kind not in KINDS:
            raise HTTPException(400, f"`kind` must be {' or '.join(KINDS)}.")
        return self._reader.path / kind

    @contextmanager
    def _open_step(self, request: Request) -> Iterator[StepFile]:
        folder = self._find_folder(request)
        step = int(_read_number(request, "step"))
        name = list_steps(folder).get(step)
        if name is None:
            raise HTTPException(404, f"{folder.name}/ has no step {step}. A resume may have set it aside.")
        try:
            with StepFile(folder / name) as file:
                yield file
        except (*UNREADABLE, ValueError, LookupError, TypeError) as error:
            raise HTTPException(422, f"{folder.name}/{name} cannot be read: {error}") from None


def _read_text(request: Request, name: str) -> str:
    if name not in request.query_params:
        raise HTTPException(400, f"`{name}` is missing.")
    return request.query_params[name]


def _read_number(request: Request, name: str) -> float:
    with suppress(ValueError):
        number = float(_read_text(request, name))
        if math.isfinite(number):
            return number
    raise HTTPException(400, f"`{name}` must be a number.")


def _read_key(request: Request) -> str:
    key = _read_text(request, "key")
    if not re.fullmatch(r"(.*/)?[0-9]{1,18}", key):
        raise HTTPException(400, "`key` must be a row's number, after its set or domain if it has one.")
    return key


def _respond_json(value: Any) -> Response:
    return _respond(json.dumps(value, separators=(",", ":")), "application/json")


def _respond(text: str, media_type: str) -> Response:
    headers = {
        "Content-Security-Policy": f"{content_policy(served=True)}; frame-ancestors 'none'",
        "Cross-Origin-Resource-Policy": "same-origin",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-store",
    }
    return Response(text.encode(errors="replace"), headers=headers, media_type=media_type)
