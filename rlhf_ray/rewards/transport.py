"""Sends a reward's requests, and tries them again for as long as that can help.

- Every wait is bounded: a request by `timeout`, a server's demands to wait by `patience`, and both by `close`.
- The API key goes to the given URL alone, and never follows a redirect.
- The environment's proxies are used, except for this machine.

tenacity runs the retries. urllib3's `Retry` cannot: it judges a reply without its body, and nothing ends its sleep.
"""

import logging
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from http.client import HTTPException
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import tenacity
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from ..errors import RunError
from ..version import __version__

log = logging.getLogger(__name__)

RETRIES = 5
PATIENCE_SECONDS = 600.0
NO_ANSWER = (OSError, HTTPException)

_BACKOFF = tenacity.wait_exponential(multiplier=0.25, max=30)  # seconds
_NOTABLE_SECONDS = 10.0  # of waiting, which the log mentions
_MAX_REPLY_BYTES = 64 * 2**20
_TOO_MANY_REQUESTS = 429

_Result = TypeVar("_Result")


class Answer(NamedTuple):
    """A server's reply, whatever its status."""

    status: int
    content: bytes
    retry_after: float | None = None  # seconds

    @property
    def asks_to_wait(self) -> bool:
        return self.status == _TOO_MANY_REQUESTS or (self.status >= 400 and self.retry_after is not None)


class Endpoint:
    """A URL that takes JSON. Any number of threads may use it."""

    def __init__(self, url: str, key: str | None, timeout: float, patience: float) -> None:
        """A server that asks every request to wait is waited for `patience` seconds."""
        parts = urlsplit(url)
        self.shown = f"{parts.scheme}://{parts.netloc}{parts.path}"
        self._url = url
        self._key = key
        self._local = parts.hostname in ("localhost", "127.0.0.1", "::1")
        self._timeout = timeout
        self._patience = patience
        self._closed = threading.Event()
        self._refused_since: float | None = None  # unless it has taken a request since
        self._announced = False

    def open(self) -> None:
        self._closed.clear()

    def close(self) -> None:
        self._closed.set()

    def renew_patience(self) -> None:
        self._refused_since = None

    def post(self, body: bytes) -> Answer:
        """Waits while the server asks for that. Raises one of `NO_ANSWER` if there is no answer."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_result(lambda answer: answer.asks_to_wait),
            wait=_asked_pause_seconds,
            stop=self._runs_out_of_patience,
            before_sleep=self._announce_long_wait,
            sleep=self._pause,
            retry_error_callback=_last_result,
        )
        answer = retrying(self._post_once, body)
        if not answer.asks_to_wait:
            self.renew_patience()
        return answer

    def retry_while(
        self, may_change: Callable[[_Result], bool], attempt: Callable[[], _Result], retries: int
    ) -> _Result:
        """Repeats `attempt` up to `retries` times while its result `may_change`, and returns the last result."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_result(may_change),
            wait=_BACKOFF,
            stop=tenacity.stop_after_attempt(1 + retries),
            sleep=self._pause,
            retry_error_callback=_last_result,
        )
        return retrying(attempt)

    def _pause(self, seconds: float) -> None:
        self._closed.wait(seconds)

    def _refused_seconds(self, state: tenacity.RetryCallState) -> float:
        """For how long the server will have taken no thread's request, once the coming pause is over."""
        now = time.monotonic()
        since = self._refused_since or now
        self._refused_since = since
        return now + state.upcoming_sleep - since

    def _runs_out_of_patience(self, state: tenacity.RetryCallState) -> bool:
        return self._refused_seconds(state) > self._patience

    def _announce_long_wait(self, state: tenacity.RetryCallState) -> None:
        if self._announced or self._refused_seconds(state) < _NOTABLE_SECONDS:
            return
        self._announced = True
        status = _last_result(state).status
        log.info("%s answers HTTP %d. Waiting for up to %g s.", self.shown, status, self._patience)

    def _post_once(self, body: bytes) -> Answer:
        if self._closed.is_set():
            raise RunError("was closed.")
        deadline = time.monotonic() + self._timeout
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if self._local else None))
        # Cloudflare refuses urllib's own name.
        headers = {"Content-Type": "application/json", "User-Agent": f"rlhf-ray/{__version__}"}
        request = urllib.request.Request(self._url, body, headers)
        if self._key:  # a redirect may lead to another host, which must not get the key
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        try:
            response = opener.open(request, timeout=min(self._timeout, 1e6))
        except urllib.error.HTTPError as error:
            response = error
        content = bytearray()
        with response:
            # The socket's timeout is for each read, so alone it would let a reply trickle in for ever.
            while len(content) < _MAX_REPLY_BYTES:
                block = response.read1(2**16)
                if not block:
                    break
                if time.monotonic() > deadline:
                    raise TimeoutError
                content += block
        retry_after = _seconds_in(response.headers.get("Retry-After"))
        return Answer(response.status, bytes(content), retry_after)


def _last_result(state: tenacity.RetryCallState) -> Any:
    assert state.outcome is not None
    return state.outcome.result()


def _asked_pause_seconds(state: tenacity.RetryCallState) -> float:
    return _last_result(state).retry_after or _BACKOFF(state)


def _seconds_in(retry_after: str | None) -> float | None:
    """The header holds seconds or a date."""
    try:
        return None if retry_after is None else Retry().parse_retry_after(retry_after)
    except InvalidHeader:
        return None
