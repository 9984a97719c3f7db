"""Python tools, and verl's."""

import json
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest
import yaml

from rlhf_ray.episodes.script import play_script
from rlhf_ray.errors import JobError
from rlhf_ray.util import redaction
from rlhf_ray.worker.sample_table import tool_columns

from ..machine import free_port, wait_for, wait_until_ended
from .scripts import call, hosted, play, played, setup_of

TOOLS = """
def add(a: int, b: int) -> int:
    '''Adds.

    Args:
        a: One.
        b: The other.
    '''
    return a + b

async def meet(mine: str, other: str, extra: list[int] | None = None):
    (HERE / mine).touch()
    while not (HERE / other).exists():
        await asyncio.sleep(0.01)
    return {"met": other}

def misbehave(how: str) -> str:
    if how == "raise":
        raise KeyError("no such thing")
    if how == "outage":
        import socket, urllib.request
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            urllib.request.urlopen("http://127.0.0.1:%d" % closed.getsockname()[1])
    if how == "exit":
        os._exit(3)
    if how == "hang":
        import signal, subprocess
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        (HERE / "pids").write_text(f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}")
        time.sleep(600)
    return "first " + "x" * 5000 + " last \\ud800"

ALL = [add, meet, misbehave]
"""
TYPED = """
import dataclasses, enum
from typing import Optional
import pydantic

class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"

@dataclasses.dataclass
class Address:
    title: str

class Order(pydantic.BaseModel, strict=True):
    size: Size
    count: int = 1

def send(orders: list[Order], to: "Optional[Address]", size: Size = Size.SMALL, note: int = 0) -> str:
    '''Sends orders.

    Args:
        orders: What.
        to: Where.
        size: Of the box.
        note: Anything.
    '''
    return repr([orders[0].size.name, orders[0].count, to and to.title, size.name, note])

class Shop:
    def reset(self, **row): pass
    async def pick(self, size: Size):
        return size.name
"""
STATEFUL = """
import subprocess
CART = []

def add(item: str) -> str:
    CART.append(item)
    return " ".join(CART)

class Basket:
    items = []
    def reset(self, **row): pass
    def put(self, item: str) -> str:
        self.items.append(item)
        return " ".join(self.items)

def chatter(lines: int) -> str:
    for _ in range(lines):
        print("x" * 1023)
    return "said"

def daemon(bare: bool) -> str:
    command = "setsid sleep 600 >/dev/null 2>&1 </dev/null & echo $!"
    return subprocess.check_output(command, shell=True, text=True, env={} if bare else None)
"""
# Starts a daemon as it is loaded, and another in a call that never returns.
DAEMONS = """
import subprocess

def start_daemon():
    subprocess.run(f"setsid sleep 600 >/dev/null 2>&1 </dev/null & echo $! >> {HERE}/pids", shell=True)

def hang() -> str:
    start_daemon()
    (HERE / "hanging").write_text(str(os.getpid()))
    time.sleep(600)

start_daemon()
"""
CALLER = """
import asyncio, sys
from rlhf_ray.episodes.toolbox import Toolbox, packed_code
from rlhf_ray.settings import Generation

async def main():
    generation = Generation(tools=[sys.argv[1]])
    async with Toolbox(generation, packed_code(generation)).processes.lease() as process:
        await process.call("", None, "call_tool", 0, {}, {}, 0)

asyncio.run(main())
"""
WAITING = """
import socket, urllib.request
import aiohttp, httpx

async def wait(on: str):
    silent = socket.create_server(("127.0.0.1", 0))
    url = "http://127.0.0.1:%d" % silent.getsockname()[1]
    if on == "program":
        await asyncio.wait_for(asyncio.sleep(600), 0.1)
    if on == "httpx":
        await httpx.AsyncClient(timeout=0.1, trust_env=False).get(url)
    if on == "aiohttp":
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(0.1)) as session:
            await session.get(url)
    urllib.request.urlopen(url, timeout=0.1)
"""
VERL = """
class Counter:
    def __init__(self, config, tool_schema):
        self.config, self.tool_schema, self.name, self.open = config, tool_schema, tool_schema.function.name, {}
    async def create(self, instance_id=None, **kwargs):
        self.open["one"] = kwargs["create_kwargs"]["start"]
        return "one", None
    async def execute(self, instance_id, parameters, **kwargs):
        from types import SimpleNamespace
        return SimpleNamespace(text=str(self.open[instance_id] + parameters["by"] * self.config["scale"])), 0.5, {}
    async def release(self, instance_id, **kwargs):
        (HERE / "released").write_text(str(self.open.pop(instance_id)))
"""


