"""All the fast paths of a GPU."""

import torch

from .experts import GROUPED_EXPERTS
from .flash import FLASH_ATTENTION
from .kernels.compiling import COMPILE
from .kernels.paged_attention import PAGED_ATTENTION
from .matmul import FLOAT32_PRODUCTS

FAST_PATH_BY_NAME = {
    path.name: path for path in (FLASH_ATTENTION, PAGED_ATTENTION, COMPILE, GROUPED_EXPERTS, FLOAT32_PRODUCTS)
}


def missing_fast_paths(device: torch.device) -> tuple[str, ...]:
    """The names of those that do not work on a GPU."""
    return tuple(name for name, path in FAST_PATH_BY_NAME.items() if not path.usable(device))
