"""Carries out routes between workers, point to point, in rounds of bounded size."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import chain, zip_longest

import torch
import torch.distributed as dist
from torch import Tensor

from planner.geometry.transfer import BUCKET_BYTES, TransferRoute

from ..util.progress import note_progress

# Views this large travel as messages of their own, which usually needs no copy. Smaller ones are packed.
DIRECT_BYTES = 2**20

Message = list[Tensor]
Copy = tuple[Tensor, Tensor]  # a target and its source


@torch.no_grad()
def reallocate(
    routes: Sequence[TransferRoute],
    ranks: Mapping[int, int],
    me: int,
    source: Mapping[str, Tensor],
    target: Mapping[str, Tensor],
    *,
    dtype: torch.dtype,
    device: torch.device,
    blend: float | None = None,
    bucket_bytes: int = BUCKET_BYTES,
) -> int:
    """Does device `me`'s part, and returns the bytes that it sent.

    `ranks` gives each device's rank in the world, and `dtype` and `device` say what goes on the wire. The
    target is written in place; with `blend` it moves only that fraction of the way to the source.
    """
    sends = defaultdict(list)
    receives = defaultdict(list)
    local: list[Copy] = []
    for route in routes:
        if me not in (route.source, route.target):
            continue
        for name in route.tensors():
            if route.source == route.target:
                theirs = box_view(source[name], route.source_at, route.size)
                local.append((box_view(target[name], route.target_at, route.size), theirs))
            elif route.source == me:
                sends[route.target].append((name, route.source_at, route.size))
            else:
                receives[route.source].append(box_view(target[name], route.target_at, route.size))
    _write_copies(local, blend)

    # Both ends of a pair cut the same views by the same budget, so their messages match without a handshake.
    budget = max(1, bucket_bytes // dtype.itemsize // _most_buffers(routes))
    direct = DIRECT_BYTES // dtype.itemsize

    # The DP replicas of the target want the same boxes, which are then cut and packed once for all of them.
    @cache
    def rounds_of(boxes: tuple[tuple, ...]) -> list[list[Message]]:
        views = [box_view(source[name], at, size) for name, at, size in boxes]
        return list(_pack_rounds(views, budget, direct))

    # For each peer, what it is sent or sends in each round.
    outgoing = []
    for peer, boxes in sends.items():
        outgoing.append([(peer, messages) for messages in rounds_of(tuple(boxes))])
    incoming = []
    for peer, views in receives.items():
        incoming.append([(peer, messages) for messages in _pack_rounds(views, budget, direct)])

    def on_wire(message: Message) -> bool:
        first = message[0]
        return len(message) == 1 and first.is_contiguous() and (first.dtype, first.device) == (dtype, device)

    def stage(message: Message) -> tuple[Tensor, list[Tensor]]:
        sizes = [part.numel() for part in message]
        buffer = torch.empty(sum(sizes), dtype=dtype, device=device)
        flats = buffer.split(sizes)
        return buffer, [flat.view(part.shape) for flat, part in zip(flats, message, strict=True)]

    for turn in zip_longest(*outgoing, *incoming, fillvalue=(me, [])):
        operations = []
        unpacking: list[Copy] = []
        for peer, messages in turn[len(outgoing) :]:
            for message in messages:
                buffer = message[0]
                if blend is not None or not on_wire(message):
                    buffer, parts = stage(message)
                    unpacking += zip(message, parts, strict=True)
                operations.append(dist.P2POp(dist.irecv, buffer, ranks[peer]))
        packing: list[Copy] = []
        packed: dict[int, Tensor] = {}  # by the id of a message
        for peer, messages in turn[: len(outgoing)]:
            for message in messages:
                buffer = message[0]
                if not on_wire(message):
                    key = id(message)
                    if key not in packed:
                        packed[key], parts = stage(message)
                        packing += zip(parts, message, strict=True)
                    buffer = packed[key]
                operations.append(dist.P2POp(dist.isend, buffer, ranks[peer]))
        _write_copies(packing, blend=None)
        for request in dist.batch_isend_irecv(operations):
            request.wait()
        _write_copies(unpacking, blend)
        note_progress()
    return sum(math.prod(size) for boxes in sends.values() for _, _, size in boxes) * dtype.itemsize


def box_view(tensor: Tensor, at: Sequence[int], size: Sequence[int]) -> Tensor:
    """A view of a box, made in one operation, since a transfer may take tens of thousands."""
    strides = tensor.stride()
    offset = sum(start * stride for start, stride in zip(at, strides, strict=True))
    return tensor.as_strided(size, strides, tensor.storage_offset() + offset)


def _write_copies(copies: Sequence[Copy], blend: float | None) -> None:
    """Copies between contiguous tensors of one type and device take a few launches, however many they are."""
    targets = []
    sources = []
    for target, source in copies:
        alike = (target.dtype, target.device) == (source.dtype, source.device)
        if blend is not None:
            target.lerp_(source.to(target), blend)
        elif alike and target.is_contiguous() and source.is_contiguous():
            targets.append(target)
            sources.append(source)
        else:
            target.copy_(source)
    if targets:
        torch._foreach_copy_(targets, sources)


def _most_buffers(routes: Sequence[TransferRoute]) -> int:
    """The most that a device stages in one direction of a round: one a sender, or one a distinct list of boxes."""
    boxes = defaultdict(list)
    for route in routes:
        if route.source != route.target:
            box = (route.tensor, route.layers, route.source_at, route.size)
            boxes[route.source, route.target].append(box)
    senders = Counter(target for _, target in boxes)
    distinct = {(source, tuple(own)) for (source, _), own in boxes.items()}
    lists = Counter(source for source, _ in distinct)
    return max([1, *senders.values(), *lists.values()])


def _pack_rounds(views: list[Tensor], budget: int, direct: int) -> Iterator[list[Message]]:
    """The messages between one pair of devices, in rounds of at most `budget` elements."""
    alone: list[Message] = []
    packed: Message = []
    used = 0
    for part in chain.from_iterable(_cut_tensor(whole, budget) for whole in views):
        if used + part.numel() > budget:
            yield [*alone, packed] if packed else alone
            alone = []
            packed = []
            used = 0
        used += part.numel()
        if part.numel() >= direct:
            alone.append([part])
        else:
            packed.append(part)
    yield [*alone, packed] if packed else alone


def _cut_tensor(tensor: Tensor, budget: int) -> Iterator[Tensor]:
    """Views of at most `budget` elements, which together cover the tensor."""
    if tensor.numel() <= budget:
        yield tensor
        return
    rows = budget // (tensor.numel() // len(tensor))
    if rows:
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from _cut_tensor(row, budget)
