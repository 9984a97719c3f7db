"""From a dataflow graph and a cluster to a plan that fits."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import product
from math import inf
from typing import Any

from ..dataflow.graph import Dataflow
from ..dataflow.lengths import longest_lengths
from ..dataflow.streaming import CHUNKS, TAIL_CHUNKS, can_gain, streamed_calls
from ..errors import PlanError, unknown_name_error
from ..estimator.estimate import estimate, machine_of_plan, shared_machine
from ..estimator.machine import BUILTIN, EngineTraits
from ..estimator.samples import sample_bytes
from ..geometry.layout import Placement
from ..hardware.cluster import Cluster
from ..hardware.profiles import GIB
from ..pins import PinnedCall, check_pins, parse_pins
from ..plan import Plan
from .colocated import best_degrees
from .lower_bound import lower_bound
from .mcmc import MarkovChain, leanest_state
from .scorer import PlanScore, PlanScorer, SearchState
from .space import candidate_meshes
from .symmetric import symmetric_state
from .tail import tail_candidates, with_best_tail

__all__ = ["estimate", "make_plan", "quick_step_seconds", "sweep"]

PLAN_KINDS = ("search", "symmetric", "colocated")
FINALISTS = 4
PROPOSALS = (
    3200,
    1200,
)  # for each call. On 64 devices or more the chain starts at the colocated plan, and needs fewer
LARGEST_NODES = 256  # that the answer to "what would fit?" looks at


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
    pins = _pins(flow, cluster, how)
    _refuse_too_many_samples(flow, cluster)
    whole = search = _Search(flow, cluster, seed, dtype_bytes, engine)
    symmetric, colocated = whole.symmetric(), whole.colocated()
    plans = []
    if how == "colocated":
        plans.append(colocated or symmetric)
    else:
        for chunks in _chunk_counts(flow, how, streaming):
            search = whole if chunks == 1 else whole.in_chunks(chunks)
            plans.append(search.symmetric() if how == "symmetric" else search.best(pins))
    if how != "colocated" and not pins and not streaming:
        plans += [plan for plan in (symmetric, how == "search" and colocated) if plan and plan.fits]
    if how not in ("symmetric", "colocated") and streaming is not False:
        plans += whole.with_tails(plans, pins)
    plan = min(plans, key=_merit)
    if not plan.fits:
        what = f"{how} plan" if how in ("symmetric", "colocated") else "plan"
        raise PlanError(_refusal(search, plan, what, bool(pins)))
    if (on_policy := flow.on_policy()) != flow:
        colocated = _Search(on_policy, cluster, seed, dtype_bytes, engine).colocated()
    return replace(
        plan,
        symmetric_step_seconds=_to_compare(symmetric, plan),
        colocated_step_seconds=_to_compare(colocated, plan) if colocated else None,
        lower_bound_seconds=search.bound_for(plan),
    )


def quick_step_seconds(
    flow: Dataflow, cluster: Cluster, *, seed: int = 0, dtype_bytes: int | None = None
) -> float | None:
    """The step of the best plan that a short search finds; None if that does not fit."""
    search = _Search(flow, cluster, seed, dtype_bytes, BUILTIN, effort=0.1)
    plans = [search.best({}), *filter(None, [search.colocated(dealt=False)])]
    best = min(plans + search.with_tails(plans, {}), key=_merit)
    return best.step_seconds if best.fits else None


def sweep(
    flow: Dataflow, cluster: Cluster, sizes: Iterable[int], *, seed: int = 0, dtype_bytes: int | None = None
) -> list[tuple[Cluster, Plan | None]]:
    """The best plan for each number of such devices, rounded up to whole nodes; None where none fits."""
    rows: list[tuple[Cluster, Plan | None]] = []
    smaller = None
    _refuse_too_many_samples(flow, cluster)
    for resized in dict.fromkeys(cluster.resized(size) for size in sorted(sizes)):
        search = _Search(flow, resized, seed, dtype_bytes, BUILTIN)
        plans = [search.best({}), search.symmetric()]
        colocated = search.colocated()
        plans += [colocated] if colocated else []
        if smaller:
            plans.append(estimate(flow, resized, smaller.calls, dtype_bytes))
        best = min(plans + search.with_tails(plans, {}), key=_merit)
        smaller = None
        if best.fits:
            symmetric = _to_compare(plans[1], best)
            smaller = replace(
                best, symmetric_step_seconds=symmetric, lower_bound_seconds=search.bound_for(best)
            )
        rows.append((resized, smaller))
    return rows


class _Search:
    """Searches the cluster, then each smaller one that might do better. So more devices are never slower."""

    def __init__(
        self,
        flow: Dataflow,
        cluster: Cluster,
        seed: int,
        dtype_bytes: int | None,
        engine: EngineTraits,
        effort: float = 1.0,
    ) -> None:
        self.flow, self.cluster, self.seed, self.effort = flow, cluster, seed, effort
        self.dtype_bytes, self.engine = dtype_bytes, engine
        node = cluster.devices_per_node
        sizes = {cluster.size, *(node * 2**power for power in range(cluster.nodes.bit_length()))}
        sizes |= {size for size in range(1, node) if size < 4 or size.bit_count() == 1}
        self.sizes = sorted(sizes, reverse=True)
        self._scorers: dict[tuple[float, bool], PlanScorer] = {}
        self._bounds: dict[int, float] = {}

    def scorer(self, size: int, pins: Mapping[str, PinnedCall] | None = None) -> PlanScorer:
        """Sizes share a scorer and its caches, unless the number of workers changes a CPU device's speed."""
        machine = shared_machine(
            self.cluster, self.dtype_bytes, min(size, self.cluster.devices_per_node), self.engine
        )
        key = (machine.speed, bool(pins))
        if key not in self._scorers:
            self._scorers[key] = PlanScorer(self.flow, machine, pins)
        return self._scorers[key]

    def in_chunks(self, chunks: int) -> "_Search":
        flow, effort = (
            replace(self.flow, chunks=chunks),
            self.effort / (2 if self._bounds and self.cluster.size >= 64 else 1),
        )
        other = _Search(flow, self.cluster, self.seed, self.dtype_bytes, self.engine, effort)
        other._scorers = {key: scorer.variant(flow) for key, scorer in self._scorers.items()}
        return other

    def bound(self, size: int) -> float:
        if size not in self._bounds:
            self._bounds[size] = lower_bound(self.scorer(size), candidate_meshes(self.cluster.resized(size)))
        return self._bounds[size]

    def bound_for(self, plan: Plan) -> float:
        """Freed devices may hide all that follows generation, so with a tail only that call counts."""
        if tails := [name for name, at in plan.calls.items() if at.tail_replicas]:
            scorer, everywhere = self.scorer(self.cluster.size), range(self.cluster.size)
            index = scorer.calls.index(self.flow.call(tails[0]))
            ways = scorer.ranked(index, everywhere)[:1]
            fastest = [scorer.call_options(index, everywhere, *way).alone.seconds for way in ways]
            return min(plan.call_seconds[tails[0]], plan.step_seconds, *fastest)
        return min(plan.step_seconds, self.bound(self.cluster.size), *self._bounds.values())

    def colocated(self, dealt: bool = True, most_zero: int = 3) -> Plan | None:
        """None if some call fits in no layout. The baseline has its samples `dealt` out in advance."""
        scorer = self.scorer(self.cluster.size)
        if dealt:
            scorer = scorer.variant(self.flow, dealt=True)
        states = best_degrees(scorer, dict.fromkeys(self.flow.models, range(self.cluster.size)), most_zero)
        return min((self._estimate(scorer.placements(state)) for state in states), key=_merit, default=None)

    def with_tails(self, plans: list[Plan], pins: Mapping[str, PinnedCall]) -> list[Plan]:
        """Each of the plans, with the tail that suits it best."""
        names = tail_candidates(self.flow, pins)
        if names and not pins:
            # A replica that shares its weights with the others cannot work while some of those generate.
            plans = [*plans, *filter(None, [self.colocated(dealt=False, most_zero=1), self._beside_tail()])]
        bases = {tuple(plan.calls.items()): plan.calls for plan in plans if plan.fits}
        found: list[tuple[float, dict[str, Placement]]] = []
        for calls, name in product(bases.values(), names):
            if pins or calls[name].queue:
                machine = machine_of_plan(self.cluster, calls, self.dtype_bytes, self.engine)
                found += filter(None, [with_best_tail(self.flow, machine, calls, name, pins.get(name))])
        fastest = min((plan.step_seconds for plan in plans if plan.keeps_headroom), default=inf)
        flow = replace(self.flow, chunks=TAIL_CHUNKS)
        tails = [
            estimate(flow, self.cluster, calls, self.dtype_bytes, self.engine)
            for seconds, calls in found
            if seconds < fastest
        ]
        return [*plans, *tails]

    def _beside_tail(self) -> Plan | None:
        """The colocated plan, but with an eighth of the nodes left to generation alone."""
        size, node = self.cluster.size, self.cluster.devices_per_node
        if size < 8 * node:
            return None
        scorer, rest = self.scorer(size), range(-(-size // node // 8) * node, size)
        states = best_degrees(scorer, dict.fromkeys(self.flow.models, rest), generate_on=range(size))
        return min((self._estimate(scorer.placements(state)) for state in states), key=_merit, default=None)

    def symmetric(self) -> Plan:
        scorer = self.scorer(self.cluster.size)
        return self._estimate(scorer.placements(symmetric_state(scorer, self.cluster.size)[0]))

    def best(self, pins: Mapping[str, PinnedCall]) -> Plan:
        """The fastest plan found, or the nearest to fitting."""
        pinned = {device for pin in pins.values() for device in pin.devices}
        plans: list[Plan] = []
        for size in self.sizes:
            fastest = min((plan.step_seconds for plan in plans if plan.keeps_headroom), default=inf)
            if plans and (self.bound(size) >= fastest or len(pinned) > size):
                if size > self.cluster.devices_per_node:  # fewer whole nodes would do worse still
                    break
                continue
            scorer = self.scorer(size, pins)
            for rank, (state, plan_score) in enumerate(self._finalists(scorer, size)):
                # The scorer's errors are small, so only those near the best need their real routes.
                if not plans or (
                    plan_score.seconds < 1.02 * fastest and (rank == 0 or not plan_score.overflow)
                ):
                    plans.append(self._estimate(scorer.placements(state)))
                    fastest = min(fastest, plans[-1].step_seconds if plans[-1].keeps_headroom else inf)
        return min(plans, key=_merit)

    def _finalists(self, scorer: PlanScorer, size: int) -> list[tuple[SearchState, PlanScore]]:
        pinned = [pin.devices for pin in scorer.pins if pin]
        free = list(dict.fromkeys([*candidate_meshes(self.cluster.resized(size)), *pinned]))
        allowed = []
        for index, pin in enumerate(scorer.pins):
            meshes = [pin.devices] if pin else [mesh for mesh in free if scorer.ranked(index, mesh)]
            allowed.append(meshes or [range(size)])
        chain = MarkovChain(scorer, allowed, self.seed)
        iterations = len(scorer.calls) * min(int(PROPOSALS[size >= 64] * self.effort), 100 * size * size)
        if self.bound(size) == inf or all(scorer.pins):
            iterations = min(iterations, 1000)
        symmetric, plan_score = symmetric_state(scorer, size)
        starts = [chain.fastest(), leanest_state(scorer, size) if plan_score.overflow else symmetric]
        if size >= 64 and not any(scorer.pins):
            starts += best_degrees(scorer, dict.fromkeys(self.flow.models, range(size)))[:1]
        chain.run(starts, iterations)
        return chain.best(FINALISTS if size < 64 else 2 if size <= 128 else 1)

    def _estimate(self, placements: Mapping[str, Placement]) -> Plan:
        return estimate(self.flow, self.cluster, placements, self.dtype_bytes, self.engine)


def _pins(flow: Dataflow, cluster: Cluster, how: str | Mapping[str, Any] | Plan) -> dict[str, PinnedCall]:
    if not flow.placed:
        raise PlanError("The graph has no call on a model, so there is nothing to plan.")
    if isinstance(how, str):
        if how not in PLAN_KINDS:
            raise unknown_name_error("kind of plan", how, PLAN_KINDS)
        return {}
    if isinstance(how, Plan):  # a cache that cannot hold one of this job's sequences is sized again
        needs = {call.name: sum(longest_lengths(call.work)) for call in flow.placed}
        small = [name for name, at in how.calls.items() if (at.kv_cache_tokens or inf) < needs.get(name, 0)]
        pins = parse_pins(
            how.calls | {name: replace(how.calls[name], kv_cache_tokens=None) for name in small}
        )
    else:
        pins = parse_pins(how)
    check_pins(pins, flow, cluster)
    if isinstance(how, Plan) and (missing := [call.name for call in flow.placed if call.name not in pins]):
        raise PlanError(f"The plan does not place {', '.join(missing)}: it is for another job. Plan again.")
    return pins


def _refuse_too_many_samples(flow: Dataflow, cluster: Cluster) -> None:
    """Every node holds them all, so no plan and no larger cluster would help."""
    needs, has = sample_bytes(flow) / GIB, cluster.hardware.host_memory_gib
    if needs >= has:
        raise PlanError(
            f"The samples of one step need {needs:,.1f} GiB of host memory on each node, which has {has:,.1f}. "
            "Lower batch_size, generation.samples_per_prompt or generation.max_new_tokens."
        )


def _chunk_counts(flow: Dataflow, how: object, streaming: bool | None) -> tuple[int, ...]:
    if isinstance(how, Plan) and any(at.tail_replicas for at in how.calls.values()):
        return (how.chunks,)
    if not streamed_calls(flow):
        return (1,)
    if streaming is not None:
        return (CHUNKS if streaming else 1,)
    if isinstance(how, Plan):
        return (how.chunks,)
    return (1, CHUNKS) if how != "symmetric" and can_gain(flow) else (1,)


def _merit(plan: Plan) -> tuple[float, float, float]:
    """To fit comes first, then to keep the headroom, then speed. Streaming must gain 2%."""
    hardware, peak = plan.cluster.hardware, max(plan.peak_memory_gib)
    fill = max(1.0, peak / hardware.memory_gib, max(plan.host_memory_gib) / hardware.host_memory_gib)
    return (
        fill,
        max(1.0, peak / plan.cluster.usable_gib),
        plan.step_seconds * (1.02 if plan.chunks > 1 else 1),
    )


def _to_compare(symmetric: Plan, plan: Plan) -> float | None:
    """Its step time, if it leaves memory free as the plan does."""
    alike = symmetric.keeps_headroom if plan.keeps_headroom else symmetric.fits
    return symmetric.step_seconds if alike else None


def _refusal(search: _Search, nearest: Plan, what: str, pinned: bool) -> str:
    cluster, hardware = search.cluster, search.cluster.hardware
    with_pins = " with these pinned calls" if pinned else ""
    lines = [f"No {what}{with_pins} fits on {cluster}."]
    peak, host = max(nearest.peak_memory_gib), max(nearest.host_memory_gib)
    if host > hardware.host_memory_gib:
        lines.append(
            f"The nearest needs {host:.2f} GiB of host memory on node {nearest.host_memory_gib.index(host)}, "
            f"which has {hardware.host_memory_gib:.2f}: {host - hardware.host_memory_gib:.2f} GiB over."
        )
    over = f", which has {hardware.memory_gib:.2f}: {peak - hardware.memory_gib:.2f} GiB over"
    if peak <= hardware.memory_gib or hardware.kind != "gpu":
        over = ""
    lines.append(f"The nearest needs {peak:.2f} GiB on device {nearest.peak_memory_gib.index(peak)}{over}.")
    items = sorted(nearest.fullest_device_gib.items(), key=lambda item: -item[1])
    lines += [f"  {size:9.2f} GiB  {name}" for name, size in items]

    smallest = _smallest_cluster(search, include_own=pinned or what != "plan")
    if smallest is None:
        lines.append(
            f"No cluster of up to {LARGEST_NODES} such nodes fits. Shorten the sequences, or use LoRA."
        )
    elif smallest == cluster:
        lines.append("A searched plan fits this cluster: use `plan: search`, or pin less.")
    else:
        unpinned = " a searched plan" if pinned else ""
        lines.append(
            f"The smallest cluster that fits{unpinned} is {smallest} "
            f"(cluster.nodes={smallest.nodes} cluster.devices_per_node={smallest.devices_per_node})."
        )
    return "\n".join(lines)


def _smallest_cluster(search: _Search, include_own: bool) -> Cluster | None:
    """Fills a lone node up to 8 GPUs, then doubles the nodes and bisects."""
    own = search.cluster

    def fits(cluster: Cluster) -> bool:
        other = _Search(search.flow, cluster, search.seed, search.dtype_bytes, search.engine)
        if cluster.size <= 4:
            return other.best({}).fits
        # On many devices a whole search is slow, so only the plans that it would start from are tried.
        scorer = other.scorer(cluster.size)
        lean = scorer.full_score(leanest_state(scorer, cluster.size))
        return not lean.overflow or not symmetric_state(scorer, cluster.size)[1].overflow

    if include_own and search.best({}).fits:
        return own
    width = max(own.devices_per_node, 8 if own.nodes == 1 and own.hardware.kind == "gpu" else 1)
    for devices in range(own.devices_per_node + 1, width + 1):
        if fits(cluster := replace(own, nodes=1, devices_per_node=devices)):
            return cluster
    if own.nodes >= LARGEST_NODES:
        return None
    wide = replace(own, devices_per_node=width)
    low, high = own.nodes, own.nodes + 1
    while not fits(replace(wide, nodes=high)):
        if high >= LARGEST_NODES:
            return None
        low, high = high, min(2 * high, LARGEST_NODES)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if fits(replace(wide, nodes=middle)) else (middle, high)
    return replace(wide, nodes=high)
