"""Measured gains of a lag of 1, of streaming and of planning again, on two CPU devices.

    python -m jobs.benchmarks.overlap [lag] [streaming] [replanning]

Each case profiles this machine first, and plans with that. docs/overlap.md has the method.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import rlhf_ray as rr
from rlhf_ray.job import load_job
from rlhf_ray.replanning import Replanner
from rlhf_ray.runtime.connection import connected
from rlhf_ray.runtime.pool import Pool

from .estimator import profiled_cluster, reward_model
from .scaling import WORDS, save_model

QUICKSTART = Path(__file__).parents[1] / "quickstart.yaml"
Timing = tuple[float, float]  # seconds a step: measured, and predicted
Row = tuple[str, Timing, Timing]  # a title, then without and with the feature


def wait(completions: list, seconds: float, **_: Any) -> list[float]:
    """A grader elsewhere, which takes so long for each sample and none of this machine's time."""
    time.sleep(seconds * len(completions))
    return [0.0] * len(completions)


def length(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """The last token breaks ties, so that every step trains."""
    return [len(ids) + ids[-1] / WORDS for ids in completion_ids]


def timed(experiment: rr.Experiment, plan: rr.Plan, pool: Pool, steps: int) -> Timing:
    """The mean of steps in the steady state: not the first two, nor the last, in which nothing runs ahead."""
    with rr.Run(experiment, plan, 30, 600, pool) as run:
        seconds = [step.metrics["step_seconds"] for step in run.steps(steps + 3)]
    return statistics.mean(seconds[2:-1]), plan.step_seconds


def lag(pool: Pool, folder: Path) -> Iterator[Row]:
    """The quickstart, with a second reward that waits as long as the rest of a step."""

    def quickstart(lag: int, seconds: float) -> rr.Experiment:
        job = load_job(QUICKSTART, [])
        grader = rr.Reward(function=wait, kwargs={"seconds": seconds / job.batch_size})
        graph = rr.algorithms.ppo(
            rewards=[*job.rewards, grader], generation=job.generation, max_staleness=lag, **job.models
        )
        return rr.Experiment(graph, job.data, batch_size=job.batch_size, workload={"reward_seconds": seconds})

    plain = quickstart(0, 0.0)
    cluster = profiled_cluster(plain, pool)
    seconds, _ = timed(plain, plain.plan(cluster), pool, 1)
    without, lagged = (
        timed(job, job.plan(cluster), pool, 4) for job in (quickstart(n, seconds) for n in (0, 1))
    )
    yield f"Lag of 1: the quickstart, and a reward that waits {seconds:.1f} s", without, lagged


def streaming(pool: Pool, folder: Path) -> Iterator[Row]:
    """PPO on a random model, which stops at each token with the same chance. Both sides get their best plan."""
    model, samples, mean, limit = str(folder / "model"), 64, 48, 384
    save_model(model)
    classifier = {"model": reward_model(model, str(folder / "reward"))}
    generation = {"max_new_tokens": limit, "stop_token_ids": list(range(WORDS // mean)), "engine": "builtin"}
    cluster = None
    for title, seconds in (("a reward model", 0.0), ("a grader of 30 ms a sample", 0.03)):
        grader = {"function": wait, "kwargs": {"seconds": seconds}, "chunk_size": samples, "processes": 1}
        graph = rr.algorithms.ppo(
            {"path": model, "lr": 1e-7}, [grader if seconds else classifier], generation
        )
        workload = {"new_tokens": mean, "reward_seconds": samples * seconds}
        job = rr.Experiment(graph, prompts(samples), batch_size=samples, workload=workload)
        cluster = cluster or profiled_cluster(job, pool)
        whole, streamed = (timed(job, job.plan(cluster, streaming=on), pool, 8) for on in (False, True))
        yield f"Streaming: lengths of mean {mean} and up to {limit}, {title}", whole, streamed


def replanning(pool: Pool, folder: Path) -> Iterator[Row]:
    """GRPO with a lag of 1, on a random model that is rewarded for going on. The last steps are compared."""
    model, limit, steps, last = str(folder / "model"), 192, 50, 10
    save_model(model, end_logit=6.5)
    generation = {"samples_per_prompt": 2, "max_new_tokens": limit, "engine": "builtin"}
    graph = rr.algorithms.grpo({"path": model, "lr": 5e-3}, [length], generation, max_staleness=1)

    def job(new_tokens: int) -> rr.Experiment:
        return rr.Experiment(graph, prompts(4, words=256), batch_size=4, workload={"new_tokens": new_tokens})

    early = job(4)
    cluster, sides = profiled_cluster(early, pool), []
    for again in (False, True):
        with rr.Run(early, early.plan(cluster), 30, 600, pool) as run:
            replanner, lines, changes = Replanner(run, "search", None, steps), [], 0
            for step in run.steps(steps):
                lines.append(step.metrics)
                changes += again and replanner.observe(step)
            tokens, seconds = (
                statistics.mean(line[name] for line in lines[-last - 1 : -1])
                for name in ("response_tokens", "step_seconds")
            )
            sides.append((seconds, job(round(tokens)).plan(cluster, run.plan).step_seconds))
    growth = f"{lines[0]['response_tokens']:.0f} to {tokens:.0f} tokens"
    yield f"Planning again: responses grow from {growth}; changes of plan: {changes}", sides[0], sides[1]


def prompts(count: int, words: int = 8) -> list[dict[str, str]]:
    draw = random.Random(0)
    return [{"prompt": " ".join(map(str, draw.choices(range(1, WORDS), k=words)))} for _ in range(count)]


CASES: dict[str, Callable[[Pool, Path], Iterator[Row]]] = {
    case.__name__: case for case in (lag, streaming, replanning)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; by default all")
    names = parser.parse_args().cases or list(CASES)
    if unknown := set(names) - CASES.keys():
        parser.error(f"no case is called {unknown.pop()}")
    print("| Case | Without (prediction's error) | With | Gain |\n|---|--:|--:|--:|")
    with connected(), closing(Pool(30, 600)) as pool:
        for name in names:
            with tempfile.TemporaryDirectory() as folder:
                for title, *sides in CASES[name](pool, Path(folder)):
                    cells = [
                        f"{measured:.2f} s ({predicted / measured - 1:+.0%})" for measured, predicted in sides
                    ]
                    print(f"| {title} | {' | '.join(cells)} | {sides[0][0] / sides[1][0]:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
