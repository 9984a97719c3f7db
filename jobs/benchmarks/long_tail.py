"""Simulated GRPO steps on H100s with long-tailed responses, against the colocated plan.

    python -m jobs.benchmarks.long_tail [gains | drafts | accuracy] [--only A E] [--tied 0.5]

`gains` searches a plan for each column, and `drafts` does so with a head that drafts.
`accuracy` runs those plans through a simulation of single samples.
With `--tied` the jobs are DAPO, with that share of their groups tied.
Generation is on vLLM, and rewards take no time. docs/benchmarks.md has the sources of the lengths.
"""

import argparse
from dataclasses import replace
from statistics import geometric_mean
from typing import NamedTuple

from planner.dataflow.drafter import Drafter
from planner.dataflow.graph import Call, CallWorkload, Dataflow, DataflowModel, Selection
from planner.dataflow.lengths import with_quantiles
from planner.dataflow.selection import with_selection
from planner.hardware.cluster import Cluster
from planner.search.planning import make_plan

from .flows import shape
from .step_events import simulated_step_seconds

DAPO = {0.001: 20, 0.1: 180, 0.5: 465, 0.9: 1041, 0.99: 2711, 0.99988: 10112, 0.999999: 20480}
DEEPCODER = {0.001: 200, 0.1: 2000, 0.25: 4800, 0.5: 9900, 0.85: 16384}
INTERN_S1 = {0.001: 300, 0.1: 2500, 0.5: 8174, 0.9: 18416, 0.99: 26505, 0.999: 32768}
MAX_BATCHES = 10  # of dynamic sampling, as by default
SHORTER_S1 = {share: tokens * 0.625 for share, tokens in INTERN_S1.items()}


