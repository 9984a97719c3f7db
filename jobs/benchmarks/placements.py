"""Simulated PPO steps on H100s: the searched plan against three fixed ways to place the models.

    python -m jobs.benchmarks.placements

All four run on the same estimator and engine constants, so the table compares placements, not systems.
Each baseline gets its best degrees, ZeRO stage, offload, micro-batches and recomputation.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from math import inf

from planner.dataflow.graph import Dataflow
from planner.estimator.machine import Machine
from planner.hardware.cluster import Cluster
from planner.search.colocated import best_degrees
from planner.search.planning import estimate, make_plan
from planner.search.scorer import PlanScorer

from .flows import fixed_work, ppo, shape

MODELS = {
    "8B": "meta-llama/Llama-3.1-8B",
    "14B": "Qwen/Qwen3-14B",
    "32B": "Qwen/Qwen3-32B",
    "70B": "meta-llama/Llama-3.1-70B",
}
SETTINGS = (("8B", "8B", 16), ("14B", "8B", 32), ("32B", "8B", 64), ("70B", "8B", 128), ("70B", "70B", 128))
TOKENS_PER_GPU = 2**16  # a step; half are prompt and half response
PARTITIONS = 12  # the most promising, which are tuned in full


def tuned_seconds(scorer: PlanScorer, cluster: Cluster, meshes: Mapping[str, range]) -> float:
    plans = (
        estimate(scorer.flow, cluster, scorer.placements(state)) for state in best_degrees(scorer, meshes)
    )
    return min((plan.step_seconds for plan in plans if plan.fits), default=inf)


def partitions(scorer: PlanScorer, cluster: Cluster) -> Iterator[dict[str, range]]:
    """Ways to give each model its own GPUs, best first by the time that each call would take alone."""
    node, models = cluster.devices_per_node, list(scorer.flow.models)
    sizes = sorted({1, 2, *range(node // 2, cluster.size, node // 2)})
    alone = {
        (call.name, size): scorer.call_options(index, range(size), *ways[0]).alone.seconds if ways else inf
        for index, call in enumerate(scorer.calls)
        for size in sizes
        for ways in [scorer.ranked(index, range(size))]
    }
    ranked = []
    for split in product(sizes, repeat=len(models)):
        if cluster.size - node < sum(split) <= cluster.size:
            given, phases = (
                dict(zip(models, split, strict=True)),
                {"generate": 0.0, "infer": 0.0, "train": 0.0},
            )
            for call in scorer.calls:
                phases[call.kind] = max(phases[call.kind], alone[call.name, given[str(call.model)]])
            ranked.append((sum(phases.values()), -sum(split), split))
    for *_, split in sorted(ranked)[:PARTITIONS]:
        meshes, start = {}, 0
        # Whole nodes go first, so that few meshes are out of step with the nodes.
        for model, size in sorted(zip(models, split, strict=True), key=lambda m: (m[1] % node > 0, -m[1])):
            meshes[model], start = range(start, start + size), start + size
        yield meshes


def compare(flow: Dataflow, cluster: Cluster) -> tuple[float, float, list[float]]:
    """The searched step, its lower bound, and the symmetric, colocated and separate steps."""
    plan = make_plan(flow, cluster)
    scorer = PlanScorer(flow, Machine.of(cluster))
    colocated = tuned_seconds(scorer, cluster, dict.fromkeys(flow.models, range(cluster.size)))
    separate = min(tuned_seconds(scorer, cluster, meshes) for meshes in partitions(scorer, cluster))
    return (
        plan.step_seconds,
        plan.lower_bound_seconds,
        [plan.symmetric_step_seconds or inf, colocated, separate],
    )


def with_old_logprobs(flow: Dataflow) -> Dataflow:
    """In bfloat16, the actor's trainer first scores all mini-batches but the first."""
    train = flow.call("actor_train")
    scoring = replace(train, work=replace(train.work, old_passes=train.work.minibatches - 1))
    return replace(flow, calls=tuple(scoring if call.name == train.name else call for call in flow.calls))


def main() -> None:
    print(
        "| Actor + critic | GPUs | Context | Searched | Lower bound | Symmetric | verl-style | OpenRLHF-style |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for context, (actor, critic, gpus) in product((2048, 8192), SETTINGS):
        work = fixed_work(gpus * TOKENS_PER_GPU // context, context // 2, context // 2, minibatches=8)
        flow = with_old_logprobs(ppo(shape(MODELS[actor]), shape(MODELS[critic]), work))
        searched, bound, others = compare(flow, Cluster(gpus // 8, 8, "h100"))
        cells = [f"{other / searched:.2f}x" if other < inf else "no fit" for other in others]
        row = [
            f"{actor} + {critic}",
            str(gpus),
            f"{context:,}",
            f"{searched:.1f} s",
            f"{bound:.1f} s",
            *cells,
        ]
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
