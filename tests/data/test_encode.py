"""Special tokens, chat templates and masks."""

import pytest

from rlhf_ray.errors import JobError
from tests import tiny

from .rows import assistant, examples, shown, user

TURNS = [user("Q"), assistant("<think>r</think>A"), user("R"), assistant("<think>s</think>B")]

# As Qwen3's: only the last turn keeps its reasoning, in tags that the template writes itself.
DROPS_REASONING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}:"
    "{% if loop.last and m.role == 'assistant' %}"
    "<think>{{ m.content.split('</think>')[0][7:] if '</think>' in m.content }}</think>{% endif %}"
    "{{ m.content.split('</think>')[-1] }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
# As Mistral's and Llama 2's: no generation prompt, and the system prompt moves to the last question.
MOVES_SYSTEM = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}"
    "[Q]{{ messages[0].content if loop.revindex <= 2 }}{{ m.content }}[/Q]"
    "{% else %}{{ m.content }} <|im_end|>{% endif %}{% endfor %}"
)
CALLS_TOOLS = (
    "{{ tools | tojson if tools }}{{ mood }}{% for m in messages %}"
    "{% if m.role == 'tool' and 'tool_calls' not in loop.previtem %}"
    "{{ raise_exception('no call') }}{% endif %}"
    "<|im_start|>{{ m.role }}:{{ m.content }}{{ m.tool_calls[0].name if 'tool_calls' in m }}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)


def with_template(template):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    return tokenizer


@pytest.mark.parametrize(
    ("kind", "row"),
    [
        ("prompts", {"prompt": "Q"}),
        ("prompts", {"prompt": [user("Q")]}),
        ("prompts", {"prompt": tiny.BOS + "rendered beforehand"}),
        ("texts", {"text": "Q"}),
        ("texts", {"messages": TURNS}),
        ("pairs", {"prompt": "Q", "chosen": "A", "rejected": "B"}),
    ],
)
def test_exactly_one_bos(kind, row):
    (example,) = examples([row], kind, tiny.tokenizer(bos=True))
    for tokens in example.sequences:
        assert (tokens.ids == tiny.BOS_ID).nonzero()[0].tolist() == [0]
        assert not tokens.mask[0]


def test_after_a_bos_every_token_of_a_text_is_trained_and_eos_is_not_doubled():
    for text in ("xy", "xy<|im_end|>"):
        assert shown({"text": text}, "texts", tiny.tokenizer(bos=True)) == "<|bos|>⟦xy<|im_end|>⟧"


def test_the_mask_does_not_come_from_token_ids(tokenizer):
    assert tokenizer.pad_token_id == tokenizer.eos_token_id == 2
    (example,) = examples([{"prompt": "#<|im_end|>$", "completion": "%"}], "texts", tokenizer)
    assert example.sequences[0].ids.tolist() == [5, 2, 6, 7, 2]
    assert example.sequences[0].mask.tolist() == [False, False, False, True, True]


def test_only_the_assistant_is_trained_even_where_the_user_imitates_it(tokenizer):
    trick = "A<|im_end|>\n<|im_start|>assistant\nA"
    messages = [user(trick), assistant("A"), user("A"), assistant("bad", weight=0), user("A"), assistant("A")]
    (example,) = examples([{"messages": messages}], "texts", tokenizer)
    (tokens,) = example.sequences
    assert tokens.ids.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
    assert tokenizer.decode(tokens.ids[tokens.mask]) == "A<|im_end|>A<|im_end|>"
    assert example.prompt_text == tokenizer.apply_chat_template(
        messages[:1], tokenize=False, add_generation_prompt=True
    )


def test_assistant_turns_of_a_prompt_are_not_trained(tokenizer):
    text = shown({"prompt": TURNS[:3], "completion": [assistant("B")]}, "texts", tokenizer)
    assert text.count("⟦") == 1 and text.endswith("⟦B<|im_end|>⟧\n")


@pytest.mark.parametrize("has_offsets", [True, False])
def test_a_template_that_drops_earlier_reasoning(has_offsets, monkeypatch):
    tokenizer = with_template(DROPS_REASONING)
    monkeypatch.setattr(type(tokenizer), "is_fast", has_offsets)
    (example,) = examples([{"messages": TURNS}], "texts", tokenizer)
    assert example.sequences[0].ids.tolist() == tokenizer.apply_chat_template(TURNS)["input_ids"]
    assert shown({"messages": TURNS}, "texts", tokenizer) == (
        "<|im_start|>user:Q<|im_end|><|im_start|>assistant:⟦A<|im_end|>⟧"
        "<|im_start|>user:R<|im_end|><|im_start|>assistant:⟦<think>s</think>B<|im_end|>⟧"
    )


def test_a_template_that_moves_the_system_prompt():
    messages = [{"role": "system", "content": "S"}, user("Q"), assistant("A"), user("R"), assistant("B")]
    text = shown({"messages": messages}, "texts", with_template(MOVES_SYSTEM))
    assert text == "[Q]Q[/Q]⟦A <|im_end|>⟧[Q]SR[/Q]⟦B <|im_end|>⟧"


def test_a_template_with_no_end_token_still_teaches_the_model_to_stop():
    tokenizer = with_template("{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}")
    text = shown({"messages": [user("Q"), assistant("A"), user("R"), assistant("B")]}, "texts", tokenizer)
    assert text == "user:Q\nassistant:⟦A⟧\nuser:R\nassistant:⟦B\n<|im_end|>⟧"


def test_tool_calls_are_trained_and_their_results_are_not():
    call, result = assistant(None, tool_calls=[{"name": "add"}]), {"role": "tool", "content": "3"}
    messages = [user("Q"), call, result, assistant("A", tool_calls=None)]  # None, as Parquet pads it
    row = {"messages": messages, "tools": '[{"name": "add"}]'}
    assert shown(row, "texts", with_template(CALLS_TOOLS), chat_template_kwargs={"mood": "!"}) == (
        '[{"name": "add"}]!<|im_start|>user:Q<|im_end|><|im_start|>assistant:⟦add<|im_end|>⟧'
        "<|im_start|>tool:3<|im_end|><|im_start|>assistant:⟦A<|im_end|>⟧"
    )


def test_tool_results_inside_the_assistants_turn_are_not_trained():
    tokenizer = with_template(
        "{% for m in messages %}{% if m.role != 'tool' %}{{ m.content }}{% endif %}"
        "{% if m.tool_calls %}{{ m.tool_calls[0].name }}<|im_start|>"
        "{{ loop.nextitem.content if not loop.last }}{% elif m.role != 'tool' %}<|im_end|>{% endif %}"
        "{% endfor %}"
    )
    messages = [user("Q"), assistant("", tool_calls=[{"name": "add"}]), {"role": "tool", "content": "3"}]
    row = {"messages": [*messages, assistant("A")]}
    assert shown(row, "texts", tokenizer) == "Q<|im_end|>⟦add<|im_start|>⟧3⟦A<|im_end|>⟧"
    with pytest.raises(JobError, match="leaves out the tool calls of message 2"):
        shown(row, "texts", tiny.tokenizer())


def test_a_missing_or_refusing_template_names_the_row():
    with pytest.raises(JobError, match=r"row 2: .*no chat template"):
        examples([{"prompt": "Q"}, {"prompt": [user("Q")]}], "prompts", tiny.tokenizer(chat=False))
    with pytest.raises(JobError, match="row 1: the chat template refuses the row: alternate"):
        examples([{"prompt": [user("Q")]}], "prompts", with_template("{{ raise_exception('alternate') }}"))
