"""Builds rows and reads examples back, for the tests of this folder."""

import json

from rlhf_ray.data import DataOptions, load_dataset, render_example


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def examples(source, kind, tokenizer, **options):
    data = load_dataset(source, kind, tokenizer, DataOptions(**options))
    return data.take(range(len(data)))


def shown(row, kind, tokenizer, **options):
    """The row's sequences as text, with the trained tokens between ⟦ and ⟧."""
    (example,) = examples([row], kind, tokenizer, **options)
    text = render_example(example, tokenizer).plain
    return text.removeprefix("chosen:\n").split("\n\nrejected:\n") if kind == "pairs" else text
