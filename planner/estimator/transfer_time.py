"""Seconds and staging memory for moving weights from one replica to another."""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from ..geometry.rank_sizes import rank_sizes, sharded_elements
from ..geometry.shards import Sharding, is_trained, logical_tensors
from ..geometry.transfer import BUCKET_BYTES, route_traffic
from ..shapes.model import ModelShape
from .machine import Machine

MOST_ROUTES = 1024  # for each tensor, that are worth finding for a price
# The host's time for each piece that a device sends or receives, measured on the null GPU.
PIECE_SECONDS = 25e-6


@dataclass(frozen=True)
class TransferEnd(Sharding):
    """One end of a transfer."""

    offload: bool = False


class TransferCost(NamedTuple):
    seconds: float
    bytes: int  # those that leave their device


@lru_cache(maxsize=256)
def routed_transfer(
    machine: Machine, shape: ModelShape, source: TransferEnd, target: TransferEnd
) -> TransferCost:
    """From the routes that the runtime follows, unless they are very many. The busiest device sets the time."""
    node, senders = machine.devices_per_node, -(-_parts(source) // _parts(target))
    if senders * len(target.devices) > MOST_ROUTES:
        kept = len(set(source.devices) & set(target.devices)) / senders
        size = round(shard_bytes(machine, shape, target) * (len(target.devices) - kept))
        return TransferCost(rough_transfer_seconds(machine, shape, source, target), size)
    # Bytes by (device, whether it sends): copied in place, inside the node, and between nodes.
    # A CPU's cores do the sending and the receiving, so there the two add up.
    loads: dict[tuple[int, bool], list[float]] = defaultdict(lambda: [0, 0, 0])
    moved = 0
    for (sender, receiver), elements in route_traffic(shape, source, target, node).items():
        size = elements * machine.dtype_bytes
        link = 0 if sender == receiver else 1 if sender // node == receiver // node else 2
        loads[sender, True][link] += size
        loads[receiver, not machine.gpu and link > 0][link] += size
        moved += size * (link > 0)
    return TransferCost(max((_device_seconds(machine, *load) for load in loads.values()), default=0.0), moved)


def rough_transfer_seconds(
    machine: Machine, shape: ModelShape, source: TransferEnd, target: TransferEnd
) -> float:
    """Without finding the routes, for the inside of the search."""
    node = machine.devices_per_node
    wanted = shard_bytes(machine, shape, target)
    ours, theirs = source.devices, target.devices
    inside = ours.start <= theirs.start and theirs.stop <= ours.stop
    # Whether every node of the source has all of the model.
    whole = source.layout.pp == 1 and not source.sharded and source.layout.ep <= node
    replicated = whole and source.layout.tp == source.layout.ep == 1
    same_cut = (ours, source.layout) == (theirs, target.layout) and not source.sharded
    if inside and (replicated or same_cut):
        return _device_seconds(machine, wanted, 0, 0)
    busiest = wanted * max(1.0, len(theirs) / len(ours))
    one_node = min(ours.start, theirs.start) // node == (max(ours.stop, theirs.stop) - 1) // node
    if one_node or (inside and whole):
        return _device_seconds(machine, 0, busiest, 0)
    return _device_seconds(machine, 0, 0, busiest)


def stagewise_seconds(machine: Machine, shape: ModelShape, source: TransferEnd, target: TransferEnd) -> float:
    """The least that it takes if each DP replica gets one layer at a time. Too few of them leave senders idle."""
    turns = source.layout.pp / target.layout.pp / target.layout.dp
    if turns <= 1:
        return 0.0
    node = machine.devices_per_node
    sent = shard_bytes(machine, shape, target) * len(target.devices) / len(source.devices) * turns
    first = min(source.devices.start, target.devices.start)
    last = max(source.devices[-1], target.devices[-1])
    if first // node == last // node:
        return _device_seconds(machine, 0, sent, 0)
    return _device_seconds(machine, 0, 0, sent)


def piece_seconds(machine: Machine, shape: ModelShape, source: TransferEnd, target: TransferEnd) -> float:
    """The busiest host's, for cutting tensors into pieces and issuing their messages. ZeRO 3 makes very many."""
    senders = -(-_parts(source) // source.layout.pp // (_parts(target) // target.layout.pp))
    # A piece is a part of a tensor, and is cut again where it exceeds its sender's share of a bucket.
    buckets = shard_bytes(machine, shape, target) / BUCKET_BYTES
    received = senders * max(_trained_tensors(shape) / target.layout.pp, buckets)
    sent = received * len(target.devices) / len(source.devices)
    return PIECE_SECONDS * (received + sent) * machine.builtin_gpu


def host_transfer_seconds(machine: Machine, shape: ModelShape, *ends: TransferEnd) -> float:
    """What an offloaded end adds: its shard crosses the host's link."""
    return sum(machine.host_seconds(shard_bytes(machine, shape, end)) for end in ends if end.offload)


def staging_bytes(machine: Machine, shape: ModelShape, end: TransferEnd) -> float:
    """A bucket for sending and one for receiving."""
    return 2 * min(BUCKET_BYTES, shard_bytes(machine, shape, end))


def shard_bytes(machine: Machine, shape: ModelShape, end: TransferEnd) -> float:
    stages = (stage for stage, _ in rank_sizes(shape, end.layout).kinds)
    sizes = (sharded_elements(stage, end.layout, True) if end.sharded else stage.trained for stage in stages)
    return max(sizes) * machine.dtype_bytes


@lru_cache(maxsize=64)
def _trained_tensors(shape: ModelShape) -> int:
    return sum(is_trained(shape, name) for name in logical_tensors(shape))


def _parts(end: TransferEnd) -> int:
    """Into which it cuts the model."""
    return end.layout.size if end.sharded else end.layout.pp * max(end.layout.tp, end.layout.ep)


def _device_seconds(machine: Machine, local: float, inside: float, between: float) -> float:
    """Every byte is also copied once on the device: into place, or through a bucket."""
    seconds = 2 * (local + inside + between) / machine.bandwidth
    for size, across_nodes in ((inside, False), (between, True)):
        if buckets := -(-size // BUCKET_BYTES):
            seconds += buckets * machine.send_seconds(size / buckets, across_nodes)
    return seconds
