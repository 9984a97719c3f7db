"""Predicted against measured step time and peak memory, for different PPO plans on two CPU devices.

    python -m jobs.benchmarks.estimator [--model NAME] [--batch-size 16] [--new-tokens 16]

It profiles this machine first, as `rlhf-ray profile` does, but leaves the cached profile alone. The reward
model is the actor's body under a random head. Needs Linux, and an otherwise idle machine.
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import rlhf_ray as rr
from planner.hardware.profiles import GIB, named_hardware
from rlhf_ray.cluster.connection import connected
from rlhf_ray.driver.pool import WorkerPool
from rlhf_ray.profile import resident
from rlhf_ray.profile.fit import fit
from rlhf_ray.profile.measure import SECONDS, measure, models_of

ACTOR, CRITIC = ("actor_gen", "ref_inf", "actor_train"), ("reward_inf", "critic_inf", "critic_train")
TRAIN = ("actor_train", "critic_train")


def on(calls: tuple[str, ...], devices: str = "0-1", **options: Any) -> dict[str, Any]:
    return {call: {"devices": devices, **options} for call in calls}


PLANS: dict[str, Any] = {
    "searched": "search",
    "symmetric": "symmetric",
    "one device": on(ACTOR + CRITIC, "0"),
    "DP": on(ACTOR + CRITIC, dp=2, zero=0),
    "TP": on(ACTOR + CRITIC, tp=2, sequence_parallel=False),
    "PP": on(ACTOR + CRITIC, pp=2),
    "actor and critic apart": on(ACTOR, "0") | on(CRITIC, "1"),
    "generation apart": on(ACTOR + CRITIC, "1") | on(("actor_gen",), "0"),
    "DP, TP to train, sequence parallel": on(ACTOR + CRITIC, dp=2) | on(TRAIN, tp=2, sequence_parallel=True),
    "DP, ZeRO 1": on(ACTOR + CRITIC, dp=2) | on(TRAIN, dp=2, zero=1, recompute=False),
    "DP, offload": on(ACTOR + CRITIC, dp=2) | on(TRAIN, dp=2, zero=0, recompute=False, offload=True),
    "DP, ZeRO 1, recompute, offload": on(ACTOR + CRITIC, dp=2)
    | on(TRAIN, dp=2, zero=1, recompute=True, offload=True),
    # Last, because FSDP's modules stay in the workers once they are imported.
    "DP, ZeRO 3": on(ACTOR + CRITIC, dp=2) | on(TRAIN, dp=2, zero=3),
}


@dataclass(frozen=True)
class Outcome:
    plan: rr.Plan
    step_seconds: float
    task_seconds: dict[str, float]
    peak_gib: dict[int, float]  # by device

    @property
    def time_error(self) -> float:
        return self.plan.step_seconds / self.step_seconds - 1

    @property
    def memory_errors(self) -> list[float]:
        return [self.plan.peak_memory_gib[device] / peak - 1 for device, peak in self.peak_gib.items()]


def run_plan(experiment: rr.Experiment, plan: rr.Plan, pool: WorkerPool, steps: int) -> Outcome:
    """Medians over `steps`, after one to warm up. Peak memory includes loading."""
    pool.run("clearing", lambda _, worker: worker.clear.remote())
    pool.run("clearing", lambda _, worker: worker.__ray_call__.remote(lambda _: resident.forget_peak()))
    with rr.Run(experiment, plan, 30, 600, pool) as run:
        timed = list(run.steps(1 + steps))[1:]
    peaks = pool.run(
        "reading peaks", lambda _, w: w.__ray_call__.remote(lambda _: resident.peak_bytes()), plan.devices
    )
    tasks = defaultdict(list)
    for step in timed:
        for name in {event.task for event in step.events}:
            own = [event for event in step.events if event.task == name]
            tasks[name].append(max(event.end for event in own) - max(event.start for event in own))
    return Outcome(
        plan,
        statistics.median(step.metrics["step_seconds"] for step in timed),
        {name: statistics.median(times) for name, times in tasks.items()},
        {device: peak / GIB for device, peak in peaks.items()},
    )


def reward_model(model: str, folder: str) -> str:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    AutoModelForSequenceClassification.from_pretrained(model, num_labels=1).save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return folder


def ppo(model: str, reward: str, data: str, batch_size: int, new_tokens: int) -> rr.Experiment:
    generation = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens, "engine": "builtin"}
    graph = rr.algorithms.ppo(
        actor={"path": model, "lr": 1e-7}, rewards=[{"model": reward}], generation=generation
    )
    return rr.Experiment(graph, data, batch_size=batch_size)


def profiled_cluster(experiment: rr.Experiment, pool: WorkerPool, seconds: float = SECONDS) -> rr.Cluster:
    """Two CPU devices, with constants measured now on the experiment's models."""
    start = time.monotonic()
    hardware = fit(
        measure(models_of(experiment.setup), rr.Cluster(1, 2, named_hardware("cpu")), pool, seconds=seconds)
    )
    print(f"Profiled in {time.monotonic() - start:.0f} s.", flush=True)
    return rr.Cluster(1, 2, hardware)


