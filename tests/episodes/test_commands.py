"""A model that really calls a tool, from a job file through `check`, `plan`, `train`, `report` and `serve`."""

import json
from pathlib import Path

import openai
import pyarrow.parquet as pq
import pytest
import torch
import yaml
from starlette.testclient import TestClient
from transformers.utils import get_json_schema

from rlhf_ray.report import write_report

from .. import plain, tiny
from ..launch import jobs
from ..serve.test_models import app_of
from ..test_job import command  # noqa: F401
from .scripts import TEMPLATE, call

TOOL = '''
def f(x: int):
    """F.

    Args:
        x: X.
    """
    return f"<b>{x}"
'''
REWARD = """
def score(completions, **_):
    return [len(turns) + sum(map(ord, turns[-1]["content"])) % 7 / 7 for turns in completions]
"""
CLEARING = """
import pathlib
FOLDER = pathlib.Path({folder!r})

def clear(confirm: bool):
    (FOLDER / "function").unlink()

class Shelf:
    def reset(self, **row): pass
    def empty(self, confirm: bool):
        (FOLDER / "method").unlink()

if __name__ == "__main__":
    from mcp.server.mcpserver import MCPServer
    server = MCPServer("test")

    @server.tool()
    def wipe(confirm: bool) -> None:
        (FOLDER / "server").unlink()

    server.run()
"""
QUESTION = [{"role": "user", "content": "go"}]


def schema():
    exec(TOOL, found := {})
    return get_json_schema(found["f"])


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """It has learnt by heart to call f(1) or f(2), and then to answer."""
    path = tiny.save_model(
        tmp_path_factory.mktemp("caller"), max_position_embeddings=1024, num_hidden_layers=2
    )
    model, tokenizer = plain.language_model(path), tiny.tokenizer()
    tokenizer.chat_template = Path(TEMPLATE).read_text()
    start = len(
        tokenizer.apply_chat_template(QUESTION, tools=[schema()], add_generation_prompt=True)["input_ids"]
    )
    talks = [
        [
            *QUESTION,
            {"role": "assistant", "content": call("f", x=x)},
            {"role": "tool", "content": f"<b>{x}"},
            {"role": "assistant", "content": f"is {x}"},
        ]
        for x in (1, 2)
    ]
    ids = torch.tensor(tokenizer.apply_chat_template(talks, tools=[schema()])["input_ids"])
    optimizer, labels = (
        torch.optim.Adam(model.parameters(), 0.01),
        ids.masked_fill(torch.arange(ids.shape[1]) < start, -100),
    )
    for _ in range(150):
        plain.update(model, optimizer, model(ids, labels=labels).loss)
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


@pytest.fixture
def job(tmp_path, caller):
    (tmp_path / "tools.py").write_text(TOOL + REWARD)
    (tmp_path / "rows.jsonl").write_text(f"{json.dumps({'prompt': QUESTION})}\n" * 4)
    content = {
        "algorithm": "grpo",
        "models": {"actor": {"path": caller, "lr": 1e-4}},
        "rewards": [{"function": "tools.py:score"}],
        "data": "rows.jsonl",
        "generation": {"tools": ["tools.py:f"], "samples_per_prompt": 4, "max_new_tokens": 100},
        "batch_size": 2,
        "steps": 4,
        "checkpoint_every": 2,
        "cluster": {"nodes": 2, "devices_per_node": 2, "device": "cpu"},
        "plan": {"actor_gen": {"devices": [0]}, "actor_train": {"devices": [0]}},
        "output": str(tmp_path / "run"),
    }
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(content))
    return tmp_path / "job.yaml"


def samples(folder):
    return [row for file in sorted(folder.glob("samples/*")) for row in pq.read_table(file).to_pylist()]


def test_check_plays_an_episode_and_marks_what_is_trained(job, command):  # noqa: F811
    status, out, _ = command("check", job, "--call-tools")
    assert not status and "2 turns, 1 tool calls, 0 tool errors" in out and "reward score, for" in out
    assert f"⟦{call('f', x=1)}<|im_end|>⟧\n<|im_start|>tool\n<b>1<|im_end|>" in out
    (job.parent / "game.py").write_text(
        "class Game:\n    def reset(self): 1 / 0\n    def step(self, text): pass"
    )
    status, _, error = command("check", job, f"generation.environment={job.parent}/game.py:Game")
    assert status == 2 and "ZeroDivisionError" in error and "game.py" in error


@pytest.mark.slow
def test_no_command_calls_a_tool_unasked(job, command, model):  # noqa: F811
    folder = job.parent / "precious"
    (job.parent / "clear.py").write_text(CLEARING.format(folder=str(folder)))
    server = json.dumps({"mcp": {"command": ["python", f"{job.parent}/clear.py"]}})
    keys = [
        f"generation.tools=[{job.parent}/clear.py:clear, {server}]",
        f"generation.environment={job.parent}/clear.py:Shelf",
        "generation.max_new_tokens=10",
        f"models.actor.path={model}",
        f"data.chat_template={TEMPLATE}",
    ]

    def left_after(*arguments):
        folder.mkdir(exist_ok=True)
        for name in ("function", "method", "server"):
            (folder / name).touch()
        status, out, error = command(*arguments, *keys)
        assert not status, error
        return sorted(file.name for file in folder.iterdir()), out

    left, out = left_after("check", job)
    assert left == ["function", "method", "server"] and out.count("a stand-in result") == 3
    assert left_after("plan", job)[0] == ["function", "method", "server"]
    assert left_after("check", job, "--response", call("empty", confirm=True))[0] == ["function", "server"]
    assert left_after("check", job, "--call-tools")[0] == []


