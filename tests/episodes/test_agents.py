"""The user's own agent against the endpoint, with OpenAI's client and its Agents SDK."""

import json

import numpy as np
import pytest

from .. import tiny
from ..data.families import TEMPLATES
from .scripts import call, play, setup_of

SDK = """
import agents, openai

@agents.function_tool
def add(a: int, b: int) -> int:
    '''Adds.'''
    return a + b

async def solve(row, base_url, api_key, model):
    kind = agents.OpenAIChatCompletionsModel if row["api"] == "chat" else agents.OpenAIResponsesModel
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)
    agent = agents.Agent(name="sums", instructions="Add.", tools=[add], model=kind(model, client))
    if row["stream"]:
        result = agents.Runner.run_streamed(agent, row["prompt"])
        async for _ in result.stream_events():
            pass
    else:
        result = await agents.Runner.run(agent, row["prompt"])
    return float(str(row["answer"]) in result.final_output)
"""
PLAIN = """
import json, urllib.error, urllib.request

def solve(row, base_url, api_key, model):
    def ask(*texts, key=api_key, **more):
        messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
        body = json.dumps({"model": model, "messages": messages, **more}).encode()
        request = urllib.request.Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {key}"})
        return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]

    def status(**more):
        try:
            ask("hi", **more)
        except urllib.error.HTTPError as error:
            return error.code

    how = row["prompt"]
    if how == "branches":
        first = ask("main")
        aside = ask("aside", stop=["!"])
        ask("main", first.rpartition("</think>")[2], aside)
    if how == "keys":
        (HERE / "key").write_text(api_key)
        assert status(key="guess") == status(key="") == 401 and status(n=2) == status(tool_choice="required") == 400
    if how == "old key":
        assert status(key=(HERE / "key").read_text()) == 401
    if how == "ends when told":
        while ask("more"):
            pass
    while how == "raises when refused":
        ask("more")
    while how == "never ends":
        status()
    while how == "retries":
        status(tool_choice="required")
        time.sleep(0.1)
    if how == "floods":
        messages = [{"role": "user", "content": "hi"}, {"role": "tool", "content": "1" * 6_000_000}]
        assert status(messages=messages) is None
        assert ask("hi", "a", "1" * 6_000_000) == ""
    if how == "raises":
        raise KeyError("a slip")
    time.sleep(600 * (how == "hangs"))
    return 2.0
"""


@pytest.mark.slow
def test_the_agents_sdk_trains_on_the_tokens_that_were_sampled(model, code):
    rows = [
        {"prompt": "2+3?", "answer": 5, "api": api, "stream": stream}
        for api in ("responses", "chat")
        for stream in (0, 1)
    ]
    turns = [
        "<think>hm</think>" + call("add", a=2, b=3).replace(": ", ":  ") + call("add", a=1, b=1),
        "It is 5.",
    ]
    scripts = [turns] * 4 + [[call("nope")]]
    *episodes, wrong = play(setup_of(model, {"agent": f"{code(SDK)}:solve"}, rows), *scripts)
    for one in episodes:
        assert (one.summary.failure, one.summary.reward, one.said("tool")) == ("", 1, ["5", "2"])
        assert one.trained == "".join(turn + tiny.EOS for turn in turns) and not len(one.state.starts)
        assert f"{turns[0]}{tiny.EOS}\n{tiny.START}tool\n5{tiny.EOS}" in one.text and "Adds." in one.text
    assert (wrong.summary.failure, wrong.summary.reward, wrong.summary.tool_errors) == ("", 0, 1)


def test_a_request_that_does_not_go_on_from_the_last_gets_a_context_of_its_own(model, code):
    setup = setup_of(
        model, {"agent": f"{code(PLAIN)}:solve"}, [{"prompt": "branches"}], chat_template=TEMPLATES["qwen"]
    )
    (one,) = play(setup, ["<think>why</think>one", "two! unwanted", "three"])
    contexts = map(setup.resolved.tokenizers["actor"].decode, np.split(one.state.tokens, one.state.starts))
    asked = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n".format
    main = asked("main") + "<think>why</think>one<|im_end|>"
    assert list(contexts) == [main, asked("aside") + "two!", f"{main}\n{asked('two')}three<|im_end|>"]
    assert one.trained == "<think>why</think>one<|im_end|>two!three<|im_end|>"
    assert one.state.standing.sum() == one.state.trained.sum() == len(one.state.standing)
    assert json.dumps(one.summary.messages).count('"weight": 0') == 1


def test_keys_limits_and_faults(model, code):
    ways = ["keys", "old key", "ends when told", "raises when refused", "never ends", "raises", "hangs"]
    generation = {"agent": f"{code(PLAIN)}:solve", "max_turns": 2, "timeout": 10, "concurrency": 1}
    found = play(setup_of(model, generation, [{"prompt": way} for way in ways]), *[["a", "b"]] * len(ways))
    assert [one.summary.failure for one in found[:5]] == [""] * 5
    assert [one.summary.reward for one in found] == [2, 2, 2, None, None, None, None]
    assert [one.state.truncated for one in found[:5]] == [False, False, True, True, True]
    assert [one.summary.cut_by for one in found[:5]] == ["", ""] + ["max_turns"] * 3
    assert (
        "KeyError: 'a slip'" in found[5].summary.failure
        and "timed out after 10 s" in found[6].summary.failure
    )


def test_an_agent_that_retries_a_refused_request_is_timed_out(model, code):
    setup = setup_of(model, {"agent": f"{code(PLAIN)}:solve", "timeout": 3}, [{"prompt": "retries"}])
    (one,) = play(setup, [])
    assert "timed out after 3 s" in one.summary.failure


def test_a_huge_tool_message_is_cut_and_counted_and_a_huge_prompt_ends_the_episode(model, code):
    generation = {"agent": f"{code(PLAIN)}:solve", "max_observation_tokens": 21}
    (one,) = play(setup_of(model, generation, [{"prompt": "floods"}]), ["a"])
    assert "tool\n111\n[... cut ...]\n111<" in one.text
    assert (one.summary.observations_cut, one.summary.reward, one.state.truncated) == (1, 2, True)
