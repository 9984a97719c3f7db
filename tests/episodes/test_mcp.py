"""MCP servers, through the real SDK on both sides."""

import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

from rlhf_ray.episodes.script import play_script
from rlhf_ray.errors import JobError

from ..machine import free_port, wait_for, wait_until_ended
from .scripts import call, hosted, play, played, setup_of

pytestmark = pytest.mark.slow

SHOP = str(Path(__file__).with_name("shop.py"))


def shopping(*items):
    return [*(call("add", item=item) for item in items), "Done."]


@contextmanager
def listening(port, gateway):
    with subprocess.Popen([sys.executable, SHOP, str(port), gateway]) as server:
        try:
            process = psutil.Process(server.pid)
            wait_for(lambda: any(one.status == "LISTEN" for one in process.net_connections()), seconds=120)
            yield
        finally:
            server.kill()


@pytest.fixture
def gateway(tmp_path):
    (tmp_path / "gateway").touch()
    return tmp_path / "gateway"


def test_a_command_is_started_for_each_episode_with_only_the_variables_that_are_named(model, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "named")
    monkeypatch.setenv("OTHER_TOKEN", "private")
    server = {"command": ["python", SHOP], "env": ["SHOP_TOKEN"]}
    setup = setup_of(model, {"tools": [{"mcp": server}], "concurrency": 2})
    variables = call("variable", name="SHOP_TOKEN") + call("variable", name="OTHER_TOKEN")
    mistakes = call("add", crash=True) + call("add", item="\ud83c")
    first, died, later = play(
        setup,
        [variables + call("add") + call("show") + call("daemon"), mistakes, *shopping("apple", "pear")],
        [call("die")],
        shopping("milk"),
    )
    assert list(setup.resolved.interfaces["actor_gen"].owners) == ["add", "variable", "die", "show", "daemon"]
    named, private, wrong, shown, daemon, crashed, unsent, *carts = first.said("tool")
    assert crashed == "Error: Internal tool error" and "surrogate" in unsent
    assert (named, private, wrong) == ("named", "unset", "Error: which item?")
    assert shown.splitlines() == [
        "[Report](file:///report.txt)",
        "[image/png, not shown]",
        "[file:///a.pdf: application/pdf, not shown]",
    ]
    assert carts + later.said("tool") == ["apple", "apple pear", "milk"]
    assert (first.summary.tool_errors, first.summary.failure) == (3, "") and "outage" in died.summary.failure
    wait_until_ended([int(daemon)])


def test_http_failures_are_outages_and_each_episode_has_its_own_session(model, gateway):
    port = free_port()
    with listening(port, gateway):
        url = f"http://127.0.0.1:{port}/mcp"
        setup = setup_of(model, {"tools": [{"mcp": {"url": f"{url}?key=s3cr3t"}}]})
        first, second, wrong = play(setup, shopping("apple", "pear"), shopping("milk"), [call("add"), "."])
        assert first.said("tool") + second.said("tool") == ["apple", "apple pear", "milk"]
        assert (wrong.said("tool"), wrong.summary.failure) == (["Error: which item?"], "")

        for status in ("401", "403", "429", "500", "503"):

            def failing_after_a_call(status=status):
                yield call("add", item="apple")
                gateway.write_text(status)
                yield call("add", item="pear")

            gateway.write_text("")
            (begun,) = play(setup, failing_after_a_call())
            (new,) = play(setup, shopping("milk"))
            for one in (begun, new):
                assert f"outage:\nMCP server {url}: it answered {status}" in one.summary.failure
                assert (one.summary.tool_errors, one.summary.reward, one.summary.at_fault) == (0, None, False)

        gateway.write_text("modern")
        modern = setup_of(model, {"tools": [{"mcp": {"url": url}}]})
        (one,) = play(modern, [call("add"), *shopping("tea")])
        assert one.said("tool") == ["Error: which item?", "tea"]


def test_a_restart_fails_only_the_episode_whose_session_it_has_lost(model, gateway):
    port = free_port()
    running = ExitStack()

    def restarting():
        yield call("add", item="apple")
        running.close()
        running.enter_context(listening(port, gateway))
        yield call("add", item="pear")

    async def work(host, spec, examples):
        scripts = [restarting(), shopping("milk"), [call("die")], shopping("tea")]
        return [await play_script(host, spec, examples[0], turns, key) for key, turns in enumerate(scripts)]

    with running:
        running.enter_context(listening(port, gateway))
        setup = setup_of(model, {"tools": [{"mcp": {"url": f"http://127.0.0.1:{port}/mcp"}}]})
        lost, later, died, down = (played(setup, state) for state in hosted(setup, work))
    assert "outage" in lost.summary.failure and lost.said("tool") == ["apple"]
    assert later.said("tool") == ["milk"]
    assert "outage" in died.summary.failure and "outage" in down.summary.failure


@pytest.mark.parametrize(
    "server, name",
    [
        ({"url": "http://me:s3cr3t@127.0.0.1:PORT/mcp?key=s3cr3t"}, "http://127.0.0.1:PORT/mcp"),
        ({"command": ["/no/such/program", "--key", "s3cr3t"]}, "/no/such/program"),
        ({"command": ["python", "-c", "pass", "s3cr3t"], "env": {"KEY": "s3cr3t"}}, "python"),
    ],
)
def test_an_error_names_a_server_without_its_secrets(model, server, name):
    port = str(free_port())
    if "url" in server:
        server = {"url": server["url"].replace("PORT", port)}
    with pytest.raises(
        JobError, match=f"server {name.replace('PORT', port)} did not list its tools"
    ) as error:
        setup_of(model, {"tools": [{"mcp": server}]})
    assert "s3cr3t" not in str(error.value)
