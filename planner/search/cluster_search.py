"""The searches for one graph on one cluster, which share their prices."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from math import inf

from ..dataflow.graph import Dataflow
from ..dataflow.streaming import TAIL_CHUNKS, streamed_calls
from ..estimator.estimate import estimate, machine_of_plan, shared_machine
from ..estimator.machine import EngineTraits
from ..geometry.layout import Placement
from ..hardware.cluster import Cluster
from ..pins import PinnedCall
from ..plan import Plan
from .colocated import best_degrees
from .interleaving import with_interleaving
from .lower_bound import lower_bound
from .mcmc import MarkovChain, leanest_state
from .scorer import PlanScore, PlanScorer, SearchState
from .space import candidate_meshes
from .symmetric import symmetric_state
from .tail import tail_candidates, with_best_tail

FINALISTS = 4
# For each call. On 64 devices or more the chain starts at the colocated plan, and needs fewer.
PROPOSALS = 3200, 1200


class ClusterSearch:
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

    def in_chunks(self, chunks: int) -> "ClusterSearch":
        flow, effort = (
            replace(self.flow, chunks=chunks),
            self.effort / (2 if self._bounds and self.cluster.size >= 64 else 1),
        )
        other = ClusterSearch(flow, self.cluster, self.seed, self.dtype_bytes, self.engine, effort)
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
        return min((self._plan_of(scorer, state) for state in states), key=plan_merit, default=None)

    def without_drafters(self) -> "ClusterSearch":
        flow = self.flow.without_drafters()
        other = ClusterSearch(flow, self.cluster, self.seed, self.dtype_bytes, self.engine, self.effort)
        other._scorers = {key: scorer.variant(flow) for key, scorer in self._scorers.items()}
        return other

    def with_queue(self, plan: Plan) -> Plan:
        return self._estimate({name: replace(at, queue=True) for name, at in plan.calls.items()})

    def with_tails(self, plans: list[Plan], pins: Mapping[str, PinnedCall]) -> list[Plan]:
        """Each of the plans, with the tail that suits it best."""
        names = tail_candidates(self.flow, pins)
        streamed = streamed_calls(self.flow, frozenset(names))
        if not pins and any(self.flow.call(name).kind == "train" for name in streamed):
            # A replica that shares its weights with the others cannot work while some of those generate.
            plans = [*plans, *filter(None, [self.colocated(dealt=False, most_zero=1), self._beside_tail()])]
        if not pins and (replicated := self._replicated(min(plans, key=plan_merit), names)):
            plans = [*plans, self.best(replicated)]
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
            for seconds, calls in sorted(found, key=lambda pair: pair[0])[:2]
            if seconds < 0.99 * fastest
        ]
        return [*plans, *tails]

    def _replicated(self, plan: Plan, names: list[str]) -> dict[str, PinnedCall]:
        """A lone replica can have no tail. This pins each such call to its fastest layout with several."""
        scorer = self.scorer(self.cluster.size)
        pins = {}
        for name in names:
            at = plan.calls[name]
            ways = scorer.ranked(scorer.calls.index(self.flow.call(name)), at.devices)
            layouts = [layout for layout, _ in ways if layout.dp > 1]
            if at.layout.dp == 1 and layouts:
                pins[name] = PinnedCall(at.devices, layouts[0])
        return pins

    def _beside_tail(self) -> Plan | None:
        """The colocated plan, but with an eighth of the nodes left to generation alone."""
        size, node = self.cluster.size, self.cluster.devices_per_node
        if size < 8 * node:
            return None
        scorer, rest = self.scorer(size), range(-(-size // node // 8) * node, size)
        states = best_degrees(scorer, dict.fromkeys(self.flow.models, rest), generate_on=range(size))
        return min((self._plan_of(scorer, state) for state in states), key=plan_merit, default=None)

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
                    plans.append(self._plan_of(scorer, state))
                    fastest = min(fastest, plans[-1].step_seconds if plans[-1].keeps_headroom else inf)
        return min(plans, key=plan_merit)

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

    def _plan_of(self, scorer: PlanScorer, state: SearchState) -> Plan:
        return self._estimate(scorer.placements(with_interleaving(scorer, state)))

    def _estimate(self, placements: Mapping[str, Placement]) -> Plan:
        return estimate(self.flow, self.cluster, placements, self.dtype_bytes, self.engine)


def plan_merit(plan: Plan) -> tuple[float, float, float]:
    """To fit comes first, then to keep the headroom, then speed. Streaming must gain 2%."""
    hardware, peak = plan.cluster.hardware, max(plan.peak_memory_gib)
    fill = max(1.0, peak / hardware.memory_gib, max(plan.host_memory_gib) / hardware.host_memory_gib)
    return (
        fill,
        max(1.0, peak / plan.cluster.usable_gib),
        plan.step_seconds * (1.02 if plan.chunks > 1 else 1),
    )
