"""A graph, resolved against its models' files: their shapes, tokenizers and sampling distributions."""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from planner.shapes.catalog import known_config
from planner.shapes.model import ModelShape

from .. import data
from ..data.responses.decoding import ResponseDecoder
from ..data.responses.replies import call_end_tokens
from ..data.syntax.stop_strings import StopFinder
from ..data.templates.chat import stop_the_clock
from ..engines.messages import AdamWConfig, SamplingParams, StopStrings
from ..episodes.results import EpisodeInterface
from ..errors import JobError
from ..graph.definition import GraphDefinition, ModelDefinition
from ..graph.nodes import GenerateNode, InferNode, MapNode, Node, TrainNode
from ..models.checkpoint.files import generation_config, stated_stop_ids
from ..models.checkpoint.identity import ModelIdentity, identify_model
from ..models.describe import describe_model
from ..models.spec import HeadKind, LoraSpec, ModelSpec
from ..settings import EvaluationSettings, Model
from .loop import check_loop, loop_nodes

log = logging.getLogger(__name__)


class CheckedModels(NamedTuple):
    """The first three are by role."""

    specs: dict[str, ModelSpec]
    fingerprints: dict[str, ModelIdentity]
    stated_stops: dict[str, list[int]]
    started: datetime
    interfaces: dict[str, EpisodeInterface]  # by generate call


