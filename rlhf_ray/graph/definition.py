"""What a graph consists of, as the other layers read it. `Graph` builds it."""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from planner.dataflow.graph import SELECT
from planner.dataflow.tasks import END

from .. import settings
from ..data.example import DataKind
from ..errors import JobError
from ..models.spec import HeadKind
from .nodes import (
    BATCH,
    GenerateNode,
    GroupFilter,
    InferNode,
    KeptValue,
    MapNode,
    MapScope,
    Node,
    NodeDomains,
    RewardValues,
    RoundedTraining,
    TrainNode,
    Value,
)

_RESERVED_NAMES = (BATCH, SELECT, END)


@dataclass(frozen=True)
class ModelDefinition:
    role: str
    config: settings.Model
    head: HeadKind
    follows: str | None = None  # the role of which it is a moving average


class RewardPart(NamedTuple):
    """One of the rewards that are summed. Its `value` has a verdict for each sample, or a reward model's score."""

    name: str
    weight: float
    value: Value
    domains: NodeDomains
    source: Literal["rewards", "environment", "agent", "tools"] = "rewards"

    @property
    def scores(self) -> bool:
        """Tools give no reward, but their episodes may fail."""
        return self.source != "tools"


@dataclass
class GraphDefinition:
    """A node's name is stored in checkpoints, and a generate call's seeds its sampler. So names must not change."""

    models: dict[str, ModelDefinition] = field(default_factory=dict)  # by role
    nodes: dict[str, Node] = field(default_factory=dict)
    data_kind: DataKind | None = None
    required_columns: set[str] = field(default_factory=set)
    domains: dict[str, settings.Domain] = field(default_factory=dict)  # by name
    # By the map that gives its verdicts: each function, URL and judge.
    reward_functions: dict[str, settings.Reward] = field(default_factory=dict)
    reward_models: dict[str, settings.Reward] = field(default_factory=dict)  # by role
    # Those that may have an environment score whole groups.
    environment_maps: set[str] = field(default_factory=set)
    judge_roles: set[str] = field(default_factory=set)
    scored_domains: set[tuple[str, str]] = field(default_factory=set)  # each call and domain with `rewards`
    logs: dict[str, Value] = field(default_factory=dict)
    kept: dict[str, KeptValue] = field(default_factory=dict)  # by column of the samples
    rewards: dict[Value, RewardValues] = field(default_factory=dict)  # by their total
    logged_reward: RewardValues | None = None  # whose accounts are stored with the samples
    # All that is summed for it.
    reward_parts: list[RewardPart] = field(default_factory=list)
    column_kinds: dict[str, Any] = field(default_factory=dict)
    texts: dict[str, Value] = field(default_factory=dict)  # the decoded responses, by generate call
    group_filter: GroupFilter | None = None

    @property
    def reward_roles(self) -> set[str]:
        """The models that score text. They have their own tokenizers, and limit no sequence's length."""
        return {*self.reward_models, *self.judge_roles}

    @property
    def scorers(self) -> dict[str, settings.Reward]:
        """Those of `reward_functions` that call the user's code or a server."""
        return {name: each for name, each in self.reward_functions.items() if not each.has_own_judge}

    @property
    def evaluated(self) -> str | None:
        """The logged value that evaluation reports: the reward or, where samples have none, their KL divergence."""
        if "reward" in self.logs:
            return "reward"
        draws_samples = any(isinstance(node, GenerateNode) for node in self.nodes.values())
        return "kl" if draws_samples and "kl" in self.logs else None

    def for_evaluation(self) -> "GraphDefinition":
        """The graph without what the evaluated value does not need, and so without any optimizer."""
        if not self.evaluated:
            return self
        needed = self.ancestors(self.logs[self.evaluated].node)
        nodes = {name: node for name, node in self.nodes.items() if name in needed}
        for name, node in nodes.items():
            if isinstance(node, GenerateNode):
                nodes[name] = replace(node, staleness=0, carry=0)
        roles = {node.role for node in nodes.values() if not isinstance(node, MapNode)}
        return replace(
            self,
            nodes=nodes,
            logs={self.evaluated: self.logs[self.evaluated]},
            reward_functions={name: each for name, each in self.reward_functions.items() if name in needed},
            reward_models={role: each for role, each in self.reward_models.items() if role in roles},
            judge_roles=self.judge_roles & roles,
            group_filter=None,
        )

    def ancestors(self, name: str) -> set[str]:
        """A node, and all that it needs."""
        inputs = self.nodes[name].inputs if name in self.nodes else ()
        return {name}.union(*(self.ancestors(source) for source in {value.node for value in inputs}))

    def add_group_filter(self, reward: Value, max_batches: int, on: str | None) -> None:
        self.check_values([reward], "replace_tied_groups")
        if self.group_filter or reward.per_row < 2 or max_batches < 1:
            raise JobError(
                "Dynamic sampling is turned on once, for groups of 2 or more, with at least 1 batch."
            )
        value = reward if on is None else self.reward_values(reward).account
        self.group_filter = GroupFilter(value, max_batches, on)

    def set_rounded_training(self, role: str, rounded: RoundedTraining) -> None:
        node = self.nodes[f"{role}_train"]
        assert isinstance(node, TrainNode)
        self.nodes[node.name] = replace(node, rounded=rounded)

    def mark_off_policy(self, logprobs: Value) -> None:
        """Says that only importance weights need the infer call that gives this value."""
        node = self.nodes[logprobs.node]
        assert isinstance(node, InferNode)
        self.nodes[node.name] = replace(node, off_policy=True)

    def check_new_role(self, role: str) -> None:
        if not re.fullmatch(r"\w+", role) or role in self.models:
            raise JobError(f"A model needs a role of its own, in letters and digits, but got {role!r}.")

    def add_map(
        self,
        name: str,
        compute: Callable[..., list[list]],
        values: Sequence[Value],
        outputs: int = 1,
        scope: MapScope = "sample",
        state: Mapping | None = None,
        remote: bool = False,
        domains: NodeDomains = None,
    ) -> tuple[Value, ...]:
        """`compute(context, *inputs)` takes and returns one list for each value."""
        name = self.free_name(re.sub(r"\W+", "_", name).strip("_") + "{}")
        self.check_values(values, f"map({name})")
        per_row = max(value.per_row for value in values)
        results = tuple(Value(name, str(index), per_row) for index in range(outputs))
        self.nodes[name] = MapNode(
            name=name,
            compute=compute,
            inputs=tuple(values),
            outputs=results,
            scope=scope,
            state=dict(state or {}),
            remote=remote,
            domains=domains,
        )
        return results

    def reward_values(self, reward: Value) -> RewardValues:
        if reward not in self.rewards:
            raise JobError(f"This takes the value that `graph.reward` returns, but got {reward!r:.80}.")
        return self.rewards[reward]

    def sampler_of(self, value: Value) -> GenerateNode:
        self.check_values([value], "A rollout")
        node = self.nodes[value.node]
        assert isinstance(node, GenerateNode)
        return node

    def call_name(self, role: str, kind: str, label: str | None = None) -> str:
        """Such as `actor_gen`, `actor_greedy_gen` or `reward_2_inf`."""
        start = f"{role}_{label}" if label else role
        return self.free_name(start + "{}_" + kind)

    def free_name(self, pattern: str) -> str:
        """The pattern with nothing in its braces or, if that name is taken, with _2, _3 and so on."""
        return first_free_name(pattern, {*self.nodes, *_RESERVED_NAMES})

    def check_values(self, values: Sequence[Value], where: str) -> None:
        for value in values:
            if not isinstance(value, Value) or (value.node != BATCH and value.node not in self.nodes):
                raise JobError(
                    f"{where} takes values of this graph, such as `rollout.text`, but got {value!r:.80}. "
                    "Bind constants with functools.partial."
                )
        if not values or len({value.per_row for value in values} - {1}) > 1:
            raise JobError(
                f"{where} needs at least one value, and all with the same samples per row, or one."
            )


def first_free_name(pattern: str, taken: Container[str], separator: str = "_") -> str:
    """The pattern with nothing in its braces, or else with the separator and the lowest free number from 2."""
    name = pattern.format("")
    count = 1
    while name in taken:
        count += 1
        name = pattern.format(f"{separator}{count}")
    return name
