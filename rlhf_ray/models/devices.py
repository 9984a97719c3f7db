"""Getting values onto a device without waiting for it."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn


def upload(values: np.ndarray | Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """The values on `device`.

    A plain copy to a GPU waits for every kernel before it. One from pinned memory takes its place in the queue.
    """
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type == "cuda":
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=True)


@contextmanager
def keeping_buffers(module: nn.Module) -> Iterator[None]:
    """For `to_empty`, which leaves buffers without values too."""
    buffers = dict(module.named_buffers())
    yield
    for name, buffer in module.named_buffers():
        buffer.copy_(buffers[name])
