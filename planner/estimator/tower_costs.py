"""What images cost a call: encoding them in a tower, or else copying their features to the device.

A tower encodes one image at a time, so that its features do not depend on the plan. No rate here has been fitted.
"""

from math import ceil

from ..dataflow.graph import CallKind, CallWorkload, ImageLoad
from ..geometry.layout import Placement
from ..shapes.model import ModelShape
from ..shapes.towers import TowerShape
from .machine import Machine

# Assumed, of transformers' own modules.
_WINDOWED_LAUNCHES = 3  # times those of a plain layer, as each window is a call of its own
_KEPT_WIDTHS = 16  # of the tower's own, that a layer holds for each patch while it runs
_EFFICIENCY = 0.6  # of a device's rate for products
# Assumed: decoding, resizing and normalising a patch's pixels, on one core.
_PATCH_SECONDS = 2e-5
PREPARING_THREADS = 4


def image_seconds(
    machine: Machine, kind: CallKind, shape: ModelShape, work: CallWorkload, at: Placement
) -> float:
    """On the slowest rank. For a tower's own call, that is all its time."""
    tower = shape.tower
    images = work.images
    if tower is None or images is None:
        return 0.0
    rows = work.groups if shape.splittable or shape.is_tower else work.sequences
    count = ceil(rows * images.per_row / at.layout.dp)
    if not _runs_tower(shape, images):
        return machine.host_seconds(count * images.tokens * tower.feature_width * machine.dtype_bytes)
    # Its layers run again in the backward pass.
    passes = 4 if kind == "train" and tower.trained else 1
    sharers = at.layout.tp if kind != "generate" else 1
    return ceil(count / sharers) * _one_image_seconds(machine, tower, images.tokens, passes)


def image_bytes(
    machine: Machine, kind: CallKind, shape: ModelShape, images: ImageLoad | None, tokens: float
) -> dict[str, float]:
    """What a first stage holds for the images of a pass of that many tokens, by name."""
    tower = shape.tower
    if tower is None or images is None:
        return {}
    items: dict[str, float] = {}
    if not shape.is_tower:
        items["image features"] = 2 * tokens * tower.feature_width * machine.dtype_bytes
    if _runs_tower(shape, images) or images.unforeseen:
        largest = images.max_tokens * tower.patches_per_token
        held: float = largest * (_KEPT_WIDTHS * tower.hidden + 3 * tower.ffn)
        if kind == "train" and tower.trained:
            held += tokens * tower.patches_per_token * tower.layers * tower.hidden
        items["tower activations"] = held * machine.dtype_bytes
    # A trained tower is among the model's weights.
    if shape.splittable and not tower.trained and (images.unforeseen or not images.encoded):
        items["tower weights"] = tower.weights * machine.dtype_bytes
    return items


def _runs_tower(shape: ModelShape, images: ImageLoad) -> bool:
    assert shape.tower
    return shape.tower.trained or not shape.splittable or not images.encoded


def _one_image_seconds(machine: Machine, tower: TowerShape, tokens: float, passes: int) -> float:
    patches = tokens * tower.patches_per_token
    pairs = patches * min(patches, tower.tile_patches or patches)
    attention = 4 * pairs * tower.hidden * (tower.layers - tower.windowed_layers)
    flops = 2 * patches * tower.layers * tower.layer_weights + attention
    computing = passes * flops / (_EFFICIENCY * machine.flops)
    preparing = patches * _PATCH_SECONDS
    if not machine.gpu:
        return computing + machine.serial(preparing)
    layers = tower.layers + (_WINDOWED_LAUNCHES - 1) * tower.windowed_layers
    launching = passes * layers * machine.hardware.launch_seconds
    return max(computing, launching, preparing / PREPARING_THREADS)
