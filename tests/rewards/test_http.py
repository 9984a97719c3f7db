"""HttpReward against a real server on loopback."""

import threading
import time

import pytest

from rlhf_ray import __version__
from rlhf_ray.errors import JobError, RunError
from rlhf_ray.rewards.http import HttpReward

from .samples import samples


def lengths(request):
    return 200, {"rewards": [len(query) for query in request["query"]], "extra_logs": {"load": 3}}


def test_a_server_that_fails_twice_then_answers(server):
    server.answer = lambda request: (503, "busy") if len(server.requests) <= 2 else lengths(request)
    scores = HttpReward(server.url).score(samples(["a", "bb"], label=[42, "42"]), 1)
    assert (scores.values.tolist(), scores.failed.any(), scores.metrics) == ([8, 9], False, {"load": 3})
    sent = {"query": ["Q:a<eos>", "Q:bb<eos>"], "prompts": ["Q:", "Q:"], "labels": [42, "42"]}
    assert server.requests == [("/get_reward", sent)] * 3


@pytest.mark.parametrize(
    ("status", "requests", "message"),
    [(503, 2, "HTTP 503"), (500, 10, "HTTP 500"), (404, 1, "HTTP 404"), (200, 2, 'not JSON with "rewards"')],
)
def test_a_server_that_always_fails_is_asked_only_so_often(server, status, requests, message):
    server.answer = lambda request: (status, "down")
    failures = HttpReward(server.url, retries=1).score(samples(range(8)), 1).failures
    assert all(message in failure.reason and failure.outage == (status != 500) for failure in failures)
    assert len(server.requests) <= requests


def test_a_server_that_is_gone_stops_the_run(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(RunError, match="cannot be reached"):
        HttpReward(server.url, retries=0, chunk_size=1).score(samples(range(1000)), 1, whole_step=False)


def test_a_sample_that_hangs_the_server_fails_alone(server):
    release = threading.Event()

    def answer(request):
        if "Q:3<eos>" in request["query"]:
            release.wait(60)
        return lengths(request)

    server.answer = answer
    scores = HttpReward(server.url, timeout=4, retries=0).score(samples(range(8)), 1)
    release.set()
    assert scores.failed.nonzero()[0].tolist() == [3]


@pytest.mark.parametrize("url", ["localhost:8000", "file:///reward", "http://127.0.0.1:port/", "http://"])
def test_a_wrong_url(url):
    with pytest.raises(JobError, match="is not like http://HOST:PORT"):
        HttpReward(url)


def test_an_api_key_comes_from_the_environment(server, monkeypatch):
    server.answer = lengths
    monkeypatch.setenv("REWARD_KEY", "sesame\n")
    HttpReward(server.url, api_key_env="REWARD_KEY").score(samples(["a"]), 1)
    assert server.authorization == "Bearer sesame"
    HttpReward(server.url).score(samples(["a"]), 1)
    assert server.authorization is None
    monkeypatch.delenv("REWARD_KEY")
    with pytest.raises(JobError, match=r"api_key_env.*is not set"):
        HttpReward(server.url, api_key_env="REWARD_KEY")


def test_a_server_that_answers_with_one_number_is_asked_for_each_sample(server):
    server.answer = lambda request: (200, {"rewards": len(request["query"][0])})
    assert HttpReward(server.url).score(samples(["a", "bb", "ccc"]), 1).values.tolist() == [8, 9, 10]


@pytest.mark.parametrize("headers", [[("Retry-After", "1")], []])
def test_a_server_that_asks_to_wait_is_waited_for_beyond_the_retries(server, headers):
    times = []

    def answer(request):
        times.append(time.monotonic())
        return (429, "slow down", *headers) if len(times) <= 2 else lengths(request)

    server.answer = answer
    assert HttpReward(server.url, retries=0).score(samples("a"), 1).values.tolist() == [8]
    assert not headers or min(times[1] - times[0], times[2] - times[1]) >= 1
    assert server.agent == f"rlhf-ray/{__version__}"


def test_a_wait_beyond_its_patience_is_an_outage_that_shows_no_key(server, monkeypatch):
    monkeypatch.setenv("REWARD_KEY", "open-sesame")
    server.answer = lambda request: (
        429,
        "open-sesame has no quota",
        ("Retry-After", "Fri, 01 Jan 2100 00:00:00 GMT"),
    )
    reward = HttpReward(f"{server.url}/score?key=abracadabra", api_key_env="REWARD_KEY")
    (failure,) = reward.score(samples("a"), 1).failures
    assert failure.outage and "*** has no quota" in failure.reason and "abracadabra" not in failure.reason
    assert len(server.requests) == 1


def test_the_key_does_not_follow_a_redirect(server, monkeypatch):
    monkeypatch.setenv("REWARD_KEY", "sesame")
    server.answer = lambda request: (302, "moved", ("Location", f"{server.url}/elsewhere"))
    HttpReward(server.url, api_key_env="REWARD_KEY").score(samples("a"), 1)
    assert (server.authorization, server.redirected_authorization) == ("Bearer sesame", None)


def test_closing_ends_a_wait(server):
    reward = HttpReward(server.url, patience=100_000)

    def answer(request):
        reward.close()
        return 429, "slow down", ("Retry-After", "10000")

    server.answer = answer
    with pytest.raises(RunError, match="was closed"):
        reward.score(samples("a"), 1)
