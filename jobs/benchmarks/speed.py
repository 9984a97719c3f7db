"""Step time and peak memory beside TRL's, and against this machine's arithmetic. For CPUs, on Linux.

    python -m jobs.benchmarks.speed QUESTIONS.jsonl PAIRS.jsonl [--trl-python PYTHON] [--out FILE.jsonl]

QUESTIONS has GSM8K's `question` and `answer`, and PAIRS has `prompt`, `chosen` and `rejected` as messages.
docs/benchmarks.md has the method.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import median
from typing import Any

import torch

import rlhf_ray as rr
from rlhf_ray.cluster import connection
from rlhf_ray.engines.allocator import keep_freed_memory
from rlhf_ray.models.ops.matmul import linear

from . import speed_ours, speed_trl
from .speed_workloads import WORKLOADS, Row, Workload, batch

Result = dict[str, Any]


@torch.no_grad()
def flops_per_second(product: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> float:
    """The best of many float32 products, of a few shapes, on all cores."""
    best = 0.0
    for rows, inputs, outputs in ((1024, 512, 1024), (1024, 1024, 1024), (2048, 2048, 2048)):
        x, weight = torch.randn(rows, inputs), torch.randn(outputs, inputs)
        for _ in range(8):
            start = time.perf_counter()
            product(x, weight)
            best = max(best, 2 * rows * inputs * outputs / (time.perf_counter() - start))
    return best


def measure_trl(workload: Workload, rows: list[Row], arguments: argparse.Namespace) -> Result:
    python, steps = arguments.trl_python, arguments.trl_steps or arguments.steps
    tries = [
        speed_trl.measure(python, workload, rows, arguments.model, steps, size)
        for size in arguments.trl_micro_batches or workload.trl_micro_batches
    ]
    return {"trl": min(tries, key=seconds), "trl_tries": tries}


def measure_ours(workload: Workload, rows: list[Row], arguments: argparse.Namespace) -> Result:
    job = speed_ours.experiment(workload, rows, arguments.model)
    searched, one = (job.plan(rr.Cluster(1, devices, "cpu")) for devices in (arguments.devices, 1))
    ours = speed_ours.measure(job, searched, arguments.steps)
    alone = ours if searched.calls == one.calls else speed_ours.measure(job, one, arguments.steps)
    return {"ours": ours, "one": alone, "flops": speed_ours.necessary_flops(workload, rows, arguments.model)}


def seconds(side: Result) -> float:
    return median(side["step_seconds"])


def times(result: Result, plain_rate: float, best_rate: float) -> dict[str, str]:
    trl, ours, one = (seconds(result[side]) for side in ("trl", "ours", "one"))
    plain, best = result["flops"] / plain_rate, result["flops"] / best_rate
    return {
        "Workload": result["title"],
        "TFLOP": f"{result['flops'] / 1e12:.2f}",
        f"TRL {result['trl']['version']}": f"{trl:.1f} s",
        "Ours": f"{ours:.1f} s",
        "Ratio": f"{trl / ours:.2f}x",
        "Ours on one device": f"{one:.1f} s",
        "Limit at torch's rate (share)": f"{plain:.1f} s ({plain / ours:.0%})",
        "Limit at the best rate (share)": f"{best:.1f} s ({best / ours:.0%})",
    }


def costs(result: Result) -> dict[str, str]:
    trl, ours, one = result["trl"], result["ours"], result["one"]
    return {
        "Workload": result["title"],
        "TRL's peak (micro-batch)": f"{trl['peak_bytes'] / 2**30:.2f} GiB ({trl['micro_batch']})",
        "Our peak on one device": f"{one['peak_bytes'] / 2**30:.2f} GiB",
        "Driver and Ray": f"{one['other_bytes'] / 2**30:.2f} GiB",
        "Outside the workers' tasks": f"{ours['outside_seconds'] / seconds(ours):.1%}",
        "Tokens, TRL / ours": f"{trl['tokens']:.0f} / {ours['tokens']:.0f}",
    }


def plans(result: Result) -> dict[str, str]:
    return {
        "Workload": result["title"],
        "Searched": result["ours"]["plan"],
        "One device": result["one"]["plan"],
    }


def table(rows: Iterable[dict[str, str]]) -> str:
    rows = list(rows)
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("questions", type=Path)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one that warms up")
    parser.add_argument("--devices", type=int, default=2, help="CPU devices that the search may use")
    parser.add_argument("--trl-python", default=sys.executable, help="an interpreter that has TRL")
    parser.add_argument("--trl-steps", type=int, help="its timed steps, if not as many as ours")
    parser.add_argument("--trl-micro-batches", type=int, nargs="+", help="sizes to try; the fastest counts")
    parser.add_argument("--out", type=Path, default=Path(os.devnull), help="gets each result as it comes")
    arguments = parser.parse_args()

    speed_trl.require(arguments.trl_python)
    workloads = [WORKLOADS[name] for name in arguments.workloads]
    batches = [batch(workload, arguments.questions, arguments.pairs) for workload in workloads]
    results: list[Result] = [{"title": workload.title} for workload in workloads]
    keep_freed_memory()
    plain_rate = best_rate = 0.0
    for workload, rows, result in zip(workloads, batches, results, strict=True):
        print(workload.title, file=sys.stderr)
        plain_rate = max(plain_rate, flops_per_second(torch.nn.functional.linear))
        best_rate = max(best_rate, plain_rate, flops_per_second(linear))
        # The two sides take turns, since a shared machine's speed drifts. Ray is gone before TRL starts.
        with connection.connected():
            result |= measure_ours(workload, rows, arguments)
        result |= measure_trl(workload, rows, arguments)
        with arguments.out.open("a") as file:
            print(json.dumps(result | {"rates": [plain_rate, best_rate]}), file=file)
    print(
        f"{torch.get_num_threads()} cores, float32: {plain_rate / 1e9:.0f} GFLOP/s in torch's matrix product, "
        f"and {best_rate / 1e9:.0f} at best.\n"
    )
    print(table(times(result, plain_rate, best_rate) for result in results))
    print(table(map(costs, results)))
    print(table(map(plans, results)), end="")


if __name__ == "__main__":
    main()
