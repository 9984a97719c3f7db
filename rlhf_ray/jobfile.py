"""The job file: reading it, its overrides, and the experiment that it describes."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from planner.errors import PlanError
from planner.hardware.cluster import HEADROOM, Cluster

from . import algorithms
from .api import Experiment
from .blocks.arguments import SECTIONS, algorithm, model_roles, option_names
from .cluster.discovery import local_cluster, ray_cluster
from .errors import JobError
from .graph.builder import Graph
from .job_texts import JobTexts, WrittenText, text_as_written
from .settings import (
    HOST_TIMEOUT,
    BatchSize,
    DataSettings,
    Domain,
    Domains,
    Dtype,
    EvaluationSettings,
    Generation,
    Model,
    Reward,
    Steps,
    StrictSettings,
    WorkloadSettings,
    parse_settings,
    unknown_name,
)
from .settings.domains import OTHER_SETS, as_job_key
from .settings.secrets import remember_secrets
from .util.trees import map_texts
from .util.user_code import load_object, user_traceback
from .util.yaml_text import MAX_BYTES, MAX_DEPTH, read_yaml

TRACKERS = ("tensorboard", "wandb", "mlflow")


class AlgorithmSettings(StrictSettings):
    """Its other keys are the options of the algorithm that it names."""

    model_config = pydantic.ConfigDict(extra="allow")
    name: str

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given


class ClusterSettings(StrictSettings):
    """The devices to plan for. What is left out is taken from the Ray cluster, or from this machine."""

    nodes: PositiveInt | None = None
    """The number of nodes."""
    devices_per_node: PositiveInt | None = None
    """The devices on each. Without GPUs, the default is one for each core, up to 4. CPU devices are processes that
    share the cores, so there may be more of them than cores."""
    device: str | dict[str, Any] | None = None
    """`cpu`, a GPU's name such as `h100`, or a [description](planner.md#hardware)."""
    headroom: float = pydantic.Field(default=HEADROOM, ge=0, le=0.9)
    """The share of each GPU's memory that a plan leaves free."""
    wait_seconds: NonNegativeFloat = 30
    """How long to wait for the devices, at launch and after a loss. Raise it under an autoscaler."""
    call_timeout: PositiveFloat = 1800
    """Seconds without progress on any device, after which a call counts as hung."""
    host_timeout: PositiveFloat = HOST_TIMEOUT
    """Seconds after which a host that does not answer counts as lost. Ray gives up on one after about a minute."""

    @pydantic.model_validator(mode="after")
    def _within_limits(self) -> Self:
        try:
            Cluster(self.nodes or 1, self.devices_per_node or 1)
        except PlanError as error:
            raise ValueError(str(error)) from None
        return self

    def resolve(self, on_ray: bool = False) -> Cluster:
        """On the Ray cluster that is connected, or else on this machine."""
        if self.device and self.devices_per_node:
            return Cluster(self.nodes or 1, self.devices_per_node, self.device, self.headroom)  # type: ignore[arg-type]
        found = ray_cluster(cpu=self.device == "cpu") if on_ray else local_cluster()
        nodes = self.nodes or (1 if self.devices_per_node else found.nodes)
        width = self.devices_per_node or found.devices_per_node
        return Cluster(nodes, width, self.device or found.device, self.headroom)  # type: ignore[arg-type]


