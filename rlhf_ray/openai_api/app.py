"""The HTTP side, as an ASGI application: the API key, the limits, routes, errors and event streams.

- The key and the queue are checked before a route is looked up or a body is read.
- Every failure is answered in the shape of OpenAI's errors. An unexpected one shows only its type.
- A stream's events are closed however the stream ends, which stops the work behind them.
"""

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
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route, Router
from starlette.types import Message, Receive, Scope, Send

log = logging.getLogger(__name__)

Json = dict[str, Any]
Events = AsyncGenerator[Json, None]
Handler = Callable[[bytes], Awaitable[Json | Events]]
Body = TypeVar("Body", bound=pydantic.BaseModel)

_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    """An answer in the shape of OpenAI's errors. `param` is the request's key at fault."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None):
        super().__init__(message)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Service(Protocol):
    """What an `ApiApp` serves."""

    @property
    def routes(self) -> Mapping[str, tuple[str, Handler]]:
        """By path, the method and its handler."""

    @property
    def healthy(self) -> bool: ...


@dataclass(frozen=True)
class AdmissionOptions:
    """Which requests are let in."""

    key_digest: bytes | None = None  # SHA-256, so that the API key itself never enters Ray's stores
    max_requests: int = 256
    max_request_mib: float = 8


class ApiApp:
    """Serves a service's routes. When a client goes away, Ray Serve cancels its call, and so the work behind it."""

    def __init__(self, service: Service, options: AdmissionOptions) -> None:
        self.service = service
        self._options = options
        self._running = 0
        routes = []
        for path, (method, handler) in service.routes.items():
            endpoint = partial(_answer_request, handler, options.max_request_mib)
            routes.append(Route(path, endpoint, methods=[method]))
        self._router = Router(routes, redirect_slashes=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            # The router answers lifespan events, and closes websockets.
            return await self._router(scope, receive, send)
        # Routes are whole paths, also under Ray Serve's prefix. With an "app", the router raises its refusals.
        scope = {**scope, "path": scope["path"].rstrip("/"), "root_path": "", "app": self}
        receive = partial(_receive_or_disconnect, receive)
        self._running += 1
        try:
            self._admit_request(Request(scope))
            await self._router(scope, receive, send)
        except HTTPException as refusal:
            await _error_response(self._explain_refusal(refusal, scope))(scope, receive, send)
        except ApiError as error:
            await _error_response(error)(scope, receive, send)
        except ClientDisconnect:
            pass
        finally:
            self._running -= 1

    def _admit_request(self, request: Request) -> None:
        wanted = self._options.key_digest
        if wanted and not hmac.compare_digest(key_digest_of(request), wanted):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise ApiError(message, status=401, code="invalid_api_key")
        if self._running > self._options.max_requests:
            message = (
                f"The queue is full, at {self._options.max_requests} requests (--max-requests). Try again."
            )
            raise ApiError(message, status=429, code="queue_full")

    def _explain_refusal(self, refusal: HTTPException, scope: Scope) -> ApiError:
        path = scope["path"]
        if refusal.status_code == 405:
            allowed = (refusal.headers or {})["Allow"].split(", ")
            return ApiError(
                f"{path} takes {' or '.join(sorted(allowed))}, not {scope['method']}.", status=405
            )
        known = ", ".join(self.service.routes)
        return ApiError(f"There is no {path:.200}. This server has {known}.", status=404)


class _EventStream(StreamingResponse):
    """Server-sent events."""

    def __init__(self, events: Events) -> None:
        super().__init__(
            _event_lines(events), headers={"Cache-Control": "no-cache"}, media_type="text/event-stream"
        )
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._events):
            await super().__call__(scope, receive, send)


async def _answer_request(handler: Handler, max_mib: float, request: Request) -> Response:
    try:
        answer = await handler(await _read_body(request, max_mib))
        if isinstance(answer, dict):
            return _json_response(answer)
        return _EventStream(answer)
    except ClientDisconnect:
        raise
    except Exception as error:
        return _error_response(_as_api_error(error))


async def _read_body(request: Request, max_mib: float) -> bytes:
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > max_mib * 2**20:
            advice = "Send it in parts, or with smaller images."
            message = f"The request is larger than {max_mib:g} MiB (--max-request-mib). {advice}"
            raise ApiError(message, status=413, code="request_too_large")
    return bytes(body)


def key_digest_of(request: HTTPConnection) -> bytes:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    return hashlib.sha256(key.strip().encode()).digest() if scheme.lower() == "bearer" else b""


def parse_body(kind: type[Body], body: bytes) -> Body:
    """Reads a request's JSON as `kind`. Raises ApiError, which names the first key at fault."""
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


async def _receive_or_disconnect(receive: Receive) -> Message:
    """Ray Serve may tell of a client that has left by raising, with an error of its own."""
    try:
        return await receive()
    except Exception:
        return {"type": "http.disconnect"}


async def _event_lines(events: Events) -> AsyncGenerator[str, None]:
    """The status has been sent by now, so a failure becomes the last event."""
    try:
        async for event in events:
            named = f"event: {event['type']}\n" if "type" in event else ""  # as the Responses API has them
            yield f"{named}data: {json.dumps(event)}\n\n"
    except Exception as error:
        yield f"data: {json.dumps(_as_api_error(error).body)}\n\n"
    else:
        yield "data: [DONE]\n\n"


def _json_response(content: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(content), status, headers, JSONResponse.media_type)


def _error_response(error: ApiError) -> Response:
    return _json_response(error.body, error.status, _ERROR_HEADERS.get(error.status))


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    log.error("A request failed.", exc_info=error)
    return ApiError(f"The server failed with {type(error).__name__}. Its log has the cause.", status=500)
