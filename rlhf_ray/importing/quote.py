"""What an imported job will take: in the user's own layout, in a better one of the peer, and under our plans."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from planner.errors import NoFitError, PlanError
from planner.estimator.machine import BUILTIN
from planner.hardware.cluster import Cluster
from planner.plan import Plan
from planner.search.cluster_search import ClusterSearch
from planner.search.hand_layouts import HandLayout, estimate_hand_layout, tune_hand_layout
from planner.search.smallest import QUICK_TEST_DEVICES, smallest_cluster

from ..cluster.discovery import local_cluster
from ..data.reading.sources import read_rows
from ..errors import JobError
from ..experiment.setup import ExperimentSetup
from ..jobfile import Job, load_job
from ..util.trees import as_list
from .project import ImportedProject

ASSUMED_DEVICE = "h100"
ASK_FOR_VLLM = "generation.engine=vllm"
ASSUMED_PROMPT_TOKENS = 512  # where the rows cannot be read, and the job does not bound them
# Another layout is advised if its step is at most this share of the user's own.
WORTH_ADVISING = 0.95


@dataclass(frozen=True)
class PlannableJob:
    """A job with guesses in place of what this machine cannot tell."""

    setup: ExperimentSetup
    cluster: Cluster
    steps: int | None
    overrides: list[str]  # with which `rlhf-ray plan` gives the same
    guesses_prompts: bool  # their length, since the rows could not be read


@dataclass(frozen=True)
class Quote:
    """Of the plans, only `own` may be one that does not fit."""

    job: PlannableJob
    own: Plan | None
    own_problem: str  # why the user's layout has no price
    tuned: Plan | None
    tuned_keys: list[str]
    ours: Plan | None
    fewest: Plan | None


def make_quote(job_file: Path, project: ImportedProject, response_tokens: int | None) -> Quote:
    """Raises JobError or PlanError if the job cannot be planned, as when its model's config is not to be had."""
    job = load_for_planning(job_file, project, response_tokens)
    own = None
    own_problem = ""
    try:
        own = estimate_hand_layout(job.setup.dataflow, job.cluster, project.layout)
    except PlanError as error:
        own_problem = str(error)
    tuned, tuned_keys = _find_better_layout(job.setup, job.cluster, project, own)
    ours = _search(job.setup, job.cluster)
    fewest = _plan_on_fewest(job.setup, job.cluster, ours)
    return Quote(job, own, own_problem, tuned, tuned_keys, ours, fewest)


def load_for_planning(job_file: Path, project: ImportedProject, response_tokens: int | None) -> PlannableJob:
    """The guesses stay out of the job's file, so that a run takes the GPUs and the rows that it finds."""
    written = load_job(job_file)
    overrides = []
    if response_tokens:
        overrides.append(f"workload.new_tokens={min(response_tokens, written.generation.max_new_tokens)}")
    if not written.cluster.device and local_cluster().hardware.kind != "gpu":
        overrides.append(f"cluster.device={ASSUMED_DEVICE}")
    job = load_job(job_file, overrides)
    cluster = job.cluster.resolve()
    setup = job.experiment().setup
    guesses_prompts = False
    try:
        _ = setup.lengths
    except JobError:
        guesses_prompts = True
        overrides.append(f"workload.prompt_tokens={_guess_prompt_tokens(job)}")
        setup = load_job(job_file, overrides).experiment().setup
    steps = _count_steps(job, None if guesses_prompts else len(setup.train))

    # The GPUs of one who uses vLLM will have it, whether or not this machine does.
    has_vllm = any(call.engine == "vllm" for call in setup.flow_on(cluster).placed)
    if cluster.hardware.kind == "gpu" and project.layout.engine == "vllm" and not has_vllm:
        with suppress(JobError):
            on_vllm = load_job(job_file, [*overrides, ASK_FOR_VLLM]).experiment().setup
            on_vllm = replace(on_vllm, given_lengths=setup.lengths)
            # This raises if vLLM cannot run the job.
            on_vllm.flow_on(cluster)
            setup = on_vllm
            overrides.append(ASK_FOR_VLLM)
    return PlannableJob(setup, cluster, steps, overrides, guesses_prompts)


def _count_steps(job: Job, rows: int | None) -> int | None:
    """With dynamic sampling it is the most. Rows that could not be tokenized may still be counted."""
    if rows is None and job.epochs:
        with suppress(JobError):
            sources = as_list(job.data.train)
            rows = sum(_count_rows(source, job.data.max_rows) for source in sources)
    if not (rows and job.epochs):
        return job.steps
    end_of_epochs = math.ceil(rows * job.epochs / job.batch_size)
    if job.whole_batches:
        end_of_epochs = job.epochs * max(1, rows // job.batch_size)
    return min(end_of_epochs, job.steps or end_of_epochs)


def _count_rows(source: str, most: int | None) -> int:
    return sum(1 for _ in islice(read_rows(source, (), held_out=False), most))


def _guess_prompt_tokens(job: Job) -> int:
    if job.data.max_prompt_tokens:
        return job.data.max_prompt_tokens
    if job.data.max_tokens:
        return job.data.max_tokens - job.generation.max_new_tokens
    if job.generation.max_total_tokens:
        return min(ASSUMED_PROMPT_TOKENS, job.generation.max_total_tokens // 2)
    return ASSUMED_PROMPT_TOKENS


def _find_better_layout(
    setup: ExperimentSetup, cluster: Cluster, project: ImportedProject, own: Plan | None
) -> tuple[Plan | None, list[str]]:
    if not project.layout_keys:
        return None, []
    found = tune_hand_layout(setup.dataflow, cluster, project.layout, project.layout_keys)
    if found is None:
        return None, []
    layout, plan = found
    if own and own.fits and plan.step_seconds > WORTH_ADVISING * own.step_seconds:
        return None, []
    return plan, _write_changes(project, layout)


def _write_changes(project: ImportedProject, layout: HandLayout) -> list[str]:
    changes = [project.colocating_keys] if project.colocating_keys else []
    for name, write in project.layout_keys.items():
        value = getattr(layout, name)
        # The number of engines follows from the GPUs that they have.
        is_moved = bool(project.colocating_keys) and name == "generation_tp"
        if value != getattr(project.layout, name) or is_moved:
            changes.append(write(value))
    return changes


def _search(setup: ExperimentSetup, cluster: Cluster) -> Plan | None:
    try:
        return setup.plan(cluster)
    except NoFitError:
        return None


def _plan_on_fewest(setup: ExperimentSetup, cluster: Cluster, ours: Plan | None) -> Plan | None:
    search = ClusterSearch(setup.flow_on(cluster), cluster, setup.resolved.seed, setup.dtype_bytes, BUILTIN)
    fewest = smallest_cluster(search, 1 if ours else cluster.size + 1)
    plan = ours
    if fewest and not (ours and fewest.size >= cluster.size):
        plan = _search(setup, fewest) or ours
    # That answer is from a quick test. A whole search may still fit one size smaller.
    if plan and plan.cluster.size > QUICK_TEST_DEVICES:
        node = plan.cluster.devices_per_node
        smaller = plan.cluster.resized(plan.cluster.size - (node if plan.cluster.nodes > 1 else 1))
        if smaller != cluster:
            plan = _search(setup, smaller) or plan
    return plan
