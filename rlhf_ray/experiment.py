"""A graph with its data: what can be planned, and started."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic import PositiveInt

from planner.cluster import Cluster
from planner.graph import Dataflow
from planner.pins import parse_pins
from planner.plan import Plan
from planner.search import make_plan

from . import data as datasets
from . import engine_choice, settings
from .data import Dataset, Example
from .errors import JobError
from .graph import Graph
from .hardware import local_cluster
from .imports import without_collections
from .profile.cache import profiled
from .program import Lengths, Program

if TYPE_CHECKING:
    from .run import Run

log = logging.getLogger(__name__)

Dtype = Literal["auto", "float32", "bfloat16"]
How = str | os.PathLike | Mapping[str, Any] | Plan


class Experiment:
    """Everything that decides a run's result. A plan then decides only its speed.

    `data` is a path, a list of paths or of rows, or a dict as under `data` in a job file. `steps` or `epochs`
    is where a learning-rate schedule ends, and how far `run.steps()` goes by default. `workload` gives lengths
    to plan for, so that planning reads no data.
    """

    def __init__(
        self,
        graph: Graph,
        data: Any = None,
        *,
        batch_size: int = 16,
        steps: int | None = None,
        epochs: int | None = None,
        seed: int = 0,
        dtype: Dtype = "auto",
        workload: Mapping[str, float] | settings.Workload | None = None,
    ) -> None:
        if steps is not None and epochs is not None:
            raise JobError(f"Give `steps` or `epochs`, not both: they are {steps} and {epochs}.")
        self._data = settings.parse(settings.Data, data, "data")
        self._batch_size: int = settings.parse(PositiveInt, batch_size, "batch_size")
        self._steps: int | None = settings.parse(PositiveInt | None, steps, "steps")
        self._epochs: int | None = settings.parse(PositiveInt | None, epochs, "epochs")
        self._dtype: Dtype = settings.parse(Dtype, dtype, "dtype")
        self._workload: settings.Workload = settings.parse(settings.Workload, workload or {}, "workload")
        self._program = Program(graph, seed, self._data.chat_template)
        self._engines: dict[str, str] = {}  # by generate call, as last announced

    def plan(
        self, cluster: Cluster | None = None, how: How = "search", *, streaming: bool | None = None
    ) -> Plan:
        """The fastest plan that fits `cluster`, by default this machine. It needs no Ray, GPU or weights.

        `how` is "search", "symmetric", a dict that pins some calls, or a plan or plan file to estimate again.
        `streaming` is by default on where it gains. What `rlhf-ray profile` has cached for the hardware is used.
        """
        if isinstance(how, os.PathLike) or (isinstance(how, str) and how not in ("search", "symmetric")):
            how = Plan.load(os.fspath(how))
        if cluster is None and isinstance(how, Plan):
            return self._plan(self._dataflow, how.cluster, how, streaming)
        return self._plan(self._dataflow, profiled(cluster or local_cluster()), how, streaming)

    def _plan(
        self, flow: Dataflow, cluster: Cluster, how: str | Mapping[str, Any] | Plan, streaming: bool | None
    ) -> Plan:
        placed = how.calls if isinstance(how, Plan) else {} if isinstance(how, str) else parse_pins(how)
        choices = engine_choice.choose(self._program, flow, cluster, placed)
        flow = engine_choice.with_engines(flow, choices)
        plan = make_plan(
            flow, cluster, how, seed=self._program.seed, dtype_bytes=self._dtype_bytes, streaming=streaming
        )
        for name, (engine, reason) in choices.items():
            if self._engines.get(name) != engine:
                self._engines[name] = engine
                log.info("%s runs on the %s engine: %s.", name, engine, reason)
        return plan

    def start(self, plan: Plan | None = None, *, wait_seconds: float = 30, call_timeout: float = 1800) -> Run:
        """Starts workers for `plan`: on the Ray cluster at hand, else on an embedded one. Close it, or use `with`.

        It waits `wait_seconds` for the plan's devices, and `call_timeout` seconds for any one task.
        """
        from .run import Run

        return Run(self, plan, wait_seconds, call_timeout)

    @property
    def _dtype_bytes(self) -> int | None:
        return {"auto": None, "float32": 4, "bfloat16": 2}[self._dtype]

    def _flow_on(self, cluster: Cluster) -> Dataflow:
        """The dataflow with the engines that a search of that cluster plans for."""
        choices = engine_choice.choose(self._program, self._dataflow, cluster, {})
        return engine_choice.with_engines(self._dataflow, choices)

    @cached_property
    def _dataflow(self) -> Dataflow:
        given, generates = self._workload, bool(self._program.samplers)
        prompt: tuple[float, int] = (given.prompt_tokens or 0, given.prompt_tokens or 0)
        response: tuple[float | None, int | None] = (given.new_tokens, given.new_tokens)
        common = 0
        if not given.prompt_tokens:
            found = self._train.lengths
            prompt, common = (found.prompt_mean, found.prompt_max), found.prompt_common
        if not given.new_tokens and not generates:
            response = self._train.lengths.trained_mean, self._train.lengths.trained_max
        lengths = Lengths(*prompt, *response, common)
        return self._program.dataflow(self._batch_size, lengths, given.reward_seconds)

    @cached_property
    def _train(self) -> Dataset:
        if self._data.train is None:
            raise JobError("data.train is required. To plan without data, give both lengths in `workload`.")
        return self._load("train")

    @cached_property
    def _eval(self) -> Dataset | None:
        return None if self._data.eval is None else self._load("eval")

    @property
    def _last_row(self) -> int | None:
        """Where the stream of rows ends, if the run's length is in epochs."""
        return self._epochs * len(self._train) if self._epochs else None

    def _last_step(self, step: int = 0, position: int = 0) -> int | None:
        """The run's length, if it has one, given that `step` steps have read `position` rows."""
        if self._last_row is None:
            return self._steps
        return step + max(0, math.ceil((self._last_row - position) / self._batch_size))

    def _take(self, position: int) -> list[Example]:
        """Batches run on across epochs. Only the last batch of the last epoch may be short."""
        left = (self._last_row or 0) - position
        count = min(self._batch_size, left) if left > 0 else self._batch_size
        shuffle = bool(self._program.trained) if self._data.shuffle is None else self._data.shuffle
        rows: np.ndarray = datasets.rows_at(position, count, len(self._train), self._program.seed, shuffle)
        return self._train.take(rows)

    def _check(self) -> None:
        """Finds all that can be wrong with the data and the models' files."""
        engine_choice.require_installed(self._program)
        with without_collections():
            _ = self._program.specs, self._program.tokenizers
        sets = [rows for rows in (self._train, self._eval) if rows is not None]
        self._program.longest_prompt = max(rows.lengths.prompt_max for rows in sets)
        with without_collections():
            self._program.check_files()
        self._program.steps = self._last_step()
        for role in self._program.trained:
            config = self._program.models[role].config
            if config.schedule != "constant" and not (config.decay_steps or self._program.steps):
                raise JobError(
                    f"models.{role}.schedule needs an end: give `steps`, `epochs` or `decay_steps`."
                )
        vars(self).pop("_dataflow", None)  # it may have taken a model's shape from its name

    def _load(self, split: Literal["train", "eval"]) -> Dataset:
        program, given = self._program, self._data
        most = min(filter(None, [given.max_tokens, program.max_positions]), default=None)
        max_prompt = given.max_prompt_tokens
        if program.samplers and most:
            new = max(node.generation.max_new_tokens for node in program.samplers)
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
        )
        kind = program.graph._data_kind
        assert kind is not None
        tokenizer = program.tokenizers[program.lead]
        loaded = datasets.load(getattr(given, split), kind, tokenizer, options, held_out=split == "eval")
        for name in sorted(program.graph._required_columns - set(loaded.column_names)):
            raise JobError(f"data.{split}: {settings.unknown('column', name, loaded.column_names)}")
        if loaded.dropped or loaded.truncated:
            log.warning(
                "data.%s: %d overlong rows dropped, %d truncated.", split, loaded.dropped, loaded.truncated
            )
        return loaded
