"""From a model's config.json to its spec. For a known family this loads neither torch nor transformers."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from planner.errors import PlanError
from planner.shapes.families import FAMILIES
from planner.shapes.model import ModelShape, text_config, why_stock
from planner.shapes.towers import TowerShape

from ..errors import JobError
from .checkpoint.files import config_file, read_json
from .forward_constants import config_object
from .spec import HeadKind, LoraSpec, ModelSpec
from .vision.describe import read_processor, why_blind

TRAINED_HERE = "rlhf_ray_scores_at_turn_end"  # a key of an exported classifier's config
_SIZE_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "vocab_size",
    "max_position_embeddings",
)


def describe_model(
    path: str,
    *,
    head: HeadKind,
    revision: str | None = None,
    seed: int = 0,
    lora: LoraSpec | None = None,
    trust_remote_code: bool = False,
    balance_coef: float | None = None,
    router_z_coef: float = 0.0,
    stock: bool = False,
    train_vision: bool | Literal["auto"] = False,
    max_image_pixels: int | None = None,
) -> ModelSpec:
    """Describe a folder or Hub model from its config.json alone.

    A "value" head has one output, and is the checkpoint's own if that is a one-label classifier. `stock` asks
    for the stock forward pass. By default the load-balancing loss is on where transformers would add it.
    """
    path = str(Path(path).resolve()) if Path(path).is_dir() else str(path)
    if revision and Path(path).is_dir():
        raise JobError(f"Model {path} is a folder, so it has no `revision`. That is for a Hub name.")
    file = config_file(path, revision)
    config = read_json(file)
    names = _label_names(config)
    if head == "classifier" and not names:
        raise JobError(
            f"Model {path} is not a sequence classifier, so its scores would come from a random head. "
            "Give a trained reward model, such as the export of a reward_model job."
        )
    fresh = head == "value" and len(names) != 1
    names = () if head == "lm" else ("LABEL_0",) if fresh else names
    reason = why_stock(config)
    native = reason is None and FAMILIES[config["model_type"]].native_type
    if stock or (trust_remote_code and config.get("auto_map") and not native):
        reason = reason or ("the job asks for that" if stock else "it brings its own code")
    rank, targets = (lora.rank, tuple(lora.targets)) if lora else (0, ())
    try:
        sized = config if config.get("model_type") in FAMILIES else _with_sizes(config)
        shape = ModelShape.from_config(sized, len(names), rank, () if reason else targets)
    except PlanError as error:
        raise JobError(f"Model {path}: {error}") from None
    if balance_coef is None:
        balance_coef = (
            config.get("router_aux_loss_coef", 0.001) if config.get("output_router_logits") else 0.0
        )
    spec = ModelSpec(
        path, shape, json.dumps(config), head, fresh, seed, lora, balance_coef, trust_remote_code, names
    )
    # The first release left no such key, but its exports lie in their runs.
    in_run = file.parent.parent.name == "export" and (file.parent.parent.parent / "run.json").exists()
    commit = None if Path(path).is_dir() else file.parent.name
    spec = replace(spec, commit=commit, scores_at_turn_end=bool(config.get(TRAINED_HERE)) or in_run)
    if router_z_coef and (reason or not shape.experts):
        raise JobError(f"router_z_coef needs a model with experts of a known family, which {path} is not.")
    spec = replace(spec, router_z_coef=router_z_coef)
    if reason is not None:
        from .stock import stock_shape

        notice = f"{path} runs on its stock forward pass, data-parallel only, because {reason}."
        if balance_coef and shape.experts:
            notice += " It gets no load-balancing loss."
        shape = replace(shape, tower=TowerShape.from_config(config, shape.hidden))
        shape = replace(stock_shape(replace(spec, shape=shape)), lora_targets=targets)
        spec = replace(spec, shape=shape, notice=notice, balance_coef=0.0)
    spec = replace(spec, processor=read_processor(spec, max_image_pixels))
    if train_vision == "auto" and spec.shape.tower is None:
        return spec
    if train_vision and spec.processor is None:
        raise JobError(f"train_vision is true, but {why_blind(spec)}.")
    return with_trained_tower(spec) if train_vision else spec


def with_trained_tower(spec: ModelSpec) -> ModelSpec:
    """A known family's tower then joins its logical tensors, as transformers lists them."""
    assert spec.shape.tower
    tower = replace(spec.shape.tower, trained=True)
    if spec.shape.splittable:
        from .vision.tower import list_tower_tensors

        tower = replace(tower, tensors=list_tower_tensors(spec))
    return replace(spec, shape=replace(spec.shape, tower=tower))


def _with_sizes(config: dict[str, Any]) -> dict[str, Any]:
    """Its language model's config, with the sizes that transformers finds under other keys or by default."""
    from transformers import CONFIG_MAPPING

    if config.get("model_type") not in CONFIG_MAPPING:
        return config
    found = text_config(config) | {"model_type": ""}
    with suppress(Exception):  # the stock path reads the config again, and says what is wrong with it
        text = config_object(config).get_text_config(decoder=True)
        for key in _SIZE_KEYS:
            found |= {key: size} if isinstance(size := getattr(text, key, None), int) else {}
    # One that is made of several models is priced as the deepest of them.
    parts = [part for part in config.values() if isinstance(part, dict) and part.get("num_hidden_layers")]
    deepest = max(parts, key=lambda part: part["num_hidden_layers"], default={})
    return found if found.get("num_hidden_layers") else deepest | found


def _label_names(config: dict[str, Any]) -> tuple[str, ...]:
    """The labels of a sequence classifier; none for any other model."""
    classes = [*(config.get("architectures") or ()), *(config.get("auto_map") or ())]
    if not any(name.endswith("ForSequenceClassification") for name in classes):
        return ()
    labels = config.get("id2label") or {n: f"LABEL_{n}" for n in range(config.get("num_labels", 2))}
    return tuple(str(labels[key]) for key in sorted(labels, key=int))
