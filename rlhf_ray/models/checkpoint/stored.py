"""The tensors of a checkpoint, as floats under one set of names, whichever way it stores them."""

import re
import zipfile
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from planner.geometry.shards import Box
from planner.shapes.model import Dims

from ...errors import JobError
from ..spec import ModelSpec
from .files import weight_files
from .naming import module_name

_FP4 = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0])
_FP8_SCALES = ("_scale_inv", "_scale")  # both multiply the stored values
_FUSED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|up|down)_proj")


class _Source(NamedTuple):
    stored: str
    expert: int | None = None  # its place in a tensor that holds all experts
    first_row: int = 0
    transposed: bool = False  # its last two dimensions


class TensorStore(Protocol):
    dims: dict[str, Dims]

    def read(self, name: str, box: Box) -> Tensor:
        """The dimensions that the box leaves out are whole."""


class WeightFiles:
    def __init__(self, spec: ModelSpec) -> None:
        listed = {file: list_stored(file) for file in weight_files(spec.path, spec.commit)}
        self.dims = {name: dims for names in listed.values() for name, dims in names.items()}
        self._files = {name: file for file, names in listed.items() for name in names}
        self._pickled = lru_cache(maxsize=1)(_unpickle)

    def read(self, name: str, box: Box) -> Tensor:
        file, slices = self._files[name], tuple(slice(*span) for span in box)
        if file.suffix != ".safetensors":
            return self._pickled(file)[name][slices]
        # Opened for each read, so that the pages it maps do not add up in this process.
        with safe_open(file, "pt") as opened:
            return opened.get_slice(name)[slices] if box else opened.get_tensor(name)