class ResolvedGraph:
    """Reads no more than is asked of it, so that planning needs only each model's config.json."""

    def __init__(
        self,
        graph: GraphDefinition,
        seed: int,
        chat_template: str | None = None,
        evaluation: EvaluationSettings | None = None,
    ) -> None:
        self.graph, self.seed, self.chat_template = graph, seed, chat_template
        self.evaluation = evaluation or EvaluationSettings()
        self.longest_prompt = 0  # tokens, once the data has been read
        self.end_tokens: tuple[int, ...] = ()  # of the data's turns, likewise
        self.started = datetime.now()  # what chat templates take for the time
        self.commits: Mapping[str, str] = {}  # by Hub name: those that a resumed run began with
        self.has_begun = False  # whether a stored run goes on with it, and so cannot change its lengths
        self._weights_checked = False
        self.nodes: Mapping[str, Node] = dict(graph.nodes)
        used = {node.role for node in self.nodes.values() if not isinstance(node, MapNode)}
        self.models = {role: model for role, model in graph.models.items() if role in used}
        if not used:
            raise JobError("The graph calls no model: add a generate, infer or train call.")
        self.trained = [node.role for node in self.nodes.values() if isinstance(node, TrainNode)]
        self.samplers = [node for node in self.nodes.values() if isinstance(node, GenerateNode)]
        try:
            self.eval_samplers = [
                replace(
                    node, generation=node.generation.but(**self.evaluation.sampling), staleness=0, carry=0
                )
                for node in self.samplers
            ]
        except JobError as error:
            raise JobError(f"evaluation: {error}") from None
        self.partial_sampler = next((node for node in self.samplers if node.carry), None)
        self.loop = loop_nodes(graph)
        check_loop(graph, self.loop)
        # The model whose tokenizer reads the data, and whose metrics need no prefix.
        self.lead = "actor" if "actor" in used else [*self.trained, *self.models][0]

    @cached_property
    def specs(self) -> dict[str, ModelSpec]:
        found = {role: self._describe(model) for role, model in self.models.items()}
        for role, reward in self.graph.reward_models.items():
            found[role].label_index(reward.label)
        for role, model in self.models.items():
            if model.follows and found[role].shape != found[model.follows].shape:
                raise JobError(f"models.{role}.ema needs a model of the same shape as {model.follows}.")
        return found

    @cached_property
    def tokenizers(self) -> dict[str, Any]:
        """By role. A model that tokenizes as the lead does, or has no tokenizer, gets the lead's own object."""
        lead, shared = self.models[self.lead].config, self._load_tokenizer(self.lead, self.chat_template)
        found = dict.fromkeys(self.models, shared)
        for role, model in self.models.items():
            if (model.config.path, model.config.revision) == (lead.path, lead.revision):
                continue
            try:
                own = self._load_tokenizer(role)
            except JobError:
                if self.specs[role].shape.vocab != self.specs[self.lead].shape.vocab:
                    raise
                continue
            same_ids = own.get_vocab() == shared.get_vocab()
            if model.head == "classifier":
                if not same_ids or own.chat_template not in (None, shared.chat_template):
                    found[role] = own
            elif not same_ids:
                raise JobError(
                    f"models.{role}.path ({model.config.path}) has another vocabulary than {self.lead} "
                    f"({lead.path}), whose tokens it must read. Choose a model with the same tokenizer."
                )
        return found

    @cached_property
    def samplings(self) -> dict[str, SamplingParams]:
        """By generate call."""
        return self._samplings(self.samplers)

    @cached_property
    def eval_samplings(self) -> dict[str, SamplingParams]:
        return self._samplings(self.eval_samplers) if self.evaluation.model_extra else self.samplings

    def _samplings(self, nodes: list[GenerateNode]) -> dict[str, SamplingParams]:
        found = {}
        for node in nodes:
            given, tokenizer = node.generation, self.tokenizers[node.role]
            vocab = min(len(tokenizer), self.specs[node.role].shape.vocab)
            if any(token >= vocab for token in given.stop_token_ids):
                raise JobError(
                    f"generation.stop_token_ids has an id beyond the vocabulary of {vocab} tokens."
                )
            shape = self.specs[node.role].shape
            if given.routing_replay and not (shape.experts and shape.splittable):
                raise JobError(
                    f"generation.routing_replay needs a model with experts of a known family, which {node.role} is not."
                )
            ends = [*self._stated_stops[node.role], *self.end_tokens]
            if given.has_episodes:  # a base model's files do not list the token that ends a call
                ends += call_end_tokens(tokenizer, given.tool_format)
            found[node.name] = SamplingParams(
                given.max_new_tokens,
                given.min_new_tokens,
                given.temperature,
                given.top_k,
                given.top_p,
                data.stop_token_ids(tokenizer, ends, given.stop_token_ids),
                vocab,
                StopStrings(*StopFinder(tokenizer).pieces(given.stop)) if given.stop else None,
                given.routing_replay,
            )
        return found

    @cached_property
    def decoders(self) -> dict[str, ResponseDecoder]:
        """By generate call."""
        return {
            node.name: ResponseDecoder(
                self.tokenizers[node.role],
                self.samplings[node.name].stop_ids,
                node.generation.skip_special_tokens,
            )
            for node in self.samplers
        }

    @cached_property
    def interfaces(self) -> dict[str, EpisodeInterface]:
        """By generate call with episodes. This loads the user's code."""
        found = {}
        for node in self.samplers:
            if not (given := node.generation).has_episodes:
                continue
            from ..episodes.toolbox import describe_interface

            found[node.name] = interface = describe_interface(given)
            if "reward" in self.graph.logs and not (
                interface.rewarding or node.name in self.graph.scored_samplers
            ):
                raise JobError("rewards is required, since the environment has no `get_reward`.")
        return found

    @cached_property
    def fingerprints(self) -> dict[str, ModelIdentity]:
        """By role, of the model's content."""
        sources = {(spec.path, spec.commit) for spec in self.specs.values()}
        found = {source: identify_model(*source) for source in sources}
        return {role: found[spec.path, spec.commit] for role, spec in self.specs.items()}

    def stop_ids(self, role: str) -> tuple[int, ...]:
        """Every token at which this model has been trained to stop, or has been stopped."""
        sampled = [self.samplings[node.name].stop_ids for node in self.samplers if node.role == role]
        return data.stop_token_ids(self.tokenizers[role], self.end_tokens, *sampled)

    @cached_property
    def _stated_stops(self) -> dict[str, list[int]]:
        """Also of models that are only trained, so that no export fails for a file that is out of reach."""
        roles = {node.role for node in self.samplers} | {
            r for r in self.trained if self.models[r].head == "lm"
        }
        return {
            role: stated_stop_ids(generation_config(self.specs[role].path, self.specs[role].commit))
            for role in roles
        }

    @property
    def optimizers(self) -> dict[str, AdamWConfig]:
        configs = {role: self.models[role].config for role in self.trained}
        return {
            role: AdamWConfig(c.betas, c.eps, c.weight_decay, c.max_grad_norm) for role, c in configs.items()
        }

    @property
    def max_positions(self) -> int | None:
        """The longest sequence that every model takes. A reward model's input is cut to fit instead."""
        roles = [role for role, model in self.models.items() if model.head != "classifier"]
        return min(filter(None, (self.specs[role].shape.max_positions for role in roles)), default=None)

    def is_scored(self, sampler: str) -> bool:
        """Whether a model computes log-probs of what that call draws, for which it must know the exact distribution."""
        placed = (node for node in self.nodes.values() if isinstance(node, InferNode | TrainNode))
        return any(node.sequences.sampler == sampler for node in placed)

    def check_files(self) -> None:
        """Fetches and checks all that workers will load, before any of them starts."""
        from ..models.checks import check_weights  # it loads torch, which planning does without

        unchecked = {} if self._weights_checked else self.specs
        for role, spec in unchecked.items():
            check_weights(spec)
            if spec.notice and self.models[role].head != "classifier":
                log.warning("%s: %s", role, spec.notice)
        self._weights_checked = True
        _ = self.tokenizers, self.samplings, self.eval_samplings, self._stated_stops, self.fingerprints

    def checked_models(self) -> CheckedModels:
        return CheckedModels(self.specs, self.fingerprints, self._stated_stops, self.started, self.interfaces)

    def trust(self, checked: CheckedModels) -> None:
        """Takes what another process has found of the models."""
        self.specs, self.fingerprints, self._stated_stops, self.started, self.interfaces = checked
        self._weights_checked = True

    def outline(self, role: str) -> ModelSpec:
        """Until a model's files are needed anyway, a well-known one is taken by its name, with no download."""
        model = self.models[role]
        path, lora = str(model.config.path), lora_of(model.config)
        if "specs" in vars(self):
            return self.specs[role]
        if (
            model.config.stock
            or model.config.revision
            or Path(path).exists()
            or not (known := known_config(path))
        ):
            return self._describe(model)
        rank, targets = (lora.rank, lora.targets) if lora else (0, ())
        shape = ModelShape.from_config(known, int(model.head != "lm"), rank, targets)
        return ModelSpec(path, shape, json.dumps(known), model.head, lora=lora)

    def _load_tokenizer(self, role: str, chat_template: str | None = None) -> Any:
        spec = self.specs[role]
        tokenizer = data.load_tokenizer(
            spec.path,
            revision=spec.commit,
            trust_remote_code=spec.trust_remote_code,
            chat_template=chat_template,
        )
        stop_the_clock(tokenizer, self.started)
        return tokenizer

    def _describe(self, model: ModelDefinition) -> ModelSpec:
        return describe_as_given(model.config, model.head, self.seed, self.commits)


def describe_as_given(config: Model, head: HeadKind, seed: int, commits: Mapping[str, str]) -> ModelSpec:
    return describe_model(
        str(config.path),
        head=head,
        revision=commits.get(hub_name(config), config.revision),
        seed=seed,
        lora=lora_of(config),
        trust_remote_code=config.trust_remote_code,
        balance_coef=config.balance_coef,
        stock=config.stock,
    )


def hub_name(model: Model) -> str:
    """What a job asks the Hub for."""
    return f"{model.path}@{model.revision or 'main'}"


def lora_of(model: Model) -> LoraSpec | None:
    given = model.lora
    return LoraSpec(given.rank, given.alpha, tuple(given.targets or ())) if given else None
