"""The first stage of a graph: resolved against its models' files, with their shapes and tokenizers.

It never changes, so nothing that it has cached can go stale. It reads no more than is asked of it, so planning needs
only each model's config.json. What depends on the data belongs to the second stage, `PreparedGraph`.
"""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from planner.shapes.catalog import known_config, known_config_of_folder
from planner.shapes.model import ModelShape

from ..data.templates.chat import stop_the_clock
from ..engines.messages import AdamWConfig
from ..episodes.results import EpisodeInterface
from ..errors import JobError
from ..graph.definition import GraphDefinition, ModelDefinition
from ..graph.nodes import GenerateNode, InferNode, JudgeNode, MapNode, Node, TrainNode, in_domain
from ..graph.reward_nodes import missing_rewards
from ..models.checkpoint.files import generation_config, stated_stop_ids
from ..models.checkpoint.identity import ModelIdentity, identify_model
from ..models.describe import describe_model, with_trained_tower
from ..models.draft_heads import check_head_weights
from ..models.drafter import DrafterSpec
from ..models.spec import HeadKind, LoraSpec, ModelSpec
from ..settings import EvaluationSettings, Generation, Model
from ..settings.domains import naming_domain
from .drafters import describe_drafter, refuse_other_tokenizer
from .loop import check_loop, loop_nodes
from .tokenizers import tokenizer_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunOrigin:
    """What a run began with, and keeps when it resumes."""

    # What chat templates take for the time.
    started: datetime
    # By Hub name.
    commits: Mapping[str, str] = field(default_factory=dict)
    # Whether rows that lose a part are accepted, as in DataOptions.
    lenient: bool = False
    # Whether the run is a stored one, which cannot change its lengths.
    has_begun: bool = False

    @classmethod
    def now(cls) -> "RunOrigin":
        """The origin of a new run."""
        return cls(started=datetime.now())


class CheckedModels(NamedTuple):
    """What one process has found of the models, so that another need not read them."""

    specs: dict[str, ModelSpec]  # by role
    fingerprints: dict[str, ModelIdentity]  # by role
    stated_stops: dict[str, list[int]]  # by role
    interfaces: dict[str, EpisodeInterface]  # by `in_domain`
    drafters: dict[str, DrafterSpec]  # by generate call


class DomainEpisodes(NamedTuple):
    """The episodes of one generate call in one domain."""

    node: GenerateNode
    domain: str
    generation: Generation


