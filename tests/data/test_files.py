"""Every way of storing the same rows gives the same examples, and a broken file names its line."""

import bz2
import gzip
import json
import os
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rlhf_ray.data import load_dataset, resolve_source
from rlhf_ray.data.reading import text_files
from rlhf_ray.errors import JobError

from .rows import examples, jsonl, user

ROWS = [{"prompt": 'Say "é", twice;\nthen stop', "answer": "007"}, {"prompt": "2+2", "answer": "4"}]
CSV = 'prompt,answer\n"Say ""é"", twice;\nthen stop",007\n2+2,4\n'
SEMICOLONS = 'prompt;answer\n"Say ""é"", twice;\nthen stop";007\n2+2;4\n'
TEXT_FILES = {
    "clean.jsonl": jsonl(ROWS).encode(),
    "bom.jsonl": jsonl(ROWS).encode("utf-8-sig"),
    "joined.jsonl": b"".join(jsonl([row]).encode("utf-8-sig") for row in ROWS),
    "crlf.jsonl": jsonl(ROWS).replace("\n", "\r\n\r\n  \r\n").encode(),
    "utf32.jsonl": jsonl(ROWS).encode("utf-32"),
    "unmarked.jsonl": jsonl(ROWS).encode("utf-16-le"),
    "utf16.jsonl": jsonl(ROWS).encode("utf-16"),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "lines.json": jsonl(ROWS).encode(),
    "array.json": json.dumps(ROWS).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1).encode(),
    "packed.JSONL.gz": gzip.compress(jsonl(ROWS).encode()),
    "packed.jsonl.zst": pa.compress(jsonl(ROWS).encode(), "zstd", asbytes=True),
    "clean.csv": CSV.encode(),
    "packed.csv.bz2": bz2.compress(CSV.encode()),
    "excel.csv": ("sep=;\n" + SEMICOLONS + ";\n\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "title.csv": ("Questions for week 3,\n\n" + CSV.replace("prompt", " PROMPT ")).encode(),
    "index.csv": b',prompt,answer\n0,"Say ""\xc3\xa9"", twice;\nthen stop",007\n1,2+2,4\n',
    "typed.csv": CSV.replace(",0", ", 0").replace(",4", ", 4").replace(",answer", ", answer").encode(),
    "header_again.csv": CSV.replace("2+2", "prompt,answer\n2+2").encode(),
    "unicode.tsv": 'prompt\tanswer\n"Say ""é"", twice;\nthen stop"\t007\n2+2\t4\n'.encode("utf-16"),
}


def read(source, tokenizer):
    return [{"prompt": each.prompt, **each.columns} for each in examples(source, "prompts", tokenizer)]


def write_arrow(path, rows, writer=pa.ipc.new_stream):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.Table.from_pylist(rows)
    with writer(path, table.schema) as file:
        file.write_table(table)


@pytest.mark.parametrize("name", TEXT_FILES)
def test_text_files_as_people_save_them(tmp_path, tokenizer, name):
    (tmp_path / name).write_bytes(TEXT_FILES[name])
    assert read(tmp_path / name, tokenizer) == ROWS
    assert (
        load_dataset(tmp_path / name, "prompts", tokenizer).fingerprint
        == load_dataset(ROWS, "prompts", tokenizer).fingerprint
    )


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("block", [1, 3, 17])
def test_json_is_the_same_wherever_a_block_ends(tmp_path, tokenizer, monkeypatch, block, indent):
    rows = [{"prompt": "😀 \\ x" * n, "n": [-1.5e-7, None, True, -float("inf")]} for n in range(1, 30)]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=indent))
    monkeypatch.setattr(text_files, "_BLOCK", block)
    assert read(tmp_path / "a.json", tokenizer) == rows


def test_parquet_and_arrow(tmp_path, tokenizer):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    write_arrow(tmp_path / "b.arrow", ROWS)
    write_arrow(tmp_path / "c.arrow", ROWS, pa.ipc.new_file)
    assert read(tmp_path, tokenizer) == ROWS * 3
    assert examples(tmp_path, "prompts", tokenizer)[1].where == f"{tmp_path}/a.parquet:row 2"


@pytest.mark.parametrize("cell", ['"[{""role"": ""user"", ""content"": ""hi""}]"', f'"{[user("hi")]}"'])
def test_messages_in_a_csv_cell(tmp_path, tokenizer, cell):
    (tmp_path / "a.csv").write_text(f"prompt\n{cell}\n")
    assert read(tmp_path / "a.csv", tokenizer) == [{"prompt": [user("hi")]}]


def test_storage_types_do_not_leak(tmp_path, tokenizer):
    pq.write_table(pa.Table.from_pylist([{"prompt": "a", "truth": 42}]), tmp_path / "1.parquet")
    later = [{"prompt": "b", "truth": "42"}, {"prompt": "c", "truth": 2**70, "date": "2024-01-02"}]
    (tmp_path / "2.jsonl").write_text(jsonl(later))
    for source in (tmp_path, f"{tmp_path}/*", [tmp_path / "1.parquet", str(tmp_path / "2.jsonl")]):
        found = examples(source, "prompts", tokenizer)
        assert [each.columns["truth"] for each in found] == [42, "42", 2**70]
        assert [each.columns["date"] for each in found] == [None, None, "2024-01-02"]
        assert [each.row for each in found] == [0, 1, 2]