def test_results_errors_and_faults(model, code, tmp_path):
    """All in one test, since it is also about what one episode cannot do to another."""
    setup = setup_of(
        model, {"tools": f"{code(TOOLS)}:ALL", "timeout": 8, "max_observation_tokens": 100, "max_turns": 3}
    )
    mistakes = (
        call("add", a=1) + call("nope") + "<tool_call>{oops}</tool_call>" + call("misbehave", how="raise")
    )
    good, together, wrong, long, endless, outage, died, hung = play(
        setup,
        [call("add", a=2, b=3), "It is 5."],
        [call("meet", mine="a", other="b") + call("meet", mine="b", other="a"), "Done."],
        [mistakes, "Sorry."],
        [call("misbehave", how="long"), "Long."],
        [call("add", a=2, b=3)] * 3,
        *([call("misbehave", how=how)] for how in ("outage", "exit", "hang")),
    )
    tokenizer, schemas = setup.resolved.tokenizers["actor"], setup.resolved.interfaces["actor_gen"].schemas
    assert schemas[0]["function"]["parameters"]["properties"]["a"] == {
        "type": "integer",
        "description": "One.",
    }
    assert schemas[1]["function"]["parameters"]["required"] == ["mine", "other"]
    assert good.said("tool") == ["5"] and not good.state.truncated
    assert good.text + "\n" == tokenizer.apply_chat_template(
        good.summary.messages, tools=schemas, tokenize=False
    )
    assert good.trained == f"{call('add', a=2, b=3)}<|im_end|>It is 5.<|im_end|>"
    assert together.said("tool") == ['{"met": "b"}', '{"met": "a"}']

    causes = ["missing 1 required", "There is no tool 'nope'", "malformed", "KeyError: 'no such thing'"]
    assert all(cause in text for cause, text in zip(causes, wrong.said("tool"), strict=True))
    assert (wrong.summary.tool_calls, wrong.summary.tool_errors, wrong.summary.failure) == (4, 4, "")
    assert all(any(cause in text for text in wrong.summary.tool_error_texts) for cause in causes)
    assert (good.summary.tool_error_texts, good.summary.cut_by, endless.summary.cut_by) == (
        [],
        "",
        "max_turns",
    )
    (cut,) = long.said("tool")
    assert cut.startswith("first") and cut.endswith("last ?") and len(tokenizer.encode(cut)) <= 100
    assert endless.state.truncated and endless.said("tool") == ["5", "5"] and endless.state.trained[-1]

    assert "outage" in outage.summary.failure and "user.py" in outage.summary.failure
    assert "ended its process" in died.summary.failure and "timed out after 8 s" in hung.summary.failure
    assert [one.summary.at_fault for one in (outage, died, hung)] == [False, True, True]
    wait_until_ended([int(pid) for pid in (tmp_path / "pids").read_text().split()])


def test_only_a_timeout_of_the_network_is_an_outage(model, code):
    setup = setup_of(model, {"tools": [f"{code(WAITING)}:wait"]})
    program, *requests = play(
        setup, *([call("wait", on=on), "."] for on in ("program", "httpx", "aiohttp", "urllib"))
    )
    assert (program.said("tool"), program.summary.failure) == (["Error: TimeoutError: "], "")
    assert all("outage" in one.summary.failure for one in requests)


def test_the_model_cannot_make_an_outage_with_its_own_address_or_code(model, code):
    source = (
        "import urllib.request\n"
        "def visit(url: str):\n    return urllib.request.urlopen(url).read()\n"
        "def run(source: str):\n    exec(source)\n"
        "def read_through_a_service(url: str, port: int):\n"
        "    urllib.request.urlopen(f'http://127.0.0.1:{port}/' + url)\n"
        "ALL = [visit, run, read_through_a_service]"
    )
    setup, port = setup_of(model, {"tools": [f"{code(source)}:ALL"]}), free_port()
    *own, service = play(
        setup,
        [call("visit", url=f"http://127.0.0.1:{port}/page"), "."],
        [call("run", source="raise ConnectionError"), "."],
        [call("read_through_a_service", url="http://localhost/page", port=port), "."],
    )
    assert [(one.summary.tool_errors, one.summary.failure) for one in own] == [(1, "")] * 2
    assert "outage" in service.summary.failure


