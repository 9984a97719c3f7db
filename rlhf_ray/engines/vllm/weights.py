"""Hands weights from a worker to the vLLM process on the same device, a bucket at a time.

NCCL refuses two ranks on one GPU, so the two share one buffer instead: through CUDA IPC on a GPU, and as
shared memory on a CPU. A Unix socket carries the buffer's handle, each bucket's contents list, and the replies.
"""

import math
import mmap
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Client, Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from planner.geometry import shards
from planner.shapes.model import Dims

from ...models.export import checkpoint_tensors, merge_adapters
from ...models.loading import correction_names, router_corrections
from ...models.spec import ModelSpec
from .model_view import vllm_tensors

_DEVICE_ARGUMENT = 6  # of `rebuild_cuda_tensor`


def send_weights(
    connection: Connection,
    spec: ModelSpec,
    buckets: Sequence[Sequence[str]],
    gather: Callable[[Mapping[str, Tensor]], None],
    *,
    dtype: torch.dtype,
    device: torch.device,
    timeout_seconds: float,
) -> None:
    """`gather` fills whole logical tensors, which lie in the shared buffer."""
    dims = shards.logical_tensors(spec.shape)
    contents = [{name: dims[name] for name in names} for names in buckets]
    connection.send((spec, contents))
    elements = max(sum(map(math.prod, bucket.values())) for bucket in contents)
    buffer = _share(connection, elements, dtype, device)
    for bucket in contents:
        gather(bucket_views(buffer, bucket))
        _synchronize(device)
        connection.send_bytes(b"full")
        if not connection.poll(timeout_seconds):
            raise TimeoutError(f"it took no weights for {timeout_seconds:g} s")
        connection.recv_bytes()


class WeightReceiver:
    """vLLM mixes this into each of its workers, and calls its methods on all of them at once."""

    rank: int
    device: torch.device
    get_model: Callable[[], Any]
    reload_weights: Callable[..., None]

    def attach(self, addresses: list[str], vocab: int) -> None:
        self._sender = Client(addresses[self.rank], "AF_UNIX")

        def hide_spare_rows(_module: Any, _inputs: Any, logits: Tensor | None) -> None:
            if logits is not None and logits.shape[-1] > vocab:  # only the rank that samples has logits
                logits[..., vocab:] = -math.inf

        # Embeddings often have more rows than there are tokens, and vLLM would draw those too.
        for name, module in self.get_model().named_modules():
            if name.rpartition(".")[2] == "logits_processor":
                module.register_forward_hook(hide_spare_rows)

    def receive_weights(self) -> None:
        has_head = any(
            name.endswith("lm_head") for name, _ in self.get_model().named_modules(remove_duplicate=False)
        )
        sinks = []  # vLLM copies these past the loaders that a reload records, so they go in after it

        def others() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in receive_tensors(self._sender, self.device, has_head):
                if name.endswith(".sinks"):
                    sinks.append((name, tensor))
                else:
                    yield name, tensor

        try:
            self.reload_weights(weights_iterator=others())
            if sinks:
                self.get_model().load_weights(sinks)
        except BaseException:
            self._sender.close()  # or the sender would wait for a reply
            raise
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # sleeping frees only weights and cache


def receive_tensors(
    connection: Connection, device: torch.device, has_head: bool
) -> Iterator[tuple[str, Tensor]]:
    """Tensors as a checkpoint has them."""
    spec, contents = connection.recv()
    buffer = _open(connection, device)
    embedding = _tied_embedding(spec) if has_head else None
    names = correction_names(spec)
    yield from (
        (names[layer], tensor.to(device)) for layer, tensor in router_corrections(spec, names).items()
    )
    for bucket in contents:
        connection.recv_bytes()
        # vLLM keeps what it is given until a layer is complete, so it must never see the buffer itself.
        tensors = {name: view.clone() for name, view in bucket_views(buffer, bucket).items()}
        _synchronize(device)
        connection.send_bytes(b"empty")
        for name, tensor in merge_adapters(spec, tensors):
            for stored in checkpoint_tensors(spec, name, tensor):
                yield from vllm_tensors(spec, *stored)
            if name == embedding:  # vLLM may hold a repacked copy of a tied head
                yield "lm_head.weight", tensor


def _tied_embedding(spec: ModelSpec) -> str | None:
    shape = spec.shape
    alike = [
        name for name, dims in shards.logical_tensors(shape).items() if dims == (shape.vocab, shape.hidden)
    ]
    return alike[0] if shape.tied and alike and "lm_head.weight" not in alike else None


def bucket_views(buffer: Tensor, bucket: Mapping[str, Dims]) -> dict[str, Tensor]:
    sizes = [math.prod(dims) for dims in bucket.values()]
    flats = buffer[: sum(sizes)].split(sizes)
    return {name: flat.view(dims) for (name, dims), flat in zip(bucket.items(), flats, strict=True)}


@contextmanager
def fixed_segments() -> Iterator[None]:
    """Sharing an expandable segment takes a system call that containers deny, so none is made in this block."""
    given = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF") or ""
    fixed = re.sub(r"expandable_segments\s*:\s*True", "expandable_segments:False", given)
    if fixed == given:
        yield
        return
    torch._C._accelerator_setAllocatorSettings(fixed)
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(given)


def _share(connection: Connection, elements: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type == "cuda":
        with fixed_segments():
            buffer = torch.empty(elements, dtype=dtype, device=device)
        connection.send(reduce_tensor(buffer)[1])
        return buffer
    with os.fdopen(os.memfd_create("weights"), "r+b") as file:
        file.truncate(elements * dtype.itemsize)
        connection.send(dtype)
        send_handle(connection, file.fileno(), 0)
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=dtype)


def _open(connection: Connection, device: torch.device) -> Tensor:
    if device.type == "cuda":
        arguments = list(connection.recv())
        arguments[_DEVICE_ARGUMENT] = device.index  # the two processes number their GPUs differently
        return rebuild_cuda_tensor(*arguments)
    dtype = connection.recv()
    with os.fdopen(recv_handle(connection), "r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=dtype)


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