def test_a_folder_with_splits_is_not_read_whole(tmp_path, tokenizer):
    for name in ("train-0", "train-1", "test"):
        (tmp_path / f"{name}.jsonl").write_text(jsonl([{"prompt": name}]))
    (tmp_path / "README.md").write_text("About")
    assert read(tmp_path, tokenizer) == [{"prompt": "train-0"}, {"prompt": "train-1"}]
    assert read(f"{tmp_path}:test", tokenizer) == [{"prompt": "test"}]
    assert load_dataset(tmp_path, "prompts", tokenizer, held_out=True).take([0])[0].prompt == "test"
    with pytest.raises(JobError, match=r"no split 'dev'\. It has test, train"):
        read(f"{tmp_path}:dev", tokenizer)


def test_saved_data_set(tmp_path, tokenizer):
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    for split, row in zip(("train", "test"), ROWS, strict=True):
        write_arrow(tmp_path / split / "data-00000-of-00001.arrow", [row])
        write_arrow(tmp_path / split / "cache-1.arrow", [{"prompt": "stale"}])
        state = {"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}
        (tmp_path / split / "state.json").write_text(json.dumps(state))
    assert read(tmp_path, tokenizer) == ROWS[:1]
    assert read(f"{tmp_path}:test", tokenizer) == read(tmp_path / "test", tokenizer) == ROWS[1:]


def test_a_mistyped_path_is_not_a_hub_name(tmp_path, tokenizer, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "datasets", None)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/prompts.jsonl").write_text(jsonl(ROWS))
    for typo in ("data/promts.jsonl", "dta/prompts.jsonl", "data/other", "prompts"):
        with pytest.raises(JobError, match=r"file not found\.( Did you mean prompts.jsonl\?)?$"):
            read(typo, tokenizer)
    with pytest.raises(JobError, match=r"file not found.*pip install datasets"):
        read("openai/gsm8k:main:train", tokenizer)
    assert resolve_source("openai/gsm8k:test", tmp_path) == "openai/gsm8k:test"
    assert resolve_source("data/other", tmp_path) == f"{tmp_path}/data/other"


GOOD = b'{"prompt": "a"}\n'
BROKEN = {
    "cut.jsonl": (GOOD + b'\n{"prompt": "b"\n' + GOOD, ":3: broken JSON"),
    "end.jsonl": (GOOD + b'{"prompt": "b', ":2: broken JSON"),
    "string.jsonl": (GOOD + b'"b"\n', ":2: expected a JSON object"),
    "null.jsonl": (GOOD + b'{"prompt": null}\n', ":2: 'prompt' is empty"),
    "half.jsonl": (GOOD + b'{"prompt": "\\ud83d"}\n', ":2: the text has half of a character"),
    "latin.jsonl": (GOOD + b'{"prompt": "\xe9"}\n', ":2: the byte 0xe9 is not UTF-8"),
    "deep.jsonl": (GOOD + b'{"x": ' + b"[" * 70 + b"]" * 70 + b"}", ":2: the row is nested deeper"),
    "deeper.jsonl": (b'{"x": ' + b"[" * 10**6, ":1: the row is nested deeper"),
    "long.jsonl": (b'{"prompt": "' + b"a" * 2_000_001 + b'"}', ":1: the text has 2,000,001 characters"),
    "empty.jsonl": (b"\n", " has no rows"),
    "cut.json": (b'[{"prompt": "a"},\n', ":2: the file ends before"),
    "item.json": (b'[{"prompt": "a"}, {"promt": "b"}]', r":1 \(row 2\): the row has the columns 'promt'"),
    "comma.csv": (b'prompt,n\n"a\nb",1\nc, d,2\n', ":4: the row has 3 cells and the header 2"),
    "total.csv": (b"prompt,n\na,1\nTotal,1\n", ":3: this is a spreadsheet's total"),
    "quote.csv": (b'prompt\na\n"b\nc\n', ":3: broken CSV"),
    "twice.csv": (b"prompt,n,n\na,1,2\n", ":1: the header has the column 'n' twice"),
    "headless.csv": (b"a,1\nb,2\n", ": none of the first 30 lines is a header"),
    "wrong.parquet": (GOOD, " cannot be read as a .parquet file"),
    "cut.jsonl.gz": (gzip.compress(GOOD * 100)[:-12], " cannot be read as a .jsonl.gz file"),
    "sheet.xlsx": (b"PK", " is not a known type"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_names_line_and_cause(tmp_path, tokenizer, name):
    content, message = BROKEN[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(JobError, match=name + message):
        read(tmp_path / name, tokenizer)


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl.gz", GOOD + b'{"prompt": "'), ("a.csv.gz", b"prompt\n")]
)
def test_a_huge_row_is_refused_without_being_read(tmp_path, tokenizer, name, start):
    (tmp_path / name).write_bytes(gzip.compress(start) + gzip.compress(b"a" * 2**22) * 1000)  # 4 GiB
    with pytest.raises(JobError, match=":2: the row is larger than the limit of 32 MiB"):
        read(tmp_path / name, tokenizer)


@pytest.mark.slow
def test_check_shows_a_row_on_a_terminal_that_lacks_its_characters(models, tmp_path):
    (tmp_path / "rows.jsonl").write_text(jsonl([{"prompt": "café", "completion": "noir"}]), encoding="utf-8")
    (tmp_path / "job.yaml").write_text(
        f"algorithm: sft\nmodels:\n  actor: {models.actor}\ndata: rows.jsonl\n"
    )
    command = [sys.executable, "-m", "rlhf_ray", "check", tmp_path / "job.yaml"]
    shown = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, timeout=300)
    assert "café".encode("ascii", "backslashreplace") in shown
