"""Carries out routes between workers, point to point, in rounds of bounded size."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, zip_longest

import torch
import torch.distributed as dist
from torch import Tensor

from planner.geometry.transfer import BUCKET_BYTES, TransferRoute

# Views this large travel as messages of their own, which usually needs no copy. Smaller ones are packed.
DIRECT_BYTES = 2**20

Message = list[Tensor]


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
    sends, receives = defaultdict(list), defaultdict(list)
    for route in routes:
        if me not in (route.source, route.target):
            continue
        for name in route.tensors():
            if route.source == route.target:
                theirs = box_view(source[name], route.source_at, route.size)
                _write(box_view(target[name], route.target_at, route.size), theirs, blend)
            elif route.source == me:
                sends[route.target].append(box_view(source[name], route.source_at, route.size))
            else:
                receives[route.source].append(box_view(target[name], route.target_at, route.size))

    # Both ends of a pair cut the same views by the same budget, so their messages match without a handshake.
    budget = max(1, bucket_bytes // dtype.itemsize // _most_peers(routes))
    direct = DIRECT_BYTES // dtype.itemsize
    outgoing = [[(peer, part) for part in _rounds(views, budget, direct)] for peer, views in sends.items()]
    incoming = [[(peer, part) for part in _rounds(views, budget, direct)] for peer, views in receives.items()]

    def on_wire(message: Message) -> bool:
        first = message[0]
        return len(message) == 1 and first.is_contiguous() and (first.dtype, first.device) == (dtype, device)

    def stage(message: Message) -> tuple[Tensor, list[Tensor]]:
        sizes = [part.numel() for part in message]
        buffer = torch.empty(sum(sizes), dtype=dtype, device=device)
        return buffer, [
            flat.view(part.shape) for flat, part in zip(buffer.split(sizes), message, strict=True)
        ]

    for turn in zip_longest(*outgoing, *incoming, fillvalue=(me, [])):
        operations = []
        staged: list[tuple[Tensor, Tensor]] = []
        for peer, messages in turn[len(outgoing) :]:
            for message in messages:
                buffer = message[0]
                if blend is not None or not on_wire(message):
                    buffer, parts = stage(message)
                    staged += zip(message, parts, strict=True)
                operations.append(dist.P2POp(dist.irecv, buffer, ranks[peer]))
        for peer, messages in turn[: len(outgoing)]:
            for message in messages:
                buffer = message[0]
                if not on_wire(message):
                    buffer, parts = stage(message)
                    for part, mine in zip(parts, message, strict=True):
                        part.copy_(mine)
                operations.append(dist.P2POp(dist.isend, buffer, ranks[peer]))
        for request in dist.batch_isend_irecv(operations):
            request.wait()
        for mine, theirs in staged:
            _write(mine, theirs, blend)
    return sum(part.numel() for views in sends.values() for part in views) * dtype.itemsize


def box_view(tensor: Tensor, at: Sequence[int], size: Sequence[int]) -> Tensor:
    return tensor[tuple(slice(start, start + length) for start, length in zip(at, size, strict=True))]


def _write(mine: Tensor, theirs: Tensor, blend: float | None) -> None:
    if blend is None:
        mine.copy_(theirs)
    else:
        mine.lerp_(theirs.to(mine), blend)


def _most_peers(routes: Sequence[TransferRoute]) -> int:
    peers = defaultdict(set)
    for route in routes:
        if route.source != route.target:
            peers["from", route.source].add(route.target)
            peers["to", route.target].add(route.source)
    return max(map(len, peers.values()), default=1)


def _rounds(views: list[Tensor], budget: int, direct: int) -> Iterator[list[Message]]:
    """The messages between one pair of devices, in rounds of at most `budget` elements."""
    alone: list[Message] = []
    packed: Message = []
    used = 0
    for part in chain.from_iterable(_cut(whole, budget) for whole in views):
        if used + part.numel() > budget:
            yield [*alone, *filter(None, [packed])]
            alone, packed, used = [], [], 0
        used += part.numel()
        if part.numel() >= direct:
            alone.append([part])
        else:
            packed.append(part)
    yield [*alone, *filter(None, [packed])]


def _cut(tensor: Tensor, budget: int) -> Iterator[Tensor]:
    if tensor.numel() <= budget:
        yield tensor
    elif rows := budget // tensor[0].numel():
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from _cut(row, budget)