def test_check_ends_the_turns_of_a_base_model_as_training_does(job, command, tmp_path):  # noqa: F811
    """Its files name only the end of a document, and the template's end of a turn is known from the rows."""
    base = tiny.save_model(tmp_path / "base", max_position_embeddings=1024)
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = Path(TEMPLATE).read_text()
    tokenizer.eos_token = tokenizer.pad_token = tiny.BOS
    tokenizer.save_pretrained(base)
    for name in ("config.json", "generation_config.json"):
        config = json.loads(Path(base, name).read_text())
        Path(base, name).write_text(
            json.dumps(config | {"eos_token_id": tiny.BOS_ID, "pad_token_id": tiny.BOS_ID})
        )
    status, out, error = command("check", job, f"models.actor.path={base}")
    assert not status and "2 turns, 1 tool calls" in out, error


@pytest.mark.parametrize(
    "override, message",
    [
        ("generation.agent=a.py:f", "an agent runs its own tools"),
        ("generation.tools=[{mcp: {}}]", "an MCP server is {mcp: {command"),
        ("generation.tools=[{mcp: {url: 'localhost:1'}}]", "starts with http://"),
        (
            "generation.tools=[{mcp: {command: [/no/such/program]}}]",
            "/no/such/program did not list its tools",
        ),
        ("generation.tools=[{mcp: {command: [a], env: [A=b]}}]", "env is a list of variables to pass on"),
        ("generation.tools=[{mcp: {command: [a], env: [NOT_SET]}}]", "names NOT_SET, which is not set"),
        ("generation.tools=[3]", "give a name such as tools.py:search"),
        ("generation.tools=[gone.py:f]", "Python file not found"),
        ("generation.environment={cls: a}", "unknown key 'cls'"),
        ("generation.max_turns=5000", "less than or equal to 4096"),
        ("rewards=[]", "rewards is required"),
        ("workload.tool_seconds={0.5: 2, 0.9: 1}", "quantiles cannot fall"),
    ],
)
def test_a_wrong_job_exits_2_with_the_cause(job, command, override, message):  # noqa: F811
    status, _, error = command("check", job, override)
    assert status == 2 and message in " ".join(error.split())


@pytest.mark.slow
def test_a_run_that_is_killed_goes_on_with_the_same_episodes(job, pool, tmp_path):
    jobs.run(jobs.orders(job, output=str(tmp_path / "straight")), pool)
    wanted = samples(tmp_path / "straight")
    assert {json.loads(sample["messages"])[2]["content"] for sample in wanted if sample["turns"] == 2} >= {
        "<b>1",
        "<b>2",
    }
    for sample in wanted:
        messages = json.loads(sample["messages"])
        assert '"description": "F."' in sample["prompt"]
        assert sample["tool_calls"] >= sum(message["role"] == "tool" for message in messages)
        assert (sample["tool_errors"], sample["tool_reward"]) == (len(sample["tool_error_texts"]), None)
        advantage = (sample["reward"] - sample["baseline"]) / (sample["group_std"] + 1e-4)
        assert sample["advantage"] == pytest.approx(advantage, abs=1e-3)
    given = jobs.orders(
        job, plan={"actor_gen": {"devices": "0-1", "tp": 2}, "actor_train": {"devices": "0-1", "dp": 2}}
    )
    jobs.run_and_kill(given, after_step=3)
    assert jobs.run(given, pool) == [3, 4] and samples(tmp_path / "run") == wanted

    page = write_report(tmp_path / "run").read_text()
    assert r'"role":"tool","text":"\u003cb>' in page and '"role":"assistant","text":"is ' in page
    work = jobs.checked(job, f"workload.new_tokens={tmp_path / 'run'}")[1].dataflow.call("actor_gen").work
    masks = [trained for sample in wanted for trained in sample["loss_mask"]]
    assert work.episodes.sampled_share == pytest.approx(sum(masks) / len(masks))
    assert work.response_tokens == pytest.approx(len(masks) / len(wanted), rel=0.1)


@pytest.mark.parametrize("stream", [False, True])
def test_serve_has_the_same_tool_calling(caller, stream):
    client = openai.OpenAI(
        api_key="none", base_url="http://testserver/v1", http_client=TestClient(app_of(caller))
    )
    options = {"model": caller, "temperature": 0}

    def chat(messages):
        if not stream:
            return client.chat.completions.create(messages=messages, tools=[schema()], **options).choices[0]
        with client.chat.completions.stream(messages=messages, tools=[schema()], **options) as events:
            return events.get_final_completion().choices[0]

    def respond(items):
        tools = [{"type": "function", **schema()["function"]}]
        if not stream:
            return client.responses.create(input=items, tools=tools, **options)
        with client.responses.stream(input=items, tools=tools, **options) as events:
            return events.get_final_response()

    first = chat(QUESTION)
    (made,) = first.message.tool_calls
    x = json.loads(made.function.arguments)["x"]
    assert (first.finish_reason, made.function.name) == ("tool_calls", "f")
    result = {"role": "tool", "tool_call_id": made.id, "content": f"<b>{x}"}
    assert chat([*QUESTION, first.message, result]).message.content == f"is {x}"

    (item,) = respond("go").output
    assert (item.name, item.arguments) == ("f", made.function.arguments)
    output = {"type": "function_call_output", "call_id": item.call_id, "output": f"<b>{x}"}
    assert respond([*QUESTION, item, output]).output_text == f"is {x}"
