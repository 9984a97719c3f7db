"""The scheduling API: one step of an algorithm, written as calls on models. Nothing runs until it is started."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from .. import settings
from ..errors import JobError
from ..models.spec import HeadKind
from . import reward_nodes, turns
from .definition import ModelDefinition
from .handles import ModelHandle, Rollout
from .nodes import (
    Value,
)
from .value_graph import ValueGraph


class Graph(ValueGraph):
    """The models, calls and maps of one step. Edges follow from the values that each call or map takes.

    Every method raises JobError if what it is given does not fit the graph.
    """

    def model(
        self,
        role: str,
        model: str | os.PathLike | Mapping[str, Any] | settings.Model | None = None,
        *,
        head: HeadKind = "lm",
        like: ModelHandle | None = None,
        **changes: Any,
    ) -> ModelHandle:
        """Adds a model.

        Args:
            role: Its name in plans, metrics and exports, such as "actor".
            model: Its path, or its settings as under `models` in a job file.
            head: "lm" predicts tokens. "value" gives one number, and is made afresh unless the checkpoint has
                such a head. "classifier" keeps the checkpoint's own head.
            like: The model whose path is the default, and which `ema` follows.
            **changes: Settings that replace those of `model`, such as `lr=1e-6`.

        Returns:
            A handle, whose methods add calls on the model.
        """
        self.definition.check_new_role(role)
        if head not in get_args(HeadKind):
            raise JobError(f"models.{role}: {settings.unknown_name('head', head, get_args(HeadKind))}")
        config = settings.parse_settings(settings.Model, model, f"models.{role}").but(**changes)
        if config.path is None:
            if like is None:
                raise JobError(f"models.{role}.path is required.")
            inherited = {"path", "trust_remote_code", "stock"} | ({"revision"} - config.model_fields_set)
            config = config.but(**like.config.model_dump(include=inherited))
        if config.ema is not None and (like is None or head != like.head):
            raise JobError(f"models.{role}.ema is for a reference model, which follows the actor.")
        follows = None
        if like and config.ema is not None:
            follows = like.role
            config = config.but(lora=like.config.lora, train_vision=like.config.train_vision)
        self.definition.models[role] = ModelDefinition(role, config, head, follows)
        return ModelHandle(graph=self, role=role, config=config, head=head, follows=follows)

    def reference(self, actor: ModelHandle, model: Any = None) -> ModelHandle:
        """Adds the reference model, with the role "ref".

        Args:
            actor: The policy. By default the reference is the actor as it starts. With LoRA that is the actor
                without its adapters, which takes no memory of its own, unless its tower is trained.
            model: Another path, or settings as under `models.ref` in a job file.

        Returns:
            A handle, whose `infer` gives the reference's log-probs.
        """
        config = settings.parse_settings(settings.Model, model, "models.ref")
        same_source = config.path == actor.config.path and config.revision == actor.config.revision
        is_actors = config.path is None or same_source
        if actor.config.lora and not actor.config.train_vision and config.ema is None and is_actors:
            return ModelHandle(self, "ref", actor.config, actor.head, base_of=actor.role)
        return self.model("ref", config, like=actor)

    def reward(self, rollout: Rollout, rewards: Sequence[Any], *, log: bool = True) -> Value:
        """Scores a rollout.

        Args:
            rollout: The responses to score.
            rewards: Functions, or settings as under `rewards` in a job file.
            log: Whether the result is logged as `reward`.

        Returns:
            For each sample the weighted sum of the rewards, with that of its environment or agent. It is NaN
            where it is missing. A sample that made a reward fail gets the lowest of its group, or 0 if that is lower.
            With one sample a row, its group is the whole step.
        """
        sampler = self.definition.sampler_of(rollout.response)
        return reward_nodes.add_rewards(self.definition, sampler, rewards, log)

    def token_rewards(self, rollout: Rollout, reward: Value) -> Value:
        """Spreads each sample's reward over its tokens, so that what was paid at a turn stays at that turn.

        Args:
            rollout: The responses that were scored.
            reward: A number for each sample: what `reward` returned, as it is or shaped.

        Returns:
            A number for each response token. A turn's last token has what the environment paid for that turn, and
            the sample's last token also has all the rest, so they sum to `reward`. Where that is missing, all are NaN.
        """
        inputs = [self.definition.sampler_of(rollout.response).output("summary"), reward]
        return self.definition.add_map("token_rewards", turns.token_rewards, inputs, remote=True)[0]
