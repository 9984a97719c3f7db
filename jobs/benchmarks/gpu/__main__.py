"""Checks and times the GPU path on one GPU, within 9 minutes on an H100.

    python -m jobs.benchmarks.gpu [--device cpu] [--json FILE] [--stages NAME ...]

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
SECONDS = 530  # for all stages
# Each stage's own limit in seconds. The checks time nothing and mostly compile, so they run side by side.
CHECKS = {"tests": 150, "two_ranks": 150, "shared_weights": 60}
TIMED = {
    "ceilings": 30,
    "training": 90,
    "decoding": 80,
    "grpo_small": 80,
    "grpo_large": 100,
    "rank_of_70b": 70,
    "full_card": 60,
    "attention": 40,
}


def run_stage(name: str, device: str, limit: float, known: dict[str, Any]) -> dict[str, Any]:
    """Its figures so far, even if it fails."""
    if limit < 5:
        return {"ok": False, "error": f"No time was left for it. Run it with --stages {name}."}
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
    parser.add_argument("--stages", nargs="+", choices=[*CHECKS, *TIMED], default=[*CHECKS, *TIMED])
    options = parser.parse_args()
    stages: dict[str, dict[str, Any]] = {}
    deadline = time.monotonic() + SECONDS

    def run(name: str) -> dict[str, Any]:
        limit = min(
            (CHECKS | TIMED)[name] * (1 if options.device == "cuda" else 3), deadline - time.monotonic()
        )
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
    checks = [name for name in CHECKS if name in options.stages]
    with ThreadPoolExecutor(len(CHECKS)) as threads:
        for name, result in zip(checks, threads.map(run, checks), strict=True):
            record(name, result)
    for name in (name for name in TIMED if name in options.stages and name not in stages):
        record(name, run(name))
    sys.exit(not all(result["ok"] for result in stages.values()))


if __name__ == "__main__":
    main()