class Job(StrictSettings):
    """A job file. The sections that hold keys of their own follow below."""

    algorithm: AlgorithmSettings
    """`name`, and [that algorithm's options](algorithms.md). A bare string is short for `name`."""
    models: dict[str, Model]
    """By role: `actor`, `critic`, `ref` and `teacher`, or `reward` to train a reward model."""
    rewards: list[Reward] = pydantic.Field(default_factory=list)
    """A list of rewards, which are summed. The RL algorithms need one, unless an environment or agent gives it."""
    data: DataSettings = DataSettings()
    """The training and held-out rows."""
    domains: Domains = pydantic.Field(default_factory=dict)
    """In place of `data.train`: [domains](domains.md) by name, each with its own rows, rewards and tools."""
    generation: Generation = Generation()
    """How responses are drawn."""
    evaluation: EvaluationSettings = EvaluationSettings()
    """Named held-out sets, and how they are sampled."""
    batch_size: BatchSize = 16
    """Rows of data in a step. Nothing has to divide it."""
    steps: Steps | None = None
    """The length of the run. Batches run on from one epoch into the next."""
    epochs: Steps | None = None
    """The length of the run in passes over the data. With `steps` too, the earlier end counts, and with neither it
    is one epoch. The last batch may be short, or with dynamic sampling be filled from a further pass."""
    whole_batches: bool = False
    """Whether an epoch is as many steps as the data has whole batches, as in verl and TRL. The last batch is then
    full, and the rows that dynamic sampling drops do not shorten the run."""
    seed: NonNegativeInt = 0
    """It fixes the row order, sampling, fresh heads and the search."""
    dtype: Dtype = "auto"
    """`float32`, `bfloat16` with float32 master weights, or `auto`: the first on CPUs and the second on GPUs."""
    eval_every: NonNegativeInt | None = None
    """Steps between evaluations, beside those before the first step and after the last."""
    checkpoint_every: NonNegativeInt | None = 100
    """Steps between checkpoints. The last step is always saved."""
    checkpoint_minutes: NonNegativeFloat = 30
    """A step is also saved if it ends this long after the last checkpoint. 0 turns that off."""
    keep_checkpoints: PositiveInt = 2
    """How many of the newest checkpoints stay."""
    keep_best: Annotated[str, pydantic.Field(pattern="^eval_")] | None = None
    """An evaluation's metric, such as `eval_reward/math`. The checkpoint at its
    [best value](running.md#going-back) stays too."""
    export_every: NonNegativeInt | None = None
    """Steps between exports to `exports/`, beside the last step's to `export/`."""
    resume_from: str | None = None
    """Another run's checkpoint, from which this one [goes on](running.md#going-back)."""
    max_restarts: NonNegativeInt = 3
    """How often one command starts again after it has lost a worker, a node or its controller."""
    trackers: dict[str, dict[str, Any]] = pydantic.Field(default_factory=dict)
    """[`tensorboard`, `wandb` or `mlflow`](running.md#monitoring), as a name, a list, or options by name."""
    output: str
    """The run folder. By default it is `runs/` and the job file's name."""
    cluster: ClusterSettings = ClusterSettings()
    """The devices."""
    workload: WorkloadSettings | None = None
    """Lengths to plan for."""
    plan: Literal["search", "symmetric", "colocated"] | str | dict[str, Any] = "search"
    """`search`, `symmetric`, `colocated`, the path of a saved plan, or [pinned calls](planner.md#pinning-calls)."""
    replan: bool = True
    """Whether the run may [change its plan](rollouts.md#replanning) as it measures itself."""
    streaming: bool | None = None
    """Whether responses [stream](rollouts.md#streaming) to later calls. By default they do where that gains."""

    _written: list[WrittenText] = pydantic.PrivateAttr(default_factory=list)

    @pydantic.field_validator("trackers", mode="before")
    @classmethod
    def _from_names(cls, given: Any) -> Any:
        given = [given] if isinstance(given, str) else given
        given = dict.fromkeys(map(str, given)) if isinstance(given, list) else given
        if not isinstance(given, Mapping):
            return given
        if unknown := given.keys() - set(TRACKERS):
            raise ValueError(unknown_name("tracker", unknown.pop(), TRACKERS))
        return {name: {} if chosen is None else chosen for name, chosen in given.items()}

    def but(self, **changes: Any) -> Self:
        """Returns a copy with some keys changed. Raises JobError if a key or its value is wrong."""
        changed = super().but(**changes)
        changed._written = self._written  # noqa: SLF001
        return changed

    def as_written(self, **options: Any) -> dict[str, Any]:
        """Returns its settings as they may be stored, with each `${env:NAME}` in place of that variable's value.

        It takes the options of pydantic's `model_dump`.
        """
        settings = self.model_dump(mode="json", **options)
        return map_texts(partial(text_as_written, self._written), settings)

    @classmethod
    def from_written(cls, settings: dict[str, Any], written: list[WrittenText]) -> Self:
        """From settings whose variables have been filled in, and what each of those texts was before."""
        remember_secrets(map_texts(partial(text_as_written, written), settings))
        job = parse_settings(cls, settings, "")
        job._written = written  # noqa: SLF001
        remember_secrets(job.as_written())  # also what the short forms hid
        return job

    def experiment(self, *, evaluation_only: bool = False, model: str | None = None) -> Experiment:
        """Returns the experiment that it describes, or only the part that evaluation needs. Raises JobError.

        `model` takes the place of the model that the job trains. Its reference stays the one that the job starts from.
        """
        graph = self._graph(self.models) if model is None else self._graph_with(model)
        if evaluation_only:
            graph.definition = graph.definition.for_evaluation()
        return Experiment(
            graph,
            self.data,
            batch_size=self.batch_size,
            steps=self.steps,
            epochs=self.epochs if self.steps or self.epochs else 1,
            whole_batches=self.whole_batches,
            seed=self.seed,
            dtype=self.dtype,
            workload=self.workload,
            evaluation=self.evaluation,
        )

    def _graph_with(self, path: str) -> Graph:
        lead = "actor" if "actor" in self.models else next(iter(self.models), "actor")
        start = self.models.get(lead, Model())
        graph = self._graph(self.models | {lead: start.but(path=path, revision=None, lora=None)})
        models = graph.definition.models
        for role, defined in models.items():
            inherits = (
                role != lead and defined.config.path == path and not self.models.get(role, Model()).path
            )
            if inherits and role not in graph.definition.reward_roles:
                config = defined.config.but(path=start.path, revision=start.revision)
                models[role] = replace(defined, config=config, follows=None)
        return graph

    def _graph(self, models: Mapping[str, Model]) -> Graph:
        name, given = self.algorithm.name, dict(self.algorithm.model_extra or {})
        if ":" in name:
            build = algorithm(load_object(name))
        elif name in algorithms.__all__:
            build = getattr(algorithms, name)
        else:
            raise JobError(f"algorithm.name: {unknown_name('algorithm', name, algorithms.__all__)}")
        if misplaced := given.keys() & {*model_roles(build), *SECTIONS, "domains"}:
            raise JobError(f"algorithm: {unknown_name('key', min(misplaced), option_names(build))}")
        if unknown := self.models.keys() - set(model_roles(build)):
            raise JobError(f"models: {name} has an {unknown_name('role', min(unknown), model_roles(build))}")
        takes = inspect.signature(build).parameters
        if self.rewards and "rewards" not in takes:
            raise JobError(f"rewards: {name} uses no rewards. Remove them.")
        given |= {key: getattr(self, key) for key in SECTIONS if key in takes and getattr(self, key)}
        if self.domains:
            given["domains"] = self._all_domains()
        try:
            graph = build(**models, **given)
        except JobError:
            raise
        except Exception as error:
            raise JobError(
                f"algorithm.name: {name} failed to build its graph:\n{user_traceback(error)}"
            ) from None
        if not isinstance(graph, Graph):
            raise JobError(f"algorithm.name: {name} must return a Graph, but returned {graph!r:.80}.")
        return graph

    def _all_domains(self) -> dict[str, Domain]:
        """Held-out sets outside any domain are drawn and scored with the job's own settings."""
        if self.data.eval is None and not self.evaluation.sets:
            return self.domains
        if OTHER_SETS in self.domains:
            raise JobError(
                f"domains.{OTHER_SETS}: that name is for the rows of data.eval and evaluation.sets. Choose another."
            )
        return self.domains | {OTHER_SETS: Domain(weight=0)}


