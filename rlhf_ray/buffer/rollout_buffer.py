"""The rollout buffer: the one owner of every group that has begun and is not yet trained.

It carries out what its `BatchPolicy` decides, and keeps these invariants:

- One step at a time is *open*: its rounds may still add groups. Once it is *closed*, its batch never changes.
- A node is given each sample once, and only when all its inputs are there. So however a plan cuts a step into chunks,
  a node's last chunk finds exactly what the others have left.
- A node outside the step's loop is given only samples that the step is sure to train.
- With partial rollouts, nothing reads a group before all of it has ended.
"""

import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import ceil

from planner.dataflow.tasks import StreamChunk
from planner.engines.rollouts import UNLIMITED

from ..data import Example
from ..graph.columns import Columns
from ..graph.nodes import GenerateNode, GroupFilter, MapNode, Node, SampleId, TrainNode, runs_on
from .groups import Group, SampleSet
from .policy import BatchPolicy, GroupStatus, StepProgress, StreamState, return_rows
from .ties import compared_rewards, is_tied


@dataclass(frozen=True)
class ClosedBatch:
    """A step's rows, and the rest of the buffer as that step left it."""

    step: int
    groups: dict[int, Group]  # by rising row
    state: StreamState
    held: list[Group] = field(default_factory=list)  # as drawn so far
    dropped_rewards: list[list[float]] = field(default_factory=list)  # of each group that was tied

    def without_held_samples(self) -> "ClosedBatch":
        """As if the rows that it left unfinished had yet to begin."""
        state = return_rows(self.state, [group.row for group in self.held])
        return replace(self, state=state, held=[])


