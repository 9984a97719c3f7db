"""A graph with its data and settings: all that decides a run's result, and the plans for it."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from planner.dataflow.graph import Dataflow, Quantiles
from planner.hardware.cluster import Cluster
from planner.pins import parse_pins
from planner.plan import Plan
from planner.search.planning import PLAN_KINDS, make_plan

from .. import data as datasets
from .. import settings
from ..cluster.discovery import local_cluster
from ..cluster.profile_cache import with_cached_profile
from ..data import Dataset, Example
from ..data.decoding import special_tags
from ..data.dialogue import Dialogue
from ..data.example import BrokenRow
from ..errors import JobError
from ..util.imports import without_collections
from . import engine_choice
from .episode_lengths import with_episodes
from .resolved_graph import CheckedModels, ResolvedGraph, TokenLengths
from .run_lengths import lengths_of, samples_in_folder, turns_of

if TYPE_CHECKING:
    from ..episodes.host import EpisodeSpec

log = logging.getLogger(__name__)

PlanRequest = str | os.PathLike | Mapping[str, Any] | Plan


@dataclass(frozen=True)
class CheckedInputs:
    """What one process has read and checked, so that another need not."""

    train: Dataset
    eval: Dataset | None
    models: CheckedModels
    engines: dict[str, str]  # by generate call, as last announced


class ExperimentSetup:
    """It reads data and model files only when they are first needed."""

    def __init__(
        self,
        resolved: ResolvedGraph,
        data: settings.DataSettings,
        batch_size: int,
        steps: int | None,
        epochs: int | None,
        dtype: settings.Dtype,
        workload: settings.WorkloadSettings,
    ) -> None:
        self.resolved, self.batch_size, self.dtype = resolved, batch_size, dtype
        self._data, self._steps, self._epochs, self._workload = data, steps, epochs, workload
        self._engines: dict[str, str] = {}
        self.lenient = False  # as in DataOptions
        samples = batch_size * sum(node.outputs[0].per_row for node in resolved.samplers)
        if samples > settings.MAX_STEP_SAMPLES:
            raise JobError(
                f"A step would draw {samples:,} samples, over the limit of {settings.MAX_STEP_SAMPLES:,}. "
                "Lower batch_size or generation.samples_per_prompt."
            )

    def checked_inputs(self) -> CheckedInputs:
        """After `check`."""
        return CheckedInputs(self.train, self.eval, self.resolved.checked_models(), self._engines)

    def adopt(self, inputs: CheckedInputs) -> None:
        self.train, self.eval, self._engines = inputs.train, inputs.eval, inputs.engines
        self.resolved.trust(inputs.models)

    def plan(
        self, cluster: Cluster | None = None, how: PlanRequest = "search", streaming: bool | None = None
    ) -> Plan:
        """As `Experiment.plan`."""
        if isinstance(how, os.PathLike) or (isinstance(how, str) and how not in PLAN_KINDS):
            how = Plan.load(os.fspath(how))
        if cluster is None and isinstance(how, Plan):
            return self.plan_flow(self.dataflow, how.cluster, how, streaming)
        return self.plan_flow(self.dataflow, with_cached_profile(cluster or local_cluster()), how, streaming)

    def plan_flow(
        self, flow: Dataflow, cluster: Cluster, how: str | Mapping[str, Any] | Plan, streaming: bool | None
    ) -> Plan:
        placed = how.calls if isinstance(how, Plan) else {} if isinstance(how, str) else parse_pins(how)
        choices = engine_choice.choose_engines(self.resolved, flow, cluster, placed)
        flow = engine_choice.with_engines(flow, choices)
        with without_collections():
            plan = make_plan(
                flow, cluster, how, seed=self.resolved.seed, dtype_bytes=self.dtype_bytes, streaming=streaming
            )
        for name, (engine, reason) in choices.items():
            if self._engines.get(name) != engine:
                self._engines[name] = engine
                log.info("%s runs on the %s engine: %s.", name, engine, reason)
        return plan

    @property
    def dtype_bytes(self) -> int | None:
        return {"auto": None, "float32": 4, "bfloat16": 2}[self.dtype]

    def flow_on(self, cluster: Cluster) -> Dataflow:
        """The dataflow with the engines that a search of that cluster plans for."""
        choices = engine_choice.choose_engines(self.resolved, self.dataflow, cluster, {})
        return engine_choice.with_engines(self.dataflow, choices)

    @cached_property
    def dataflow(self) -> Dataflow:
        return self.resolved.dataflow(self.batch_size, self.lengths, self._workload.reward_seconds)

    @cached_property
    def lengths(self) -> TokenLengths:
        """Those to plan for."""
        given, generates = self._workload, bool(self.resolved.samplers)
        prompt: tuple[float, int] = (given.prompt_tokens or 0, given.prompt_tokens or 0)
        response: tuple[float | None, int | None] = (None, None)
        quantiles: Quantiles = ()
        common, correlation, turns = 0, 0.0, None
        if not given.prompt_tokens:
            found = self.train.lengths
            prompt, common = (found.prompt_mean, found.prompt_max), found.prompt_common
        if isinstance(given.new_tokens, str):
            earlier = samples_in_folder(given.new_tokens)
            (quantiles, correlation), turns = lengths_of(earlier), turns_of(earlier)
        elif isinstance(given.new_tokens, dict):
            quantiles = tuple(given.new_tokens.items())
        elif given.new_tokens:
            response = given.new_tokens, given.new_tokens
        elif not generates:
            response = self.train.lengths.trained_mean, self.train.lengths.trained_max
        if quantiles and not generates:
            response = None, math.ceil(quantiles[-1][1])
        correlation = correlation if given.group_correlation is None else given.group_correlation
        lengths = TokenLengths(*prompt, *response, common, quantiles, correlation)
        for node in self.resolved.samplers:
            if node.generation.has_episodes:
                return with_episodes(lengths, node.generation, given, self.batch_size, turns)
        return lengths

    @cached_property
    def episode_specs(self) -> dict[str, "EpisodeSpec"]:
        """By generate call with episodes, once the data has been read."""
        resolved, found = self.resolved, {}
        for node in (node for node in resolved.samplers if node.generation.has_episodes):
            from ..episodes.host import EpisodeSpec
            from ..episodes.toolbox import packed_code

            found[node.name] = EpisodeSpec(
                node.generation.without_code(),
                packed_code(node.generation),
                resolved.interfaces[node.name],
                resolved.tokenizers[node.role],
                resolved.samplings[node.name].stop_ids,
                self._max_tokens or 2**31,
                Path(resolved.specs[node.role].path).name,
                bool(resolved.graph.reward_functions),
            )
        return found

    @property
    def _max_tokens(self) -> int | None:
        return min(filter(None, [self._data.max_tokens, self.resolved.max_positions]), default=None)

    @cached_property
    def train(self) -> Dataset:
        if self._data.train is None:
            raise JobError("data.train is required. To plan without data, give both lengths in `workload`.")
        self._warn_of_special_tags()
        return self._load("train")

    @cached_property
    def eval(self) -> Dataset | None:
        return None if self._data.eval is None else self._load("eval")

    @property
    def _last_row(self) -> int | None:
        """Where the stream of rows ends, if the run's length is in epochs."""
        return self._epochs * len(self.train) if self._epochs else None

    def last_step(self, step: int = 0, position: int = 0) -> int | None:
        """The run's length, if it has one, given that `step` steps have read `position` rows."""
        if self._last_row is None:
            return self._steps
        return step + max(0, math.ceil((self._last_row - position) / self.batch_size))

    def rows_left(self, position: int) -> int | None:
        """In the stream, if it has an end that lies ahead."""
        return left if (left := (self._last_row or 0) - position) > 0 else None

    def take(self, position: int) -> list[Example]:
        """Batches run on across epochs. Only the last batch of the last epoch may be short."""
        count = min(self.batch_size, self.rows_left(position) or self.batch_size)
        return self.examples_at(range(position, position + count))

    def examples_at(self, positions: Sequence[int]) -> list[Example]:
        """The rows at those places of the stream, which rise."""
        shuffle = bool(self.resolved.trained) if self._data.shuffle is None else self._data.shuffle
        first, count = positions[0], positions[-1] - positions[0] + 1
        rows: np.ndarray = datasets.rows_at(first, count, len(self.train), self.resolved.seed, shuffle)
        return self.train.take(rows[np.asarray(positions) - first])

    def check(self) -> None:
        """Finds all that can be wrong with the data and the models' files."""
        engine_choice.require_installed(self.resolved)
        with without_collections():
            _ = self.resolved.specs, self.resolved.tokenizers
        sets = [rows for rows in (self.train, self.eval) if rows is not None]
        self.resolved.longest_prompt = max(rows.lengths.prompt_max for rows in sets)
        self.resolved.end_tokens = self.train.end_tokens
        with without_collections():
            self.resolved.check_files()
        self.resolved.steps = self.last_step()
        for role in self.resolved.trained:
            config = self.resolved.models[role].config
            if config.schedule != "constant" and not (config.decay_steps or self.resolved.steps):
                raise JobError(
                    f"models.{role}.schedule needs an end: give `steps`, `epochs` or `decay_steps`."
                )
        vars(self).pop("dataflow", None)  # it may have taken a model's shape from its name

    def _warn_of_special_tags(self) -> None:
        resolved = self.resolved
        skipping = [node.role for node in resolved.samplers if node.generation.skip_special_tokens]
        if (
            skipping
            and resolved.graph.reward_functions
            and (tags := special_tags(resolved.tokenizers[skipping[0]]))
        ):
            log.warning(
                "Rewards get responses without special tokens, such as %s. To keep them, set "
                "generation.skip_special_tokens to false.",
                " and ".join(tags[:2]),
            )

    def _for_episodes(self, options: datasets.DataOptions) -> datasets.DataOptions:
        """Prompts are conversations, and show the tools. Only OpenRLHF's environments work on plain text."""
        resolved = self.resolved
        node = next((node for node in resolved.samplers if node.generation.has_episodes), None)
        if node is None:
            return options
        given, interface, tokenizer = (
            node.generation,
            resolved.interfaces[node.name],
            resolved.tokenizers[node.role],
        )
        chat = interface.environment != "openrlhf" or bool(interface.schemas)
        if chat and not tokenizer.chat_template:
            raise JobError(
                f"{given.episode_keys} needs a chat template, and the model has none. Set data.chat_template."
            )
        try:
            _ = (
                interface.schemas
                and Dialogue(tokenizer, datasets.stop_token_ids(tokenizer), given.tool_format).parser
            )
        except BrokenRow as error:
            raise JobError(
                f"{given.episode_keys}: {error}. docs/agents.md has a template for any ChatML model."
            ) from None
        optional = chat and bool(given.reward_source)
        return replace(
            options, chat_implied=chat, episodes=True, tools=interface.schemas, prompt_optional=optional
        )

    def _load(self, split: Literal["train", "eval"]) -> Dataset:
        resolved, given = self.resolved, self._data
        most, max_prompt = self._max_tokens, given.max_prompt_tokens
        if resolved.samplers and most:
            new = max(node.generation.max_new_tokens for node in resolved.samplers)
            if new >= most:
                raise JobError(
                    f"generation.max_new_tokens is {new}, which leaves no room for a prompt in the {most} tokens "
                    "that a sequence may have. Lower it."
                )
            max_prompt = min(max_prompt or most, most - new)
        options = datasets.DataOptions(
            given.columns,
            max_prompt,
            most,
            given.overlong,
            given.chat,
            given.system_prompt,
            given.chat_template_kwargs,
            given.invalid,
            self.lenient,
        )
        options = self._for_episodes(options)
        kind = resolved.graph.data_kind
        assert kind is not None
        tokenizer = resolved.tokenizers[resolved.lead]
        loaded = datasets.load_dataset(
            getattr(given, split), kind, tokenizer, options, held_out=split == "eval"
        )
        if missing := resolved.graph.required_columns - set(loaded.column_names):
            raise JobError(
                f"data.{split}: {settings.unknown_name('column', min(missing), loaded.column_names)}"
            )
        if loaded.dropped or loaded.truncated:
            log.warning(
                "data.%s: %d overlong rows dropped, %d truncated.", split, loaded.dropped, loaded.truncated
            )
        for notice in loaded.notices:
            log.warning("data.%s: %s", split, notice)
        return loaded
