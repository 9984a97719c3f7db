"""Where the rows of a logical tensor lie in a transformers checkpoint. Loading and export both follow this."""

from typing import NamedTuple

from planner.geometry.shards import tensor_specs
from planner.shapes.model import Dims, ModelShape
from planner.shapes.towers import TOWER_PREFIX

from ..spec import ModelSpec


class StoredPart(NamedTuple):
    """Rows `rows` of a logical tensor (of one expert, if any) are the stored rows from `start` on."""

    name: str
    rows: range
    start: int = 0
    expert: int | None = None
    transposed: bool = False  # its last two dimensions are stored the other way round


def split_name(tensor: str) -> tuple[str, str]:
    """ "layers.7.qkv" gives ("layers.7.", "qkv"), and "head" gives ("", "head")."""
    layer, dot, name = tensor.rpartition(".")
    return layer + dot, name


def stock_stored_name(tensor: str) -> str:
    """A stock model's tensor keeps its name, but an adapter takes PEFT's."""
    return tensor.replace("lora_a", "lora_A.weight").replace("lora_b", "lora_B.weight")


def fused_parts(shape: ModelShape, tensor: str) -> dict[str, range]:
    """The original projections that one of ours stacks, with their rows. Empty for any other tensor."""
    dims, cut, *_, parts, routed = tensor_specs(shape)[tensor]
    sizes = [dims[1] // len(parts) for _ in parts] if routed else [band.size for band in cut]
    return {part: range(sum(sizes[:n]), sum(sizes[: n + 1])) for n, part in enumerate(parts)}


def parameter_name(spec: ModelSpec, layer: str, name: str) -> str:
    return f"{spec.family.base}.{layer}{spec.family.parameters[name]}"


def module_name(spec: ModelSpec, layer: str, name: str) -> str:
    """The checkpoint's name for an original module, given `layer` as `split_name` gives it."""
    family = spec.family
    if name == "head":
        return "score" if spec.shape.labels else family.head
    return f"{family.base}.{layer.replace('layers', family.layers)}{family.modules[name]}"


def stored_parts(spec: ModelSpec, tensor: str, dims: Dims) -> list[StoredPart]:
    """For an adapter, the names are PEFT's, without its prefix."""
    if tensor.startswith(TOWER_PREFIX):
        return [StoredPart(tensor.removeprefix(TOWER_PREFIX), range(dims[0]))]
    layer, name = split_name(tensor)
    suffix, routed = "weight", tensor_specs(spec.shape)[tensor].routed
    if name in spec.family.parameters:
        return [
            StoredPart(
                parameter_name(spec, layer, name), range(dims[0]), transposed=routed and len(dims) == 3
            )
        ]
    for ending, stored in (("_bias", "bias"), ("_lora_a", "lora_A.weight"), ("_lora_b", "lora_B.weight")):
        if name.endswith(ending):
            name, suffix = name.removesuffix(ending), stored
    shape = spec.shape
    if name == "qkv" and spec.family.qkv_by_head and suffix != "lora_A.weight":
        stored, width = f"{module_name(spec, layer, name)}.{suffix}", shape.head_dim
        return [
            StoredPart(
                stored, range(n * width, (n + 1) * width), (n % shape.heads * 3 + n // shape.heads) * width
            )
            for n in range(3 * shape.heads)
        ]
    originals = fused_parts(shape, tensor) or {name: range(dims[routed])}
    transposed = spec.family.transposed and bool(layer) and len(dims) == 2 and suffix == "weight"
    modules = {
        module_name(spec, layer, "expert_" * routed + original): rows for original, rows in originals.items()
    }
    return [
        StoredPart(f"{module.format(expert)}.{suffix}", rows, 0, expert, transposed)
        for expert in (range(dims[0]) if routed else [None])
        for module, rows in modules.items()
    ]
