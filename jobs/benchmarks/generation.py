"""Generation speed of the built-in engine and of vLLM, and what a weight update costs each.

    python -m jobs.benchmarks.generation [--model NAME] [--prompts 4] [--samples 8] [--new-tokens 32]

Each engine runs the same GRPO job, generating on one device and training on another, so every step updates
the generator. Times are those of the run's own tasks: medians over the steps after the first.
"""

import argparse
import statistics
from typing import Any

import rlhf_ray as rr
from planner.hardware.cluster import Cluster
from rlhf_ray.cluster.connection import connected
from rlhf_ray.cluster.discovery import local_cluster

ENGINES = ("builtin", "vllm")
PINS = {"actor_train": {"devices": [0]}, "actor_gen": {"devices": [1]}}


def tied(completions: list, **_: Any) -> list[float]:
    """Equal rewards leave training almost nothing to do, which keeps the benchmark short."""
    return [0.0] * len(completions)


def question(number: int) -> dict[str, str]:
    story = f"Shop {number} had {500 + number} apples, and sold {number % 97} of them on each of three days."
    return {"prompt": f"{story} How many apples does it have left? Explain each step of your answer."}


def measure(engine: str, cluster: Cluster, options: argparse.Namespace) -> tuple[float, float, float]:
    """Tokens a second, seconds an update, and the largest log-prob gap."""
    length = {"min_new_tokens": options.new_tokens, "max_new_tokens": options.new_tokens}
    generation = {"engine": engine, "samples_per_prompt": options.samples, **length}
    rows = [question(number) for number in range(options.prompts * options.steps)]
    graph = rr.algorithms.grpo(options.model, [tied], generation)
    experiment = rr.Experiment(graph, rows, batch_size=options.prompts)
    with experiment.start(experiment.plan(cluster, PINS)) as run:
        steps = list(run.steps(options.steps))

    def seconds(task: str) -> float:
        spans = [[event for event in step.events if event.task == task] for step in steps[1:]]
        # A task on several devices is under way once the last has reached it.
        return statistics.median(max(e.end for e in span) - max(e.start for e in span) for span in spans)

    tokens = options.prompts * options.samples * options.new_tokens
    gap = max(step.metrics["logprob_gap"] for step in steps)
    return tokens / seconds("actor_gen"), seconds("actor_train>actor_gen"), gap


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be 2 or more, since the first is not counted")
    cluster = Cluster(1, 2, local_cluster().hardware)
    with connected():
        results = {engine: measure(engine, cluster, options) for engine in ENGINES}
    print(
        f"Measured on {cluster}: {options.prompts} x {options.samples} x {options.new_tokens} tokens a step."
    )
    print(
        "| Engine | Tokens/s | Against built-in | Weight update (s) | `logprob_gap` |\n|---|---|---|---|---|"
    )
    for engine, (speed, update, gap) in results.items():
        print(f"| {engine} | {speed:.0f} | {speed / results['builtin'][0]:.2f}x | {update:.2f} | {gap:.0e} |")


if __name__ == "__main__":
    main()
