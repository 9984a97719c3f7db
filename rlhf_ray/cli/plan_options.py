"""What `rlhf-ray plan` says of the options that may change a job's result: each is planned for, as a job of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from planner.dataflow.drafter import ASSUMED_ACCEPTANCE, Drafter
from planner.dataflow.graph import Dataflow
from planner.dataflow.lengths import response_lengths
from planner.errors import PlanError
from planner.explain.options import PlanOption
from planner.plan import Plan
from planner.search.planning import quick_step_seconds

from ..errors import JobError
from ..experiment.setup import ExperimentSetup
from ..graph.reward_nodes import takes_parts
from ..jobfile import Job, load_job
from ..models.draft_heads import may_have_own_head

PARTIAL = "generation.partial_rollouts=true"


def plan_options(
    job_file: Path, overrides: Sequence[str], job: Job, setup: ExperimentSetup, plan: Plan
) -> list[PlanOption]:
    """Each option that the job could take, with the step that it would give."""

    def search_seconds(flow: Dataflow) -> float | None:
        return quick_step_seconds(flow, plan.cluster, seed=setup.resolved.seed, dtype_bytes=setup.dtype_bytes)

    own_flow = setup.dataflow.on_engines(plan.engines)

    @cache
    def search_on_vllm(calls: frozenset[str]) -> float | None:
        return search_seconds(own_flow.on_engines(dict.fromkeys(calls, "vllm")))

    options = []
    for lines, flow in _flows_with_options(job_file, overrides, job, setup, plan):
        try:
            seconds = search_seconds(flow)
            moved = _calls_on_vllm(flow) - _calls_on_vllm(own_flow)
            vllm_seconds = search_on_vllm(moved) if moved else None
        except PlanError:
            continue
        if seconds:
            options.append(PlanOption(lines, seconds, flow, vllm_seconds))
    return options


def _calls_on_vllm(flow: Dataflow) -> frozenset[str]:
    return frozenset(call.name for call in flow.placed if call.engine == "vllm")


def _flows_with_options(
    job_file: Path, overrides: Sequence[str], job: Job, setup: ExperimentSetup, plan: Plan
) -> Iterator[tuple[list[str], Dataflow]]:
    """For each option, the lines to add to the job, and its step."""
    for keys in _options(job, setup, plan):
        try:
            other = load_job(job_file, [*overrides, *keys]).experiment().setup
            # With the job's own lengths, the data is not read again.
            flow = replace(other, given_lengths=setup.lengths).flow_on(plan.cluster)
        except (JobError, PlanError):
            # This algorithm or model has no such option.
            continue
        yield list(_as_lines(keys)), flow
    with_head = _flow_with_head(setup, plan)
    if with_head:
        has_own = may_have_own_head(setup.resolved.outline(setup.resolved.samplers[0].role))
        drafter = "mtp" if has_own else "<an EAGLE head>"
        yield [f"generation: {{drafter: {drafter}}}"], with_head


def _flow_with_head(setup: ExperimentSetup, plan: Plan) -> Dataflow | None:
    """On vLLM, whether or not the model has a head. None if the job has one, or could take none."""
    if not setup.resolved.samplers or plan.cluster.hardware.kind != "gpu":
        return None
    flow = setup.dataflow.on_engines(plan.engines)
    call = flow.call(setup.resolved.samplers[0].name)
    if call.drafter and call.drafter.kind == "head":
        return None
    head = Drafter("head", setup.workload.draft_acceptance or ASSUMED_ACCEPTANCE["head"])
    return flow.with_call(replace(call, engine="vllm", drafter=head))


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
