"""All the fast paths of a GPU."""

import torch

from planner.shapes.layers import DeltaNet, Recurrence
from planner.shapes.model import ModelShape

from .kernels.compiling import COMPILE
from .ops.experts import GROUPED_EXPERTS
from .ops.flash import FLASH_ATTENTION, FLASH_ATTENTION_3, FUSED_SINKS
from .ops.matmul import FLOAT32_PRODUCTS
from .ops.paged_attention import PAGED_ATTENTION
from .ops.recurrent_step import RECURRENT_STEP
from .ops.scan import DELTA_KERNELS, MAMBA_KERNELS
from .parallel.symmetric_memory import TP_OVERLAP

_FAST_PATHS = (
    FLASH_ATTENTION,
    PAGED_ATTENTION,
    COMPILE,
    GROUPED_EXPERTS,
    FLOAT32_PRODUCTS,
    TP_OVERLAP,
    FLASH_ATTENTION_3,
    FUSED_SINKS,
    RECURRENT_STEP,
)
FAST_PATH_BY_NAME = {path.name: path for path in _FAST_PATHS}


def missing_fast_paths(device: torch.device) -> tuple[str, ...]:
    """The names of those that do not work on a GPU."""
    return tuple(name for name, path in FAST_PATH_BY_NAME.items() if not path.usable(device))


def failed_fast_paths(device: torch.device) -> tuple[str, ...]:
    """Of those that have been wanted so far, the names of all that it went without."""
    return tuple(name for name, path in FAST_PATH_BY_NAME.items() if path.verdicts.get(device) is False)


def takes_recurrent_kernels(shape: ModelShape, device: torch.device) -> bool:
    """Whether flash-linear-attention's kernels work for this model's recurrent layers, of which it has some."""
    mixer = next(layer.mixer for layer in shape.layer_kinds if isinstance(layer.mixer, Recurrence))
    return (DELTA_KERNELS if isinstance(mixer, DeltaNet) else MAMBA_KERNELS).usable(device)
