"""A model as the driver describes it to workers. Importing this loads neither torch nor transformers."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from planner.shapes.families import FAMILIES, ModelFamily
from planner.shapes.model import ModelShape

from ..errors import JobError
from ..images.processors import ImageProcessor
from .forward_constants import ForwardConstants, forward_constants, image_config

HeadKind = Literal["lm", "value", "classifier"]


@dataclass(frozen=True)
class LoraSpec:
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
    head: HeadKind = "lm"
    fresh_head: bool = False  # drawn from the seed, because the checkpoint has none that fits
    seed: int = 0
    lora: LoraSpec | None = None
    balance_coef: float = 0.0  # weight of the experts' load-balancing loss
    trust_remote_code: bool = False
    label_names: tuple[str, ...] = ()
    notice: str | None = None  # why it runs on the stock path
    commit: str | None = None  # of a Hub model, so that every node loads the same
    scores_at_turn_end: bool = False  # a reward model trained here, whose texts end with their end token
    processor: ImageProcessor | None = None  # if it can read images
    router_z_coef: float = 0.0  # weight of the routers' z-loss

    @property
    def has_router_loss(self) -> bool:
        return bool(self.balance_coef or self.router_z_coef)

    @property
    def frozen_tower(self) -> str:
        """Names its tower, if that is a known family's and frozen. Models that agree in it share features."""
        if (
            self.processor is None
            or self.shape.trains_tower
            or not (self.shape.splittable or self.shape.is_tower)
        ):
            return ""
        return f"{self.path}@{self.commit}"

    @property
    def config(self) -> dict[str, Any]:
        return json.loads(self.config_json)

    @cached_property
    def family(self) -> ModelFamily:
        return FAMILIES[self.config["model_type"]]

    @cached_property
    def numerics(self) -> ForwardConstants:
        """`check_weights` fills this in and it is pickled along, so workers need not import transformers."""
        return forward_constants(self.config, self.shape)

    @cached_property
    def image_token_id(self) -> int:
        return image_config(self.config)["image_token_id"]

    def tower_alone(self) -> "ModelSpec":
        """The model of the call that encodes this one's images."""
        return replace(self, shape=self.shape.tower_alone(), lora=None)

    def label_index(self, label: int | str | None) -> int:
        """A classifier's class by its name or index. Of two, the second is the default: the positive one."""
        names = [name.lower() for name in self.label_names]
        if label is None and len(names) <= 2:
            return len(names) - 1
        if isinstance(label, int) and 0 <= label < len(names):
            return label
        if str(label).lower() in names:
            return names.index(str(label).lower())
        raise JobError(
            f"rewards: `label` must pick a class of {self.path}, by its index or as one of "
            f"{', '.join(self.label_names)}, but it is {label!r}."
        )