def test_neither_the_model_nor_a_checkpoint_gets_a_secret_from_an_error(model, code, monkeypatch):
    monkeypatch.setattr(redaction, "_stand_ins", {"PLANTED": "***"})
    source = (
        "def fail(down: bool):\n"
        "    raise (ConnectionError if down else ValueError)('PLANT' + 'ED for url: http://a.example/b?key=' + 'X' * 9)"
    )
    read, lost = play(
        setup_of(model, {"tools": [f"{code(source)}:fail"]}),
        [call("fail", down=False), "."],
        [call("fail", down=True)],
    )
    assert read.said("tool") == ["Error: ValueError: *** for url: http://a.example/b?***"]
    assert all("PLANTED" not in one.state.summary and "XXX" not in one.state.summary for one in (read, lost))


def test_concurrency_bounds_the_processes_of_tools(model, code):
    source = "import psutil\ndef count():\n    return len(psutil.Process().parent().children())"
    setup = setup_of(model, {"tools": [f"{code(source)}:count"], "concurrency": 2})
    counts = [int(one.said("tool")[-1]) for one in play(setup, *[[call("count"), call("count"), "."]] * 12)]
    assert max(counts) <= 4  # one that was killed may not be gone yet


def test_no_more_calls_run_at_once_than_the_limit(model, code, tmp_path):
    source = "def busy(n: int):\n    start = time.time(); time.sleep(0.1)\n    return [start, time.time()]"
    setup = setup_of(model, {"tools": [f"{code(source)}:busy"], "concurrency": 2})
    spans = [json.loads(one.said("tool")[0]) for one in play(setup, *[[call("busy", n=1), "."]] * 6)]
    assert max(sum(start <= at < end for start, end in spans) for at, _ in spans) <= 2


def test_verls_tool_config_with_a_rows_own_kwargs(model, code, tmp_path):
    code(VERL, "my_verl_tools.py")
    parameters = {"type": "object", "properties": {"by": {"type": "integer"}}}
    schema = {
        "type": "function",
        "function": {"name": "count", "description": "Counts.", "parameters": parameters},
    }
    entry = {
        "class_name": "my_verl_tools.Counter",
        "config": {"type": "native", "scale": 10},
        "tool_schema": schema,
    }
    (tmp_path / "tools.yaml").write_text(yaml.safe_dump({"tools": [entry]}))
    row = {"prompt": "go", "extra_info": {"tools_kwargs": {"count": {"create_kwargs": {"start": 7}}}}}
    (one,) = play(
        setup_of(model, {"tools": [str(tmp_path / "tools.yaml")]}, [row]), [call("count", by=2), "."]
    )
    assert (one.said("tool"), one.summary.tool_rewards, one.summary.reward) == (["27"], [0.5], None)
    assert (tmp_path / "released").read_text() == "7"
    twice = replace(one.summary, tool_rewards=[0.5, 0.25])
    assert tool_columns([one.summary, twice, None])["tool_reward"].to_pylist() == [0.5, 0.75, None]


def test_a_tool_gets_the_types_of_its_parameters(model, code):
    file = code(TYPED)
    setup = setup_of(model, {"tools": [f"{file}:send"], "environment": f"{file}:Shop"})
    right = call("send", orders=[{"size": "l"}], to={"title": "Home"}, size="l", note="7")
    defaults = call("send", orders=[{"size": "s", "count": 2}], to=None)
    wrong = call("send", orders=[{"size": "xl"}], to=None)
    (one,) = play(setup, [right + defaults + wrong + call("pick", size="s"), "."])
    assert one.said("tool") == [
        "['LARGE', 1, 'Home', 'LARGE', '7']",
        "['SMALL', 2, None, 'SMALL', 0]",
        "Error: ValueError: orders.0.size: Input should be 's' or 'l'",
        "SMALL",
    ]
    send, pick = (schema["function"] for schema in setup.resolved.interfaces["actor_gen"].schemas)
    shown = send["parameters"]["properties"]
    sizes = {"enum": ["s", "l"], "type": "string"}
    assert shown["orders"]["items"]["properties"]["size"] == pick["parameters"]["properties"]["size"] == sizes
    assert shown["to"]["anyOf"][0]["properties"] == {"title": {"type": "string"}}
    assert shown["size"]["enum"] == ["s", "l"] and "Of the box." in str(send)


