"""The row formats of TRL, verl, OpenRLHF, ReaLHF, Alpaca and ShareGPT."""

import pytest

from rlhf_ray.errors import JobError

from .rows import assistant, examples, shown, user

ASKED = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
ANSWERED = ASKED + "⟦A<|im_end|>⟧\n"
CHAT_PAIR = [ASKED + "⟦yes<|im_end|>⟧", ASKED + "⟦no<|im_end|>⟧"]
SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
YES, NO = [user("Q"), assistant("yes")], [user("Q"), assistant("no")]


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"prompt": "Q"}, "Q"),
        ({"Question": "Q", "answer": "A"}, "Q"),
        ({"input": "Q", "label": "A"}, "Q"),
        ({"text": "Q"}, "Q"),
        ({"instruction": "Add", "input": "1 2", "output": "3"}, "Add\n\n1 2"),
        ({"chosen": "Q is blue", "rejected": "Q is black"}, "Q is"),
        ({"prompt": [user("Q")], "question": "other"}, ASKED),
        ({"prompt": [user([{"type": "text", "text": "Q"}])]}, ASKED),
        ({"messages": [user("Q"), assistant("A")]}, ASKED),
        ({"conversations": SHAREGPT}, ASKED),
        ({"chosen": YES, "rejected": NO}, ASKED),
        ({"prompt": [user("Q"), assistant("So")]}, ASKED + "So"),
    ],
)
def test_prompts(tokenizer, row, text):
    (example,) = examples([row], "prompts", tokenizer)
    assert example.prompt_text == text
    assert example.sequences[0].ids.tolist() == tokenizer.encode(text)
    assert not example.sequences[0].mask.any()


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"text": "xyz"}, "x⟦yz<|im_end|>⟧"),
        ({"prompt": "Q:", "completion": " A"}, "Q:⟦ A<|im_end|>⟧"),
        ({"question": "Q:", "answer": 42}, "Q:⟦42<|im_end|>⟧"),
        ({"prompt": "Q:", "answer": "A"}, "Q:⟦A<|im_end|>⟧"),
        ({"instruction": "Q:", "input": "", "output": "A", "text": "other"}, "Q:⟦A<|im_end|>⟧"),
        ({"prompt": [user("Q")], "completion": [assistant("A")]}, ANSWERED),
        ({"prompt": [user("Q")], "completion": "A"}, ANSWERED),
        ({"prompt": "other", "messages": [user("Q"), assistant("A")]}, ANSWERED),
        ({"messages": '[{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]'}, ANSWERED),
        ({"conversations": SHAREGPT}, ANSWERED),
    ],
)
def test_texts(tokenizer, row, text):
    assert shown(row, "texts", tokenizer) == text


@pytest.mark.parametrize(
    ("row", "texts"),
    [
        ({"prompt": "Q:", "chosen": "y", "rejected": "z"}, ["Q:⟦y<|im_end|>⟧", "Q:⟦z<|im_end|>⟧"]),
        ({"chosen": "Q blue", "rejected": "Q black"}, ["Q⟦ blue<|im_end|>⟧", "Q⟦ black<|im_end|>⟧"]),
        ({"chosen": "Q x y", "rejected": "Q x"}, ["Q x⟦ y<|im_end|>⟧", "Q x⟦<|im_end|>⟧"]),
        ({"prompt": "Qa", "chosen": "b", "rejected": "c"}, ["Q⟦ab<|im_end|>⟧", "Q⟦ac<|im_end|>⟧"]),
        ({"prompt": [user("Q")], "chosen": YES[1:], "rejected": NO[1:]}, CHAT_PAIR),
        ({"prompt": [user("Q")], "chosen": "yes", "rejected": "no"}, CHAT_PAIR),
        ({"chosen": YES, "rejected": NO}, CHAT_PAIR),
        ({"prompt": "Q", "chosen": YES, "rejected": NO, "messages": YES}, CHAT_PAIR),
        ({"prompt": [user("Q")], "chosen": YES, "rejected": NO}, CHAT_PAIR),
        ({"chosen": YES, "rejected": [user("Q"), assistant("")]}, [CHAT_PAIR[0], ASKED + "⟦<|im_end|>⟧"]),
    ],
)
def test_pairs(tokenizer, row, texts):
    assert shown(row, "pairs", tokenizer) == texts


def test_realhf_lists_give_an_example_for_each_pair(tokenizer):
    rows = [
        {"prompt": "Q", "pos_answers": ["1", "2"], "neg_answers": ["3", "4"]},
        {"prompt": "R", "chosen": "5", "rejected": "6", "margin": 0.5},
    ]
    found = examples(rows, "pairs", tokenizer)
    texts = [[tokenizer.decode(side.ids[:-1]) for side in each.sequences] for each in found]
    assert texts == [["Q1", "Q3"], ["Q2", "Q4"], ["R5", "R6"]]
    assert [(each.row, each.columns["margin"]) for each in found] == [(0, None), (0, None), (1, 0.5)]


def test_verl_columns_are_untouched(tokenizer):
    other = {"data_source": "gsm8k", "reward_model": {"ground_truth": "72"}, "extra_info": {"index": None}}
    (example,) = examples([{"prompt": [user("Q")], **other}], "prompts", tokenizer)
    assert (example.prompt, example.columns) == ([user("Q")], other)


