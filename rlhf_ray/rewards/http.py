"""An HTTP endpoint in OpenRLHF's protocol as a reward.

A request that fails gives a `ScoreFailure`, which says whether the samples or the service are to blame. No message
shows the API key or the URL's query.
"""

import json
import os
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import SplitResult, urlsplit

from ..errors import JobError
from ..util.redaction import redact, remember_secret
from .conventions import RewardInput, openrlhf_arguments, timed_out
from .replies import ScoreFailure, ScoreReply, is_one_number, read_reply
from .scores import RewardSample, Scores
from .scoring import MAX_FAILURE_RATE, TIMEOUT_SECONDS, RetryingScorer
from .transport import NO_ANSWER, PATIENCE_SECONDS, RETRIES, Answer, Endpoint

_WORTH_RETRYING = (408, 425)  # besides 5xx


class _OneNumber(Exception):
    """The server scores one sample a request, which is how OpenRLHF now asks."""


class _Outcome(NamedTuple):
    """The result of one request, and whether trying again could change it."""

    result: ScoreReply | ScoreFailure
    may_change: bool


class HttpReward:
    """POSTs {"query", "prompts", "labels"} and reads {"rewards", "scores", "extra_logs"}."""

    connections = 8
    wanted = 'JSON with "rewards"'
    sample_can_hang = True  # as a program does that a server runs

    def __init__(
        self,
        url: str,
        *,
        name: str | None = None,
        timeout: float = TIMEOUT_SECONDS,
        retries: int = RETRIES,
        patience: float = PATIENCE_SECONDS,
        api_key_env: str | None = None,
        chunk_size: int | None = None,
        max_failure_rate: float = MAX_FAILURE_RATE,
    ) -> None:
        parts = _checked_url(url)
        self.name = name or parts.path.strip("/").rpartition("/")[2] or "get_reward"
        self.chunked = True
        if retries < 0:
            raise JobError(f"Reward {self.name}: retries is {retries}; it must be 0 or more.")
        key = None if api_key_env is None else _api_key(self.name, api_key_env)
        if not parts.path.strip("/"):
            url = parts._replace(path="/get_reward").geturl()
        self._endpoint = Endpoint(url, key=key, timeout=timeout, patience=patience)
        self._timeout = timeout
        self._retries = retries
        self._chunk_size = chunk_size
        self._scorer = RetryingScorer(self.name, timeout, chunk_size, max_failure_rate)

    def start(self) -> None:
        """The server is not asked yet: it may still be starting, and requests are retried."""
        self._endpoint.open()

    def score(self, samples: Sequence[RewardSample], step: int, whole_step: bool = True) -> Scores:
        self._endpoint.renew_patience()
        try:
            return self._scorer.score(
                samples,
                self._attempt,
                chunk_size=self._chunk_size,
                threads=self.connections,
                whole_step=whole_step,
                step=step,
            )
        except _OneNumber:
            self._chunk_size = 1
            return self.score(samples, step, whole_step)

    def close(self) -> None:
        self._endpoint.close()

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

    def blames_samples(self, answer: Answer) -> bool:
        """Whether one bad sample, or too many, can have caused this error."""
        return answer.status in (400, 413, 422, 500)

    def post(self, calls: list[RewardInput]) -> Answer:
        return self._endpoint.post(json.dumps(self.request_for(calls), default=str).encode())

    def _attempt(self, calls: list[RewardInput], first: bool) -> ScoreReply | ScoreFailure:
        """The parts of a failed request get one try each, which keeps an outage short."""
        outcome = self._endpoint.retry_while(
            may_change=lambda outcome: outcome.may_change,
            attempt=partial(self._request_scores, calls),
            retries=self._retries if first else 0,
        )
        return outcome.result

    def _request_scores(self, calls: list[RewardInput]) -> _Outcome:
        url = self._endpoint.shown
        try:
            answer = self.post(calls)
        except TimeoutError:
            failure = ScoreFailure(f"{url}: {timed_out(self._timeout)}", outage=not self.sample_can_hang)
            return _Outcome(failure, may_change=True)
        except NO_ANSWER as error:
            cause = getattr(error, "reason", error)
            return _Outcome(_outage(f"{url} cannot be reached: {cause}"), may_change=True)
        shown = answer.content[:1000].decode(errors="replace")
        reason = f"{url} answered HTTP {answer.status}: {shown}"
        if answer.asks_to_wait:
            return _Outcome(_outage(f"{reason}\nTo wait for longer, raise its `patience`."), may_change=False)
        if answer.status >= 300:
            failure = ScoreFailure(reason) if self.blames_samples(answer) else _outage(reason)
            return _Outcome(failure, may_change=answer.status >= 500 or answer.status in _WORTH_RETRYING)
        try:
            returned = json.loads(answer.content)
        except (ValueError, RecursionError):
            returned = None
        reply = self.reply_from(returned, len(calls))
        if reply is None:
            return _Outcome(
                _outage(f"{url} answered {shown!r}, which is not {self.wanted}."), may_change=True
            )
        return _Outcome(reply, may_change=False)


def _checked_url(url: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not url.isascii() or " " in url:
        raise JobError(f"The reward url {redact(url)!r} is not like http://HOST:PORT/get_reward.")
    if parts.username is not None:
        raise JobError(f"The reward url for {parts.hostname} has a user name, which is not supported.")
    return parts


def _outage(reason: str) -> ScoreFailure:
    return ScoreFailure(reason, divisible=False, outage=True)


def _api_key(reward: str, variable: str) -> str:
    """From the environment, since the job is saved in the run's folder."""
    key = os.environ.get(variable, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise JobError(
            f"Reward {reward}: api_key_env must name an environment variable that holds the key, as printable "
            "ASCII, but that variable " + ("holds other characters." if key else "is not set.")
        )
    remember_secret(key)
    return key
