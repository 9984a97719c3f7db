"""A row is trained on as it is meant, or the user is told which part is not."""

import json
import random
import re
from collections import Counter
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rlhf_ray.data import DataOptions, load_dataset
from rlhf_ray.data.templates.chat import stop_the_clock
from rlhf_ray.errors import JobError
from tests import tiny

from .families import END, TEMPLATES
from .rows import assistant, examples, jsonl, shown, user

SYSTEM = {"role": "system", "content": "Answer in French."}
THOUGHT = "<think>7 x 13 = 91</think>No."


def family(name):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = TEMPLATES[name]
    return tokenizer


def trained(row, name, **options):
    return re.findall("⟦(.*?)⟧", shown(row, "texts", family(name), **options), re.S)


def call(arguments):
    return assistant(
        "", tool_calls=[{"type": "function", "function": {"name": "tide", "arguments": arguments}}]
    )


@pytest.mark.parametrize(
    "reply",
    [
        assistant(THOUGHT),
        assistant("No.", reasoning_content="7 x 13 = 91"),
        assistant("No.", thinking="7 x 13 = 91"),
        assistant([{"type": "thinking", "thinking": "7 x 13 = 91"}, {"type": "text", "text": "No."}]),
    ],
)
def test_the_last_replys_reasoning_is_trained_or_the_row_is_refused(reply):
    row = {"messages": [user("Is 91 prime?"), reply]}
    assert trained(row, "qwen") == [THOUGHT + END]
    assert "7 x 13 = 91" in trained(row, "harmony")[0]
    with pytest.raises(JobError, match=r"row 1: .*leaves out the reasoning of message 2.*chat_template"):
        trained(row, "deepseek")


def test_the_loss_of_earlier_reasoning_and_an_unread_switch_are_told():
    row = {"messages": [user("Q"), assistant(THOUGHT), user("R"), assistant("B")], "enable_thinking": False}
    reasoning, switch = load_dataset([row] * 3, "texts", family("qwen")).notices
    assert (
        re.search("in 3 rows.*row 1: the reasoning of message 2", reasoning) and "enable_thinking" in switch
    )


@pytest.mark.parametrize(
    ("chosen", "rejected", "message"),
    [
        ("<think>a</think>No.", "<think>b</think>No.", "leaves out the reasoning"),
        ("No.", "No.", "are the same"),
    ],
)
def test_equal_sides_are_never_accepted(chosen, rejected, message):
    with pytest.raises(JobError, match=message):
        examples(
            [{"prompt": "Q", "chosen": chosen, "rejected": rejected}], "pairs", family("deepseek"), chat=True
        )


@pytest.mark.parametrize(
    ("row", "options", "part"),
    [
        ({"prompt": [SYSTEM, user("Q")]}, {}, r"text of message 1 \(system\)"),
        ({"prompt": "Q"}, {"system_prompt": "Q"}, r"text of message 1 \(system\)"),
        ({"prompt": [user("Q")], "tools": [{"name": "tide"}]}, {}, "row's tools"),
        ({"prompt": [user("Q"), assistant("A"), {"role": "tool", "content": "Q"}]}, {}, "text of message 3"),
    ],
)
def test_a_part_that_the_template_drops_is_named(row, options, part):
    with pytest.raises(JobError, match=f"leaves out the {part}"):
        examples([row], "prompts", family("mistral"), **options)


def test_tools_need_no_template_if_the_prompt_describes_them_or_the_job_sets_them_aside():
    row = {"prompt": [user('You can call {"name": "tide"}.')], "tools": [{"name": "tide"}]}
    assert examples([row], "prompts", family("mistral"))[0].columns["tools"] == row["tools"]
    row["prompt"] = [user("Q")]
    assert shown(row, "prompts", family("mistral"), columns={"tools": None}) == "[INST] Q [/INST]"


