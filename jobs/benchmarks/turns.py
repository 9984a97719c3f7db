"""Measured seconds to generate episodes of eight turns, over those for one turn with the same tokens.

    python -m jobs.benchmarks.turns [--rounds 3] [--engine builtin]

SmolLM2-135M-Instruct on one CPU device. docs/benchmarks.md has the method.
"""

import argparse
import random
import statistics
import time
from contextlib import closing
from typing import Any

import rlhf_ray as rr
from rlhf_ray.cluster.connection import connected
from rlhf_ray.driver.pool import WorkerPool

from .estimator import profiled_cluster

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EPISODES, TURNS, TURN_TOKENS, OBSERVATION_WORDS, PROFILE_SECONDS = 16, 8, 32, 12, 20
WORDS = ("red", "green", "north", "south", "door", "key", "lamp", "room", "open", "dark")


def words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(WORDS, k=count))


class Corridor:
    """It answers each turn with other words, after a wait with that mean."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[str, dict]:
        self._rng = random.Random(seed)
        return "", {}

    def step(self, text: str) -> tuple[str, float, bool, bool, dict]:
        time.sleep(self._rng.expovariate(1) * self._seconds)
        return words(self._rng, OBSERVATION_WORDS), 0.0, False, False, {}


def job(engine: str, prompt_words: int, workload: dict[str, Any], **keys: Any) -> rr.Experiment:
    sampled = dict.fromkeys(("min_new_tokens", "max_new_tokens"), TURNS * TURN_TOKENS)
    graph = rr.algorithms.generate(MODEL, sampled | keys | {"engine": engine})
    rows = [{"prompt": words(random.Random(row), prompt_words)} for row in range(4 * EPISODES)]
    return rr.Experiment(graph, {"train": rows, "chat": True}, batch_size=EPISODES, workload=workload)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3, help="in which the sides take turns")
    parser.add_argument("--engine", default="builtin")
    given, observation = parser.parse_args(), OBSERVATION_WORDS + 11  # with the template's markup

    def episodes(seconds: float) -> rr.Experiment:
        workload = {"turns": TURNS, "observation_tokens": observation, "tool_seconds": seconds}
        tokens = TURNS * TURN_TOKENS + (TURNS - 1) * observation
        limits = {"max_turns": TURNS, "max_turn_tokens": TURN_TOKENS, "max_episode_tokens": tokens}
        return job(
            given.engine,
            16,
            workload,
            environment={"class": Corridor, "kwargs": {"seconds": seconds}},
            **limits,
        )

    sides = {
        "One turn, with the observations' tokens in its prompt": job(
            given.engine, 16 + (TURNS - 1) * observation, {}
        ),
        "Eight turns": episodes(0.0),
        "Eight turns, with waits of 1 s on average": episodes(1.0),
    }
    lines: dict[str, list[dict[str, float]]] = {title: [] for title in sides}
    with connected(), closing(WorkerPool(30, 600)) as pool:
        cluster = profiled_cluster(next(iter(sides.values())), pool, PROFILE_SECONDS)
        for _ in range(given.rounds):
            for title, experiment in sides.items():
                plan = experiment.plan(cluster, {"actor_gen": {"devices": [0]}})
                with rr.Run(experiment, plan, 30, 600, pool) as run:
                    lines[title] += [step.metrics for step in run.steps(2)][1:]
    print("| | Tokens | Sampled | Seconds | Predicted | Ratio |\n|---|--:|--:|--:|--:|--:|")
    typical = {
        title: {key: statistics.median(line[key] for line in own) for key in own[0]}
        for title, own in lines.items()
    }
    for title, line in typical.items():
        ratio = line["step_seconds"] / next(iter(typical.values()))["step_seconds"]
        print(
            f"| {title} | {line['tokens'] / EPISODES:.0f} | {line['response_tokens']:.0f} "
            f"| {line['step_seconds']:.1f} | {line['predicted_step_seconds']:.1f} | {ratio:.2f}x |"
        )


if __name__ == "__main__":
    main()
