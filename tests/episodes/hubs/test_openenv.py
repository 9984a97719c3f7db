"""Real OpenEnv servers, by their URL and by a client's class."""

import asyncio
import os
import socket
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest

from rlhf_ray import settings
from rlhf_ray.episodes.episode import EpisodeLimits
from rlhf_ray.episodes.script import play_script
from rlhf_ray.episodes.toolbox import describe_interface, environment_rows
from rlhf_ray.errors import JobError

from ...machine import free_port, wait_for
from ..scripts import call, hosted, play, played, setup_of
from .peers import HERE, folder_of, use_peer

pytestmark = pytest.mark.slow

CLIENT = f"{HERE}/counting.py:ClimbClient"


@contextmanager
def serving(port):
    def is_listening():
        assert server.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    variables = os.environ | {"PYTHONPATH": folder_of("openenv"), "FASTMCP_CHECK_FOR_UPDATES": "off"}
    with subprocess.Popen([sys.executable, HERE / "counting.py", str(port)], env=variables) as server:
        try:
            wait_for(is_listening)
            yield server
        finally:
            server.kill()


@pytest.fixture(scope="module")
def url():
    port = free_port()
    with serving(port):
        yield f"http://127.0.0.1:{port}"


def test_steps_pay_at_their_turns_and_a_full_server_is_waited_for(model, url):
    environment = {"class": f"{url}/climb", "kwargs": {"reset": {"height": 1}}}
    generation = settings.Generation(environment=environment)
    rows = environment_rows(generation, False, 6)
    held_out = environment_rows(generation, True, None)
    assert rows == [{"seed": seed} for seed in range(6)] and not any(row in rows for row in held_out)
    setup = setup_of(model, {"environment": environment}, rows)
    # The server holds two sessions.
    first, wrong, unlucky, *others = play(
        setup, ['{"amount": 2}', "```json\n4\n```"], ["up", "7"], ["13"], *[["1", "20"]] * 3
    )
    assert first.summary.messages[0]["content"].startswith("6 to go\n\nAnswer with one action")
    assert first.said("user") == ["4 to go"] and first.summary.turn_rewards == [0.2, 1.4]
    assert wrong.said("user")[0].startswith("Error: amount: Input should be a valid integer")
    assert wrong.summary.turn_rewards == [0, 1.7] and wrong.summary.tool_errors == 1
    assert wrong.summary.tool_error_texts == wrong.said("user")[:1]
    assert "unlucky" in unlucky.summary.failure and unlucky.summary.at_fault
    assert [each.said("user") for each in others] == [["8 to go"], ["9 to go"], ["10 to go"]]


def test_refusing_to_play_is_no_cheaper_than_a_move_that_costs(model, url):
    setup = setup_of(model, {"environment": f"{url}/climb", "max_turns": 3}, [{"seed": 1}])
    played, mixed, refused, late = play(
        setup, ["-1"] * 3, ["no", "```json -1 ```", "no"], ["no"] * 3, ["0", "no", "-2"]
    )
    assert mixed.summary.turn_rewards == [-0.1, -0.1, -0.1] and late.summary.turn_rewards == [0, -0.2, -0.2]
    assert played.summary.reward == pytest.approx(-0.3) == mixed.summary.reward
    assert refused.summary.reward is None and refused.state.truncated and refused.summary.tool_errors == 3


def test_tools_are_the_models_and_may_end_the_episode(model, url):
    setup = setup_of(model, {"environment": f"{url}/safe"}, [{"prompt": "Hurry.", "seed": 7}])
    opened, idle = play(setup, [call("dial", number=number) for number in (3, -1, 7)], ["No."])
    assert "Turns the dial." in opened.text and "Open the safe." in opened.text
    assert opened.said("tool")[0] == "shut" and "no such number" in opened.said("tool")[1]
    assert opened.summary.turn_rewards == [-0.25, -0.25, 1] and opened.summary.tool_errors == 1
    assert not opened.state.truncated and idle.summary.reward == 0


def test_a_call_that_never_reaches_the_server_is_no_cheaper_than_one_that_costs(model, url):
    setup = setup_of(model, {"environment": f"{url}/safe", "max_turns": 3}, [{"seed": 7}])
    (episode,) = play(setup, [call("dial", number=3), call("nope"), "<tool_call>{oops</tool_call>"])
    assert episode.summary.turn_rewards == [-0.25] * 3 and episode.summary.tool_errors == 2


def test_a_clients_class_words_actions_and_observations(model, url, monkeypatch):
    use_peer(monkeypatch, "openenv")
    environment = {"class": CLIENT, "kwargs": {"base_url": f"{url}/climb"}}
    setup = setup_of(model, {"environment": environment}, [{"seed": 1}])
    for episode in play(setup, *[['{"leaps": 1}', "far", "2"]] * 3):
        assert '"leaps"' in episode.text and episode.said("user")[0] == "4 TO GO", episode.summary.failure
        assert episode.summary.turn_rewards == [0.2, 0, 1.4]


def test_a_class_with_a_client_of_its_own_waits_for_a_full_server_too(model, url, monkeypatch):
    use_peer(monkeypatch, "openenv")
    environment = {"class": f"{HERE}/counting.py:Climber", "kwargs": {"url": f"{url}/climb"}}
    setup = setup_of(model, {"environment": environment}, [{"prompt": "Climb.", "seed": 1}])
    episodes = play(setup, *[[call("leap", leaps=1), "There."]] * 12)
    assert [(each.summary.failure, each.summary.reward) for each in episodes] == [("", 0.2)] * 12


