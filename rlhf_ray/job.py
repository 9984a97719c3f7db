"""The job file: reading it, its overrides, and the experiment that it describes."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import pydantic
import yaml
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from planner.cluster import HEADROOM, Cluster

from . import algorithms
from .algorithms.arguments import SECTIONS, algorithm, options, roles
from .data import resolve_source
from .errors import JobError
from .experiment import Dtype, Experiment
from .graph import Graph
from .hardware import local_cluster, ray_cluster
from .settings import Data, Generation, Model, Reward, Settings, Workload, parse, unknown
from .user_code import load_object, user_traceback

TRACKERS = ("tensorboard", "wandb", "mlflow")


class Algorithm(Settings):
    """Its other keys are the options of the algorithm that it names."""

    model_config = pydantic.ConfigDict(extra="allow")
    name: str

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given


class Devices(Settings):
    """What is left out is what is there."""

    nodes: PositiveInt | None = None
    devices_per_node: PositiveInt | None = None
    device: str | dict[str, Any] | None = None
    headroom: float = pydantic.Field(default=HEADROOM, ge=0, le=0.9)
    wait_seconds: NonNegativeFloat = 30
    call_timeout: PositiveFloat = 1800

    def resolve(self, on_ray: bool = False) -> Cluster:
        """On the Ray cluster that is connected, or else on this machine."""
        if self.device and self.devices_per_node:
            return Cluster(self.nodes or 1, self.devices_per_node, self.device, self.headroom)  # type: ignore[arg-type]
        found = ray_cluster(cpu=self.device == "cpu") if on_ray else local_cluster()
        nodes = self.nodes or (1 if self.devices_per_node else found.nodes)
        width = self.devices_per_node or found.devices_per_node
        return Cluster(nodes, width, self.device or found.device, self.headroom)  # type: ignore[arg-type]


class Job(Settings):
    algorithm: Algorithm
    models: dict[str, Model]
    rewards: list[Reward] = pydantic.Field(default_factory=list)
    data: Data = Data()
    generation: Generation = Generation()
    batch_size: PositiveInt = 16
    steps: PositiveInt | None = None
    epochs: PositiveInt | None = None
    seed: NonNegativeInt = 0
    dtype: Dtype = "auto"
    eval_every: NonNegativeInt | None = None
    checkpoint_every: NonNegativeInt | None = 100
    keep_checkpoints: PositiveInt = 2
    max_restarts: NonNegativeInt = 3
    trackers: dict[str, dict[str, Any]] = pydantic.Field(default_factory=dict)  # options, by tracker
    output: str
    cluster: Devices = Devices()
    workload: Workload | None = None
    plan: Literal["search", "symmetric"] | str | dict[str, Any] = "search"
    replan: bool = True
    streaming: bool | None = None

    @pydantic.field_validator("trackers", mode="before")
    @classmethod
    def _from_names(cls, given: Any) -> Any:
        given = [given] if isinstance(given, str) else given
        given = dict.fromkeys(map(str, given)) if isinstance(given, list) else given
        if not isinstance(given, Mapping):
            return given
        for name in given.keys() - set(TRACKERS):
            raise ValueError(unknown("tracker", name, TRACKERS))
        return {name: {} if chosen is None else chosen for name, chosen in given.items()}

    def experiment(self) -> Experiment:
        return Experiment(
            self._graph(),
            self.data,
            batch_size=self.batch_size,
            steps=self.steps,
            epochs=self.epochs if self.steps or self.epochs else 1,
            seed=self.seed,
            dtype=self.dtype,
            workload=self.workload,
        )

    def _graph(self) -> Graph:
        name, given = self.algorithm.name, dict(self.algorithm.model_extra or {})
        if ":" in name:
            build = algorithm(load_object(name))
        elif name in algorithms.__all__:
            build = getattr(algorithms, name)
        else:
            raise JobError(f"algorithm.name: {unknown('algorithm', name, algorithms.__all__)}")
        for key in given.keys() & {*roles(build), *SECTIONS}:
            raise JobError(f"algorithm: {unknown('key', key, options(build))}")
        for role in self.models.keys() - set(roles(build)):
            raise JobError(f"models: {name} has an {unknown('role', role, roles(build))}")
        takes = inspect.signature(build).parameters
        if self.rewards and "rewards" not in takes:
            raise JobError(f"rewards: {name} uses no rewards. Remove them.")
        given |= {key: getattr(self, key) for key in SECTIONS if key in takes and getattr(self, key)}
        try:
            graph = build(**self.models, **given)
        except JobError:
            raise
        except Exception as error:
            raise JobError(
                f"algorithm.name: {name} failed to build its graph:\n{user_traceback(error)}"
            ) from None
        if not isinstance(graph, Graph):
            raise JobError(f"algorithm.name: {name} must return a Graph, but returned {graph!r:.80}.")
        return graph


def load_job(path: Path, overrides: Sequence[str] = ()) -> Job:
    """Paths in the file are relative to it; `output`, and paths in overrides, to the working directory."""
    try:
        raw = _read_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise JobError(f"The job file {path} cannot be read: {error.strerror}.") from None
    if not isinstance(raw, dict):
        raise JobError(f"{path} must hold keys and values, such as `algorithm: {{name: ppo}}`.")
    raw = _anchor(raw, path.absolute().parent, "")
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise JobError(f"An override is dotted.key=value, but got {override!r}.")
        _set(raw, key, _anchor(_read_yaml(text, f"The override {key}"), Path.cwd(), key))
        if key in ("steps", "epochs"):  # either replaces the other
            raw.pop("epochs" if key == "steps" else "steps", None)
    raw = {key: value for key, value in raw.items() if value is not None or key == "checkpoint_every"}
    raw["output"] = str(Path(str(raw.get("output", f"runs/{path.stem}"))).expanduser().absolute())
    return parse(Job, raw, "")


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, and reads 1e-5 as a number, which YAML 1.1 takes for text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"the key {key.value!r} is repeated", problem_mark=key.start_mark
                )
            seen.add(key.value if isinstance(key, yaml.ScalarNode) else None)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def _read_yaml(text: str | bytes, what: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise JobError(f"{what}{line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise JobError(f"{what}: not valid YAML in UTF-8: {str(error).splitlines()[0]}") from None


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
            short = {"algorithm": "name", "data": "train", "models": "path"}.get(parts[0])
            here[key] = {short: inner} if short and inner is not None else {}
        here = here[key]


def _anchor(value: Any, folder: Path, key: str) -> Any:
    """Makes absolute each path in the value of a dotted key."""
    if isinstance(value, Mapping):
        return {name: _anchor(inner, folder, f"{key}.{name}".lstrip(".")) for name, inner in value.items()}
    if isinstance(value, list):
        return [_anchor(inner, folder, f"{key}.{index}") for index, inner in enumerate(value)]
    if not isinstance(value, str):
        return value
    here = folder / Path(value).expanduser()
    if re.fullmatch(r"data(\.(train|eval))?(\.\d+)?", key):
        return resolve_source(value, folder)
    if re.fullmatch(r"models\.\w+(\.path)?|rewards\.\d+\.model", key):
        is_hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", value) and not here.exists()
        return value if is_hub_name else os.path.normpath(here)
    if re.fullmatch(r"algorithm(\.name)?|rewards\.\d+\.function", key):
        return str(here) if ".py:" in value else value
    if key == "data.chat_template" and value.endswith(".jinja"):
        return str(here)
    return str(here) if key == "plan" and value not in ("search", "symmetric") else value
