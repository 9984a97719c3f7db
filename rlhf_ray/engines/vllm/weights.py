"""Hands weights from a worker to the vLLM process on the same device, a bucket at a time.

NCCL refuses two ranks on one GPU, so the two share one buffer instead: through CUDA IPC on a GPU, and as
shared memory on a CPU. A Unix socket carries the buffer's handle, each bucket's contents list, and the replies.
"""

import math
import mmap
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from planner.engines.vllm_weights import Bucket

from ...models.spec import ModelSpec
from ..cuda_memory import fixed_segments

_DEVICE_ARGUMENT = 6  # of `rebuild_cuda_tensor`


class WeightsNotice(NamedTuple):
    """What an update begins with."""

    spec: ModelSpec
    dtype: torch.dtype
    buckets: list[Bucket]

    @property
    def first_experts(self) -> dict[str, int]:
        """By logical tensor: the number of the first expert that it has here, if it has any."""
        return {name: slot.first_expert for bucket in self.buckets for name, slot in bucket.items()}


def send_weights(
    connection: Connection,
    spec: ModelSpec,
    buckets: Sequence[Bucket],
    gather: Callable[[Mapping[str, Tensor]], None],
    *,
    dtype: torch.dtype,
    device: torch.device,
    timeout_seconds: float,
    mark_unsent: bool = False,
) -> None:
    """`gather` is called once for each bucket. It fills this rank's shards of tensors that lie in the shared buffer.

    With `mark_unsent` the rest of each tensor is NaN, which shows if vLLM reads more than it was sent.
    """
    connection.send(WeightsNotice(spec, dtype, [bucket for bucket in buckets if bucket]))
    elements = max(sum(math.prod(slot.dims) for slot in bucket.values()) for bucket in buckets)
    buffer = _share(connection, elements, dtype, device)
    for bucket in buckets:
        views = bucket_views(buffer, bucket)
        for view in views.values() if mark_unsent else ():
            view.fill_(math.nan)
        gather(views)
        if not bucket:
            continue
        _synchronize(device)
        connection.send_bytes(b"full")
        if not connection.poll(timeout_seconds):
            raise TimeoutError(f"it took no weights for {timeout_seconds:g} s")
        connection.recv_bytes()


def receive_buckets(
    connection: Connection, notice: WeightsNotice, device: torch.device
) -> Iterator[dict[str, Tensor]]:
    """After the notice, each bucket's logical tensors. They are overwritten once the next bucket is asked for."""
    buffer = _open(connection, notice.dtype, device)
    for bucket in notice.buckets:
        connection.recv_bytes()
        yield bucket_views(buffer, bucket)
        _synchronize(device)
        connection.send_bytes(b"empty")


def bucket_views(buffer: Tensor, bucket: Bucket) -> dict[str, Tensor]:
    sizes = [math.prod(slot.dims) for slot in bucket.values()]
    flats = buffer[: sum(sizes)].split(sizes)
    return {name: flat.view(slot.dims) for (name, slot), flat in zip(bucket.items(), flats, strict=True)}


def _share(connection: Connection, elements: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type == "cuda":
        with fixed_segments():
            buffer = torch.empty(elements, dtype=dtype, device=device)
        connection.send(reduce_tensor(buffer)[1])
        return buffer
    with os.fdopen(os.memfd_create("weights"), "r+b") as file:
        file.truncate(elements * dtype.itemsize)
        send_handle(connection, file.fileno(), 0)
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=dtype)


def _open(connection: Connection, dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type == "cuda":
        arguments = list(connection.recv())
        arguments[_DEVICE_ARGUMENT] = device.index  # the two processes number their GPUs differently
        return rebuild_cuda_tensor(*arguments)
    with os.fdopen(recv_handle(connection), "r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=dtype)


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
