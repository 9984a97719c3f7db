"""Length policies, totals, row order and tokenizer loading."""

import pickle

import numpy as np
import pytest

from rlhf_ray.data import DataOptions, DatasetLengths, load_dataset, load_tokenizer, rows_at
from rlhf_ray.errors import JobError
from tests import tiny

from .rows import jsonl, shown


def test_row_97_is_one_token_too_long(tmp_path, tokenizer):
    file = tmp_path / "rows.jsonl"
    file.write_text(jsonl({"prompt": "123456" if line == 97 else "12345"} for line in range(1, 101)))
    with pytest.raises(
        JobError, match=r"rows\.jsonl:97: the prompt has 6 tokens and data.max_prompt_tokens is 5"
    ):
        load_dataset(file, "prompts", tokenizer, DataOptions(max_prompt_tokens=5))

    data = load_dataset(file, "prompts", tokenizer, DataOptions(max_prompt_tokens=5, overlong="drop"))
    assert (len(data), data.dropped, data.truncated) == (99, 1, 0)
    assert [(each.row, each.where) for each in data.take([95, 96])] == [
        (95, f"{file}:96"),
        (97, f"{file}:98"),
    ]

    data = load_dataset(file, "prompts", tokenizer, DataOptions(max_prompt_tokens=5, overlong="truncate"))
    assert (len(data), data.dropped, data.truncated) == (100, 0, 1)
    assert tokenizer.decode(data.take([96])[0].sequences[0].ids) == "23456"

    with pytest.raises(JobError, match="all 100 rows are too long"):
        load_dataset(file, "prompts", tokenizer, DataOptions(max_tokens=4, overlong="drop"))


def test_truncation_keeps_bos_and_writes_no_eos():
    row, limits = {"prompt": "1234", "completion": "56789"}, {"max_prompt_tokens": 3, "max_tokens": 6}
    assert shown(row, "texts", tiny.tokenizer(bos=True), overlong="truncate", **limits) == "<|bos|>34⟦567⟧"


def test_a_pair_that_truncation_makes_useless_is_dropped(tokenizer):
    sides = [("1", "234", "334"), ("1", "2345", "2346"), ("12345", "6", "7")]
    rows = [dict(zip(("prompt", "chosen", "rejected"), each, strict=True)) for each in sides]
    data = load_dataset(rows, "pairs", tokenizer, DataOptions(max_tokens=4, overlong="truncate"))
    assert (len(data), data.dropped, data.truncated) == (1, 2, 1)


@pytest.mark.parametrize(("prompts", "common"), [(["12345", "1234", "12395"], 3), (["12", "22"], 0)])
def test_the_common_start_of_prompts(tokenizer, prompts, common):
    rows = [{"prompt": prompt, "completion": "5"} for prompt in prompts]
    assert load_dataset(rows, "texts", tokenizer).lengths.prompt_common == common


def test_lengths_and_pickling(tokenizer):
    rows = [{"prompt": "1", "completion": "2345", "n": 1}, {"prompt": "1234", "completion": "56"}]
    data = pickle.loads(pickle.dumps(load_dataset(rows, "texts", tokenizer)))
    assert data.lengths == DatasetLengths(2.5, prompt_max=4, trained_mean=4, trained_max=5, prompt_common=1)
    assert data.column_names == ("n",)
    assert [each.prompt for each in data.take(np.array([1, 0, 1]))] == ["1234", "1", "1234"]
    assert data.take([0])[0].sequences[0].ids.dtype == np.int32


def test_fingerprint_follows_tokens_columns_and_order(tokenizer):
    one, two = {"prompt": "1", "answer": 42}, {"prompt": "2", "answer": 42}
    sources = [[one], [two], [one, two], [two, one], [{**one, "answer": "42"}]]
    assert len({load_dataset(rows, "prompts", tokenizer).fingerprint for rows in sources}) == len(sources)


def test_every_row_comes_once_an_epoch_wherever_a_run_resumes():
    stream = rows_at(0, 70, 7, seed=3, shuffle=True)
    assert (np.sort(stream.reshape(10, 7)) == np.arange(7)).all()
    assert len({tuple(epoch) for epoch in stream.reshape(10, 7)}) > 5
    for position in range(50):
        assert rows_at(position, 16, 7, 3, True).tolist() == stream[position : position + 16].tolist()
    assert rows_at(0, 70, 7, 4, True).tolist() != stream.tolist()
    assert rows_at(5, 4, 7, 3, False).tolist() == [5, 6, 0, 1]


def test_tokenizer_and_stop_tokens(tmp_path, tokenizer):
    with pytest.raises(JobError, match="no such folder"):
        load_tokenizer(tmp_path / "missing")
    tiny.config("qwen2").save_pretrained(tmp_path)
    with pytest.raises(JobError, match="tokenizer files"):
        load_tokenizer(tmp_path)

    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "own.jinja").write_text("{{ messages[0].content }}!")
    loaded = load_tokenizer(tmp_path, chat_template=str(tmp_path / "own.jinja"))
    assert shown({"prompt": "Q"}, "prompts", loaded, chat=True) == "Q!"