def test_named_columns_win_and_may_be_nested(tokenizer):
    row = {"messages": YES, "Ask": "Q:", "extra_info": {"answer": "A"}}
    columns = {"prompt": "ask", "completion": "extra_info.answer"}
    assert shown(row, "texts", tokenizer, columns=columns) == "Q:⟦A<|im_end|>⟧"
    (example,) = examples([{"q": "Q", "a": 1}], "prompts", tokenizer, columns={"prompt": "q", "label": "a"})
    assert example.columns == {"a": 1, "label": 1}


def test_chat_and_system_prompt(tokenizer):
    assert shown({"question": "Q", "answer": "A"}, "texts", tokenizer, chat=True) == ANSWERED
    assert shown({"text": "xy"}, "texts", tokenizer, chat=True) == "x⟦y<|im_end|>⟧"
    own = [{"role": "system", "content": "Own"}, user("Q")]
    added, kept = examples([{"prompt": "Q"}, {"prompt": own}], "prompts", tokenizer, system_prompt="S")
    assert (added.prompt, kept.prompt) == ([{"role": "system", "content": "S"}, user("Q")], own)


@pytest.mark.parametrize(
    ("row", "kind", "message"),
    [
        ({"ask": "Q"}, "prompts", "has the columns 'ask'.*data.columns"),
        ({"Prompt": "Q", "PROMPT": "R"}, "prompts", "could be the prompt"),
        ({"prompt": " "}, "prompts", "'prompt' is empty"),
        ({"prompt": [user("")]}, "prompts", "the prompt is empty"),
        ({"messages": [assistant("A")]}, "prompts", "the prompt is empty"),
        ({"prompt": 3}, "prompts", "not text or a list of messages"),
        ({"prompt": [{"content": "Q"}]}, "prompts", "message 1 of 'prompt' has no role"),
        ({"prompt": [user([{"type": "image"}])]}, "prompts", "the model reads only text"),
        ({"prompt": [{"role": "usr", "content": "Q"}]}, "prompts", "has the role 'usr'"),
        (
            {"prompt": "Q", "history": "[['a', 'b']]"},
            "prompts",
            "'history' starts like a list but is not JSON",
        ),
        ({"prompt": [user("Q"), {"from": "function_call", "value": "tide()"}]}, "prompts", "a tool call is"),
        ({"prompt": [user("Q")] * 5000}, "prompts", "over the limit of 4,096"),
        ({"prompt": "Q"}, "texts", "needs prompt . completion"),
        ({"prompt": "Q", "completion": float("nan")}, "texts", "'completion' is nan"),
        ({"messages": [user("Q")]}, "texts", "nothing to train"),
        ({"messages": [user("Q"), assistant("")]}, "texts", "nothing to train"),
        ({"ctx": "Q", "chosen": "yes", "rejected": "no"}, "pairs", "no prompt among the columns 'ctx'"),
        ({"chosen": YES, "rejected": "no"}, "pairs", "is text and the other is messages"),
        ({"prompt": "Q", "pos_answers": ["1", "2"], "neg_answers": ["3"]}, "pairs", "equally many"),
    ],
)
def test_broken_rows(tokenizer, row, kind, message):
    with pytest.raises(JobError, match=f"^row 1: .*{message}"):
        examples([row], kind, tokenizer)


def test_wrong_column_options(tokenizer):
    with pytest.raises(JobError, match="Did you mean 'prompt'"):
        examples([{"prompt": "Q"}], "prompts", tokenizer, columns={"promt": "prompt"})
    with pytest.raises(JobError, match="is 'ask', but the row has 'prompt'"):
        examples([{"prompt": "Q"}], "prompts", tokenizer, columns={"prompt": "ask"})


@pytest.mark.parametrize(
    "columns",
    [{"images": [{"bytes": b"\x89PNG", "path": None}]}, {"images": ["figures/1"]}, {"Image": {"path": "a"}}],
)
def test_a_row_with_an_image_is_refused_unless_the_job_does_without(tokenizer, columns):
    row = {"prompt": [user("<image>Find x.")], **columns}
    with pytest.raises(JobError, match="image data, which the model would not be shown"):
        examples([row], "prompts", tokenizer)
    assert examples([row], "prompts", tokenizer, columns={next(iter(columns)).lower(): None})


@pytest.mark.parametrize("columns", [{"images": []}, {"images": None}, {"image": "swebench/django:3.11"}])
def test_an_empty_column_of_images_and_a_containers_image_are_only_columns(tokenizer, columns):
    assert examples([{"prompt": "Q", **columns}], "prompts", tokenizer)[0].columns == columns


def test_a_solution_beside_an_answer_must_be_chosen(tokenizer):
    row = {"problem": "Q", "solution": " So it is 4.", "answer": "4"}
    with pytest.raises(JobError, match=r"both 'answer' and 'solution'.*\{completion: solution\}"):
        examples([row], "texts", tokenizer)
    assert "So it is 4." in shown(row, "texts", tokenizer, columns={"completion": "solution"})
    assert examples([row], "prompts", tokenizer)
