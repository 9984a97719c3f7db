"""The keys under `models`."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from .base import Fraction, StrictSettings, as_path


class LoraSettings(StrictSettings):
    """Low-rank adapters, as in PEFT."""

    rank: Annotated[int, Field(gt=0, le=2**16)]
    """The rank of each adapter."""
    alpha: PositiveFloat | None = None
    """An adapter's output is scaled by `alpha` over `rank`. By default it equals the rank."""
    targets: list[str] | None = None
    """Modules to adapt, such as `q_proj`. The default, `all-linear`, is each projection of attention and the FFN."""

    @pydantic.field_validator("targets", mode="before")
    @classmethod
    def _all_linear(cls, given: Any) -> Any:
        """PEFT's word for the default."""
        return None if given in ("all-linear", ["all-linear"]) else given


class Model(StrictSettings):
    """A model's weights and, if it is trained, its AdamW optimizer. A bare string is short for `path`."""

    path: str | None = None
    """A folder or a Hub name. `critic` and `ref` take the actor's by default."""
    revision: str | None = None
    """For a Hub name: a branch, a tag or a commit. A run keeps the commit that it began with."""
    trust_remote_code: bool = False
    """Whether to run code that comes with the model."""
    stock: bool = False
    """Whether to run transformers' own forward pass even for a known family. It is data-parallel only."""
    lora: LoraSettings | None = None
    """Trains adapters instead of all the weights."""
    train_vision: bool | Literal["auto"] = False
    """Whether its [vision tower](images.md#the-tower) is trained too, in full even with `lora`. With `auto` it is, if
    the model has one."""
    ema: Annotated[float, Field(ge=0, lt=1)] | None = None
    """For `ref` only. After each step, `ref = ema * ref + (1 - ema) * actor`."""
    balance_coef: NonNegativeFloat | None = None
    """The weight of the experts' load-balancing loss. By default it is as in transformers."""
    router_z_coef: NonNegativeFloat = 0.0
    """The weight of the routers' [z-loss](models.md#mixture-of-experts)."""
    lr: NonNegativeFloat = 1e-5
    """The learning rate."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    """Adam's decay rates."""
    eps: PositiveFloat = 1e-8
    """Adam's epsilon."""
    weight_decay: NonNegativeFloat = 0.0
    """It applies to matrices alone."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Gradients are clipped to this norm. `null` turns clipping off."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """`constant`, `linear` or `cosine`."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the learning rate rises to `lr`."""
    warmup_ratio: Fraction = 0.0
    """In place of `warmup_steps`: their share of the schedule, rounded down."""
    warmup_from_zero: bool = False
    """Whether the first step has a learning rate of 0, as in transformers. By default the warm-up is one step ahead."""
    decay_steps: PositiveInt | None = None
    """The step at which the schedule ends. By default it is the run's last."""
    min_lr_ratio: Fraction = 0.0
    """The share of `lr` at which the schedule ends."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_path(cls, given: Any) -> Any:
        if isinstance(given, Mapping):
            return {key: as_path(value) for key, value in given.items()}
        return given if isinstance(given, cls) else {"path": as_path(given)}

    @pydantic.model_validator(mode="after")
    def _one_warmup(self) -> Self:
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("give warmup_steps or warmup_ratio, not both")
        return self

    def lr_at(self, step: int, steps: float | None) -> float:
        """The learning rate of a step, counted from 1, in a run of `steps`."""
        end = self.decay_steps or steps
        warmup_steps = self.warmup_steps or int(self.warmup_ratio * (end or 0))
        if step <= warmup_steps:
            risen = step - 1 if self.warmup_from_zero else step
            return self.lr * risen / warmup_steps
        if self.schedule == "constant" or end is None:
            return self.lr
        progress = min(1.0, (step - 1 - warmup_steps) / max(1, end - warmup_steps))
        left = 1 - progress if self.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return self.lr * (self.min_lr_ratio + (1 - self.min_lr_ratio) * left)