class StoredWeights:
    """The stored tensors of a model of a known family, under the names that `naming` gives."""

    def __init__(self, spec: ModelSpec, store: TensorStore | None = None) -> None:
        family, self._path, store = spec.family, spec.path, store or WeightFiles(spec)
        self._stored, self._raw = store.dims, store.read
        self._block = _stated_block(spec.config.get("quantization_config") or {})
        names = {stored: _renamed(stored, spec) for stored in self._stored}
        if not any(
            name.startswith(f"{family.base}.") for name in names.values()
        ):  # saved from the base model
            outside = (family.head, "score", *(family.vision.modules.values() if family.vision else ()))
            names = {
                stored: name if name.startswith(outside) else f"{family.base}.{name}"
                for stored, name in names.items()
            }
        self.dims: dict[str, Dims] = {}
        self._sources: dict[str, _Source] = {}
        for stored, name in names.items():
            self._add(name, stored, "expert_up" in family.modules and name.startswith(family.base))
        if spec.config["model_type"] == "qwen3_vl_moe":
            self._turn_experts(spec.shape.hidden)
        head, embedding = f"{family.head}.weight", f"{module_name(spec, '', 'embedding')}.weight"
        if spec.shape.tied and head in self.dims and embedding not in self.dims:
            self.dims[embedding], self._sources[embedding] = self.dims[head], self._sources[head]

    def read(self, name: str, box: Box | None = None) -> Tensor:
        """Only that box is read, and dequantised."""
        box = tuple((0, size) for size in self.dims[name]) if box is None else box
        stored, expert, first, transposed = self._sources[name]
        if transposed:
            return self._floats(stored, (*box[:-2], box[-1], box[-2])).mT
        if expert is None:
            return self._floats(stored, box)
        return self._floats(stored, ((expert, expert + 1), (box[0][0] + first, box[0][1] + first), box[1]))[0]

    def _add(self, name: str, stored: str, by_expert: bool) -> None:
        dims = self._stored[stored]
        if stored.endswith((".input_scale", "_scales", ".weight_scale", "_proj_scale", "_scale_inv")):
            return
        if stored.endswith(
            "_blocks"
        ):  # [experts, outputs, groups, 16 bytes], of a tensor [experts, inputs, outputs]
            name, dims = name.removesuffix("_blocks"), (dims[0], 2 * dims[2] * dims[3], dims[1])
        if not (by_expert and (fused := _FUSED_EXPERTS.fullmatch(name))):
            self.dims[name], self._sources[name] = dims, _Source(stored)
            return
        parts = fused[2].split("_")
        for expert in range(dims[0]):
            for number, part in enumerate(parts):
                name, rows = f"{fused[1]}.{expert}.{part}_proj.weight", dims[1] // len(parts)
                self.dims[name], self._sources[name] = (rows, dims[2]), _Source(stored, expert, number * rows)

    def _turn_experts(self, hidden: int) -> None:
        """Its makers store each expert as [inputs, outputs], and transformers saves it the other way round."""
        for down in [name for name in self.dims if name.endswith(".experts.down_proj")]:
            up = down.replace("down_proj", "gate_up_proj")
            for name in (down, up) if up in self.dims and self.dims[down][2] != hidden else ():
                experts, outputs, inputs = self.dims[name]
                self.dims[name] = (experts, inputs, outputs)
                self._sources[name] = self._sources[name]._replace(transposed=True)

    def _floats(self, stored: str, box: Box) -> Tensor:
        if stored.endswith("_blocks"):
            experts = [self._mxfp4(stored, expert, box[2])[:, slice(*box[1])].T for expert in range(*box[0])]
            return torch.stack(experts)
        values = self._raw(stored, box)
        scale = next((stored + ending for ending in _FP8_SCALES if stored + ending in self._stored), None)
        if scale is None:
            if values.is_floating_point() and values.element_size() == 1:
                raise JobError(f"Model {self._path} stores {stored} in FP8, but lacks its scale.")
            return values
        dims, scales = self._stored[stored], self._raw(scale, ()).float()
        scales = scales.reshape(*scales.shape, *[1] * (len(dims) - scales.ndim))
        for axis, (start, stop) in enumerate(box):
            block = -(-dims[axis] // scales.shape[axis])
            if (
                self._block and axis >= len(dims) - 2 and scales.shape[axis] > 1
            ):  # the last block may be short
                block = self._block[axis - len(dims)]
            scales = scales.index_select(axis, torch.arange(start, stop) // block)
        return values.float() * scales

    def _mxfp4(self, stored: str, expert: int, rows: tuple[int, int]) -> Tensor:
        """[rows, inputs]. A byte holds two values, the low bits first, and 32 values share a power of two."""
        box = ((expert, expert + 1), rows)
        blocks, exponents = (
            self._raw(stored, box)[0].long(),
            self._raw(stored.removesuffix("blocks") + "scales", box)[0],
        )
        values = _FP4[torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2)]
        return torch.ldexp(values, exponents.int()[..., None] - 127).flatten(1).bfloat16()


def _stated_block(quantization: dict[str, Any]) -> list[int] | None:
    """The rows and columns that share an FP8 scale. compressed-tensors states them for each group of modules."""
    if block := quantization.get("weight_block_size"):
        return block
    for group in (quantization.get("config_groups") or {}).values():
        if block := (group.get("weights") or {}).get("block_structure"):
            return [int(size) for size in (block.split("x") if isinstance(block, str) else block)]
    return None


def list_stored(file: Path) -> dict[str, Dims]:
    try:
        if file.suffix != ".safetensors":
            return {name: tuple(tensor.shape) for name, tensor in _unpickle(file).items()}
        with safe_open(file, "pt") as opened:
            return {name: tuple(opened.get_slice(name).get_shape()) for name in opened.keys()}  # noqa: SIM118
    except Exception as error:  # the two readers raise many kinds
        raise JobError(f"{file} is truncated or damaged ({error}). Download or copy it again.") from None


def _renamed(stored: str, spec: ModelSpec) -> str:
    for theirs, ours in (("lm_head.", f"{spec.family.head}."), *spec.family.renames):
        if stored.startswith(theirs):
            return ours + stored.removeprefix(theirs)
    return stored


def _unpickle(file: Path) -> dict[str, Any]:
    return torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
