"""An episode's work and memory are in proportion to its turns, and an agent's history is read only once."""

import cProfile
import json
import pstats
import tracemalloc
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jobs.benchmarks import long_episode_code as user_code
from rlhf_ray.episodes.agent_requests import RequestReader
from rlhf_ray.episodes.script import play_script
from rlhf_ray.openai_api.app import ApiError, parse_body
from rlhf_ray.openai_api.protocol import ChatCompletionRequest
from rlhf_ray.openai_api.responses import ResponsesRequest

from .scripts import call, hosted, played, setup_of

FILE = user_code.__file__
KINDS = {
    "environment": {"environment": f"{FILE}:Corridor"},
    "tool": {"tools": [f"{FILE}:look"]},
    "chat agent": {"agent": f"{FILE}:chat_agent"},
    "responses agent": {"agent": f"{FILE}:responses_agent"},
}


@pytest.mark.parametrize("kind", KINDS)
def test_eight_times_the_turns_take_eight_times_the_calls_and_memory(model, kind):
    setup = setup_of(model, KINDS[kind] | {"max_turns": 500}, [{"prompt": "go", "words": 4}])
    turn = "north" if kind == "environment" else call("look", words=4)

    async def work(host, spec, examples):
        spec = replace(
            spec,
            generation=spec.generation.model_copy(update={"max_episode_tokens": 2**20}),
            sampling=replace(spec.sampling, max_new_tokens=2**20),
            max_context=2**20,
        )
        costs = {}
        # The first episode pays for what is made on first use.
        for turns in (2, 25, 200):
            script = [turn] * (turns - 1) + [user_code.LAST_TURN]
            tracemalloc.start()
            with cProfile.Profile() as profile:
                state = await play_script(host, spec, examples[0], script, key=turns)
            peak_bytes = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            costs[turns] = pstats.Stats(profile).total_calls, peak_bytes
            assert len(played(setup, state).summary.texts) == turns
            assert not len(state.starts)
        return costs

    costs = hosted(setup, work)
    assert costs[200][0] < 9 * costs[25][0]
    assert costs[200][1] < 9 * costs[25][1]


def chat_call(id, name):
    function = {"name": name, "arguments": '{"a": "]"}'}
    return {"role": "assistant", "tool_calls": [{"id": id, "function": function}]}


PLAIN_ITEMS = [
    {"role": "system", "content": "rules"},
    {"role": "developer", "content": "more"},
    {"role": "user", "content": 'é"],'},
    {"role": "assistant", "content": "yes"},
    {"role": "assistant", "content": ""},
    {"role": "user"},
]
ITEMS = {
    ChatCompletionRequest: [
        *PLAIN_ITEMS,
        chat_call("1", "add"),
        chat_call("1", "take"),
        {"role": "tool", "tool_call_id": "1", "content": "5"},
    ],
    ResponsesRequest: [
        *PLAIN_ITEMS,
        {"type": "reasoning", "content": [{"text": "hm"}]},
        {"type": "function_call", "call_id": "1", "name": "add", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "5"},
    ],
}
# How many items a request drops from the last one's end, those that it adds, and its other keys.
CHANGES = st.tuples(
    st.sampled_from([0, 0, 0, 1, 3]),
    st.lists(st.integers(0, 8), max_size=3),
    st.sampled_from([{}, {}, {"max_tokens": 3}, {"instructions": "be brief"}]),
)


def read_whole(kind, body):
    request = parse_body(kind, body)
    return (request.as_chat() if kind is ResponsesRequest else request).conversation()


@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(st.sampled_from(list(ITEMS)), st.lists(CHANGES, max_size=8), st.sampled_from([None, 2]))
def test_reading_only_what_is_new_gives_what_reading_all_would(kind, changes, indent):
    reader = RequestReader("</think>")
    items = []
    for dropped, added, keys in changes:
        asked = items[: max(0, len(items) - dropped)] + [ITEMS[kind][number] for number in added]
        fields = keys | {"input" if kind is ResponsesRequest else "messages": asked, "model": "m"}
        body = json.dumps(fields, indent=indent, ensure_ascii=False).encode()
        try:
            wanted = read_whole(kind, body)
        except ApiError as error:
            with pytest.raises(ApiError) as caught:
                reader.read_request(kind, body)
            assert caught.value.body == error.body
            continue
        items = asked
        found = reader.read_request(kind, body)
        assert found.messages == wanted
        assert found.digests == RequestReader("</think>").read_request(kind, body).digests