@pytest.mark.parametrize(
    "name", ["LateClimber", "LateAsyncClimber", "CatchingClimber", "RewordingClimber", "LateGame", "Race"]
)
def test_it_waits_also_if_it_connects_in_its_first_call_or_needs_two_sessions(model, url, monkeypatch, name):
    use_peer(monkeypatch, "openenv")
    environment = {"class": f"{HERE}/counting.py:{name}", "kwargs": {"url": f"{url}/climb"}}
    setup = setup_of(model, {"environment": environment}, [{"prompt": "Climb."}])
    script = [call("leap", jumps=1), call("leap", leaps=1), "There."] if "Climber" in name else ["Up."]
    episodes = play(setup, *[script] * 4)
    assert [(each.summary.failure, each.summary.reward) for each in episodes] == [("", 0.2)] * 4


def test_a_call_that_failed_before_the_wait_may_fail_in_other_words_after_it(model, url, monkeypatch):
    use_peer(monkeypatch, "openenv")
    environment = {"class": f"{HERE}/counting.py:PeekingClimber", "kwargs": {"url": f"{url}/climb"}}
    setup = setup_of(model, {"environment": environment}, [{"prompt": "Climb."}])
    episodes = play(setup, *[[call("peek"), call("leap", leaps=1), "There."]] * 4)
    assert [(each.summary.failure, each.summary.reward) for each in episodes] == [("", 0.2)] * 4


def test_the_words_of_a_full_server_mean_nothing_where_there_is_no_openenv(model):
    setup = setup_of(model, {"environment": f"{HERE}/parrot.py:Parrot"}, [{"prompt": "Go."}])
    shown, raised = play(setup, ["(code: CAPACITY_REACHED)"], ["(code: CAPACITY_REACHED)!"])
    assert (shown.summary.failure, shown.summary.reward) == ("", -1)
    assert raised.summary.at_fault


@pytest.mark.parametrize(
    ("name", "before", "cause"),
    [("LateClimber", [call("rest")], "after other calls"), ("UnseededClimber", [], "gave another task")],
)
def test_a_full_server_is_an_outage_where_the_episode_cannot_begin_again(
    model, url, monkeypatch, name, before, cause
):
    use_peer(monkeypatch, "openenv")
    environment = {"class": f"{HERE}/counting.py:{name}", "kwargs": {"url": f"{url}/climb"}}
    setup = setup_of(model, {"environment": environment}, [{"prompt": "Climb."}])

    async def work(host, spec, examples):
        for key in range(2):
            assert (await play_script(host, spec, examples[0], [call("leap", leaps=1)], key)).room
        return await play_script(host, spec, examples[0], [*before, call("leap", leaps=1), "There."], key=2)

    summary = played(setup, hosted(setup, work)).summary
    assert cause in summary.failure and summary.score_failure.outage


def test_a_server_that_stays_full_is_an_outage(model, url, monkeypatch):
    monkeypatch.setattr("rlhf_ray.episodes.session_queue.PATIENCE_TIMEOUTS", 0.05)
    setup = setup_of(model, {"environment": f"{url}/climb", "timeout": 60}, [{"seed": 1}])

    async def work(host, spec, examples):
        for key in range(2):
            assert (await play_script(host, spec, examples[0], [], key)).room
        return await play_script(host, spec, examples[0], ["9"], key=2)

    summary = played(setup, hosted(setup, work)).summary
    assert "has been full for 3 s" in summary.failure and summary.score_failure.outage


def test_a_server_that_dies_or_restarts_is_an_outage(model, monkeypatch):
    use_peer(monkeypatch, "openenv")
    port = free_port()
    url = f"http://127.0.0.1:{port}/climb"
    environment = {"class": {"url": url, "client": CLIENT}, "kwargs": {"client": {"base_url": url}}}
    rows = [{"environment": name, "seed": 1} for name in environment["class"]]

    async def work(host, spec, examples):
        limits = EpisodeLimits.of(spec.generation, spec.sampling, spec.max_context)
        drawn = np.array(spec.dialogue().as_turn("1"), np.int32)

        async def take_turn(key):
            return await host.advance("script", key, examples[key % 2], 0, limits, drawn, None, False)

        for key in (0, 1):
            assert (await take_turn(key)).room
        server.kill()
        server.wait()
        lost = [await take_turn(key) for key in (2, 3)]
        drawn = np.tile(drawn, 2)
        with serving(port):
            lost += [await take_turn(key) for key in (0, 1)]
            fresh = await asyncio.gather(
                *(play_script(host, spec, examples[n], ["9"], 4 + n) for n in (0, 1))
            )
        return lost, fresh

    with serving(port) as server:
        setup = setup_of(model, {"environment": environment}, rows)
        lost, fresh = hosted(setup, work)
    for state in lost:
        summary = played(setup, state).summary
        assert "out of reach" in summary.failure and summary.score_failure.outage
    assert [played(setup, state).summary.reward for state in fresh] == [1.9, 2.8]
    with pytest.raises(JobError, match=f"no OpenEnv server answers at {url}"):
        describe_interface(settings.Generation(environment=url))
