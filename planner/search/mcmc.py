"""Markov chain Monte Carlo over each call's mesh, layout, ZeRO stage and offload, with annealing."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from .scorer import CallChoice, PlanScore, PlanScorer, SearchState
from .space import candidate_layouts

SCOUTS = 6  # starts of each kind
HOT, COLD = 0.04, 0.001  # the relative loss of speed that is accepted with probability 1/e


def leanest_state(scorer: PlanScorer, size: int) -> SearchState:
    """Every call spread over all devices in its smallest form, offloaded if that brings the plan nearer."""
    everywhere, ways = range(size), []
    for index, call in enumerate(scorer.calls):
        possible = scorer.ranked(index, everywhere) or [
            (candidate_layouts(scorer.flow.shape(call), size, scorer.machine.devices_per_node)[-1], 3)
        ]
        options_by_way = {way: scorer.call_options(index, everywhere, *way) for way in possible}
        sizes = {
            way: sum(call_options.held) + call_options.within(0).working_bytes
            for way, call_options in options_by_way.items()
        }
        ways.append(min(sizes, key=sizes.__getitem__))
    states = (
        tuple(scorer.choice(index, everywhere, *way, offload) for index, way in enumerate(ways))
        for offload in (False, True)
    )
    return min(states, key=lambda state: scorer.full_score(state).overflow)


class MarkovChain:
    """`allowed` holds the meshes that each call may take. It keeps every state that it has accepted."""

    def __init__(self, scorer: PlanScorer, allowed: Sequence[Sequence[range]], seed: int) -> None:
        self.scorer, self.allowed, self.rng = scorer, allowed, random.Random(seed)
        self.visited: dict[SearchState, PlanScore] = {}
        self._members = [set(meshes) for meshes in allowed]
        self._by_size: list[list[list[range]]] = []
        for meshes in allowed:
            sizes = defaultdict(list)
            for mesh in meshes:
                sizes[len(mesh)].append(mesh)
            self._by_size.append(list(sizes.values()))
        all_meshes = [mesh for meshes in allowed for mesh in meshes]
        self._cuts = sorted({mesh.start for mesh in all_meshes} | {mesh.stop for mesh in all_meshes})
        self._moves = (
            *(self._relayout, self._relayout, self._remesh, self._remesh, self._offload),
            *(self._join, self._join, self._split, self._split, self._shift, self._remesh_model),
        )

    def fastest(self) -> SearchState:
        """Each call where it would be fastest, were it alone."""
        state = []
        for index, meshes in enumerate(self.allowed):
            choices = [self._on(index, mesh, rank=0) for mesh in meshes]
            state.append(min(choices, key=lambda choice: choice.call_options.alone.seconds))
        return tuple(state)

    def best(self, count: int) -> list[tuple[SearchState, PlanScore]]:
        """Those that fit come first. Of those that do not, the nearest to fitting."""
        return sorted(self.visited.items(), key=lambda item: (item[1].overflow, item[1].score))[:count]

    def _divided(self, state: SearchState) -> SearchState:
        """A start in another basin: the devices are cut in two, and each model takes a side or both."""
        divided = list(state)
        first, cut, last = self._cuts[0], self.rng.choice(self._cuts[1:]), self._cuts[-1]
        sides = (range(first, cut), range(cut, last), range(first, last))
        homes = {call.model: self.rng.choice(sides) for call in self.scorer.calls}
        for index, call in enumerate(self.scorer.calls):
            self._put(divided, index, homes[call.model] if self.rng.random() < 0.75 else sides[2])
        return tuple(divided)

    def _set_apart(self, state: SearchState) -> list[SearchState]:
        """Starts where one call has devices of its own, and so can overlap the next step; best first.

        The chain seldom gets there by itself, as every move on the way is a loss.
        """
        first, last, scores = self._cuts[0], self._cuts[-1], {}
        for apart, cut in product(range(len(state)), self._cuts[1:-1]):
            start = []
            for index, old in enumerate(state):
                mesh = range(cut, last) if index == apart else range(first, cut)
                ways = self.scorer.ranked(index, mesh) if mesh in self._members[index] else []
                options_by_way = {way: self.scorer.call_options(index, mesh, *way) for way in ways}
                # Calls share these devices, so each counts the memory that it keeps as a cost.
                costs = {
                    way: m.alone.seconds * (1 + sum(m.held) / m.machine.capacity_bytes)
                    for way, m in options_by_way.items()
                }
                start.append(
                    self.scorer.choice(index, mesh, *min(ways, key=costs.__getitem__)) if ways else old
                )
            scores[tuple(start)] = self.scorer.full_score(tuple(start)).score
        return sorted(scores, key=scores.__getitem__)

    def run(self, starts: Sequence[SearchState], iterations: int) -> None:
        """Many short chains look for basins, and the best few are then explored at length."""
        divided = [self._divided(starts[number % len(starts)]) for number in range(SCOUTS)]
        short = iterations // (4 * SCOUTS + 2 * len(starts))
        found = [self._anneal(start, short, HOT) for start in (*starts, *divided)]
        found += [self._anneal(start, short, HOT / 8) for start in self._set_apart(starts[0])[:SCOUTS]]
        for state in sorted(dict.fromkeys(found), key=lambda state: self.visited[state].score)[:3]:
            self._anneal(state, iterations // 8, HOT / 4)
        self._anneal(self.best(1)[0][0], iterations // 8, HOT / 8)

    def _anneal(self, state: SearchState, iterations: int, hot: float) -> SearchState:
        """Gives the best state that it met."""
        plan_score = self.scorer.full_score(state)
        self.visited[state], best = plan_score, state
        for iteration in range(iterations):
            temperature = hot * (COLD / hot) ** (iteration / iterations)
            proposal = list(state)
            self.rng.choice(self._moves)(proposal, self.rng.randrange(len(state)))
            while self.rng.random() < 0.25:  # some gains need two changes, each a loss by itself
                self.rng.choice(self._moves)(proposal, self.rng.randrange(len(state)))
            # Drawing the Metropolis threshold first lets the scorer refuse most proposals unsimulated.
            limit = plan_score.score * math.exp(temperature * self.rng.expovariate(1.0))
            found = self.scorer.score_of(tuple(proposal), limit)
            if found and found.score <= limit:
                state, plan_score = tuple(proposal), found
                self.visited[state] = plan_score
                best = state if plan_score.score < self.visited[best].score else best
            elif found and found.overflow == 0 < plan_score.overflow:
                self.visited[tuple(proposal)] = found
        return best

    def _on(self, index: int, mesh: range, offload: bool = False, rank: int | None = None) -> CallChoice:
        """The call on that mesh, most often in one of its fastest layouts."""
        scorer = self.scorer
        ways = scorer.ranked(index, mesh)
        if not ways:  # nothing fits, and the search is for the nearest miss
            shape = scorer.flow.shape(scorer.calls[index])
            layout = self.rng.choice(candidate_layouts(shape, len(mesh), scorer.machine.devices_per_node))
            return scorer.choice(index, mesh, layout, 3, offload)
        rank = int(len(ways) * self.rng.random() ** 2.5) if rank is None else rank
        return scorer.choice(index, mesh, *ways[rank], offload)

    def _put(self, state: list[CallChoice], index: int, mesh: range) -> None:
        """Moves a call, if it may go there. It often keeps its degrees but DP, which memory may demand."""
        old = state[index]
        if mesh not in self._members[index] or mesh == old.devices:
            return
        if self.rng.random() < 0.5:
            alike = replace(old.layout, dp=len(mesh) * old.layout.dp // old.layout.size)
            for layout, zero in self.scorer.ranked(index, mesh):
                if layout == alike and zero >= min(old.zero, 1):
                    state[index] = self.scorer.choice(index, mesh, layout, zero, old.offload)
                    return
        state[index] = self._on(index, mesh, old.offload)

    def _any_mesh(self, index: int) -> range:
        if self.rng.random() < 0.25:
            return max(self._by_size[index], key=lambda meshes: len(meshes[0]))[0]
        return self.rng.choice(self.rng.choice(self._by_size[index]))

    def _relayout(self, state: list[CallChoice], index: int) -> None:
        """Calls that share the replica may come along."""
        old = state[index]
        state[index] = self._on(index, old.devices, old.offload)
        if self.rng.random() < 0.5:
            for other, choice in enumerate(state):
                if choice.replica == old.replica and other != index:
                    self._share(state, other, state[index])

    def _remesh(self, state: list[CallChoice], index: int) -> None:
        self._put(state, index, self._any_mesh(index))

    def _remesh_model(self, state: list[CallChoice], index: int) -> None:
        self._remesh(state, index)
        for other, call in enumerate(self.scorer.calls):
            if call.model == self.scorer.calls[index].model and other != index:
                self._share(state, other, state[index])

    def _offload(self, state: list[CallChoice], index: int) -> None:
        old, together = state[index], self.rng.random() < 0.7
        for other, choice in enumerate(state):
            if other == index or (together and choice.replica == old.replica):
                state[other] = self.scorer.choice(
                    other, choice.devices, choice.layout, choice.zero, not old.offload
                )

    def _join(self, state: list[CallChoice], index: int) -> None:
        """Onto another call's mesh, into its replica, or onto the devices that it leaves free."""
        other = self.rng.randrange(len(state))
        mesh, draw = state[other].devices, self.rng.random()
        if draw < 0.3:
            self._put(state, index, range(mesh.start) if mesh.start else range(mesh.stop, self._cuts[-1]))
        elif draw < 0.8 and self.scorer.calls[other].model == self.scorer.calls[index].model:
            self._share(state, index, state[other])
        else:
            self._put(state, index, mesh)

    def _share(self, state: list[CallChoice], index: int, leader: CallChoice) -> None:
        if leader.devices in self._members[index]:
            zero = 3 if leader.zero == 3 else min(state[index].zero, 1)
            state[index] = self.scorer.choice(
                index, leader.devices, leader.layout, zero, state[index].offload
            )

    def _split(self, state: list[CallChoice], index: int) -> None:
        """Calls of one kind seldom wait for each other, so some of them divide the devices."""
        calls = self.scorer.calls
        peers = [other for other, call in enumerate(calls) if call.kind == calls[index].kind]
        peers = peers if len(peers) > 1 and self.rng.random() < 0.8 else list(range(len(calls)))
        parts = self.rng.randint(1, min(len(peers), len(self._cuts) - 1, 3))
        if parts == 1:  # or take them all, in turn
            for other in peers:
                self._put(state, other, range(self._cuts[0], self._cuts[-1]))
            return
        edges = [self._cuts[0], *sorted(self.rng.sample(self._cuts[1:-1], parts - 1)), self._cuts[-1]]
        for part, other in enumerate(self.rng.sample(peers, parts)):
            self._put(state, other, range(edges[part], edges[part + 1]))

    def _shift(self, state: list[CallChoice], index: int) -> None:
        """Moves a boundary, for every call that ends or starts at it."""
        mesh = state[index].devices
        old = self.rng.choice((mesh.start, mesh.stop))
        new = self._cuts[(self._cuts.index(old) + self.rng.choice((-2, -1, 1, 2))) % len(self._cuts)]
        for other, choice in enumerate(state):
            edges = (new if edge == old else edge for edge in (choice.devices.start, choice.devices.stop))
            self._put(state, other, range(*edges))
