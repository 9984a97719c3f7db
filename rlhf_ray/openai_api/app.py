"""The HTTP side, as an ASGI application: the API key, the limits, routes, errors and event streams."""

import hashlib
import hmac
import json
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

import pydantic
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Router
from starlette.types import Message, Receive, Scope, Send

log = logging.getLogger(__name__)

Json = dict[str, Any]
Events = AsyncGenerator[Json, None]
Handler = Callable[[bytes], Awaitable[Json | Events]]
Body = TypeVar("Body", bound=pydantic.BaseModel)


class ApiError(Exception):
    """An answer in the shape of OpenAI's errors. `param` is the request's key at fault."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None):
        super().__init__(message)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Service(Protocol):
    @property
    def routes(self) -> Mapping[str, tuple[str, Handler]]:
        """By path, the method and its handler."""

    @property
    def healthy(self) -> bool: ...


@dataclass(frozen=True)
class AdmissionOptions:
    key_digest: bytes | None = None  # SHA-256, so that the API key itself never enters Ray's stores
    max_requests: int = 256
    max_request_mib: float = 8


class ApiApp:
    """When a client goes away, Ray Serve cancels its call of this, and so the work behind it."""

    def __init__(self, service: Service, options: AdmissionOptions) -> None:
        self.service, self._options, self._running = service, options, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await Router()(scope, receive, send)  # it answers lifespan events, and closes websockets
        receive = partial(_received, receive)
        self._running += 1
        try:
            answer = await self._answer(Request(scope, receive))
            if isinstance(answer, Response):
                return await answer(scope, receive, send)
            async with aclosing(answer):
                stream = StreamingResponse(
                    _lines(answer), 200, {"Cache-Control": "no-cache"}, "text/event-stream"
                )
                await stream(scope, receive, send)
        except ClientDisconnect:
            pass
        finally:
            self._running -= 1

    async def _answer(self, request: Request) -> Response | Events:
        try:
            self._admit(request)
            answer = await self._handler(request)(await self._read(request))
            return _json(answer) if isinstance(answer, dict) else answer
        except ClientDisconnect:
            raise
        except Exception as error:
            known = _as_api_error(error)
            headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(known.status)
            return _json(known.body, known.status, headers)

    def _admit(self, request: Request) -> None:
        wanted = self._options.key_digest
        if wanted and not hmac.compare_digest(key_digest_of(request), wanted):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise ApiError(message, status=401, code="invalid_api_key")
        if self._running > self._options.max_requests:
            message = (
                f"The queue is full, at {self._options.max_requests} requests (--max-requests). Try again."
            )
            raise ApiError(message, status=429, code="queue_full")

    def _handler(self, request: Request) -> Handler:
        path, routes = request.scope["path"].rstrip("/"), self.service.routes
        if path not in routes:
            raise ApiError(f"There is no {path:.200}. This server has {', '.join(routes)}.", status=404)
        method, handler = routes[path]
        if request.method != method:
            raise ApiError(f"{path} takes {method}, not {request.method}.", status=405)
        return handler

    async def _read(self, request: Request) -> bytes:
        body, mib = bytearray(), self._options.max_request_mib
        async for part in request.stream():
            body += part
            if len(body) > mib * 2**20:
                message = f"The request is larger than {mib:g} MiB (--max-request-mib). Send it in parts."
                raise ApiError(message, status=413, code="request_too_large")
        return bytes(body)


def key_digest_of(request: HTTPConnection) -> bytes:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    return hashlib.sha256(key.strip().encode()).digest() if scheme.lower() == "bearer" else b""


def parse_body(kind: type[Body], body: bytes) -> Body:
    try:
        return kind.model_validate_json(body)
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False)[0]
        param = ".".join(map(str, first["loc"]))[:200]
        if first["type"] == "extra_forbidden":
            raise ApiError(f"{param} is not supported.", param, code="unsupported_parameter") from None
        raise ApiError(
            f"{param or 'The body must be a JSON object'}: {first['msg']}.", param or None
        ) from None


async def _received(receive: Receive) -> Message:
    """Ray Serve may tell of a client that has left by raising, with an error of its own."""
    try:
        return await receive()
    except Exception:
        return {"type": "http.disconnect"}


async def _lines(events: Events) -> AsyncGenerator[str, None]:
    """The status has been sent by now, so a failure becomes the last event."""
    try:
        async for event in events:
            named = f"event: {event['type']}\n" if "type" in event else ""  # as the Responses API has them
            yield f"{named}data: {json.dumps(event)}\n\n"
    except Exception as error:
        yield f"data: {json.dumps(_as_api_error(error).body)}\n\n"
    else:
        yield "data: [DONE]\n\n"


def _json(content: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(content), status, headers, JSONResponse.media_type)


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    log.error("A request failed.", exc_info=error)
    return ApiError(f"The server failed with {type(error).__name__}. Its log has the cause.", status=500)