class Workload(NamedTuple):
    model: str
    gpus: int
    prompts: int
    samples: int
    prompt_tokens: int
    cap: int
    quantiles: dict
    correlation: float
    updates: int = 1
    reference: bool = False

    @property
    def cluster(self) -> Cluster:
        return Cluster(self.gpus // 8, 8, "h100")

    def flow(
        self,
        lag: int = 0,
        carry: int = 0,
        fp8: bool = False,
        fp8_weights: bool = False,
        drafter: Drafter | None = None,
        tied: float | None = None,
    ) -> Dataflow:
        """With a share of `tied` groups it is DAPO.

        Several updates a step need old log-probs: from the trainer or, if off-policy, from a call of their own.
        """
        work = CallWorkload(
            groups=self.prompts,
            group_size=self.samples,
            prompt_tokens=self.prompt_tokens,
            response_tokens=self.cap,
            max_prompt_tokens=self.prompt_tokens,
            max_response_tokens=self.cap,
        )
        work = with_quantiles(work, tuple(self.quantiles.items()), self.correlation)
        scorers = ["ref"] if self.reference else []
        if self.updates > 1 and (lag or carry or fp8):
            scorers.append("actor")
        generate = Call(
            name="actor_gen",
            kind="generate",
            model="actor",
            outputs=("rollout",),
            work=replace(work, slices=carry + 1),
            staleness=lag,
            engine="vllm",
            fp8_cache=fp8,
            fp8_weights=fp8_weights,
            drafter=drafter,
        )
        train = Call(
            name="actor_train",
            kind="train",
            model="actor",
            inputs=("rollout", "advantage", *scorers),
            work=replace(
                work, minibatches=self.updates, old_passes=0 if "actor" in scorers else self.updates - 1
            ),
            per_group=True,
        )
        calls = (
            generate,
            Call("advantages", "map", None, ("rollout",), ("advantage",), per_group=True),
            *(Call(f"{role}_inf", "infer", role, ("rollout",), (role,), work) for role in scorers),
            train,
        )
        flow = Dataflow({role: DataflowModel(shape(self.model)) for role in ("actor", *scorers)}, calls)
        if tied is not None:
            return with_selection(
                flow, Selection(self.prompts, MAX_BATCHES, kept_share=1 - tied), ("rollout",)
            )
        return with_selection(flow, Selection(self.prompts), ("rollout",)) if carry else flow


WORKLOADS = {
    "A": Workload("Qwen/Qwen3-8B", 8, 128, 8, 512, 16384, DEEPCODER, 0.92, reference=True),
    "B": Workload("Qwen/Qwen3-8B", 32, 128, 8, 512, 16384, DEEPCODER, 0.92, reference=True),
    "C": Workload("Qwen/Qwen2.5-32B", 128, 512, 16, 256, 20480, DAPO, 0.06, updates=16),
    "D": Workload("Qwen/Qwen2.5-32B", 128, 512, 16, 256, 20480, SHORTER_S1, 0.6, updates=16),
    "E": Workload("Qwen/Qwen3-30B-A3B", 64, 128, 8, 512, 32768, INTERN_S1, 0.6),
    "G": Workload("Qwen/Qwen2.5-32B", 128, 128, 8, 256, 20480, SHORTER_S1, 0.6),
}
OPTIONS: dict[str, dict] = {
    "Same result": {},
    "Lag of 1": {"lag": 1},
    "Partial rollouts, staleness 1": {"carry": 1},
    "Partial rollouts, staleness 4": {"carry": 4},
    "Staleness 4, of which a lag of 1": {"lag": 1, "carry": 3},
    "Staleness 4, and an FP8 cache": {"carry": 4, "fp8": True},
}
HEAD = Drafter("head", acceptance=0.75)
DRAFT_OPTIONS: dict[str, dict] = {
    "With partial rollouts, staleness 4": {"drafter": HEAD, "carry": 4},
    "With those, and FP8 weights and cache": {"drafter": HEAD, "carry": 4, "fp8": True, "fp8_weights": True},
    "Suffixes in place of the head": {"drafter": Drafter("suffix", acceptance=0.45)},
}
CHECKED = ("Colocated", "Same result", "Partial rollouts, staleness 1", "Partial rollouts, staleness 4")


def gains(workload: Workload, tied: float | None) -> dict[str, float]:
    """The colocated plan's seconds, and then each option's gain over it."""
    baseline = make_plan(workload.flow(tied=tied), workload.cluster, "colocated").step_seconds
    found = {"Colocated, seconds": baseline}
    for name, option in OPTIONS.items():
        found[name] = baseline / make_plan(workload.flow(**option, tied=tied), workload.cluster).step_seconds
    return found


def draft_gains(workload: Workload, tied: float | None) -> dict[str, float]:
    """All but the third are over the colocated plan with no drafter."""
    plan = make_plan(workload.flow(drafter=HEAD, tied=tied), workload.cluster)
    baseline = plan.colocated_step_seconds
    assert baseline and plan.colocated_drafted_step_seconds
    found = {
        "Colocated with no drafter, seconds": baseline,
        "Searched, with the head": baseline / plan.step_seconds,
        "The same, over colocated with that head": plan.colocated_drafted_step_seconds / plan.step_seconds,
    }
    for name, option in DRAFT_OPTIONS.items():
        found[name] = baseline / make_plan(workload.flow(**option, tied=tied), workload.cluster).step_seconds
    return found


def errors(workload: Workload, tied: float | None) -> dict[str, float]:
    """The planner's step over that of the simulation of single samples, and the last option's gain in that."""
    found = {}
    simulated = {}
    for name in CHECKED:
        flow = workload.flow(**OPTIONS.get(name, {}), tied=tied)
        how = "search" if name in OPTIONS else "colocated"
        plan = make_plan(flow, workload.cluster, how, streaming=False if flow.selection else None)
        seeds = range(1 if flow.selection else 16)  # where a step picks its rows, one seed runs many steps
        simulated[name] = simulated_step_seconds(flow, plan, seeds)
        found[name] = plan.step_seconds / simulated[name]
    found["Gain from staleness 4, by single samples"] = simulated[CHECKED[0]] / simulated[CHECKED[-1]]
    return found


def main() -> None:
    reports = {"gains": gains, "drafts": draft_gains, "accuracy": errors}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", nargs="?", choices=list(reports), default="gains")
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--tied", type=float)
    arguments = parser.parse_args()
    columns = [reports[arguments.part](WORKLOADS[name], arguments.tied) for name in arguments.only]
    print(f"| | {' | '.join(arguments.only)} | Geometric mean |\n|---{'|--:' * (len(columns) + 1)}|")
    for row in columns[0]:
        values = [column[row] for column in columns]
        form = "{:.0f}" if "seconds" in row else "{:.2f}x"
        print(f"| {row} | {' | '.join(map(form.format, [*values, geometric_mean(values)]))} |")


if __name__ == "__main__":
    main()
