"""From a dataflow graph and a cluster to a plan that fits."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from math import inf
from typing import Any

from ..dataflow.graph import Dataflow
from ..dataflow.lengths import longest_lengths
from ..dataflow.selection import on_policy
from ..dataflow.streaming import CHUNKS, can_gain, streamed_calls
from ..errors import NoFitError, PlanError, unknown_name_error
from ..estimator.estimate import estimate
from ..estimator.machine import BUILTIN, EngineTraits
from ..estimator.samples import sample_bytes
from ..hardware.cluster import Cluster
from ..hardware.profiles import GIB
from ..pins import PinnedCall, check_pins, parse_pins
from ..plan import Plan
from .cluster_search import ClusterSearch, plan_merit
from .refusal import refusal

__all__ = ["estimate", "make_plan", "quick_step_seconds", "sweep"]

PLAN_KINDS = ("search", "symmetric", "colocated")


def make_plan(
    flow: Dataflow,
    cluster: Cluster,
    how: str | Mapping[str, Any] | Plan = "search",
    *,
    seed: int = 0,
    dtype_bytes: int | None = None,
    engine: EngineTraits = BUILTIN,
    streaming: bool | None = None,
) -> Plan:
    """`how` is one of PLAN_KINDS, pinned calls as in a job file, or a plan to check and predict again.

    `dtype_bytes` is the size of a weight: by default 4 on a CPU and 2 on a GPU. `streaming` is by default
    as a given plan has it, and otherwise on where it gains.
    """
    pins = _read_pins(flow, cluster, how)
    _refuse_too_many_samples(flow, cluster)
    whole = ClusterSearch(flow, cluster, seed, dtype_bytes, engine)
    symmetric = whole.symmetric()
    colocated = whole.colocated()
    search = whole
    plans = []
    if how == "colocated":
        plans.append(colocated or symmetric)
    else:
        for chunks in _chunk_counts(flow, how, streaming):
            search = whole if chunks == 1 else whole.in_chunks(chunks)
            plans.append(search.symmetric() if how == "symmetric" else search.best(pins))
    if how != "colocated" and not pins and not streaming:
        known = [symmetric]
        if colocated and how == "search":
            known += [whole.with_queue(colocated), colocated]
        plans += [plan for plan in known if plan.fits]
    if how not in ("symmetric", "colocated") and streaming is not False:
        plans += whole.with_tails(plans, pins)
    plan = min(plans, key=plan_merit)
    if not plan.fits:
        what = f"{how} plan" if how in ("symmetric", "colocated") else "plan"
        raise NoFitError(refusal(search, plan, what, bool(pins)))
    baseline = on_policy(flow)
    if baseline != flow:
        whole = ClusterSearch(baseline, cluster, seed, dtype_bytes, engine)
        colocated = whole.colocated()
    return replace(
        _with_baselines(plan, whole, colocated),
        symmetric_step_seconds=_comparable_seconds(symmetric, plan),
        lower_bound_seconds=search.bound_for(plan),
    )


def quick_step_seconds(
    flow: Dataflow, cluster: Cluster, *, seed: int = 0, dtype_bytes: int | None = None
) -> float | None:
    """The step of the best plan that a short search finds; None if that does not fit."""
    search = ClusterSearch(flow, cluster, seed, dtype_bytes, BUILTIN, effort=0.1)
    plans = [search.best({})]
    colocated = search.colocated(dealt=False)
    if colocated:
        plans.append(colocated)
    best = min(plans + search.with_tails(plans, {}), key=plan_merit)
    return best.step_seconds if best.fits else None


def sweep(
    flow: Dataflow, cluster: Cluster, sizes: Iterable[int], *, seed: int = 0, dtype_bytes: int | None = None
) -> list[tuple[Cluster, Plan | None]]:
    """The best plan for each number of such devices, rounded up to whole nodes; None where none fits."""
    rows: list[tuple[Cluster, Plan | None]] = []
    smaller = None
    _refuse_too_many_samples(flow, cluster)
    for resized in dict.fromkeys(cluster.resized(size) for size in sorted(sizes)):
        search = ClusterSearch(flow, resized, seed, dtype_bytes, BUILTIN)
        searched = search.best({})
        symmetric = search.symmetric()
        plans = [searched, symmetric]
        colocated = search.colocated()
        if colocated:
            plans += [search.with_queue(colocated), colocated]
        if smaller:
            plans.append(estimate(flow, resized, smaller.calls, dtype_bytes))
        best = min(plans + search.with_tails(plans, {}), key=plan_merit)
        smaller = None
        if best.fits:
            smaller = replace(
                _with_baselines(best, search, colocated),
                symmetric_step_seconds=_comparable_seconds(symmetric, best),
                lower_bound_seconds=search.bound_for(best),
            )
        rows.append((resized, smaller))
    return rows


def _read_pins(
    flow: Dataflow, cluster: Cluster, how: str | Mapping[str, Any] | Plan
) -> dict[str, PinnedCall]:
    if not flow.placed:
        raise PlanError("The graph has no call on a model, so there is nothing to plan.")
    if isinstance(how, str):
        if how not in PLAN_KINDS:
            raise unknown_name_error("kind of plan", how, PLAN_KINDS)
        return {}
    if isinstance(how, Plan):
        needs = {call.name: sum(longest_lengths(call.work)) for call in flow.placed}
        placements = dict(how.calls)
        for name, placement in how.calls.items():
            # A cache that cannot hold one of this job's sequences is sized again.
            if (placement.kv_cache_tokens or inf) < needs.get(name, 0):
                placements[name] = replace(placement, kv_cache_tokens=None)
        pins = parse_pins(placements)
    else:
        pins = parse_pins(how)
    check_pins(pins, flow, cluster)
    missing = [call.name for call in flow.placed if call.name not in pins]
    if isinstance(how, Plan) and missing:
        raise PlanError(f"The plan does not place {', '.join(missing)}: it is for another job. Plan again.")
    return pins


def _refuse_too_many_samples(flow: Dataflow, cluster: Cluster) -> None:
    """Every node holds them all, so no plan and no larger cluster would help."""
    needs = sample_bytes(flow) / GIB
    has = cluster.hardware.host_memory_gib
    if needs >= has:
        raise PlanError(
            f"The samples of one step need {needs:,.1f} GiB of host memory on each node, which has {has:,.1f}. "
            "Lower batch_size, generation.samples_per_prompt or generation.max_new_tokens."
        )


def _chunk_counts(flow: Dataflow, how: object, streaming: bool | None) -> tuple[int, ...]:
    if isinstance(how, Plan) and any(placement.tail_replicas for placement in how.calls.values()):
        return (how.chunks,)
    if not streamed_calls(flow):
        return (1,)
    if streaming is not None:
        return (CHUNKS if streaming else 1,)
    if isinstance(how, Plan):
        return (how.chunks,)
    return (1, CHUNKS) if how != "symmetric" and can_gain(flow) else (1,)


def _with_baselines(plan: Plan, search: ClusterSearch, colocated: Plan | None) -> Plan:
    """`colocated` is that search's, and so has the job's drafters."""
    undrafted = search.without_drafters().colocated() if search.flow.has_drafters else colocated
    return replace(
        plan,
        colocated_step_seconds=_comparable_seconds(undrafted, plan),
        colocated_drafted_step_seconds=_comparable_seconds(colocated, plan),
    )


def _comparable_seconds(other: Plan | None, plan: Plan) -> float | None:
    """The other's step time, if it leaves memory free as the plan does."""
    if other is None:
        return None
    alike = other.keeps_headroom if plan.keeps_headroom else other.fits
    return other.step_seconds if alike else None