def load_job(path: str | os.PathLike, overrides: Sequence[str] = ()) -> Job:
    """Reads a job file. Paths in it are relative to it; `output`, and paths in overrides, to the working directory.

    `${env:NAME}` in any text is that environment variable.

    Args:
        path: The YAML file.
        overrides: As on the command line, such as "models.actor.lr=1e-6".

    Returns:
        The job. Its keys are attributes, and `experiment()` gives what `rlhf-ray train` would run.

    Raises:
        JobError: The file cannot be read, or a key or its value is wrong.
    """
    path = Path(path)
    try:
        with path.open("rb") as file:
            raw = read_yaml(file.read(MAX_BYTES + 1), str(path))
    except OSError as error:
        raise JobError(f"The job file {path} cannot be read: {error.strerror}.") from None
    if not isinstance(raw, dict):
        raise JobError(f"{path} must hold keys and values, such as `algorithm: {{name: ppo}}`.")
    texts = JobTexts()
    raw = texts.resolve(raw, path.absolute().parent, "")
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise JobError(f"An override is dotted.key=value, but got {override!r}.")
        if key.count(".") > MAX_DEPTH:
            raise JobError(f"The key of an override has more parts than the limit of {MAX_DEPTH}.")
        _set(raw, key, texts.resolve(read_yaml(text, f"The override {key}"), Path.cwd(), key))
        if key in ("steps", "epochs"):  # either replaces the other
            raw.pop("epochs" if key == "steps" else "steps", None)
    raw = {key: value for key, value in raw.items() if value is not None or key == "checkpoint_every"}
    raw["output"] = texts.absolute("output", str(raw.get("output", f"runs/{path.stem}")))
    raw = texts.with_judges_anchored(raw)
    texts.refuse_unset(raw)
    return Job.from_written(raw, texts.written)


def _set(raw: dict, dotted: str, value: Any) -> None:
    here: Any = raw
    parts = dotted.split(".")
    for depth, part in enumerate(parts):
        key: Any = part
        if isinstance(here, list):
            if not part.isdigit() or int(part) >= len(here):
                raise JobError(
                    f"The override {dotted}: {'.'.join(parts[:depth])} is a list of {len(here)}, counted from 0."
                )
            key = int(part)
        if depth == len(parts) - 1:
            here[key] = value
            return
        inner = here[key] if isinstance(here, list) else here.get(key)
        if not isinstance(inner, dict | list):  # a short form, or nothing yet
            outer = as_job_key(".".join(parts[: depth + 1]))
            short = {"algorithm": "name", "data": "train", "models": "path"}.get(outer.partition(".")[0])
            if outer == "generation.environment":
                short = "class"
            elif outer.startswith("rewards.") and outer.endswith(".judge"):
                short = "model"
            here[key] = {short: inner} if short and inner is not None else {}
        here = here[key]
