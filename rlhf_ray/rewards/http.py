"""An HTTP endpoint in OpenRLHF's protocol as a reward."""

import json
import os
import time
import urllib.error
import urllib.request
from collections.abc import Sequence
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit

from ..errors import JobError, RunError
from .conventions import RewardInput, openrlhf_arguments, timed_out
from .replies import ScoreFailure, ScoreReply, is_one_number, read_reply
from .scores import RewardSample, Scores
from .scoring import MAX_FAILURE_RATE, TIMEOUT_SECONDS, RetryingScorer

_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.25, 30.0
_MAX_REPLY_BYTES = 64 * 2**20
_ABOUT_THE_SAMPLES = (400, 413, 422, 500)  # statuses that one bad sample, or too many, can cause
_WORTH_RETRYING = (408, 425, 429)  # besides 5xx


class _OneNumber(Exception):
    """The server scores one sample a request, which is how OpenRLHF now asks."""


class HttpReward:
    """POSTs {"query", "prompts", "labels"} and reads {"rewards", "scores", "extra_logs"}."""

    connections, wanted = 8, 'JSON with "rewards"'

    def __init__(
        self,
        url: str,
        *,
        name: str | None = None,
        timeout: float = TIMEOUT_SECONDS,
        retries: int = 5,
        api_key_env: str | None = None,
        chunk_size: int | None = None,
        max_failure_rate: float = MAX_FAILURE_RATE,
    ) -> None:
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid or not url.isascii() or " " in url:
            raise JobError(f"The reward url {url!r} is not like http://HOST:PORT/get_reward.")
        if parts.username is not None:
            raise JobError(f"The reward url for {parts.hostname} has a user name, which is not supported.")
        self.name = name or parts.path.strip("/").rpartition("/")[2] or "get_reward"
        self.chunked = True
        if retries < 0:
            raise JobError(f"Reward {self.name}: retries is {retries}; it must be 0 or more.")
        self._key = None if api_key_env is None else _api_key(self.name, api_key_env)
        self._url = url if parts.path.strip("/") else parts._replace(path="/get_reward").geturl()
        self._shown = self._url.partition("?")[0]  # a query may hold a key
        self._local = parts.hostname in ("localhost", "127.0.0.1", "::1")
        self._timeout, self._retries = timeout, retries
        self._chunk_size = chunk_size
        self._scorer = RetryingScorer(self.name, timeout, chunk_size, max_failure_rate)
        self._closed = False

    def start(self) -> None:
        """The server is not asked yet: it may still be starting, and requests are retried."""
        self._closed = False

    def score(self, samples: Sequence[RewardSample], step: int) -> Scores:
        try:
            return self._scorer.score(samples, self._attempt, self._chunk_size, self.connections)
        except _OneNumber:
            self._chunk_size = 1
            return self.score(samples, step)

    def close(self) -> None:
        self._closed = True

    def request_for(self, calls: list[RewardInput]) -> dict[str, Any]:
        queries, prompts, labels = openrlhf_arguments(calls)
        return {"query": queries, "prompts": prompts, "labels": labels}

    def reply_from(self, returned: Any, count: int) -> ScoreReply | None:
        """None if the server's JSON is not of its protocol."""
        if not isinstance(returned, dict) or "rewards" not in returned:
            return None
        if count > 1 and is_one_number(returned):
            raise _OneNumber
        return read_reply(returned, count)

    def _attempt(self, calls: list[RewardInput], first: bool) -> ScoreReply | ScoreFailure:
        """The parts of a failed request get one try each, which keeps an outage short."""
        body = json.dumps(self.request_for(calls), default=str).encode()
        result, retry = self._request(body, len(calls))
        for number in range(self._retries if first else 0):
            if not retry:
                break
            time.sleep(min(_FIRST_PAUSE_SECONDS * 2**number, _MAX_PAUSE_SECONDS))
            result, retry = self._request(body, len(calls))
        return result

    def _request(self, body: bytes, count: int) -> tuple[ScoreReply | ScoreFailure, bool]:
        """The result, and whether trying again could change it."""
        if self._closed:
            raise RunError("was closed.")
        try:
            status, content = self._post(body)
        except (OSError, HTTPException) as error:
            cause = getattr(error, "reason", error)
            if isinstance(error, TimeoutError):
                return ScoreFailure(f"{self._shown}: {timed_out(self._timeout)}"), True
            return ScoreFailure(f"{self._shown} cannot be reached: {cause}", divisible=False), True
        shown = content[:1000].decode(errors="replace")
        if status >= 300:
            failure = ScoreFailure(
                f"{self._shown} answered HTTP {status}: {shown}", status in _ABOUT_THE_SAMPLES
            )
            return failure, status >= 500 or status in _WORTH_RETRYING
        try:
            returned = json.loads(content)
        except (ValueError, RecursionError):
            returned = None
        if reply := self.reply_from(returned, count):
            return reply, False
        return ScoreFailure(
            f"{self._shown} answered {shown!r}, which is not {self.wanted}.", divisible=False
        ), True

    def _post(self, body: bytes) -> tuple[int, bytes]:
        deadline = time.monotonic() + self._timeout
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if self._local else None))
        request = urllib.request.Request(self._url, body, {"Content-Type": "application/json"})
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
        return response.status, bytes(content)


def _api_key(reward: str, variable: str) -> str:
    """From the environment, since the job is saved in the run's folder."""
    key = os.environ.get(variable, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise JobError(
            f"Reward {reward}: api_key_env must name an environment variable that holds the key, as printable "
            "ASCII, but that variable " + ("holds other characters." if key else "is not set.")
        )
    return key
