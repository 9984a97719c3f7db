"""torch, imported at its first use. `rlhf-ray plan` builds an algorithm's graph, but runs none of its maths."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["Tensor", "torch"]

if TYPE_CHECKING:
    import torch
    from torch import Tensor
else:

    class _Torch:
        def __getattr__(self, name: str) -> Any:
            return getattr(importlib.import_module("torch"), name)

    torch, Tensor = _Torch(), Any  # Tensor is for annotations alone
