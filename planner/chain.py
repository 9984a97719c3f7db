"""Markov chain Monte Carlo over each call's mesh, layout, ZeRO stage and offload, with annealing."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from itertools import product

from .judge import Choice, Judge, State, Verdict
from .space import layouts

SCOUTS = 6  # starts of each kind
HOT, COLD = 0.04, 0.001  # the relative loss of speed that is accepted with probability 1/e


def leanest(judge: Judge, size: int) -> State:
    """Every call spread over all devices in its smallest form, offloaded if that brings the plan nearer."""
    everywhere, ways = range(size), []
    for index, call in enumerate(judge.calls):
        possible = judge.ranked(index, everywhere) or [
            (layouts(judge.flow.shape(call), size, judge.machine.devices_per_node)[-1], 3)
        ]
        menus = {way: judge.menu(index, everywhere, *way) for way in possible}
        sizes = {way: sum(menu.held) + menu.within(0).working_bytes for way, menu in menus.items()}
        ways.append(min(sizes, key=sizes.__getitem__))
    states = (
        tuple(judge.choice(index, everywhere, *way, offload) for index, way in enumerate(ways))
        for offload in (False, True)
    )
    return min(states, key=lambda state: judge.full_verdict(state).overflow)


class Chain:
    """`allowed` holds the meshes that each call may take. It keeps every state that it has accepted."""

    def __init__(self, judge: Judge, allowed: Sequence[Sequence[range]], seed: int) -> None:
        self.judge, self.allowed, self.rng = judge, allowed, random.Random(seed)
        self.visited: dict[State, Verdict] = {}
        self._members = [set(meshes) for meshes in allowed]
        self._by_size: list[list[list[range]]] = []
        for meshes in allowed:
            sizes = defaultdict(list)
            for mesh in meshes:
                sizes[len(mesh)].append(mesh)
            self._by_size.append(list(sizes.values()))
        self._cuts = sorted(
            {edge for meshes in allowed for mesh in meshes for edge in (mesh.start, mesh.stop)}
        )
        self._moves = (
            *(self._relayout, self._relayout, self._remesh, self._remesh, self._offload),
            *(self._join, self._join, self._split, self._split, self._shift, self._remesh_model),
        )

    def fastest(self) -> State:
        """Each call where it would be fastest, were it alone."""
        return tuple(
            min(
                (self._on(index, mesh, rank=0) for mesh in meshes),
                key=lambda choice: choice.menu.alone.seconds,
            )
            for index, meshes in enumerate(self.allowed)
        )

    def best(self, count: int) -> list[tuple[State, Verdict]]:
        """Those that fit come first. Of those that do not, the nearest to fitting."""
        return sorted(self.visited.items(), key=lambda item: (item[1].overflow, item[1].score))[:count]

    def _divided(self, state: State) -> State:
        """A start in another basin: the devices are cut in two, and each model takes a side or both."""
        divided = list(state)
        first, cut, last = self._cuts[0], self.rng.choice(self._cuts[1:]), self._cuts[-1]
        sides = (range(first, cut), range(cut, last), range(first, last))
        homes = {call.model: self.rng.choice(sides) for call in self.judge.calls}
        for index, call in enumerate(self.judge.calls):
            self._put(divided, index, homes[call.model] if self.rng.random() < 0.75 else sides[2])
        return tuple(divided)

    def _set_apart(self, state: State) -> list[State]:
        """Starts where one call has devices of its own, and so can overlap the next step; best first.

        The chain seldom gets there by itself, as every move on the way is a loss.
        """
        first, last, scores = self._cuts[0], self._cuts[-1], {}
        for apart, cut in product(range(len(state)), self._cuts[1:-1]):
            start = []
            for index, old in enumerate(state):
                mesh = range(cut, last) if index == apart else range(first, cut)
                ways = self.judge.ranked(index, mesh) if mesh in self._members[index] else []
                menus = {way: self.judge.menu(index, mesh, *way) for way in ways}
                # Calls share these devices, so each counts the memory that it keeps as a cost.
                costs = {
                    way: m.alone.seconds * (1 + sum(m.held) / m.machine.capacity_bytes)
                    for way, m in menus.items()
                }
                start.append(
                    self.judge.choice(index, mesh, *min(ways, key=costs.__getitem__)) if ways else old
                )
            scores[tuple(start)] = self.judge.full_verdict(tuple(start)).score
        return sorted(scores, key=scores.__getitem__)

    def run(self, starts: Sequence[State], iterations: int) -> None:
        """Many short chains look for basins, and the best few are then explored at length."""
        divided = [self._divided(starts[number % len(starts)]) for number in range(SCOUTS)]
        short = iterations // (4 * SCOUTS + 2 * len(starts))
        found = [self._anneal(start, short, HOT) for start in (*starts, *divided)]
        found += [self._anneal(start, short, HOT / 8) for start in self._set_apart(starts[0])[:SCOUTS]]
        for state in sorted(dict.fromkeys(found), key=lambda state: self.visited[state].score)[:3]:
            self._anneal(state, iterations // 8, HOT / 4)
        self._anneal(self.best(1)[0][0], iterations // 8, HOT / 8)

    def _anneal(self, state: State, iterations: int, hot: float) -> State:
        """Gives the best state that it met."""
        verdict = self.judge.full_verdict(state)
        self.visited[state], best = verdict, state
        for iteration in range(iterations):
            temperature = hot * (COLD / hot) ** (iteration / iterations)
            proposal = list(state)
            self.rng.choice(self._moves)(proposal, self.rng.randrange(len(state)))
            while self.rng.random() < 0.25:  # some gains need two changes, each a loss by itself
                self.rng.choice(self._moves)(proposal, self.rng.randrange(len(state)))
            # Drawing the Metropolis threshold first lets the judge refuse most proposals unsimulated.
            limit = verdict.score * math.exp(temperature * self.rng.expovariate(1.0))
            found = self.judge.verdict(tuple(proposal), limit)
            if found and found.score <= limit:
                state, verdict = tuple(proposal), found
                self.visited[state] = verdict
                best = state if verdict.score < self.visited[best].score else best
            elif found and found.overflow == 0 < verdict.overflow:
                self.visited[tuple(proposal)] = found
        return best

    def _on(self, index: int, mesh: range, offload: bool = False, rank: int | None = None) -> Choice:
        """The call on that mesh, most often in one of its fastest layouts."""
        judge = self.judge
        ways = judge.ranked(index, mesh)
        if not ways:  # nothing fits, and the search is for the nearest miss
            shape = judge.flow.shape(judge.calls[index])
            layout = self.rng.choice(layouts(shape, len(mesh), judge.machine.devices_per_node))
            return judge.choice(index, mesh, layout, 3, offload)
        rank = int(len(ways) * self.rng.random() ** 2.5) if rank is None else rank
        return judge.choice(index, mesh, *ways[rank], offload)

    def _put(self, state: list[Choice], index: int, mesh: range) -> None:
        """Moves a call, if it may go there. It often keeps its TP and PP degrees, which memory may demand."""
        old = state[index]
        if mesh not in self._members[index] or mesh == old.devices:
            return
        if self.rng.random() < 0.5:
            for layout, zero in self.judge.ranked(index, mesh):
                if (layout.tp, layout.pp) == (old.layout.tp, old.layout.pp) and zero >= min(old.zero, 1):
                    state[index] = self.judge.choice(index, mesh, layout, zero, old.offload)
                    return
        state[index] = self._on(index, mesh, old.offload)

    def _any_mesh(self, index: int) -> range:
        if self.rng.random() < 0.25:
            return max(self._by_size[index], key=lambda meshes: len(meshes[0]))[0]
        return self.rng.choice(self.rng.choice(self._by_size[index]))

    def _relayout(self, state: list[Choice], index: int) -> None:
        """Calls that share the replica may come along."""
        old = state[index]
        state[index] = self._on(index, old.devices, old.offload)
        if self.rng.random() < 0.5:
            for other, choice in enumerate(state):
                if choice.replica == old.replica and other != index:
                    self._share(state, other, state[index])

    def _remesh(self, state: list[Choice], index: int) -> None:
        self._put(state, index, self._any_mesh(index))

    def _remesh_model(self, state: list[Choice], index: int) -> None:
        self._remesh(state, index)
        for other, call in enumerate(self.judge.calls):
            if call.model == self.judge.calls[index].model and other != index:
                self._share(state, other, state[index])

    def _offload(self, state: list[Choice], index: int) -> None:
        old, together = state[index], self.rng.random() < 0.7
        for other, choice in enumerate(state):
            if other == index or (together and choice.replica == old.replica):
                state[other] = self.judge.choice(
                    other, choice.devices, choice.layout, choice.zero, not old.offload
                )

    def _join(self, state: list[Choice], index: int) -> None:
        """Onto another call's mesh, into its replica, or onto the devices that it leaves free."""
        other = self.rng.randrange(len(state))
        mesh, draw = state[other].devices, self.rng.random()
        if draw < 0.3:
            self._put(state, index, range(mesh.start) if mesh.start else range(mesh.stop, self._cuts[-1]))
        elif draw < 0.8 and self.judge.calls[other].model == self.judge.calls[index].model:
            self._share(state, index, state[other])
        else:
            self._put(state, index, mesh)

    def _share(self, state: list[Choice], index: int, leader: Choice) -> None:
        if leader.devices in self._members[index]:
            zero = 3 if leader.zero == 3 else min(state[index].zero, 1)
            state[index] = self.judge.choice(index, leader.devices, leader.layout, zero, state[index].offload)

    def _split(self, state: list[Choice], index: int) -> None:
        """Calls of one kind seldom wait for each other, so some of them divide the devices."""
        calls = self.judge.calls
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

    def _shift(self, state: list[Choice], index: int) -> None:
        """Moves a boundary, for every call that ends or starts at it."""
        mesh = state[index].devices
        old = self.rng.choice((mesh.start, mesh.stop))
        new = self._cuts[(self._cuts.index(old) + self.rng.choice((-2, -1, 1, 2))) % len(self._cuts)]
        for other, choice in enumerate(state):
            edges = (new if edge == old else edge for edge in (choice.devices.start, choice.devices.stop))
            self._put(state, other, range(*edges))
