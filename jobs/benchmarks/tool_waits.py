"""Measured GRPO steps with a tool whose waits have a long tail, beside TRL's tool loop.

    python -m jobs.benchmarks.tool_waits runs/tool-grpo/export/actor [--trl-python PYTHON]

The model is the one that jobs/tool_grpo.yaml trains, so an episode has two calls. docs/benchmarks.md has the method.
"""

import argparse
import asyncio
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

from .speed_trl import MALLOC, require

ROWS, SAMPLES, TURNS, NEW_TOKENS, MICRO_BATCH = 16, 2, 3, 160, 4
MEDIAN_SECONDS, TAIL_SECONDS = 0.16, 2.7  # of Search-R1's tool in PolyTrace: the median, and 99%
SCALES = (1, 5)
DATA = Path(__file__).parents[1] / "data" / "products_train.jsonl"


def slow_tool(scale: float) -> Callable:
    """It is async, so TRL runs all of a turn's calls at once. A wait follows from the arguments."""
    sigma = math.log(TAIL_SECONDS / MEDIAN_SECONDS) / statistics.NormalDist().inv_cdf(0.99)

    async def multiply(a: int, b: int) -> int:
        """Multiplies two numbers.

        Args:
            a: One number.
            b: The other.
        """
        await asyncio.sleep(scale * MEDIAN_SECONDS * random.Random(f"{a} {b}").lognormvariate(0, sigma))
        return int(a) * int(b)

    return multiply


def by_place(completions: list, **_: Any) -> list[float]:
    """It differs within a group, so that we too train on every episode."""
    return [float(place % 2) for place in range(len(completions))]


def rows() -> list[dict[str, Any]]:
    found = map(json.loads, DATA.read_text().splitlines())
    return [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in found]


def ours(model: str, scale: float, steps: int) -> dict[str, float]:
    import rlhf_ray as rr

    generation = {"samples_per_prompt": SAMPLES, "max_turns": TURNS, "max_new_tokens": NEW_TOKENS}
    graph = rr.algorithms.grpo(
        {"path": model, "lr": 1e-9}, [by_place], generation | {"tools": [slow_tool(scale)]}
    )
    experiment = rr.Experiment(graph, {"train": rows(), "shuffle": False}, batch_size=ROWS)
    with experiment.start(experiment.plan(rr.Cluster(1, 1, "cpu"))) as run:
        lines = [step.metrics for step in run.steps(1 + steps)][1:]
    return {key: statistics.mean(line[key] for line in lines) for key in ("step_seconds", "tool_calls")}


def theirs(model: str, scale: float, steps: int, folder: str) -> dict[str, float]:
    import datasets
    import transformers
    import trl
    from trl.chat_template_utils import qwen3_template

    ends: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.response_template = qwen3_template  # it reads the Hermes format
    config = trl.GRPOConfig(
        output_dir=folder,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        learning_rate=1e-9,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=ROWS * SAMPLES // MICRO_BATCH,
        num_generations=SAMPLES,
        max_completion_length=NEW_TOKENS,
        max_tool_calling_iterations=TURNS - 1,
        shuffle_dataset=False,
        max_steps=1 + steps,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    data, tools = datasets.Dataset.from_list(rows()), [slow_tool(scale)]
    trainer = trl.GRPOTrainer(
        model, by_place, config, data, processing_class=tokenizer, tools=tools, callbacks=[Clock()]
    )
    trainer.train()
    calls = [line["tools/call_frequency"] for line in trainer.state.log_history[1 : 1 + steps]]
    return {
        "step_seconds": statistics.mean(b - a for a, b in pairwise(ends)),
        "tool_calls": statistics.mean(calls),
    }


def measure_trl(python: str, model: str, scale: float, steps: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "result.json")
        options = [model, "--scales", str(scale), "--steps", str(steps), "--as-trl", str(file)]
        environment = os.environ | {name: str(size) for name, size in MALLOC.items()}
        command = [python, "-m", "jobs.benchmarks.tool_waits", *options]
        ended = subprocess.run(command, cwd=DATA.parents[2], env=environment, capture_output=True, text=True)
        if ended.returncode:
            raise SystemExit(f"TRL failed:\n{ended.stderr[-3000:]}")
        return json.loads(file.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=os.path.abspath)
    parser.add_argument("--scales", type=float, nargs="+", default=SCALES, help="of the tool's waits")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one that warms up")
    parser.add_argument("--trl-python", default=sys.executable, help="an interpreter that has TRL")
    parser.add_argument("--as-trl", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.as_trl:
        given.as_trl.write_text(
            json.dumps(theirs(given.model, given.scales[0], given.steps, str(given.as_trl.parent)))
        )
        return
    require(given.trl_python)
    print(
        "| Median wait | Calls an episode, ours and TRL's | Our step | TRL's | Ratio |\n|--:|--:|--:|--:|--:|"
    )
    for scale in given.scales:
        us, them = (
            ours(given.model, scale, given.steps),
            measure_trl(given.trl_python, given.model, scale, given.steps),
        )
        print(
            f"| {scale * MEDIAN_SECONDS:g} s | {us['tool_calls']:.2f}, {them['tool_calls']:.2f} "
            f"| {us['step_seconds']:.1f} s | {them['step_seconds']:.1f} s "
            f"| {them['step_seconds'] / us['step_seconds']:.2f}x |",
            flush=True,
        )


if __name__ == "__main__":
    main()