class RolloutBuffer:
    """Any thread may call it."""

    def __init__(
        self,
        policy: BatchPolicy,
        examples_at: Callable[[Sequence[int]], list[Example]],
        samplers: Sequence[GenerateNode],
        loop: Collection[str] = (),
        group_filter: GroupFilter | None = None,
    ) -> None:
        """`examples_at` reads the stream at rising places. `loop` names the nodes that run before rows are picked."""
        self.policy = policy
        self._examples_at = examples_at
        self._samplers = {node.name: node for node in samplers}
        self.loop = loop
        self._filter = group_filter
        # The call that the policy's budgets are for, and whose samples make a group complete.
        in_loop = [node for node in samplers if node.name in loop]
        self._lead = max(in_loop, key=lambda node: node.carry, default=None)
        self._lock = threading.RLock()
        self.load_state_dict([ClosedBatch(step=0, groups={}, state=StreamState())])

    def state_dict(self, step: int, last_ahead: int) -> list[ClosedBatch]:
        """All that a run needs to go on: a step that has ended, and those that were drawn ahead of it.

        Only the last of them has the samples that are held.
        """
        with self._lock:
            *earlier, newest = (self._batches[number] for number in range(step, last_ahead + 1))
            return [*(batch.without_held_samples() for batch in earlier), newest]

    def load_state_dict(self, batches: Sequence[ClosedBatch]) -> None:
        """The nodes are given again whatever samples these groups lack their outputs of."""
        with self._lock:
            newest = batches[-1]
            self._state = newest.state
            self._held = {group.row: group.snapshot() for group in newest.held}
            self._batches = {batch.step: batch for batch in batches}
            self._open_step = newest.step
            self._rounds = 0
            self._limits: dict[SampleId, int] = {}  # the lengths at which the round's samples stop
            self._progress = StepProgress()
            for node in self._samplers.values():
                for batch in batches:
                    self._publish_groups(node, batch.groups.values())
                self._publish_groups(node, self._held.values())

    def batch(self, step: int) -> ClosedBatch | None:
        """None while the step is open."""
        return self._batches.get(step)

    def end_step(self, step: int) -> ClosedBatch:
        """Hands over a step that has been trained, and keeps of it only what a checkpoint needs."""
        with self._lock:
            batch = self._batches[step]
            self._batches[step] = ClosedBatch(step, {}, batch.state, batch.held)
            self._batches.pop(step - 1, None)
            return batch

    def begin_round(self, step: int) -> None:
        """Admits the rows of a step's next round. A step that picks no rows is closed at once."""
        with self._lock:
            if step != self._open_step:
                self._open_step = step
                self._rounds = 0
                self._progress = StepProgress()
            plan_round = self.policy.plan_further_round if self._rounds else self.policy.plan_first_round
            plan = plan_round(self._state, self._statuses(), step)
            examples = self._examples_at(plan.new_rows) if plan.new_rows else []
            for row, example in zip(plan.new_rows, examples, strict=True):
                self._held[row] = Group(row, example, began=step)
            self._state = plan.state
            self._rounds += 1
            self._set_limits(plan.budgets)
            if not self.policy.picks_rows:
                self._close_step(step, plan.new_rows)

    def groups_at_hand(self, step: int) -> list[Group]:
        """A closed step's batch, or else all groups that have begun and are in no batch."""
        with self._lock:
            return list(self._groups_of(step).values())

    def samples_to_draw(self, node: GenerateNode, step: int) -> tuple[SampleSet, dict[SampleId, int]]:
        """What is left of the round for that call, and the most tokens that each sample may still draw."""
        with self._lock:
            groups = self._groups_of(step)
            budgets = {}
            if node is self._lead:
                for (row, number), limit in self._limits.items():
                    summary = groups[row].summary(node, number)
                    left = limit if summary is None or limit == UNLIMITED else limit - summary.sampled_tokens
                    # An episode may still end with no further token, once its tools have answered.
                    is_episode = node.generation.of_domain(groups[row].example.domain).has_episodes
                    if not (summary and summary.finished) and (left > 0 or is_episode):
                        budgets[row, number] = left
            else:
                for group in self._readable_groups(node.name, step):
                    budgets |= {(group.row, number): UNLIMITED for number in group.unfinished(node)}
            return SampleSet({row: groups[row] for row, _ in budgets}, sorted(budgets)), budgets

    def add_trajectories(
        self, node: GenerateNode, samples: SampleSet, columns: Columns, version: int
    ) -> None:
        """Takes what a round has drawn of those samples, with weights that had that many updates."""
        summaries = columns.get(node.output("summary").key, {})
        with self._lock:
            for (row, number), summary in summaries.items():
                group = samples.groups[row]
                fields = {key: column[row, number] for key, column in columns.items()}
                group.trajectories.setdefault(node.name, {})[number] = fields
                group.weight_versions.setdefault(node.name, version)
                if node is self._lead and summary.finished:
                    ended = self._progress.longest_ended
                    ended[row] = max(ended.get(row, 0), summary.sampled_tokens)

    def publish_samples(self, node: GenerateNode, step: int) -> None:
        """Lets later nodes read all that has ended."""
        with self._lock:
            groups = self._groups_of(step).values()
            if node.carry:
                self._publish_groups(node, groups)
                return
            for group in groups:
                ended = group.trajectories.get(node.name, {}).keys() - group.unfinished(node)
                group.publish(node, ended - group.values.get(node.outputs[0].key, {}).keys())

    def publish_share(self, node: GenerateNode, step: int, share: float, chunk: int) -> None:
        """Lets later nodes read that share of the complete groups that they cannot yet, from that chunk on."""
        with self._lock:
            ready = self._unpublished(node, self._groups_of(step).values())
            released = ready[: ceil(len(ready) * share)]
            for group in released:
                group.first_chunk = chunk
            self._publish_groups(node, released)

    def take_samples(self, node: Node, step: int, chunk: StreamChunk | None = None) -> SampleSet:
        """The samples that are ready for that node, and that it has not been given before.

        A node that compares a group's samples gets whole groups. An early chunk of a train call gets only groups of
        its first mini-batch. For a sample of a domain that is not the node's, its outputs are set to None.
        """
        is_early = chunk is not None and not chunk.last
        needs_groups = isinstance(node, TrainNode) or (isinstance(node, MapNode) and node.scope != "sample")
        per_row = max(value.per_row for value in node.inputs)
        with self._lock:
            groups = self._readable_groups(node.name, step)
            if is_early and isinstance(node, TrainNode):
                first_rows = self._rows_of_first_minibatch(node, step)
                groups = [group for group in groups if group.row in first_rows]
            if is_early and chunk:
                groups = [group for group in groups if group.first_chunk <= chunk.number]
            by_row = {}
            ids = []
            for group in groups:
                taken = group.taken.setdefault(node.name, set())
                left = [number for number in range(per_row) if number not in taken]
                ready = [number for number in left if all(group.has(value, number) for value in node.inputs)]
                if not runs_on(node, group.example.domain):
                    taken.update(ready)
                    for value in node.outputs:
                        group.values.setdefault(value.key, {}).update(dict.fromkeys(ready))
                elif ready and (len(ready) == per_row or not needs_groups):
                    taken.update(ready)
                    by_row[group.row] = group
                    ids += [(group.row, number) for number in ready]
            return SampleSet(by_row, ids)

    def judge_groups(self, step: int) -> list[Group]:
        """With dynamic sampling, tells the tied groups from the others, as far as their rewards are in."""
        if self._filter is None or step in self._batches:
            return []
        value = self._filter.value
        judged = []
        with self._lock:
            for group in self._held.values():
                if group.judged is None and len(group.values.get(value.key, ())) == value.per_row:
                    entries = SampleSet.whole([group], value.per_row).entries(value)
                    group.compared = compared_rewards(self._filter, entries)
                    group.judged = step
                    judged.append(group)
        return judged

    def end_round(self, step: int) -> ClosedBatch | None:
        """Once all nodes of the loop have ended. Returns the step's batch, or None if it needs another round."""
        with self._lock:
            statuses = self._statuses()
            if self._rounds == 1:
                self._progress.unfinished_rows = sum(not status.complete for status in statuses.values())
            selected = self.policy.select_rows(self._state, statuses, step)
            return None if selected is None else self._close_step(step, selected)

    def _close_step(self, step: int, selected: list[int]) -> ClosedBatch:
        closed = self.policy.close_step(self._state, self._statuses(), step, selected, self._progress)
        groups = {row: self._held.pop(row) for row in selected}
        dropped = [self._held.pop(row) for row in closed.dropped]
        for row in closed.returned:
            del self._held[row]
        self._state = closed.state
        self._limits = {}
        self._batches[step] = ClosedBatch(
            step=step,
            groups=groups,
            state=closed.state,
            held=[group.snapshot() for group in self._held.values()],
            dropped_rewards=[group.compared for group in dropped],
        )
        return self._batches[step]

    def _set_limits(self, budgets: Mapping[int, int]) -> None:
        """A paused episode keeps its processes, whose state nothing else has. So only the oldest may pause."""
        self._limits = {}
        if self._lead is None:
            return
        given = self._lead.generation
        may_pause = given.max_paused_episodes
        for group in sorted((self._held[row] for row in budgets), key=lambda group: (group.began, group.row)):
            budget = budgets[group.row]
            is_episode = given.of_domain(group.example.domain).has_episodes
            for number in group.unfinished(self._lead):
                summary = group.summary(self._lead, number)
                drawn = summary.sampled_tokens if summary else 0
                pauses = budget != UNLIMITED and (may_pause > 0 or not is_episode)
                self._limits[group.row, number] = drawn + budget if pauses else UNLIMITED
                if pauses and is_episode:
                    may_pause -= 1

    def _statuses(self) -> dict[int, GroupStatus]:
        statuses = {}
        for row, group in self._held.items():
            tied = group.judged is not None and is_tied(group.compared)
            statuses[row] = GroupStatus(group.began, self._is_complete(group), group.judged, tied)
        return statuses

    def _is_complete(self, group: Group) -> bool:
        return self._lead is not None and not group.unfinished(self._lead)

    def _groups_of(self, step: int) -> dict[int, Group]:
        return self._batches[step].groups if step in self._batches else self._held

    def _readable_groups(self, node: str, step: int) -> list[Group]:
        if step in self._batches:
            return list(self._batches[step].groups.values())
        if node not in self.loop:
            rows = self.policy.sure_rows(self._state, self._statuses(), step)
        elif self.policy.carry:
            rows = sorted(row for row, group in self._held.items() if self._is_complete(group))
        else:
            rows = sorted(self._held)
        return [self._held[row] for row in rows]

    def _rows_of_first_minibatch(self, node: TrainNode, step: int) -> Collection[int]:
        if step not in self._batches:
            return set(self.policy.sure_of_first_part(self._state, self._statuses(), step, node.minibatches))
        rows = list(self._batches[step].groups)
        if len(rows) < node.minibatches:  # its mini-batches split groups
            return ()
        return set(rows[: ceil(len(rows) / node.minibatches)])

    def _unpublished(self, node: GenerateNode, groups: Iterable[Group]) -> list[Group]:
        key = node.outputs[0].key
        size = node.generation.samples_per_prompt
        hidden = [group for group in groups if len(group.values.get(key, ())) < size]
        return [group for group in hidden if not group.unfinished(node)]

    def _publish_groups(self, node: GenerateNode, groups: Iterable[Group]) -> None:
        for group in self._unpublished(node, groups):
            group.publish(node, range(node.generation.samples_per_prompt))