def test_an_episode_keeps_its_own_globals_and_leaves_no_daemon_and_few_logs(model, code, capfd):
    file = code(STATEFUL)
    tools = [f"{file}:{name}" for name in ("add", "chatter", "daemon")]
    setup = setup_of(model, {"tools": tools, "environment": f"{file}:Basket", "concurrency": 1})

    def script(first, second):
        return [call("add", item=first) + call("put", item=first), call("add", item=second), "."]

    async def work(host, spec, examples):
        starting = [call("daemon", bare=False) + call("daemon", bare=True) + call("chatter", lines=5000), "."]
        scripts = [script("apple", "pear"), script("milk", "tea"), starting]
        states = [await play_script(host, spec, examples[0], turns, key) for key, turns in enumerate(scripts)]
        found = [played(setup, state).said("tool") for state in states]
        wait_until_ended([int(pid) for pid in found[2][:2]])  # with their episode, while the run goes on
        return found

    first, second, third = hosted(setup, work)
    assert (first, second) == (["apple", "apple", "apple pear"], ["milk", "milk", "milk tea"])
    printed = capfd.readouterr().err
    assert third[2] == "said" and 2**20 < len(printed) < 2**20 + 10_000
    assert printed.count("output is dropped") == 1


def test_the_loss_of_the_process_that_loaded_the_code_is_not_the_models_fault(model, code):
    source = "def f(kill: bool):\n    if kill:\n        os.kill(os.getppid(), 9)\n        time.sleep(600)\n    return 1"
    setup = setup_of(model, {"tools": [f"{code(source)}:f"], "timeout": 500})

    async def work(host, spec, examples):
        scripts = [[call("f", kill=True)], [call("f", kill=False), "."]]
        return [await play_script(host, spec, examples[0], turns, key) for key, turns in enumerate(scripts)]

    lost, later = (played(setup, state) for state in hosted(setup, work))
    assert "was lost" in lost.summary.failure and not lost.summary.at_fault and later.said("tool") == ["1"]


def test_nothing_of_a_tool_outlives_a_runner_that_is_killed_with_its_children(code, tmp_path):
    """Ray kills an actor's own children with it."""
    hanging = tmp_path / "hanging"
    with subprocess.Popen([sys.executable, "-c", CALLER, f"{code(DAEMONS)}:hang"]) as runner:
        try:
            tool = wait_for(lambda: hanging.exists() and hanging.read_text(), seconds=120)
            for child in psutil.Process(runner.pid).children():
                child.kill()
        finally:
            runner.kill()
    daemons = (tmp_path / "pids").read_text().split()
    assert len(daemons) == 2
    wait_until_ended([int(pid) for pid in (tool, *daemons)])


@pytest.mark.parametrize(
    "source, message",
    [
        ("def f(x): pass", "the tool f takes x, but each argument needs a name and a type hint"),
        ("f = 3", "neither a function nor a tool class"),
        ("f = lambda: 1", "has no name"),
        ("def g(): pass\nf = [g, g]", "2 tools have the name 'g'"),
        ("import missing_package", "No module named 'missing_package'"),
        ("os._exit(1)", "died as it was loaded"),
    ],
)
def test_a_tool_that_cannot_work_is_refused(model, code, source, message):
    with pytest.raises(JobError, match=f"(?s)generation.tools: .*{message}"):
        setup_of(model, {"tools": [f"{code(source)}:f"]})


def test_a_template_with_no_place_for_tools_is_refused(model, code):
    with pytest.raises(JobError, match=r"no place for tools\. Set data\.chat_template"):
        setup_of(model, {"tools": [f"{code(TOOLS)}:add"]}, chat_template=None)
