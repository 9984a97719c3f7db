"""Random conversations through every maker's template: what it writes is read back, and what we join is its own."""

import json
import random
import re

import pytest

from rlhf_ray.data.example import BrokenRow
from rlhf_ray.data.responses.dialogue import Dialogue
from rlhf_ray.data.templates.chat import common_length

from .makers import NAMES, maker_tokenizer, stop_ids, stop_tokens

ROUNDS = 12
# These want a message's content in parts, for images, and render no text.
FOR_IMAGES = {"idefics2", "idefics3", "llava_next", "smolvlm"}
TEXT_NAMES = [name for name in NAMES if name not in FOR_IMAGES]
THINKING = {"enable_thinking": True, "thinking": True}
USER = {"role": "user", "content": "Where to?"}

KINDS = {"text": "string", "more": "string", "count": "integer", "share": "number", "on": "boolean"}
KINDS |= {"items": "array", "tree": "object"}
PROPERTIES = {name: {"type": kind, "description": "One."} for name, kind in KINDS.items()}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Works.",
            "parameters": {"type": "object", "properties": PROPERTIES, "required": []},
        },
    }
    for name in ("run", "look_up")
]
AWKWARD = [
    *(
        "s.split('</think>')",
        "<think>",
        "[/THINK]",
        "<channel|>",
        "</tool_call>",
        "<tool_call>",
        "<tool_call|>",
    ),
    *(
        "</parameter>.",
        "</arg_value>.",
        "</function>",
        "</function_calls>",
        "<|tool_call_end|>",
        "[TOOL_CALLS]",
    ),
    *(
        '{"a": [1, {"b": null}]}',
        "2",
        "null",
        "True",
        "é→😀",
        "a\nb",
        "  x ",
        'say "hi"',
        "it's",
        "\\n",
        "```",
        "),]}",
    ),
]
# These leave a string's quotes unescaped, or put a space into `<|`, so nobody could read these characters back.
UNREADABLE = {
    "lfm2_2_5": "'\\",
    "lfm2_2_5_v2": "'\\",
    "lfm2_2_5_vl_v2": '"\\',
    "muse_spark": "|",
    "muse_spark_v2": "|",
}


def random_value(rng, kind, texts, depth=0):
    if kind == "string":
        return "".join(rng.choices(texts, k=rng.randrange(4)))
    if kind in ("array", "object"):
        kinds = [*KINDS.values(), "null"] if depth < 2 else ["string"]
        values = [random_value(rng, rng.choice(kinds), texts, depth + 1) for _ in range(rng.randrange(3))]
        return values if kind == "array" else {f"k{number}": value for number, value in enumerate(values)}
    return rng.choice(
        {"integer": [0, -7, 10**12], "number": [0.5, -1e-9], "boolean": [True, False], "null": [None]}[kind]
    )


def random_calls(rng, name, most):
    texts = [text for text in AWKWARD if not set(text) & set(UNREADABLE.get(name, ""))]
    calls = []
    for _ in range(rng.randint(1, most)):
        keys = rng.sample(sorted(KINDS), rng.randrange(5))
        calls.append(
            (rng.choice(["run", "look_up"]), {key: random_value(rng, KINDS[key], texts) for key in keys})
        )
    return calls


def random_words(rng):
    return (
        "w"
        + "".join(rng.choices(["é→😀", " ", "\n", "{", '"', "12", "a < b", "[x]"], k=5))
        + f"{rng.random():.6f}"
    )


def reply_message(name, content="", reasoning="", calls=()):
    message = {"role": "assistant", "content": content}
    if reasoning:
        message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)
    as_text = name.startswith(("deepseekv3", "deepseek_r1"))
    for number, (tool, arguments) in enumerate(calls):
        function = {"name": tool, "arguments": json.dumps(arguments) if as_text else arguments}
        message.setdefault("tool_calls", []).append(
            {"id": f"{number}" * 9, "type": "function", "function": function}
        )
    return message


def render(name, messages, **kwargs):
    return maker_tokenizer(name).apply_chat_template(messages, tokenize=False, **THINKING, **kwargs)


