"""Heads that draft from a model's hidden states: telling one from a small model, and whether it suits a model.

EAGLE and EAGLE-3 heads have files of their own, as their authors, SpecForge or the speculators library write them.
An MTP head lies in the model's files. Importing this loads no torch.
"""

import json
import re
from collections.abc import Iterable
from typing import Literal

from planner.shapes.catalog import known_config, known_names
from planner.shapes.layers import Dims
from planner.shapes.model import ModelShape, text_config
from planner.shapes.stacks import Config

from ..errors import JobError
from .checkpoint.files import weight_files
from .drafter import DrafterSpec
from .spec import ModelSpec

# The types of model whose MTP head vLLM can run.
MTP_TYPES = (
    "deepseek_v3",
    "glm4_moe",
    "glm4_moe_lite",
    "nemotron_h",
    "qwen3_next",
    "qwen3_5_text",
    "qwen3_5_moe_text",
)
_MTP_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
_FIRST_EAGLE_TYPES = ("llama", "mistral", "deepseek_v3")  # of the layers that vLLM has for such a head
_OTHER_METHODS = re.compile(r"medusa|dflash|domino|dspark|peagle|mlpspeculator", re.IGNORECASE)
_FUSING_MATRIX = "fc.weight"  # takes the target's hidden states in, and no whole model has it
_OTHER_DRAFTERS = "Give a head that was trained for this model, a small model of its family, or `suffix`."


def is_head(path: str, commit: str | None, config: Config) -> bool:
    """The first EAGLE heads have the config of a model with one layer, so only their weights tell."""
    marks = ("speculators_model_type", "draft_vocab_size", "medusa_num_heads")
    names = _architectures(config)
    if any(mark in config for mark in marks) or "eagle" in names or _OTHER_METHODS.search(names):
        return True
    return config.get("num_hidden_layers") == 1 and _fusing_dims(path, commit) is not None


def head_method(config: Config) -> Literal["eagle", "eagle3"]:
    """As vLLM names it."""
    is_third = "eagle3" in _architectures(config) or "draft_vocab_size" in config
    return "eagle3" if is_third or "speculators_model_type" in config else "eagle"


def layer_config(config: Config) -> Config:
    """The part of a head's config that describes its layer."""
    return config.get("transformer_layer_config") or config


def describe_head(path: str, commit: str | None, config: Config, target: ModelSpec) -> DrafterSpec:
    """A head in files of its own. Raises JobError if vLLM cannot run it, or its config is for another model."""
    if not _is_runnable(config):
        raise JobError(
            f"{path} is a kind of head that does not run here. Those that do are EAGLE-3, and EAGLE with a "
            f"layer of the type {', '.join(_FIRST_EAGLE_TYPES)}."
        )
    difference = _first_difference(config, target.shape)
    if difference:
        raise JobError(
            f"{path} is a head for another model than {target.path}: {difference}. {_OTHER_DRAFTERS}"
        )
    return DrafterSpec("head", path, commit, json.dumps(config))


def may_have_own_head(target: ModelSpec) -> bool:
    """Not every config tells of an MTP head, so only `check_head_weights` shows that it is there."""
    config = text_config(target.config)
    if config["model_type"] == "nemotron_h":
        # Most of these have none, and vLLM looks for it only where the config says so.
        return bool(config.get("num_nextn_predict_layers"))
    return config["model_type"] in MTP_TYPES and all(config.get(key) != 0 for key in _MTP_COUNTS)


def describe_own_head(target: ModelSpec) -> DrafterSpec:
    """The model's MTP head."""
    if not may_have_own_head(target):
        raise JobError(f"it is mtp, but {target.path} has no MTP head. {_OTHER_DRAFTERS}")
    return DrafterSpec("mtp", target.path, target.commit)


