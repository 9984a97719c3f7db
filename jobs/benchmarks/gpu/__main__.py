"""Checks and times the GPU path on one GPU, in parts that each end within 9 minutes on an H100.

    python -m jobs.benchmarks.gpu [--device cpu] [--json FILE] [--stages PART_OR_STAGE ...]

Each stage runs in a process of its own, with a time limit, so one failure does not hide the next. With
`--device cpu` the same code runs at tiny sizes, and its figures mean nothing. docs/gpu.md has the method.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[3]
CEILINGS_SECONDS = 40  # they are measured first, whichever stages follow
# Each stage's limit in seconds, which leaves room to compile its kernels from empty caches.
# The checks mostly compile, so they run side by side. All other stages run alone.
CHECKS = {"tests": 500, "two_ranks": 500, "shared_weights": 200, "recurrent": 500}
PARTS = {
    "checks": CHECKS,
    "kernels": {"training": 230, "decoding": 190, "attention": 80},
    "speculation": {"drafting": 190},
    "steps": {"grpo_small": 220, "grpo_large": 280},
    "memory": {"rank_of_70b": 250, "full_card": 250},
}
LIMITS = {"ceilings": CEILINGS_SECONDS} | {name: part[name] for part in PARTS.values() for name in part}


def chosen_stages(names: list[str]) -> list[str]:
    """Those that are named, or whose part is, in the order in which they run."""
    stages = []
    for part, limits in PARTS.items():
        stages += [stage for stage in limits if part in names or stage in names]
    return stages


def run_stage(name: str, device: str, limit: float, known: dict[str, Any]) -> dict[str, Any]:
    """Its figures so far, even if it fails."""
    start, hidden = time.monotonic(), {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    with (
        tempfile.NamedTemporaryFile("r") as figures,
        tempfile.TemporaryFile("w+", errors="replace") as output,
    ):
        process = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.stage", name, device, figures.name, json.dumps(known)],
            cwd=ROOT,
            env=os.environ | hidden | {"HF_HUB_OFFLINE": "1", "NCCL_SOCKET_IFNAME": "lo"},
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            problem = f"It ended with status {process.returncode}." if process.wait(limit) else None
        except subprocess.TimeoutExpired:
            problem = f"It did not end within {limit:.0f} s."
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with any processes that it started
            process.wait()
        result = {"ok": problem is None, "seconds": round(time.monotonic() - start, 1)}
        for line in figures:
            result |= json.loads(line)
        output.seek(0)
        return result | ({"error": f"{problem}\n{output.read()[-4000:]}"} if problem else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--json", type=Path, default=Path("gpu.json"), help="gets each result as it comes")
    parser.add_argument("--stages", nargs="+", choices=[*PARTS, *LIMITS], default=list(PARTS))
    options = parser.parse_args()
    stages: dict[str, dict[str, Any]] = {}

    def run(name: str) -> dict[str, Any]:
        limit = LIMITS[name] * (1 if options.device == "cuda" else 3)
        return run_stage(name, options.device, limit, stages.get("ceilings", {}))

    def record(name: str, result: dict[str, Any]) -> None:
        stages[name] = result
        options.json.write_text(json.dumps({"device": options.device, "stages": stages}, indent=1) + "\n")
        figures = {key: value for key, value in result.items() if key not in ("ok", "error")}
        print(
            name, "ok" if result["ok"] else "FAILED", json.dumps(figures), result.get("error", ""), flush=True
        )

    record("ceilings", run("ceilings"))
    if not stages["ceilings"]["ok"]:
        sys.exit("Nothing else can run on this device. Without a GPU, use --device cpu.")
    chosen = chosen_stages(options.stages)
    checks = [name for name in chosen if name in CHECKS]
    with ThreadPoolExecutor(len(CHECKS)) as threads:
        for name, result in zip(checks, threads.map(run, checks), strict=True):
            record(name, result)
    for name in chosen:
        if name not in CHECKS:
            record(name, run(name))
    sys.exit(not all(result["ok"] for result in stages.values()))


if __name__ == "__main__":
    main()
