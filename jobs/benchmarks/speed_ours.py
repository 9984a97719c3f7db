"""Our side of the speed and scaling benchmarks: a workload as an experiment, its FLOPs, and its timed steps."""

import time
from collections.abc import Iterable
from typing import Any

import psutil

import rlhf_ray as rr
from planner.plan import Plan
from rlhf_ray import data
from rlhf_ray.driver.events import TaskEvent
from rlhf_ray.models.describe import describe_model

from .speed_workloads import LEARNING_RATE, Row, Workload, checksum, peak_bytes


def experiment(workload: Workload, rows: list[Row], model: str, **data_keys: Any) -> rr.Experiment:
    actor: Any = {"path": model, "lr": LEARNING_RATE}
    if workload.algorithm == "grpo":
        generation = rr.Generation(
            samples_per_prompt=workload.samples,
            min_new_tokens=workload.new_tokens,
            max_new_tokens=workload.new_tokens,
            engine="builtin",
        )
        graph = rr.algorithms.grpo(
            actor=actor, rewards=[checksum], generation=generation, kl_coef=workload.kl_coef
        )
    else:
        graph = getattr(rr.algorithms, workload.algorithm)(actor=actor)
    given: Any = {"train": rows, "shuffle": False, **data_keys}
    return rr.Experiment(graph, given, batch_size=workload.rows, dtype="float32")


def necessary_flops(workload: Workload, rows: list[Row], model: str) -> float:
    """Of a step's matrix products and causal attention: each prompt once, no padding, the head where it trains."""
    shape = describe_model(model, head="lm").shape
    kind: Any = {"grpo": "prompts", "sft": "texts", "dpo": "pairs"}[workload.algorithm]
    tokens = pairs = trained = 0.0
    for example in data.load_dataset(rows, kind, data.load_tokenizer(model)).take(range(len(rows))):
        prompt = example.sequences[0].prompt_length
        responses = [int(sequence.mask.sum()) for sequence in example.sequences]
        responses = [workload.new_tokens] * workload.samples if kind == "prompts" else responses
        # The last token of a response is only scored, and never read.
        tokens += prompt + sum(response - 1 for response in responses)
        pairs += prompt**2 / 2 + sum((response - 1) * (prompt + response / 2) for response in responses)
        trained += sum(responses)
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    layer = shape.hidden * (2 * (queries + keys) + (2 + shape.gated) * shape.ffn)
    forward = shape.layers * (2 * layer * tokens + 4 * queries * pairs)
    forward += 2 * shape.hidden * shape.vocab * trained
    generates, has_reference = (
        workload.algorithm == "grpo",
        workload.algorithm == "dpo" or workload.kl_coef > 0,
    )
    return forward * (3 + generates + has_reference)


def measure(job: rr.Experiment, plan: Plan, steps: int) -> dict[str, Any]:
    """One warm-up step and `steps` timed ones, in new workers. No timed work starts during the warm-up."""
    with job.start(plan) as run:
        loaded = _peaks(run)
        (first,) = run.steps(1)
        start = time.time()
        timed = list(run.steps(steps))
        seconds = time.time() - start
        peaks = _peaks(run)
        driver = psutil.Process()
        rest = [each for each in [driver, *driver.children(recursive=True)] if each.pid not in peaks]
        other_bytes = sum(map(_proportional_bytes, rest))
    if any(step.metrics.get("tied_groups") for step in timed):
        raise SystemExit("A group's rewards were tied, so a part of the work was skipped.")
    return {
        "plan": summary(plan),
        "step_seconds": [step.metrics["step_seconds"] for step in timed],
        "predicted_seconds": plan.step_seconds,
        "outside_seconds": (seconds - _busy_seconds(e for step in timed for e in step.events)) / steps,
        "loaded_bytes": max(loaded.values()),
        "peak_bytes": max(peaks.values()),
        "other_bytes": other_bytes,
        "tokens": first.metrics["tokens"],
        "first_loss": first.metrics["loss"],
    }


def summary(plan: Plan) -> str:
    def call(name: str) -> str:
        at = plan.calls[name]
        degrees = [degree for degree in str(at.layout).split() if degree[2:] != "1"]
        how = " ".join(degrees or [f"device {at.devices[0]}"]) + (f" zero {at.zero}" if at.zero else "")
        return f"{name} {how}, {at.micro_batch_tokens} tokens a pass"

    return "; ".join(map(call, plan.calls))


def _peaks(run: rr.Run) -> dict[int, int]:
    """Each worker's peak bytes, by its process id."""
    found = run.driver.deployed.pool.run(
        "measuring",
        lambda _, worker: worker.__ray_call__.remote(lambda _: (psutil.Process().pid, peak_bytes())),
    )
    return dict(found.values())


def _proportional_bytes(process: psutil.Process) -> int:
    try:
        return process.memory_full_info().pss
    except psutil.NoSuchProcess:
        return 0


def _busy_seconds(events: Iterable[TaskEvent]) -> float:
    """The time during which at least one worker runs a task."""
    total = reached = 0.0
    for start, end in sorted((event.start, event.end) for event in events if event.device is not None):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total
