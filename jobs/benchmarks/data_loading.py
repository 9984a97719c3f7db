"""Time and peak memory of loading many prompts.

    python -m jobs.benchmarks.data_loading [--rows 100000 1000000] [--chat] [--format parquet]

Each size loads in a fresh process. Time is CPU time, so other work on the machine matters little.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

from rlhf_ray.data import DataOptions, load_dataset, load_tokenizer, rows_at

_ITEMS = ("apples", "pencils", "marbles", "tickets", "stamps", "cookies")


def rows(count: int) -> Iterator[dict[str, str]]:
    draw = random.Random(0)
    for _ in range(count):
        had, sold, item = draw.randrange(500, 999), draw.randrange(500), draw.choice(_ITEMS)
        question = f"A shop had {had} {item} and sold {sold} of them. How many {item} does it have left?"
        yield {"prompt": question, "answer": str(had - sold)}


def write(path: Path, count: int) -> None:
    if path.suffix == ".jsonl":
        with path.open("w") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows(count))
        return
    import pyarrow.parquet

    schema, stream = pyarrow.schema([("prompt", "string"), ("answer", "string")]), rows(count)
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        while group := list(islice(stream, 100_000)):
            writer.write_table(pyarrow.Table.from_pylist(group))


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(path: Path, model: str, chat: bool) -> str:
    tokenizer = load_tokenizer(model)
    before, start = peak_mib(), time.process_time()
    data = load_dataset(path, "prompts", tokenizer, DataOptions(chat=chat))
    seconds, start = time.process_time() - start, time.process_time()
    for step in range(100):
        data.take(rows_at(step * 256, 256, len(data), seed=0, shuffle=True))
    batch_ms = (time.process_time() - start) * 10
    return (
        f"{len(data):>9,} rows of {data.lengths.prompt_mean:.0f} tokens: {seconds:.1f} s "
        f"({seconds / len(data) * 1e6:.0f} us a row), peak {peak_mib():.0f} MiB "
        f"({before:.0f} before loading), "
        f"{batch_ms:.1f} ms for a shuffled batch of 256"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--format", choices=["jsonl", "parquet"], default="jsonl")
    parser.add_argument("--chat", action="store_true", help="apply the chat template")
    arguments = parser.parse_args()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # idle threads spin, which counts as CPU time
    with tempfile.TemporaryDirectory() as folder:
        for count in arguments.rows:
            path = Path(folder, f"prompts.{arguments.format}")
            write(path, count)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                print(process.submit(measure, path, arguments.model, arguments.chat).result(), flush=True)


if __name__ == "__main__":
    main()
