"""Sends a reward's requests, and tries them again for as long as that can help."""

import logging
import threading
import time
import urllib.error
import urllib.request
from http.client import HTTPException
from typing import NamedTuple
from urllib.parse import urlsplit

from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from ..errors import RunError
from ..version import __version__

log = logging.getLogger(__name__)

RETRIES = 5
PATIENCE_SECONDS = 600.0

_FIRST_PAUSE_SECONDS = 0.25
_MAX_PAUSE_SECONDS = 30.0
_NOTABLE_SECONDS = 10.0  # of waiting, which the log mentions
_MAX_REPLY_BYTES = 64 * 2**20
_TOO_MANY_REQUESTS = 429


class Answer(NamedTuple):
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
        """Waits while the server asks for that. Raises OSError or HTTPException if there is no answer."""
        tries = 0
        while True:
            answer = self._post_once(body)
            if not answer.asks_to_wait:
                self._refused_since = None
                return answer
            now = time.monotonic()
            since = self._refused_since or now
            self._refused_since = since
            pause = max(answer.retry_after or 0.0, _backoff_seconds(0 if answer.retry_after else tries))
            if now + pause - since > self._patience:
                return answer
            if now + pause - since >= _NOTABLE_SECONDS and not self._announced:
                self._announced = True
                log.info(
                    "%s answers HTTP %d. Waiting for up to %g s.", self.shown, answer.status, self._patience
                )
            self._closed.wait(pause)
            tries += 1

    def pause_before_retry(self, number: int) -> None:
        self._closed.wait(_backoff_seconds(number))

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
            while len(content) < _MAX_REPLY_BYTES and (block := response.read1(2**16)):
                if time.monotonic() > deadline:
                    raise TimeoutError
                content += block
        return Answer(response.status, bytes(content), _seconds_in(response.headers.get("Retry-After")))


NO_ANSWER = (OSError, HTTPException)


def _backoff_seconds(number: int) -> float:
    return min(_FIRST_PAUSE_SECONDS * 2 ** min(number, 16), _MAX_PAUSE_SECONDS)


def _seconds_in(retry_after: str | None) -> float | None:
    """The header holds seconds or a date."""
    try:
        return None if retry_after is None else Retry().parse_retry_after(retry_after)
    except InvalidHeader:
        return None