@dataclass(frozen=True, eq=False)
class ResolvedGraph:
    """A graph with its models. Making one reads no file, and raises JobError if the graph cannot run."""

    graph: GraphDefinition
    seed: int
    chat_template: str | None = None
    evaluation: EvaluationSettings = field(default_factory=EvaluationSettings)
    max_image_pixels: int | None = None
    origin: RunOrigin = field(default_factory=RunOrigin.now)
    # It is trusted in place of the models' files.
    checked: CheckedModels | None = None

    def __post_init__(self) -> None:
        if not self.models:
            raise JobError("The graph calls no model: add a generate, infer or train call.")
        _ = self.eval_samplers
        check_loop(self.graph, self.loop)

    @cached_property
    def nodes(self) -> Mapping[str, Node]:
        """The graph's nodes as they were when this was made, by name."""
        return dict(self.graph.nodes)

    @cached_property
    def models(self) -> dict[str, ModelDefinition]:
        """The models that some node calls, by role."""
        used = {node.role for node in self.nodes.values() if not isinstance(node, MapNode)}
        return {role: model for role, model in self.graph.models.items() if role in used}

    @cached_property
    def trained(self) -> list[str]:
        """The roles that have a train call."""
        return [node.role for node in self.nodes.values() if isinstance(node, TrainNode)]

    @cached_property
    def samplers(self) -> list[GenerateNode]:
        """The generate calls that answer the data's rows."""
        return [node for node in self.nodes.values() if isinstance(node, GenerateNode)]

    @cached_property
    def eval_samplers(self) -> list[GenerateNode]:
        """The generate calls as an evaluation runs them."""
        nodes = []
        for node in self.samplers:
            try:
                generation = node.generation.but(**self.evaluation.sampling)
            except JobError as error:
                raise JobError(f"evaluation: {error}") from None
            nodes.append(replace(node, generation=generation, staleness=0, carry=0))
        return nodes

    @cached_property
    def judges(self) -> list[JudgeNode]:
        """The generate calls that answer questions about samples."""
        return [node for node in self.nodes.values() if isinstance(node, JudgeNode)]

    @cached_property
    def generators(self) -> list[GenerateNode]:
        """All calls that need a generation engine."""
        return [*self.samplers, *(node.as_sampler for node in self.judges)]

    @cached_property
    def eval_generators(self) -> list[GenerateNode]:
        """The same, as an evaluation runs them."""
        return [*self.eval_samplers, *(node.as_sampler for node in self.judges)]

    @cached_property
    def domain_shares(self) -> dict[str, float]:
        """The share of the rows that each trained domain has. A job without domains has one, whose name is empty."""
        if not self.graph.domains:
            return {"": 1.0}
        weights = {name: domain.weight for name, domain in self.graph.domains.items() if domain.weight}
        return {name: weight / sum(weights.values()) for name, weight in weights.items()}

    @cached_property
    def episodes(self) -> dict[str, DomainEpisodes]:
        """By `in_domain`, each generate call's domains that have episodes."""
        found = {}
        for node in self.samplers:
            for domain, generation in node.generation.by_domain.items():
                if generation.has_episodes:
                    found[in_domain(node.name, domain)] = DomainEpisodes(node, domain, generation)
        return found

    @cached_property
    def partial_sampler(self) -> GenerateNode | None:
        """The generate call that has partial rollouts."""
        return next((node for node in self.samplers if node.carry), None)

    @cached_property
    def loop(self) -> frozenset[str]:
        """The nodes that run before a step's rows are picked."""
        return loop_nodes(self.graph)

    @cached_property
    def lead(self) -> str:
        """The role whose tokenizer reads the data, and whose metrics need no prefix."""
        if "actor" in self.models:
            return "actor"
        return [*self.trained, *self.models][0]

    @property
    def has_specs(self) -> bool:
        """Whether `specs` is at hand without reading a file."""
        return self.checked is not None or "specs" in vars(self)

    @cached_property
    def specs(self) -> dict[str, ModelSpec]:
        """Each model as its own files describe it, by role."""
        if self.checked:
            return self.checked.specs
        found = {role: self._describe(model) for role, model in self.models.items()}
        for role, reward in self.graph.reward_models.items():
            found[role].label_index(reward.label)
        for role, model in self.models.items():
            if model.follows and found[role].shape != found[model.follows].shape:
                raise JobError(f"models.{role}.ema needs a model of the same shape as {model.follows}.")
        return found

    @cached_property
    def tokenizers(self) -> dict[str, Any]:
        """The tokenizers, by role. A model that tokenizes as the lead does, or has none, gets the lead's own object."""
        lead = self.models[self.lead].config
        shared = self.load_tokenizer(self.lead, self.chat_template)
        found = dict.fromkeys(self.models, shared)
        for role, model in self.models.items():
            if role in self.graph.judge_roles:
                found[role] = self.load_tokenizer(role)
                continue
            if (model.config.path, model.config.revision) == (lead.path, lead.revision):
                continue
            try:
                own = self.load_tokenizer(role)
            except JobError:
                if self.specs[role].shape.vocab != self.specs[self.lead].shape.vocab:
                    raise
                continue
            same_ids = own.get_vocab() == shared.get_vocab()
            if model.head == "classifier":
                sees_otherwise = self.specs[role].processor not in (None, self.specs[self.lead].processor)
                if not same_ids or sees_otherwise or own.chat_template not in (None, shared.chat_template):
                    found[role] = own
            elif not same_ids:
                raise JobError(
                    f"models.{role}.path ({model.config.path}) has another vocabulary than {self.lead} "
                    f"({lead.path}), whose tokens it must read. Choose a model with the same tokenizer."
                )
        return found

    @cached_property
    def drafters(self) -> dict[str, DrafterSpec]:
        """By each generate call that has one. A small model's tokenizer is compared with its target's."""
        if self.checked:
            return self.checked.drafters
        found = {}
        for node in self.generators:
            target = self.specs[node.role]
            drafter = describe_drafter(node.generation.drafter, target)
            if drafter:
                found[node.name] = drafter
            if drafter and drafter.model:
                refuse_other_tokenizer(drafter.model, target, self.tokenizers[node.role])
        return found

    @cached_property
    def interfaces(self) -> dict[str, EpisodeInterface]:
        """The tools and environment of each of `episodes`. This loads the user's code."""
        if self.checked:
            return self.checked.interfaces
        found = {}
        for key, (node, domain, generation) in self.episodes.items():
            from ..episodes.toolbox import describe_interface

            with naming_domain(domain):
                found[key] = describe_interface(generation)
            has_reward = found[key].rewarding or (node.name, domain) in self.graph.scored_domains
            if "reward" in self.graph.logs and not has_reward:
                raise JobError(f"{missing_rewards(domain)}, since the environment has no `get_reward`.")
        return found

    @cached_property
    def fingerprints(self) -> dict[str, ModelIdentity]:
        """The identity of each model's content, by role."""
        if self.checked:
            return self.checked.fingerprints
        sources = {(spec.path, spec.commit) for spec in self.specs.values()}
        found = {source: identify_model(*source) for source in sources}
        return {role: found[spec.path, spec.commit] for role, spec in self.specs.items()}

    @cached_property
    def stated_stops(self) -> dict[str, list[int]]:
        """The stop tokens that each language model's files list, by role.

        Models that are only trained have them too, so that no export fails for a file that is out of reach.
        """
        if self.checked:
            return self.checked.stated_stops
        roles = {node.role for node in self.generators}
        roles.update(role for role in self.trained if self.models[role].head == "lm")
        stops = {}
        for role in roles:
            spec = self.specs[role]
            stops[role] = stated_stop_ids(generation_config(spec.path, spec.commit))
        return stops

    @property
    def optimizers(self) -> dict[str, AdamWConfig]:
        """The optimizer of each trained model, by role."""
        optimizers = {}
        for role in self.trained:
            config = self.models[role].config
            optimizers[role] = AdamWConfig(
                config.betas, config.eps, config.weight_decay, config.max_grad_norm
            )
        return optimizers

    @property
    def max_positions(self) -> int | None:
        """The longest sequence that every model takes. A reward model's input is cut to fit instead."""
        roles = [role for role, model in self.models.items() if model.head != "classifier"]
        roles = [role for role in roles if role not in self.graph.judge_roles]
        return min(filter(None, (self.specs[role].shape.max_positions for role in roles)), default=None)

    def is_scored(self, sampler: str) -> bool:
        """Whether a model computes log-probs of what that call draws, for which it must know the exact distribution."""
        placed = (node for node in self.nodes.values() if isinstance(node, InferNode | TrainNode))
        return any(node.sequences.sampler == sampler for node in placed)

    @cached_property
    def checked_specs(self) -> dict[str, ModelSpec]:
        """The specs, once the weights that workers will load have been fetched and checked."""
        if self.checked:
            return self.checked.specs
        # It loads torch, which planning does without.
        from ..models.checks import check_weights

        for role, spec in self.specs.items():
            check_weights(spec)
            if spec.notice and self.models[role].head != "classifier":
                log.warning("%s: %s", role, spec.notice)
        for node in self.generators:
            drafter = self.drafters.get(node.name)
            if drafter and drafter.model:
                check_weights(drafter.model)
            if drafter and drafter.is_head:
                check_head_weights(drafter, self.specs[node.role])
        return self.specs

    def checked_models(self) -> CheckedModels:
        """All that another process needs to know of the models' files."""
        return CheckedModels(
            specs=self.checked_specs,
            fingerprints=self.fingerprints,
            stated_stops=self.stated_stops,
            interfaces=self.interfaces,
            drafters=self.drafters,
        )

    def outline(self, role: str) -> ModelSpec:
        """A spec to plan with. Until its files are needed anyway, a well-known model is taken by its name.

        So is a folder that this machine lacks, as when a job for a cluster is planned elsewhere.
        """
        if self.has_specs:
            return self.specs[role]
        model = self.models[role]
        path = str(model.config.path)
        if model.config.stock or model.config.revision or Path(path).exists():
            return self._describe(model)
        known = known_config(path) or known_config_of_folder(path)
        if not known:
            return self._describe(model)
        lora = lora_of(model.config)
        rank = lora.rank if lora else 0
        targets = lora.targets if lora else ()
        shape = ModelShape.from_config(known, int(model.head != "lm"), rank, targets)
        spec = ModelSpec(path, shape, json.dumps(known), model.head, lora=lora)
        if model.config.train_vision and shape.tower:
            return with_trained_tower(spec)
        return self._describe(model) if model.config.train_vision is True else spec

    def drafter_outline(self, node: GenerateNode) -> DrafterSpec | None:
        """A call's drafter to plan with, as `outline` gives its model."""
        if self.has_specs:
            return self.drafters.get(node.name)
        return describe_drafter(node.generation.drafter, self.outline(node.role), by_name=True)

    def load_tokenizer(self, role: str, chat_template: str | None = None) -> Any:
        tokenizer = tokenizer_of(self.specs[role], chat_template)
        stop_the_clock(tokenizer, self.origin.started)
        return tokenizer

    def _describe(self, model: ModelDefinition) -> ModelSpec:
        return describe_as_given(
            model.config, model.head, self.seed, self.origin.commits, self.max_image_pixels
        )


def describe_as_given(
    config: Model, head: HeadKind, seed: int, commits: Mapping[str, str], max_image_pixels: int | None
) -> ModelSpec:
    return describe_model(
        str(config.path),
        head=head,
        revision=commits.get(hub_name(config), config.revision),
        seed=seed,
        lora=lora_of(config),
        trust_remote_code=config.trust_remote_code,
        balance_coef=config.balance_coef,
        router_z_coef=config.router_z_coef,
        stock=config.stock,
        train_vision=config.train_vision,
        max_image_pixels=max_image_pixels,
    )


def hub_name(model: Model) -> str:
    """What a job asks the Hub for."""
    return f"{model.path}@{model.revision or 'main'}"


def lora_of(model: Model) -> LoraSpec | None:
    given = model.lora
    if not given:
        return None
    return LoraSpec(given.rank, given.alpha, tuple(given.targets or ()))
