"""Measured gains of a lag of 1, of streaming and of planning again, on two CPU devices.

    python -m jobs.benchmarks.overlap [lag] [streaming] [replanning] [--rounds 5]

A shared host changes speed from minute to minute. So a case runs in short rounds, each of which profiles the
machine, plans with that and times both sides. The table has the medians. docs/benchmarks.md has the method.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import rlhf_ray as rr
from rlhf_ray.cluster.connection import connected
from rlhf_ray.driver.draft_tuning import DraftTuner
from rlhf_ray.driver.pool import WorkerPool
from rlhf_ray.driver.replanning import Replanner
from rlhf_ray.jobfile import load_job

from .estimator import profiled_cluster, reward_model
from .scaling import WORDS, save_model

QUICKSTART = Path(__file__).parents[1] / "quickstart.yaml"
PROFILE_SECONDS = 25


class Timing(NamedTuple):
    """Seconds a step."""

    measured: float
    predicted: float | None = None


Row = tuple[str, Timing, Timing]  # a title, then without and with the feature


def wait(completion_ids: list[list[int]], seconds: float, **_: Any) -> list[float]:
    """A grader elsewhere, which takes so long for each sample and none of this machine's time.

    Its scores differ, since a group of equal ones is not trained on.
    """
    time.sleep(seconds * len(completion_ids))
    return [sum(ids) % 101 * 1e-4 for ids in completion_ids]


def length(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """The last token breaks ties, so that every step trains until the model has learnt that too."""
    return [len(ids) + ids[-1] / WORDS for ids in completion_ids]


def timed(experiment: rr.Experiment, plan: rr.Plan, pool: WorkerPool, steps: int) -> Timing:
    """The mean of steps in the steady state. The first warms up, and a lag takes steps to fill and to drain."""
    lag = max(call.staleness for call in experiment.setup.dataflow.calls)
    with rr.Run(experiment, plan, 30, 600, pool) as run:
        seconds = [step.metrics["step_seconds"] for step in run.steps(1 + lag + steps + lag)]
    return Timing(statistics.mean(seconds[1 + lag :][:steps]), plan.step_seconds)


def lag(pool: WorkerPool, folder: Path) -> Iterator[Row]:
    """The quickstart, with a second reward that waits as long as the rest of a step."""

    def quickstart(lag: int, seconds: float) -> rr.Experiment:
        job = load_job(QUICKSTART, [])
        grader = rr.Reward(function=wait, kwargs={"seconds": seconds / job.batch_size})
        graph = rr.algorithms.ppo(
            rewards=[*job.rewards, grader], generation=job.generation, max_staleness=lag, **job.models
        )
        return rr.Experiment(graph, job.data, batch_size=job.batch_size, workload={"reward_seconds": seconds})

    plain = quickstart(0, 0.0)
    cluster = profiled_cluster(plain, pool, PROFILE_SECONDS)
    seconds = timed(plain, plain.plan(cluster), pool, 1).measured
    jobs = quickstart(0, seconds), quickstart(1, seconds)
    without, lagged = (timed(job, job.plan(cluster), pool, 2) for job in jobs)
    yield "Lag of 1: the quickstart, and a reward that waits as long as a step without it", without, lagged


def streaming(pool: WorkerPool, folder: Path) -> Iterator[Row]:
    """A random model, which stops at each token with the same chance. Both sides get their best plan."""
    model, samples, mean, limit, wait_seconds = str(folder / "model"), 64, 48, 384, 0.03
    save_model(model)
    actor, classifier = {"path": model, "lr": 1e-7}, {"model": reward_model(model, str(folder / "reward"))}
    grader = {"function": wait, "kwargs": {"seconds": wait_seconds}, "chunk_size": samples, "processes": 1}
    generation = {"max_new_tokens": limit, "stop_token_ids": list(range(WORDS // mean)), "engine": "builtin"}

    def job(graph: rr.Graph, rows: int, waits: bool) -> rr.Experiment:
        workload = {"new_tokens": mean, "reward_seconds": waits * samples * wait_seconds}
        return rr.Experiment(graph, prompts(rows), batch_size=rows, workload=workload)

    grpo = rr.algorithms.grpo(actor, [grader], generation | {"samples_per_prompt": 4})
    jobs = {
        "GRPO, a slow grader": job(grpo, samples // 4, True),
        "PPO, a slow grader": job(rr.algorithms.ppo(actor, [grader], generation), samples, True),
        "PPO, a reward model": job(rr.algorithms.ppo(actor, [classifier], generation), samples, False),
    }
    cluster = profiled_cluster(jobs["PPO, a reward model"], pool, PROFILE_SECONDS)
    for title, one in jobs.items():
        whole, streamed = (timed(one, one.plan(cluster, streaming=on), pool, 3) for on in (False, True))
        yield f"Streaming: {title}", whole, streamed


def replanning(pool: WorkerPool, folder: Path) -> Iterator[Row]:
    """GRPO with a reference model and a lag of 1, on a random model that is rewarded for going on.

    The run ends well before a group's samples become alike, which would leave nothing to train on.
    """
    model, limit, steps, last = str(folder / "model"), 192, 20, 12
    save_model(model, end_logit=6.5)
    generation = {"samples_per_prompt": 2, "max_new_tokens": limit, "engine": "builtin"}
    graph = rr.algorithms.grpo(
        {"path": model, "lr": 5e-3}, [length], generation, kl_coef=0.01, max_staleness=1
    )

    def job(new_tokens: int) -> rr.Experiment:
        return rr.Experiment(graph, prompts(4, words=256), batch_size=4, workload={"new_tokens": new_tokens})

    early = job(4)
    cluster, late, whole = profiled_cluster(early, pool, PROFILE_SECONDS), [], []
    for again in (False, True):
        with rr.Run(early, early.plan(cluster), 30, 600, pool) as run:
            replanner = Replanner(run.driver, DraftTuner(run.driver), "search", None, steps)
            lines = []
            start = time.monotonic()
            for step in run.steps(steps):
                lines.append(step.metrics)
                if again and replanner.observe(step):
                    print(f"Changed the plan after step {step.number}.")
            whole.append(Timing((time.monotonic() - start) / steps))
            tokens, seconds = (
                statistics.mean(line[name] for line in lines[-last - 1 : -1])
                for name in ("response_tokens", "step_seconds")
            )
            late.append(Timing(seconds, job(round(tokens)).plan(cluster, run.plan).step_seconds))
    print(f"Responses grew from {lines[0]['response_tokens']:.0f} to {tokens:.0f} tokens.")
    yield "Planning again: once responses have grown", late[0], late[1]
    yield f"Planning again: all {steps} steps, with the searches and the move", whole[0], whole[1]


def prompts(count: int, words: int = 8) -> list[dict[str, str]]:
    draw = random.Random(0)
    return [{"prompt": " ".join(map(str, draw.choices(range(1, WORDS), k=words)))} for _ in range(count)]


CASES: dict[str, Callable[[WorkerPool, Path], Iterator[Row]]] = {
    case.__name__: case for case in (lag, streaming, replanning)
}


def line(title: str, rounds: list[list[Timing]]) -> str:
    """Medians over rounds, each of which has the timing without and with the feature."""
    cells = []
    for side in zip(*rounds, strict=True):
        errors = [predicted / measured - 1 for measured, predicted in side if predicted]
        error = f" ({statistics.median(errors):+.0%})" if errors else ""
        cells.append(f"{statistics.median(timing.measured for timing in side):.2f} s{error}")
    gains = [without.measured / feature.measured for without, feature in rounds]
    spread = f" ({min(gains):.2f} to {max(gains):.2f})" if len(gains) > 1 else ""
    return f"| {title} | {' | '.join(cells)} | {statistics.median(gains):.2f}x{spread} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--rounds", type=int, default=5)
    given, rounds = parser.parse_args(), defaultdict(list)
    if unknown := set(given.cases) - CASES.keys():
        parser.error(f"no case is called {unknown.pop()}")
    with connected(), closing(WorkerPool(30, 600)) as pool:
        for name in (given.cases or list(CASES)) * given.rounds:
            with tempfile.TemporaryDirectory() as folder:
                for title, *sides in CASES[name](pool, Path(folder)):
                    rounds[title].append(sides)
                    print(line(title, [sides]), flush=True)
    print("\n| Case | Without (prediction's error) | With | Gain (range) |\n|---|--:|--:|--:|")
    print("\n".join(line(title, each) for title, each in rounds.items()))


if __name__ == "__main__":
    main()
