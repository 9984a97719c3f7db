"""Training with images: a step's time beside TRL's, the driver's memory, and a real model's answers. For CPUs.

    python -m jobs.benchmarks.images speed [--trl-python PYTHON]
    python -m jobs.benchmarks.images memory [--rows 10000 100000]
    python -m jobs.benchmarks.images answers

docs/benchmarks.md has the method.
"""

import argparse
import io
import multiprocessing
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import rlhf_ray as rr
from rlhf_ray.cluster import connection

from ..pictures import COLOURS, draw_shape
from . import speed_ours, speed_trl
from .speed_workloads import IMAGE_EDGE, IMAGES, Row, checksum, peak_bytes

QUESTION = "Describe this picture."
ONE_CPU = rr.Cluster(1, 1, "cpu")


def drawn_rows(count: int, folder: Path) -> list[Row]:
    """Each has a picture of its own, so no step gains from an earlier one."""
    draws = random.Random(0)
    rows: list[Row] = []
    for number in range(count):
        file = folder / f"{number}.png"
        draw_shape(draws.choice(COLOURS), draws).save(file)
        rows.append({"prompt": [{"role": "user", "content": QUESTION}], "image": str(file)})
    return rows


def compare_speed(arguments: argparse.Namespace) -> None:
    speed_trl.require(arguments.trl_python)
    with tempfile.TemporaryDirectory() as folder:
        rows = drawn_rows(IMAGES.rows * (1 + arguments.steps), Path(folder))
        job = speed_ours.experiment(IMAGES, rows, arguments.model, max_image_pixels=IMAGE_EDGE**2)
        with connection.connected():
            ours = speed_ours.measure(job, job.plan(ONE_CPU), arguments.steps)
        tries = [
            speed_trl.measure(
                arguments.trl_python, IMAGES, rows[: IMAGES.rows], arguments.model, arguments.steps, size
            )
            for size in IMAGES.trl_micro_batches
        ]
    trl = min(tries, key=lambda each: median(each["step_seconds"]))
    print(IMAGES.title)
    for name, side in ((f"TRL {trl['version']}", trl), ("Ours", ours)):
        steps = ", ".join(f"{seconds:.1f}" for seconds in side["step_seconds"])
        print(
            f"{name}: steps of {steps} s, {side['tokens']:.0f} tokens, peak {side['peak_bytes'] / 2**30:.2f} GiB"
        )
    print(f"Ratio of the medians: {median(trl['step_seconds']) / median(ours['step_seconds']):.2f}x")


def noise_rows(count: int) -> Iterator[dict[str, Any]]:
    """In verl's form. Each image is a JPEG of its own, of about 10 kB."""
    draws = np.random.default_rng(0)
    for number in range(count):
        file = io.BytesIO()
        Image.fromarray(draws.integers(0, 256, (128, 128, 3), np.uint8)).save(file, "JPEG")
        prompt = [{"role": "user", "content": f"<image>What is in the picture {number}?"}]
        yield {"prompt": prompt, "images": [{"bytes": file.getvalue()}], "answer": str(number)}


def write_noise(path: Path, count: int) -> None:
    stream = noise_rows(count)
    schema = pa.Table.from_pylist(list(noise_rows(1))).schema
    with pq.ParquetWriter(path, schema) as writer:
        while group := list(islice(stream, 10_000)):
            writer.write_table(pa.Table.from_pylist(group))


def drive_one_step(path: Path, model: str) -> tuple[float, int]:
    """The seconds of reading the data, and this process's peak bytes."""
    graph = rr.algorithms.grpo(model, [checksum], {"samples_per_prompt": 2, "max_new_tokens": 2})
    job = rr.Experiment(graph, {"train": str(path), "max_image_pixels": IMAGE_EDGE**2}, batch_size=2)
    start = time.perf_counter()
    job.setup.check()
    seconds = time.perf_counter() - start
    with connection.connected(), job.start(job.plan(ONE_CPU)) as run:
        list(run.steps(1))
    return seconds, peak_bytes()


def compare_memory(arguments: argparse.Namespace) -> None:
    peaks = []
    for count in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "rows.parquet")
            write_noise(path, count)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds, peak = process.submit(drive_one_step, path, arguments.model).result()
            size = path.stat().st_size / 2**20
        print(
            f"{count:,} rows in {size:,.0f} MiB: read in {seconds:.0f} s, the driver's peak {peak / 2**20:,.0f} MiB"
        )
        peaks.append(peak)
    print(f"Ratio of the last to the first: {peaks[-1] / peaks[0]:.2f}x")


def compare_answers(arguments: argparse.Namespace) -> None:
    """Greedy, at the processor's own sizes: one image in 17 tiles, two in a row, and none."""
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    draws = random.Random(1)
    square, wide, narrow = (draw_shape(colour, draws) for colour in COLOURS[:3])
    shown = [[square], [wide.resize((640, 140)), narrow.resize((100, 500))], []]
    chats = [
        [
            {
                "role": "user",
                "content": [
                    *({"type": "image", "image": each} for each in images),
                    {"type": "text", "text": QUESTION},
                ],
            }
        ]
        for images in shown
    ]
    graph = rr.algorithms.generate(arguments.model, {"temperature": 0, "max_new_tokens": 32}, [checksum])
    job = rr.Experiment(graph, [{"prompt": chat} for chat in chats], batch_size=len(chats), dtype="float32")
    with connection.connected(), job.start(job.plan(ONE_CPU)) as run:
        (step,) = run.steps(1)
    assert step.samples

    processor = AutoProcessor.from_pretrained(arguments.model)
    model = AutoModelForImageTextToText.from_pretrained(arguments.model, dtype=torch.float32)
    for sample in step.samples.to_pylist():
        text = processor.apply_chat_template(chats[sample["row"]], add_generation_prompt=True)
        inputs = processor(text=text, images=shown[sample["row"]] or None, return_tensors="pt")
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=32)[0].tolist()
        if ids != sample["prompt_ids"] + sample["response_ids"]:
            raise SystemExit(f"Row {sample['row']} differs from transformers: {sample['response']!r}")
        print(
            f"The same {len(sample['prompt_ids'])} + {len(sample['response_ids'])} tokens: {sample['response']!r}"
        )


def main() -> None:
    parts = {"speed": compare_speed, "memory": compare_memory, "answers": compare_answers}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=list(parts))
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one that warms up")
    parser.add_argument("--trl-python", default=sys.executable, help="an interpreter that has TRL")
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    arguments = parser.parse_args()
    parts[arguments.part](arguments)


if __name__ == "__main__":
    main()