def prompt_and_turn(name, message, **kwargs):
    """The tokens that a model would read, and those that it would draw to write the message as its template does."""
    tokenizer = maker_tokenizer(name)
    prompt = render(name, [USER], add_generation_prompt=True, **kwargs)
    whole = render(name, [USER, message], **kwargs)
    if not whole.startswith(
        prompt
    ):  # the template writes the turn without the reasoning that its prompt opens
        prompt = re.sub(r"<[^<>]*\Z", "", prompt[: common_length(prompt, whole)])
    turn = tokenizer.encode(whole[len(prompt) :], add_special_tokens=False)
    end = next((at + 1 for at, token in enumerate(turn) if token in stop_ids(name)), None)
    return tokenizer.encode(prompt, add_special_tokens=False), turn[:end]


def most_calls(name):
    """In one turn, as far as the template writes them."""
    for count in (3, 1):
        message = reply_message(name, calls=[(f"tool{number}", {}) for number in range(count)])
        try:
            if f"tool{count - 1}" in render(name, [USER, message], tools=TOOLS):
                return count
        except Exception:
            continue
    return 0


def test_trl_still_ships_them():
    assert len(NAMES) > 80
    assert sum(most_calls(name) > 0 for name in TEXT_NAMES) > 60


@pytest.mark.parametrize("name", sorted(FOR_IMAGES))
def test_a_template_that_renders_no_text_is_refused(name):
    with pytest.raises(BrokenRow):
        Dialogue(maker_tokenizer(name), stop_ids(name)).opening([USER], {})


@pytest.mark.parametrize("name", TEXT_NAMES)
def test_replies_are_read_back(name):
    rng = random.Random(name)
    reader = Dialogue(maker_tokenizer(name), stop_ids(name)).reader
    most = most_calls(name)
    for number in range(ROUNDS):
        calls = random_calls(rng, name, most) if most and number % 3 else []
        content = "" if calls else random_words(rng)
        reasoning = f'{random_words(rng)} <tool_call>{{"name": "run"}}</tool_call>' if number % 2 else ""
        tools = TOOLS if calls else None
        prompt, turn = prompt_and_turn(name, reply_message(name, content, reasoning, calls), tools=tools)
        text = reader.decode(turn)

        reply = reader.read(turn, reader.start_after(prompt), tools or ())
        assert [(call.name, call.arguments, call.problem) for call in reply.calls] == [
            (*call, "") for call in calls
        ], text
        assert reply.message["content"].lstrip() == content, text
        assert reply.message.get("reasoning_content", "") == (reasoning if reasoning in text else ""), text


@pytest.mark.parametrize("name", TEXT_NAMES)
@pytest.mark.parametrize("cut", [False, True], ids=["ended", "cut"])
def test_the_joined_tokens_of_an_episode_are_the_templates(name, cut):
    """Templates rewrite earlier turns, so each observation is compared as the last, with the end of its turn."""
    rng = random.Random(name)
    tokenizer = maker_tokenizer(name)
    dialogue = Dialogue(tokenizer, stop_ids(name))
    most = most_calls(name)
    kwargs = THINKING | (
        {"tools": TOOLS} if most and not name.startswith(("deepseekv3", "deepseek_r1")) else {}
    )
    tools = kwargs.get("tools")
    prompt = render(name, [USER], add_generation_prompt=True, tools=tools)
    assert dialogue.opening([USER], kwargs) == tokenizer.encode(prompt, add_special_tokens=False)

    for number in range(4):
        calls = (
            [(tool, {"text": "end"}) for tool, _ in random_calls(rng, name, most)]
            if most and number % 2
            else []
        )
        message = reply_message(name, "" if calls else "The end", "", calls)
        new = [
            {"role": "tool", "name": tool, "tool_call_id": f"{place}" * 9, "content": random_words(rng)}
            for place, (tool, _) in enumerate(calls)
        ]
        new = new or [{"role": "user", "content": random_words(rng)}]
        _, turn = prompt_and_turn(name, message, tools=tools)
        whole = render(name, [USER, message, *new], add_generation_prompt=True, tools=tools)
        wanted = tokenizer.encode(whole, add_special_tokens=False)

        words = [token for token in turn if token not in stop_ids(name)]
        if not cut and words == turn:  # GLM's turn ends with the header of the next message
            turn = [*turn, tokenizer.convert_tokens_to_ids(stop_tokens(name)[2 if calls else 1])]
        drawn = words if cut else turn
        observation = dialogue.observation([USER], kwargs, drawn[-1], new)
        # The model's own last token stands for the one with which the template closes a turn that is not the last.
        closing = [] if cut else [wanted[-len(observation) - 1]]
        joined = [*words[-4:], *closing, *observation]
        assert tokenizer.decode(joined) == tokenizer.decode(wanted[-len(joined) :])
        assert joined == wanted[-len(joined) :]
