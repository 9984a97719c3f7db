"""Simulated steps on H100s with long-tailed responses: streaming, a lag of 1 and planning again.

    python -m jobs.benchmarks.long_tail

The baseline is in ReaL's manner: a searched plan of whole calls. Every column is searched for itself.
"""

from collections.abc import Callable

from planner.dataflow.graph import CallWorkload, Dataflow
from planner.hardware.cluster import Cluster
from planner.search.planning import estimate, make_plan

from .flows import grpo, ppo, shape
from .placements import MODELS

PROMPT_TOKENS, MAX_NEW_TOKENS = 512, 16384
EARLY_TOKENS, LATE_TOKENS = 512, 4096  # mean response lengths, before and after the model has learnt
GRADER_SECONDS = 0.05  # a sample

Job = Callable[[float, int], Dataflow]  # from the mean response length and the lag


def _work(prompts: int, samples: int, mean: float) -> CallWorkload:
    return CallWorkload(prompts, samples, PROMPT_TOKENS, mean, PROMPT_TOKENS, MAX_NEW_TOKENS)


def ppo_job(actor: str, prompts: int) -> Job:
    return lambda mean, lag: ppo(shape(MODELS[actor]), shape(MODELS["8B"]), _work(prompts, 1, mean), lag)


def grpo_job(actor: str, prompts: int) -> Job:
    return lambda mean, lag: grpo(
        shape(MODELS[actor]), _work(prompts, 8, mean), 8 * prompts * GRADER_SECONDS, lag
    )


JOBS = (
    ("PPO 8B, 512 samples", ppo_job("8B", 512), 16),
    ("PPO 70B, 2,048 samples", ppo_job("70B", 2048), 128),
    ("GRPO 8B, 1,024 samples", grpo_job("8B", 128), 16),
    ("GRPO 32B, 2,048 samples", grpo_job("32B", 256), 64),
)


def compare(job: Job, cluster: Cluster) -> tuple[float, list[float]]:
    """The whole-call step at the late lengths, and what each of the three gains there."""
    late = job(LATE_TOKENS, 0)
    whole = make_plan(late, cluster, streaming=False).step_seconds
    streamed = make_plan(late, cluster).step_seconds
    lagged = make_plan(job(LATE_TOKENS, 1), cluster, streaming=False).step_seconds
    early = make_plan(job(EARLY_TOKENS, 0), cluster, streaming=False)
    kept = estimate(late, cluster, early.calls).step_seconds
    return whole, [whole / streamed, whole / lagged, kept / min(kept, whole)]


def main() -> None:
    print("| Job | GPUs | Whole calls | Streaming | Lag of 1 | Planning again |\n|---" + "|--:" * 5 + "|")
    for title, job, gpus in JOBS:
        whole, gains = compare(job, Cluster(gpus // 8, 8, "h100"))
        cells = " | ".join(f"{gain:.2f}x" for gain in gains)
        print(f"| {title} | {gpus} | {whole:.0f} s | {cells} |", flush=True)


if __name__ == "__main__":
    main()
