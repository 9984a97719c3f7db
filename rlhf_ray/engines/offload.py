"""Parking tensors in host memory between calls."""

from collections.abc import Iterable

import torch
from torch import Tensor


class Parking:
    """Frees and restores the storage under some tensors, so views of it, such as FSDP's, stay valid.

    While they are away, they must be reached through `locate` alone. Without `keep` their values are lost.
    """

    def __init__(self, tensors: Iterable[Tensor], keep: bool = True) -> None:
        storages = {id(storage): storage for storage in (tensor.untyped_storage() for tensor in tensors)}
        self._storages = {key: (storage, storage.nbytes()) for key, storage in storages.items()}
        self._keep, self._host = keep, dict[int, torch.UntypedStorage]()
        self.away = False

    def leave(self) -> None:
        if self.away:
            return
        for key, (storage, size) in self._storages.items():
            if not storage.resizable():  # host memory that NumPy has seen
                continue
            if self._keep:
                pinned = storage.device.type == "cuda"
                self._host[key] = torch.empty(size, dtype=torch.uint8, pin_memory=pinned).untyped_storage()
                self._host[key].copy_(storage)
            storage.resize_(0)
        self.away = True

    def come_back(self) -> None:
        if not self.away:
            return
        for key, (storage, size) in self._storages.items():
            if storage.nbytes() != size:
                storage.resize_(size)
            if key in self._host:
                storage.copy_(self._host.pop(key))  # torch keeps pinned blocks for the next time
        self.away = False

    def locate(self, tensor: Tensor) -> Tensor:
        """The tensor itself, or its copy on the host."""
        host = self._host.get(id(tensor.untyped_storage()))
        if host is None:
            return tensor
        return torch.empty(0, dtype=tensor.dtype).set_(
            host, tensor.storage_offset(), tensor.shape, tensor.stride()
        )
