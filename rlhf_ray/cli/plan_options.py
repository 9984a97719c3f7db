"""What `rlhf-ray plan` says of the options that may change a job's result: each is planned for, as a job of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from planner.dataflow.drafter import ASSUMED_ACCEPTANCE, Drafter
from planner.dataflow.lengths import response_lengths
from planner.errors import PlanError
from planner.plan import Plan
from planner.search.planning import quick_step_seconds

from ..errors import JobError
from ..experiment.setup import ExperimentSetup
from ..graph.reward_nodes import takes_parts
from ..jobfile import Job, load_job
from ..models.draft_heads import may_have_own_head

PARTIAL = "generation.partial_rollouts=true"


def option_seconds(
    job_file: Path, overrides: Sequence[str], job: Job, setup: ExperimentSetup, plan: Plan
) -> Iterator[tuple[str, float]]:
    """For each option that the job could take, the keys to add and the step that it would give."""
    for keys in _options(job, setup, plan):
        try:
            other = load_job(job_file, [*overrides, *keys]).experiment().setup
            # With the job's own lengths, the data is not read again.
            other = replace(other, given_lengths=setup.lengths)
            flow = other.flow_on(plan.cluster)
            seconds = quick_step_seconds(
                flow, plan.cluster, seed=other.resolved.seed, dtype_bytes=other.dtype_bytes
            )
        except (JobError, PlanError):
            # This algorithm or model has no such option.
            continue
        if seconds:
            yield "\n".join(_as_lines(keys)), seconds
    seconds = _seconds_with_head(setup, plan)
    if seconds:
        has_own = may_have_own_head(setup.resolved.outline(setup.resolved.samplers[0].role))
        drafter = "mtp" if has_own else "<an EAGLE head>"
        yield f"generation: {{drafter: {drafter}}}", seconds


def _seconds_with_head(setup: ExperimentSetup, plan: Plan) -> float | None:
    """On vLLM, whether or not the model has a head. None if the job has one, or could take none."""
    if not setup.resolved.samplers or plan.cluster.hardware.kind != "gpu":
        return None
    flow = setup.dataflow.on_engines(plan.engines)
    call = flow.call(setup.resolved.samplers[0].name)
    if call.drafter and call.drafter.kind == "head":
        return None
    head = Drafter("head", setup.workload.draft_acceptance or ASSUMED_ACCEPTANCE["head"])
    flow = flow.with_call(replace(call, engine="vllm", drafter=head))
    return quick_step_seconds(flow, plan.cluster, seed=setup.resolved.seed, dtype_bytes=setup.dtype_bytes)


def _options(job: Job, setup: ExperimentSetup, plan: Plan) -> Iterator[list[str]]:
    resolved = setup.resolved
    if not resolved.samplers:
        return
    sampler = resolved.samplers[0]
    if sampler.role in resolved.trained:
        if not sampler.staleness and not sampler.carry:
            whole = _rewards_of_whole_steps(job)
            if whole and not response_lengths(setup.dataflow.call(sampler.name).work).fixed:
                yield [f"{key}.chunk_size=64" for key in whole]
            yield ["algorithm.max_staleness=1"]
        if not sampler.carry:
            for steps in sorted({sampler.staleness or 1, 4}):
                yield [PARTIAL, f"algorithm.max_staleness={steps}"]
        elif sampler.staleness + sampler.carry < 4:
            yield ["algorithm.max_staleness=4"]
        if sampler.carry and sampler.staleness:
            yield ["generation.weight_lag=0"]
        elif sampler.carry > 1:
            yield ["generation.weight_lag=1"]
    if plan.cluster.hardware.kind != "gpu":
        return
    on_vllm = ["generation.engine=vllm"] if sampler.generation.engine == "builtin" else []
    for key in ("kv_cache_dtype", "weight_dtype"):
        if getattr(sampler.generation, key) == "auto":
            yield [f"generation.{key}=fp8", *on_vllm]


def _rewards_of_whole_steps(job: Job) -> list[str]:
    """Their keys."""
    lists = {"rewards": job.rewards}
    for name, domain in job.domains.items():
        lists[f"domains.{name}.rewards"] = domain.rewards or []
    keys = []
    for key, rewards in lists.items():
        keys += [f"{key}.{number}" for number, each in enumerate(rewards) if not takes_parts(each)]
    return keys


def _as_lines(keys: Sequence[str]) -> Iterator[str]:
    """The overrides as the lines of a job file."""
    sections: dict[str, list[str]] = {}
    for key in keys:
        section, _, setting = key.rpartition(".")
        sections.setdefault(section, []).append(setting.replace("=", ": "))
    for section, settings in sections.items():
        yield f"{section}: {{{', '.join(settings)}}}"
