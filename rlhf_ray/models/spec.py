"""A model as the driver describes it to workers. Importing this loads neither torch nor transformers."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from planner.errors import PlanError
from planner.model import ModelShape, why_stock

from ..errors import JobError
from .families import FAMILIES, Family, Numerics, numerics
from .files import read_config

Head = Literal["lm", "value", "classifier"]


@dataclass(frozen=True)
class Lora:
    """Each target's weight W becomes W + alpha / rank * B A, as in PEFT."""

    rank: int
    alpha: float | None = None  # None is the rank
    targets: tuple[str, ...] = ()  # such as q_proj; none means every projection but the experts'

    @property
    def scale(self) -> float:
        return 1.0 if self.alpha is None else self.alpha / self.rank


@dataclass(frozen=True)
class ModelSpec:
    path: str
    shape: ModelShape
    config_json: str
    head: Head = "lm"
    fresh_head: bool = False  # drawn from the seed, because the checkpoint has none that fits
    seed: int = 0
    lora: Lora | None = None
    balance_coef: float = 0.0  # weight of the experts' load-balancing loss
    trust_remote_code: bool = False
    label_names: tuple[str, ...] = ()
    notice: str | None = None  # why it runs on the stock path

    @property
    def config(self) -> dict[str, Any]:
        return json.loads(self.config_json)

    @cached_property
    def family(self) -> Family:
        return FAMILIES[self.config["model_type"]]

    @cached_property
    def numerics(self) -> Numerics:
        """`check_weights` fills this in and it is pickled along, so workers need not import transformers."""
        return numerics(self.config, self.shape)


def describe(
    path: str,
    *,
    head: Head,
    seed: int = 0,
    lora: Lora | None = None,
    trust_remote_code: bool = False,
    balance_coef: float | None = None,
    stock: bool = False,
) -> ModelSpec:
    """Describe a folder or Hub model from its config.json alone.

    A "value" head has one output, and is the checkpoint's own if that is a one-label classifier. `stock` asks
    for the stock forward pass. By default the load-balancing loss is on where transformers would add it.
    """
    path = str(Path(path).resolve()) if Path(path).is_dir() else str(path)
    config = read_config(path)
    names = _label_names(config)
    if head == "classifier" and not names:
        raise JobError(
            f"Model {path} is not a sequence classifier, so its scores would come from a random head. "
            "Give a trained reward model, such as the export of a reward_model job."
        )
    fresh = head == "value" and len(names) != 1
    names = () if head == "lm" else ("LABEL_0",) if fresh else names
    reason = why_stock(config)
    if stock or (trust_remote_code and config.get("auto_map")):
        reason = reason or ("the job asks for that" if stock else "it brings its own code")
    rank, targets = (lora.rank, tuple(lora.targets)) if lora else (0, ())
    try:
        shape = ModelShape.from_config(config, len(names), rank, () if reason else targets)
    except PlanError as error:
        raise JobError(f"Model {path}: {error}") from None
    if balance_coef is None:
        balance_coef = (
            config.get("router_aux_loss_coef", 0.001) if config.get("output_router_logits") else 0.0
        )
    spec = ModelSpec(
        path, shape, json.dumps(config), head, fresh, seed, lora, balance_coef, trust_remote_code, names
    )
    if reason is None:
        return spec
    from .stock import list_tensors

    notice = f"{path} runs on its stock forward pass, data-parallel only, because {reason}."
    if balance_coef and shape.experts:
        notice += " It gets no load-balancing loss."
    shape = replace(shape, splittable=False, lora_targets=targets, stock_tensors=list_tensors(spec))
    return replace(spec, shape=shape, notice=notice, balance_coef=0.0)


def check_weights(spec: ModelSpec) -> None:
    """Fetch the weights, and raise JobError unless they are whole and we compute what transformers does."""
    from .checks import check

    check(spec)


def _label_names(config: dict[str, Any]) -> tuple[str, ...]:
    """The labels of a sequence classifier; none for any other model."""
    classes = [*(config.get("architectures") or ()), *(config.get("auto_map") or ())]
    if not any(name.endswith("ForSequenceClassification") for name in classes):
        return ()
    labels = config.get("id2label") or {n: f"LABEL_{n}" for n in range(config.get("num_labels", 2))}
    return tuple(str(labels[key]) for key in sorted(labels, key=int))
