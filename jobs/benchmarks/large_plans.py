"""What expert and context parallelism gain on the largest jobs of `jobs/`. Step times are simulated.

python -m jobs.benchmarks.large_plans [KEY=VALUE ...]
"""

import sys
import time
from dataclasses import replace
from pathlib import Path

import rlhf_ray as rr
from planner.errors import NoFitError
from planner.search.planning import make_plan
from rlhf_ray.util.imports import without_collections

JOBS = ("grpo_235b", "grpo_671b", "grpo_128k")


def main() -> None:
    print(
        "| Job | Training's layout | Step | Without `ep` and `cp` | Gain | Search |\n|---|---|--:|--:|--:|--:|"
    )
    for name in JOBS:
        job = rr.load_job(Path(__file__).parents[1] / f"{name}.yaml", sys.argv[1:])
        flow, cluster = job.experiment().setup.dataflow, job.cluster.resolve()
        start = time.perf_counter()
        with without_collections():
            plan = make_plan(flow, cluster)
        seconds = time.perf_counter() - start
        try:
            plain = make_plan(replace(flow, extra_axes=False), cluster).step_seconds
            compared = f"{plain:,.0f} s | {plain / plan.step_seconds:.2f}x"
        except NoFitError:
            compared = "Nothing fits |"
        layout = plan.calls["actor_train"].layout
        print(
            f"| `{name}.yaml` | {layout} | {plan.step_seconds:,.0f} s | {compared} | {seconds:.0f} s |",
            flush=True,
        )


if __name__ == "__main__":
    main()
