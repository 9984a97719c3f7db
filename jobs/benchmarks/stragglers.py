"""Measured trained tokens a second with long-tailed responses, over those of the colocated plan, on two CPU devices.

    python -m jobs.benchmarks.stragglers [--steps 5] [--staleness 4]

GRPO on SmolLM2-135M-Instruct, with a reward that takes no time. The lengths are the model's own: most prompts ask
for a fact, and one in eight for an explanation. docs/benchmarks.md has the method.
"""

import argparse
import statistics
from contextlib import closing
from itertools import product
from typing import Any, NamedTuple

import rlhf_ray as rr
from planner.explain.formats import format_options
from rlhf_ray.cluster.connection import connected
from rlhf_ray.driver.pool import WorkerPool
from rlhf_ray.experiment.run_lengths import lengths_of

from .estimator import profiled_cluster

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH, GENERATION = 8, {"samples_per_prompt": 4, "max_new_tokens": 256, "engine": "builtin"}
PILOT_STEPS, PROFILE_SECONDS = 4, 25
COUNTRIES = ("France", "Japan", "Italy", "Spain", "Egypt", "Canada", "Germany", "Russia", "China", "Peru")
FACTS = ("What is the capital of {}?", "Which language is spoken in {}?", "On which continent is {}?")


class Throughput(NamedTuple):
    tokens_per_second: float  # of responses
    step_seconds: float
    predicted_seconds: float


def varied(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """It differs within a group, since a group of equal rewards is not trained on."""
    return [(sum(ids) + place) % 101 / 101 for place, ids in enumerate(completion_ids)]


def data() -> dict[str, Any]:
    facts = [f"{fact.format(country)} Answer briefly." for country, fact in product(COUNTRIES, FACTS)]
    prompts = []
    for number, country in enumerate(COUNTRIES):
        prompts.append(f"Explain why people visit {country}.")
        prompts += [facts[(number * (BATCH - 1) + each) % len(facts)] for each in range(BATCH - 1)]
    rows = [{"prompt": prompt} for prompt in prompts]
    return {"train": rows, "system_prompt": "Answer the user.", "shuffle": False}


def job(workload: dict[str, Any], staleness: int = 0) -> rr.Experiment:
    """The model all but stands still, so that every side draws responses of the same lengths."""
    reward = {"function": varied, "chunk_size": 1024, "processes": 1}
    generation = GENERATION | {"partial_rollouts": bool(staleness)}
    graph = rr.algorithms.grpo({"path": MODEL, "lr": 1e-9}, [reward], generation, max_staleness=staleness)
    return rr.Experiment(graph, data(), batch_size=BATCH, workload=workload)


def pilot_workload(pool: WorkerPool, cluster: rr.Cluster) -> dict[str, Any]:
    """The lengths of an earlier run, with another seed."""
    pilot = rr.Experiment(
        rr.algorithms.generate(MODEL, GENERATION), data(), batch_size=BATCH * PILOT_STEPS, seed=1
    )
    with rr.Run(pilot, pilot.plan(cluster, {"actor_gen": {"devices": "0-1", "dp": 2}}), 30, 600, pool) as run:
        quantiles, correlation = lengths_of([step.lengths for step in run.steps(1) if step.lengths])
    return {"new_tokens": dict(quantiles), "group_correlation": correlation}


def measure(
    experiment: rr.Experiment, plan: rr.Plan, pool: WorkerPool, warmup: int, steps: int
) -> Throughput:
    for name, at in plan.calls.items():
        print(
            f"  {name}: devices {list(at.devices)}, {at.layout}, {format_options(at)}, tail {at.tail_replicas}"
        )
    with rr.Run(experiment, plan, 30, 600, pool) as run:
        lines = [step.metrics for step in run.steps(warmup + steps)]
    print("  seconds:", *(f"{line['step_seconds']:.1f}" for line in lines), flush=True)
    seconds, tokens = (
        statistics.mean(line[key] for line in lines[warmup:]) for key in ("step_seconds", "response_tokens")
    )
    return Throughput(tokens * BATCH * 4 / seconds, seconds, plan.step_seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--staleness", type=int, default=4)
    given, found = parser.parse_args(), {}
    with connected(), closing(WorkerPool(30, 600)) as pool:
        print("Lengths:", workload := pilot_workload(pool, rr.Cluster(1, 2, "cpu")), flush=True)
        whole, partial = job(workload), job(workload, given.staleness)
        settling = 2 * (given.staleness + 1)  # the steps that the reserve of rows takes
        sides = {
            "Colocated": (whole, "colocated", 1),
            "Searched, with the same result": (whole, "search", 1),
            f"Partial rollouts, staleness {given.staleness}": (partial, "search", settling),
        }
        for title, (experiment, how, warmup) in sides.items():
            print(title)
            cluster = profiled_cluster(
                whole, pool, PROFILE_SECONDS
            )  # a shared host changes speed by the minute
            found[title] = measure(experiment, experiment.plan(cluster, how), pool, warmup, given.steps)
    print("\n| Plan | Step | Predicted | Trained tokens a second | Gain |\n|---" + "|--:" * 4 + "|")
    for title, (rate, seconds, predicted) in found.items():
        gain = rate / found["Colocated"].tokens_per_second
        error = f"{predicted / seconds - 1:+.0%}"
        print(f"| {title} | {seconds:.1f} s | {predicted:.1f} s ({error}) | {rate:.1f} | {gain:.2f}x |")


if __name__ == "__main__":
    main()