def test_system_and_history_come_before_the_prompt():
    context = {"system": "You are a sailor.", "history": [["Pick a number", "7"]]}
    alpaca = {"instruction": "Double it", "input": "", "output": "14", **context}
    turns = [{"from": "human", "value": "Double it"}, {"from": "gpt", "value": "14"}]
    before = [{"role": "system", "content": "You are a sailor."}, user("Pick a number"), assistant("7")]
    wanted = shown({"prompt": [*before, user("Double it")], "completion": "14"}, "texts", family("chatml"))
    assert shown(alpaca, "texts", family("chatml"), chat=True) == wanted
    assert shown({"conversations": turns, **context}, "texts", family("chatml")) == wanted
    plain = f"You are a sailor.\n\nPick a number\n\n7\n\nDouble it⟦14{END}⟧"
    assert shown(alpaca, "texts", family("chatml")) == plain
    aside = {"system": None, "history": None}
    assert shown(alpaca, "texts", family("chatml"), columns=aside) == f"Double it⟦14{END}⟧"


def test_sharegpts_calls_are_trained_and_its_observations_are_not():
    turns = [
        ("human", "High tide?"),
        ("function_call", '{"name": "tide", "arguments": {"port": "Brest"}}'),
        ("observation", "06:10"),
        ("gpt", "Early."),
    ]
    row = {"conversations": [{"from": role, "value": text} for role, text in turns]}
    assert trained(row, "llama") == ['tide{"port": "Brest"}' + END, "Early." + END]
    assert "tool\n\n06:10" in shown(row, "texts", family("llama"))


@pytest.mark.parametrize("arguments", [{"port": "Brest", "alarm": None}, '{"port": "Brest", "alarm": null}'])
@pytest.mark.parametrize("name", ["qwen", "llama", "deepseek"])
def test_arguments_are_encoded_once_and_keep_their_nulls(name, arguments):
    (text,) = trained({"messages": [user("Q"), call(arguments)]}, name)
    assert '{"port": "Brest", "alarm": null}' in text


def test_parquet_gives_what_json_lines_give(tmp_path):
    rows = [
        {
            "messages": [user("Q"), call({"port": "Brest"})],
            "reward_model": {"ground_truth": "yes"},
            "label": 42,
        },
        {
            "messages": [user("R"), call({"depth": 3})],
            "reward_model": {"ground_truth": [1, None]},
            "label": "a",
        },
    ]
    (tmp_path / "rows.jsonl").write_text(jsonl(rows))

    def as_json(values):
        return pa.array(list(map(json.dumps, values)), pa.json_())

    columns = {
        "reward_model": pa.StructArray.from_arrays(
            [as_json(row["reward_model"]["ground_truth"] for row in rows)], ["ground_truth"]
        ),
        "label": as_json(row["label"] for row in rows),
    }
    padded = pa.array([row["messages"] for row in rows])
    encoded = pa.ListArray.from_arrays([0, 2, 4], as_json(each for row in rows for each in row["messages"]))
    wanted = load_dataset(tmp_path / "rows.jsonl", "texts", family("llama"))
    for messages in (padded, encoded):
        pq.write_table(pa.table({"messages": messages, **columns}), tmp_path / "rows.parquet")
        found = load_dataset(tmp_path / "rows.parquet", "texts", family("llama"))
        assert found.fingerprint == wanted.fingerprint
        assert [example.columns["label"] for example in found.take([0, 1])] == [42, "a"]


@pytest.mark.parametrize("completion", [' "green"]', [assistant(' "green"]')]])
def test_a_prefill_is_one_turn_that_is_trained_from_the_seam(completion):
    prompt, tokenizer = [user("Q"), assistant('["red",')], family("chatml")
    asked = shown({"prompt": prompt}, "prompts", tokenizer)
    assert (
        shown({"prompt": prompt, "completion": completion}, "texts", tokenizer)
        == f'{asked}⟦ "green"]{END}⟧\n'
    )
    other = "]" if isinstance(completion, str) else [assistant("]")]
    pair = shown({"prompt": prompt, "chosen": completion, "rejected": other}, "pairs", tokenizer)
    assert pair == [f'{asked}⟦ "green"]{END}⟧', f"{asked}⟦]{END}⟧"]


