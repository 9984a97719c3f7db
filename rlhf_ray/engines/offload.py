"""Offloads tensors to host memory between calls."""

import mmap
import weakref
from collections.abc import Iterable, Mapping
from itertools import accumulate

import torch
from torch import Tensor

_ALIGNMENT = 512


class CpuOffloader:
    """Frees and restores the storage under some tensors, so views of it, such as FSDP's, stay valid.

    While they are away, they must be reached through `locate` alone. Without `keep` their values are lost.
    """

    def __init__(self, tensors: Iterable[Tensor], keep: bool = True) -> None:
        storages = {id(storage): storage for storage in (tensor.untyped_storage() for tensor in tensors)}
        self._storages = {key: (storage, storage.nbytes()) for key, storage in storages.items()}
        self._keep, self._host = keep, dict[int, Tensor]()
        self.away = False

    def leave(self) -> None:
        if self.away:
            return
        for key, (storage, size) in self._storages.items():
            if not storage.resizable() or not size:  # host memory that NumPy has seen is not resizable
                continue
            if self._keep:
                if storage.device.type != "cpu" and not self._host:
                    self._host = pinned_buffers(
                        {key: size for key, (_, size) in self._storages.items()}, self
                    )
                elif storage.device.type == "cpu":
                    self._host[key] = torch.empty(size, dtype=torch.uint8)
                self._host[key].copy_(_bytes(storage))
            storage.resize_(0)
        self.away = True

    def come_back(self) -> None:
        if not self.away:
            return
        for key, (storage, size) in self._storages.items():
            if storage.nbytes() != size:
                storage.resize_(size)
            if key in self._host:  # pinned memory is slow to get, and is kept for the next time
                _bytes(storage).copy_(
                    self._host.pop(key) if storage.device.type == "cpu" else self._host[key]
                )
        self.away = False

    def locate(self, tensor: Tensor) -> Tensor:
        """The tensor itself, or its copy on the host."""
        host = self._host.get(id(tensor.untyped_storage())) if self.away else None
        if host is None:
            return tensor
        return host.new_empty(0, dtype=tensor.dtype).set_(
            host.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        )


def pinned_buffers(sizes: Mapping[int, int], owner: object) -> dict[int, Tensor]:
    """Host buffers of that many bytes, pinned while `owner` lives. torch would round each up to a power of two."""
    starts = [0, *accumulate(size + -size % _ALIGNMENT for size in sizes.values())]
    region = mmap.mmap(-1, starts[-1], mmap.MAP_PRIVATE)
    whole, runtime = torch.frombuffer(region, dtype=torch.uint8), torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(whole.data_ptr(), len(whole), 0))
    weakref.finalize(owner, lambda: runtime.cudaHostUnregister(whole.data_ptr())).atexit = False
    return {
        key: torch.frombuffer(region, dtype=torch.uint8, offset=start, count=size)
        for (key, size), start in zip(sizes.items(), starts, strict=False)
        if size
    }


def _bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