def show(name: str, outcome: Outcome, by_task: bool) -> None:
    plan, device = outcome.plan, max(outcome.peak_gib, key=outcome.peak_gib.__getitem__)
    peak, predicted = outcome.peak_gib[device], plan.peak_memory_gib[device]
    print(
        f"| {name} | {outcome.step_seconds:.2f} s | {plan.step_seconds:.2f} s | {outcome.time_error:+.0%} "
        f"| {peak:.2f} GiB | {predicted:.2f} GiB | {predicted / peak - 1:+.0%} |",
        flush=True,
    )
    for span in plan.timeline if by_task else ():
        if span.devices:
            at, seconds = plan.calls.get(span.name, ""), outcome.task_seconds[span.name]
            print(f"    {span.name}: {seconds:.2f} s, predicted {span.end - span.start:.2f} s. {at}")


def summarise(outcomes: dict[str, Outcome]) -> None:
    times = [abs(outcome.time_error) for outcome in outcomes.values()]
    memory = [abs(error) for outcome in outcomes.values() for error in outcome.memory_errors]
    for what, errors in (("Step time", times), ("Peak memory, every device", memory)):
        print(f"{what}: median error {statistics.median(errors):.0%}, largest {max(errors):.0%}")
    if {"searched", "symmetric"} <= outcomes.keys():
        seconds = {name: outcome.step_seconds for name, outcome in outcomes.items()}
        print(
            f"The searched plan takes {seconds['searched'] / min(seconds.values()) - 1:.1%} longer than the "
            f"fastest, and is {seconds['symmetric'] / seconds['searched']:.2f}x as fast as the symmetric one."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--data", default=str(Path(__file__).parents[1] / "data/reviews_train.jsonl"))
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--new-tokens", type=int, default=16)
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one that warms up")
    parser.add_argument("--plans", nargs="+", choices=PLANS, default=list(PLANS))
    parser.add_argument("--by-task", action="store_true", help="also show each task's time")
    given, outcomes = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder, connected(), closing(WorkerPool(30, 600)) as pool:
        reward = reward_model(given.model, folder)
        experiment = ppo(given.model, reward, given.data, given.batch_size, given.new_tokens)
        cluster = profiled_cluster(experiment, pool)
        print(
            "| Plan | Step | Predicted | Error | Peak memory | Predicted | Error |\n|---" + "|--:" * 6 + "|"
        )
        for name in given.plans:
            outcomes[name] = run_plan(experiment, experiment.plan(cluster, PLANS[name]), pool, given.steps)
            show(name, outcomes[name], given.by_task)
    summarise(outcomes)


if __name__ == "__main__":
    main()
