"""Writing a model that plain transformers loads, a few whole tensors at a time."""

import json
import logging
import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from planner.geometry.shards import is_trained, logical_tensors
from planner.shapes.towers import TOWER_PREFIX

from ..checkpoint.files import find_model_file, generation_config, stated_stop_ids
from ..checkpoint.naming import stock_stored_name, stored_parts
from ..checkpoint.stored import StoredWeights
from ..describe import TRAINED_HERE
from ..spec import ModelSpec
from ..vision.describe import processor_template, write_processor_files
from ..vision.tower import VisionTower
from .merging import merge_adapters

log = logging.getLogger(__name__)

EXPORT_FILE_ELEMENTS = 2**30  # the most in one exported file, unless a single layer has more
SINGLE_FILE_ELEMENTS = 2**28  # a model this small is one file
_PEFT_PREFIX = "base_model.model."
_NOTABLE_ERROR = 0.01  # of merging, as a share of the update
_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_METADATA = {"format": "pt"}


def export_files(spec: ModelSpec, devices: int) -> list[list[str]]:
    """Logical tensors by file. A layer stays whole, and a file is a fraction of a device's share."""
    sizes = {name: math.prod(dims) for name, dims in logical_tensors(spec.shape).items()}
    total = sum(sizes.values())
    limit = total if total <= SINGLE_FILE_ELEMENTS else min(EXPORT_FILE_ELEMENTS, total // devices // 4)
    files: list[list[str]] = [[]]
    for _, group in groupby(sizes, lambda name: name.split(".")[1] if name.startswith("layers.") else name):
        names = list(group)
        if files[-1] and sum(sizes[name] for name in files[-1] + names) > limit:
            files.append([])
        files[-1] += names
    return files


def checkpoint_tensors(spec: ModelSpec, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """A whole logical tensor as the checkpoint has it. A tied head is not repeated."""
    if not spec.shape.splittable:
        yield stock_stored_name(name), tensor
        return
    found: dict[str, list[Tensor]] = {}
    stored = sorted(stored_parts(spec, name, tuple(tensor.shape)), key=lambda part: part.start)
    for part in stored:
        matrix = tensor if part.expert is None else tensor[part.expert]
        found.setdefault(part.name, []).append(matrix[part.rows.start : part.rows.stop])
    for key, rows in found.items():
        whole = rows[0] if len(rows) == 1 else torch.cat(rows)
        yield key, whole.mT if stored[0].transposed else whole


def write_shard(
    spec: ModelSpec, tensors: Mapping[str, Tensor], folder: str | Path, index: int, count: int
) -> dict[str, str]:
    """Write shard `index` (from 0) of `count`, and give its part of the weight map.

    With LoRA, `tensors` holds each adapter together with the weight that it adapts.
    """
    file = "model.safetensors" if count == 1 else f"model-{index + 1:05}-of-{count:05}.safetensors"
    merged = merge_adapters(spec, tensors)
    stored = dict(pair for item in merged.tensors.items() for pair in checkpoint_tensors(spec, *item))
    _save(stored, Path(folder, file))
    if spec.lora:
        squares = {"update_square": str(merged.update_square), "error_square": str(merged.error_square)}
        _save(_peft_tensors(spec, tensors), Path(folder, "adapter", f"part-{index}.safetensors"), squares)
    return dict.fromkeys(stored, file)


def write_adapter(spec: ModelSpec, tensors: Mapping[str, Tensor], folder: Path) -> None:
    """All trained logical tensors of a LoRA model, as a folder that PEFT and vLLM load."""
    _write_peft_folder(spec, _peft_tensors(spec, tensors), folder)


def adapted_modules(spec: ModelSpec) -> list[str]:
    """The names in transformers of the modules that have an adapter."""
    tensors = logical_tensors(spec.shape).items()
    outlines = {name: torch.empty(dims, device="meta") for name, dims in tensors if name.endswith("lora_a")}
    return sorted(
        name.removeprefix(_PEFT_PREFIX).removesuffix(".lora_A.weight")
        for name in _peft_tensors(spec, outlines)
        if name.endswith(".lora_A.weight")
    )


def finish_export(
    spec: ModelSpec,
    folder: str | Path,
    weight_map: Mapping[str, str],
    tokenizer: Any = None,
    stop_ids: Sequence[int] = (),
) -> None:
    """Write all but the weights. `tokenizer` is by default the model's own. `stop_ids` end its trained turns."""
    from transformers import AutoTokenizer

    folder, config, weight_map = Path(folder), spec.config, dict(weight_map)
    if not spec.shape.splittable:
        config |= _finish_stock(spec, folder, weight_map)
    else:
        config.pop("quantization_config", None)
        config.pop("auto_map", None)
        config["model_type"] = spec.family.native_type or config["model_type"]
        if spec.shape.labels:
            config["architectures"] = [f"{spec.family.classes}ForSequenceClassification"]
    with safe_open(folder / min(weight_map.values()), "pt") as opened:
        kinds = {opened.get_slice(key).get_dtype() for key in opened.keys()}  # noqa: SIM118
    config.pop("torch_dtype", None)
    config["dtype"] = next(name for kind, name in _DTYPES.items() if kind in kinds)
    if spec.shape.splittable and spec.family.carries:
        _carry_over(spec, folder, weight_map, getattr(torch, config["dtype"]))
    files = sorted(set(weight_map.values()))
    if files != ["model.safetensors"]:
        size = sum((folder / file).stat().st_size for file in files)
        _write(
            folder / "model.safetensors.index.json",
            {"metadata": {"total_size": size}, "weight_map": weight_map},
        )

    if spec.shape.tower:
        write_processor_files(spec, folder)
    if tokenizer is None:
        tokenizer = AutoTokenizer.from_pretrained(
            spec.path, revision=spec.commit, trust_remote_code=spec.trust_remote_code
        )
        tokenizer.chat_template = processor_template(spec) or tokenizer.chat_template
    # Saved with the tokenizer, these would override the sizes in the processor's files.
    for key in ("min_pixels", "max_pixels", "size") if spec.processor else ():
        tokenizer.init_kwargs.pop(key, None)
    own_pad = tokenizer.pad_token
    if spec.shape.labels:
        config.pop("num_labels", None)
        config["id2label"] = dict(enumerate(spec.label_names))
        config["label2id"] = {name: number for number, name in enumerate(spec.label_names)}
        config[TRAINED_HERE] = True
        config["pad_token_id"] = _pad_id(tokenizer, config, stop_ids)
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(config["pad_token_id"])
    else:
        generation = generation_config(spec.path, spec.commit)
        stated = stated_stop_ids(generation)
        if added := [token for token in stop_ids if token not in stated]:
            generation["eos_token_id"] = stated + added
        generation.pop("_from_model_config", None)  # with it, transformers may go back to config.json's ids
        _write(folder / "generation_config.json", generation)
    tokenizer.save_pretrained(folder)
    tokenizer.pad_token = own_pad
    _write(folder / "config.json", config)
    if spec.lora:
        _finish_adapter(spec, folder / "adapter")


def _carry_over(spec: ModelSpec, folder: Path, weight_map: dict[str, str], dtype: torch.dtype) -> None:
    """Copies what we do not train, such as a vision tower or a head for further tokens."""
    checkpoint, files, size = StoredWeights(spec), list[list[str]](), EXPORT_FILE_ELEMENTS
    alone = set(weight_map.values()) == {"model.safetensors"}
    for name, dims in checkpoint.dims.items():
        if name not in weight_map and not name.startswith((f"{spec.family.head}.", "score.")):
            if not files or (not alone and size + math.prod(dims) > EXPORT_FILE_ELEMENTS):
                files.append([])
                size = 0
            files[-1].append(name)
            size += math.prod(dims)
    for number, names in enumerate(files, 1):
        file = "model.safetensors" if alone else f"untrained-{number:05}-of-{len(files):05}.safetensors"
        tensors = {name: checkpoint.read(name) for name in names}
        tensors = {
            name: tensor.to(dtype) if tensor.ndim > 1 and tensor.dtype == torch.float32 else tensor
            for name, tensor in tensors.items()
        }
        _save(tensors | (load_file(folder / file) if alone else {}), folder / "carried.tmp")
        (folder / "carried.tmp").replace(folder / file)
        weight_map |= dict.fromkeys(names, file)


def _as_loaded(spec: ModelSpec, name: str) -> str:
    base = spec.family.loaded_base if spec.shape.splittable else None
    return name.replace(spec.family.base, base, 1) if base else name


def _pad_id(tokenizer: Any, config: Mapping[str, Any], stop_ids: Sequence[int]) -> int:
    """transformers scores the last token that is not padding, so padding must not be what ends a text."""
    stated = config.get("eos_token_id")
    ends = {None, tokenizer.eos_token_id, *stop_ids, *(stated if isinstance(stated, list) else [stated])}
    for candidate in (tokenizer.pad_token_id, tokenizer.unk_token_id, tokenizer.bos_token_id):
        if candidate not in ends:
            return candidate
    # The longest entry of a vocabulary is a freak that no text ends with.
    return max((len(token), number) for token, number in tokenizer.get_vocab().items() if number not in ends)[
        1
    ]


def _finish_stock(spec: ModelSpec, folder: Path, weight_map: dict[str, str]) -> dict[str, Any]:
    """Add what is not a parameter: stored buffers and the model's own code. Gives changes to the config."""
    from ..stock import StockModel, meta_model

    model = meta_model(spec).model
    names = set(model.state_dict()) & {name for name, _ in model.named_buffers()}
    if names:
        file, state = min(weight_map.values()), StockModel.load(spec, "auto").model.state_dict()
        _save(load_file(folder / file) | {name: state[name] for name in names}, folder / "buffers.tmp")
        (folder / "buffers.tmp").replace(folder / file)
        weight_map |= dict.fromkeys(names, file)
    if spec.trust_remote_code and (config := find_model_file(spec.path, "config.json", spec.commit)):
        for code in config.parent.glob("*.py"):
            shutil.copyfile(code, folder / code.name)
    return {"architectures": [type(model).__name__]}


def _peft_tensors(spec: ModelSpec, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    has_tower = any(name.startswith(TOWER_PREFIX) for name in tensors)
    tower_names = VisionTower(spec, torch.float32).loaded_names() if has_tower else {}
    found = {}
    for name, tensor in tensors.items():
        if is_trained(spec.shape, name):
            for key, value in checkpoint_tensors(spec, name, tensor):
                found[_PEFT_PREFIX + (tower_names.get(name) or _as_loaded(spec, key))] = value
    return found


def _finish_adapter(spec: ModelSpec, folder: Path) -> None:
    """Joins the shards' parts, and says what merging has cost."""
    adapter: dict[str, Tensor] = {}
    update_square = 0.0
    error_square = 0.0
    for file in sorted(folder.glob("part-*.safetensors")):
        adapter |= load_file(file)
        with safe_open(file, "pt") as opened:
            update_square += float(opened.metadata()["update_square"])
            error_square += float(opened.metadata()["error_square"])
        file.unlink()
    _write_peft_folder(spec, adapter, folder)
    if error_square > _NOTABLE_ERROR**2 * update_square:
        log.warning(
            "Merging the LoRA adapter into bfloat16 weights lost precision: the update is kept on average, but "
            "rounding added noise of %.0f%% of its size. The export's `adapter` folder has the exact adapter.",
            100 * math.sqrt(error_square / update_square),
        )


def _write_peft_folder(spec: ModelSpec, adapter: Mapping[str, Tensor], folder: Path) -> None:
    _save(adapter, folder / "adapter_model.safetensors")
    modules = {name.removeprefix(_PEFT_PREFIX).rpartition(".")[0] for name in adapter}
    whole = {name.removeprefix("model.").split(".")[0] for name in modules if "lora_" not in name}
    assert spec.lora
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if spec.shape.labels else "CAUSAL_LM",
        "base_model_name_or_path": spec.path,
        "revision": spec.commit,
        "r": spec.lora.rank,
        "lora_alpha": spec.lora.scale * spec.lora.rank,
        "target_modules": adapted_modules(spec),
        "modules_to_save": sorted(whole) or None,
        "fan_in_fan_out": spec.shape.splittable and spec.family.transposed,
    }
    _write(folder / "adapter_config.json", config)


def _save(tensors: Mapping[str, Tensor], file: Path, metadata: Mapping[str, str] | None = None) -> None:
    """Views of one fused tensor are copied, since safetensors refuses tensors that share storage."""
    file.parent.mkdir(parents=True, exist_ok=True)
    own = {
        name: tensor.detach().to("cpu", copy=tensor.nbytes != tensor.untyped_storage().nbytes()).contiguous()
        for name, tensor in tensors.items()
    }
    save_file(own, file, {**_METADATA, **(metadata or {})})


def _write(file: Path, content: Mapping[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