def check_head_weights(head: DrafterSpec, target: ModelSpec) -> None:
    """Fetches a head's weights, and raises JobError unless they are whole and fit the target's hidden states."""
    try:
        problem = _weights_problem(head, target)
    except JobError as error:
        raise JobError(f"generation.drafter: {error}") from None
    if problem:
        raise JobError(f"generation.drafter: {problem}. {_OTHER_DRAFTERS}")


def own_head_tensors(target: ModelSpec, names: Iterable[str]) -> list[str]:
    """Of a model's stored tensors, those of its MTP head: under `mtp.`, or in a layer after the last."""
    found = []
    for name in names:
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        if name.startswith("mtp.") or (layer and int(layer[1]) >= target.shape.layers):
            found.append(name)
    return found


def _architectures(config: Config) -> str:
    return str(config.get("architectures") or "").lower()


def _is_runnable(config: Config) -> bool:
    if "speculators_model_type" in config:
        return config["speculators_model_type"] == "eagle3"
    if "medusa_num_heads" in config or _OTHER_METHODS.search(_architectures(config)):
        return False
    return head_method(config) == "eagle3" or config.get("model_type") in _FIRST_EAGLE_TYPES


def _first_difference(config: Config, target: ModelShape) -> str | None:
    """A tuned model has its base's shape, and so takes its base's head."""
    layer = layer_config(config)
    hidden = config.get("target_hidden_size") or layer.get("hidden_size")
    if hidden != target.hidden:
        return f"it reads hidden states of size {hidden}, and not {target.hidden}"
    if layer.get("vocab_size") != target.vocab:
        return f"its vocabulary has {layer.get('vocab_size')} rows, and not {target.vocab}"
    key = "eagle_aux_hidden_state_layer_ids"
    read_layers = config.get(key) or (config.get("eagle_config") or {}).get(key) or [0]
    if max(read_layers) > target.layers:
        return f"it reads layer {max(read_layers)}, of {target.layers}"
    verifier = ((config.get("speculators_config") or {}).get("verifier") or {}).get("name_or_path")
    known = known_config(verifier or "")
    if known:
        stated = ModelShape.from_config(known)
        if (stated.layers, stated.ffn, stated.experts) != (target.layers, target.ffn, target.experts):
            return f"it was trained for {verifier}"
        return None
    sibling = _sibling_of_width(layer.get("intermediate_size"), target)
    return f"its layer has the sizes of {sibling}" if sibling else None


def _sibling_of_width(ffn: int | None, target: ModelShape) -> str | None:
    """A well-known model that differs from the target by having that MLP.

    A head for a dense model nearly always copies its layer. One for a model with experts has any width.
    """
    if target.experts or ffn == target.ffn:
        return None
    for name in known_names():
        config = known_config(name) or {}
        sizes = (config.get("hidden_size"), config.get("vocab_size"), config.get("intermediate_size"))
        if sizes == (target.hidden, target.vocab, ffn):
            return name
    return None


def _weights_problem(head: DrafterSpec, target: ModelSpec) -> str | None:
    if head.kind == "mtp":
        if own_head_tensors(target, _stored_dims(head.path, head.commit)):
            return None
        return f"it is mtp, but the files of {target.path} have no MTP head"
    dims = _fusing_dims(head.path, head.commit)
    if dims is None:
        return f"{head.path} lacks {_FUSING_MATRIX}, which every EAGLE head has"
    if dims[-1] % target.shape.hidden:
        return f"{head.path} is a head for another model: it reads {dims[-1]} values, and not whole hidden states"
    return None


def _fusing_dims(path: str, commit: str | None) -> Dims | None:
    stored = _stored_dims(path, commit)
    return stored.get(_FUSING_MATRIX) or stored.get(f"model.{_FUSING_MATRIX}")


def _stored_dims(path: str, commit: str | None) -> dict[str, Dims]:
    from .checkpoint.stored import list_stored

    return {name: dims for file in weight_files(path, commit) for name, dims in list_stored(file).items()}
