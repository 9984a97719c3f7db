"""How long the quickstart takes to reach its first step, beside another checkout.

    python -m jobs.benchmarks.startup [--baseline FOLDER] [--rounds 3]

The clock runs from the command's start until the evaluation before training is recorded. The sides take turns,
after one round that fills the file cache.
"""

import argparse
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from subprocess import DEVNULL

import psutil

TIMEOUT_SECONDS = 600


def seconds_to_first_step(checkout: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder, "run", "metrics.jsonl")
        command = [
            sys.executable,
            "-m",
            "rlhf_ray",
            "train",
            "jobs/quickstart.yaml",
            f"output={metrics.parent}",
        ]
        environment = os.environ | {"PYTHONPATH": str(checkout.absolute())}
        start = time.monotonic()
        launcher = psutil.Popen(command, cwd=checkout, env=environment, stdout=DEVNULL, stderr=DEVNULL)
        while not (metrics.exists() and metrics.stat().st_size):
            if launcher.poll() is not None:
                raise SystemExit(f"The quickstart of {checkout} ended with status {launcher.returncode}.")
            if time.monotonic() > start + TIMEOUT_SECONDS:
                end_tree(launcher)
                raise SystemExit(f"The quickstart of {checkout} did not start in {TIMEOUT_SECONDS} s.")
            time.sleep(0.1)
        seconds = time.monotonic() - start
        end_tree(launcher)
    return seconds


def end_tree(launcher: psutil.Process) -> None:
    """Kills a process and all that it has started."""
    processes = [launcher, *launcher.children(recursive=True)]
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, timeout=10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--baseline", type=Path, help="a checkout of another commit")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    sides = {"This checkout": Path(__file__).parents[2]}
    if options.baseline:
        sides["The baseline"] = options.baseline
    _, *rounds = (
        {name: seconds_to_first_step(folder) for name, folder in sides.items()}
        for _ in range(options.rounds + 1)
    )
    seconds = {name: median(results[name] for results in rounds) for name in sides}
    print("| Code | Time to the first step | Over the first |\n|---|---|---|")
    for name, spent in seconds.items():
        print(f"| {name} | {spent:.1f} s | {spent / seconds['This checkout']:.2f}x |")


if __name__ == "__main__":
    main()