def test_a_turn_that_ends_in_ordinary_text_is_trained_through_an_end_token():
    turns = [user("Q"), assistant("A"), user("R"), assistant("B")]
    assert trained({"messages": turns}, "vicuna") == ["A [END]", f"B [END]\n{END}"]
    assert trained({"messages": turns[:3]}, "vicuna") == [f"A [END]{END}"]
    tokenizer = family("vicuna")
    tokenizer.eos_token = None
    with pytest.raises(JobError, match="could not learn to stop"):
        shown({"messages": turns}, "texts", tokenizer)


def test_a_template_sees_the_time_at_which_the_clock_was_stopped():
    tokenizer = family("llama")
    stop_the_clock(tokenizer, datetime(2001, 2, 3))
    assert shown({"prompt": [user("Q")]}, "prompts", tokenizer).startswith("<|bos|>03 Feb 2001")


def test_invalid_rows_are_counted_and_can_be_dropped(tokenizer):
    rows = [{"prompt": "Q", "completion": "" if number in (10, 500, 999) else "A"} for number in range(1000)]
    with pytest.raises(JobError, match=r"^row 11: 'completion' is empty\. 3 rows .*data\.invalid to drop"):
        load_dataset(rows, "texts", tokenizer)
    data = load_dataset(rows, "texts", tokenizer, DataOptions(invalid="drop"))
    assert len(data) == 997 and data.take([10])[0].row == 11 and data.notices[0].startswith("3 rows dropped")


def random_row(draw):
    """A row in a random dialect, and each of its words with whether it must be trained, or None if it may be lost."""
    words = {}

    def word(is_trained):
        words[text := f"w{len(words)}x"] = is_trained
        return draw.choice(["{}", " {}\n", "<b>{}</b>", 'é "{}"']).format(text)

    row, messages, turns = {}, [], draw.randint(1, 3)
    if (where := draw.choice(["none", "none", "message", "column"])) == "message":
        messages.append({"role": "system", "content": word(False)})
    elif where == "column":
        row["system"] = word(False)
    for turn in range(turns):
        messages.append(user(word(False)))
        if draw.random() < 0.3:
            arguments = {"q": word(True), "n": None}
            function = {"name": "find", "arguments": draw.choice([arguments, json.dumps(arguments)])}
            if draw.random() < 0.3:
                messages += [{"from": "function_call", "value": json.dumps(function)}]
            else:
                spelt = draw.choice([function, {"type": "function", "function": function}])
                messages += [assistant(word(True) if draw.random() < 0.3 else None, tool_calls=[spelt])]
            messages.append({"role": draw.choice(["tool", "observation"]), "content": word(False)})
            if "tools" not in row and draw.random() < 0.5:
                row["tools"] = [{"name": "find", "description": word(False)}]
        style = draw.choice(["none", "none", "tags", "reasoning_content", "thinking"])
        reasoning = word(turn == turns - 1 or None) if style != "none" else ""
        fields = {style: reasoning} if style not in ("none", "tags") else {}
        messages.append(assistant(f"<think>{reasoning}</think>" * (style == "tags") + word(True), **fields))
    return row | {"messages": messages}, words


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_random_conversation_loses_nothing_or_is_refused(name):
    draw, tokenizer, outcomes = random.Random(name), family(name), Counter()
    for _ in range(100):
        row, words = random_row(draw)
        try:
            data = load_dataset([row], "texts", tokenizer)
        except JobError as refusal:
            assert re.match("row 1: the chat template (leaves out|refuses) the", str(refusal)), row
            outcomes["refused"] += 1
            continue
        (tokens,) = data.take([0])[0].sequences
        learnt, read = (tokenizer.decode(tokens.ids[mask]) for mask in (tokens.mask, ~tokens.mask))
        for word, is_trained in words.items():
            if is_trained is None:
                assert word in learnt or data.notices, (word, row)
            else:
                assert (word in learnt, word in read) == (is_trained, not is_trained), (word, row)
        assert learnt.endswith(END) and "None" not in learnt and '\\"q\\"' not in learnt, row
        outcomes["kept"] += 1
    assert outcomes["kept"] >= 10
    assert bool(outcomes["refused"]) == (name not in ("qwen", "harmony"))
