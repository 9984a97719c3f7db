"""Seconds and staging memory for moving weights from one replica to another."""

from collections import defaultdict
from typing import NamedTuple

from .layout import Layout
from .machine import Machine
from .model import ModelShape
from .share import share
from .transfer import BUCKET_BYTES, Side, traffic


class End(NamedTuple):
    devices: range
    layout: Layout
    sharded: bool
    offload: bool


class Move(NamedTuple):
    seconds: float
    bytes: int  # those that leave their device


def routed_move(machine: Machine, shape: ModelShape, source: Side, target: Side) -> Move:
    """From the routes that the runtime follows. The busiest device sets the time."""
    node = machine.devices_per_node
    # Bytes by (device, whether it sends): copied in place, inside the node, and between nodes.
    # A CPU's cores do the sending and the receiving, so there the two add up.
    loads: dict[tuple[int, bool], list[float]] = defaultdict(lambda: [0, 0, 0])
    moved = 0
    for (sender, receiver), elements in traffic(shape, source, target, node).items():
        size = elements * machine.dtype_bytes
        link = 0 if sender == receiver else 1 if sender // node == receiver // node else 2
        loads[sender, True][link] += size
        loads[receiver, not machine.gpu and link > 0][link] += size
        moved += size * (link > 0)
    return Move(max((_device_seconds(machine, *load) for load in loads.values()), default=0.0), moved)


def rough_move_seconds(machine: Machine, shape: ModelShape, source: End, target: End) -> float:
    """Without finding the routes, for the inside of the search."""
    node = machine.devices_per_node
    wanted = shard_bytes(machine, shape, target)
    ours, theirs = source.devices, target.devices
    inside = ours.start <= theirs.start and theirs.stop <= ours.stop
    whole = source.layout.pp == 1 and not source.sharded  # every node of the source has all of the model
    if inside and ((whole and source.layout.tp == 1) or (source[:2] == target[:2] and not source.sharded)):
        return _device_seconds(machine, wanted, 0, 0)
    busiest = wanted * max(1.0, len(theirs) / len(ours))
    one_node = min(ours.start, theirs.start) // node == (max(ours.stop, theirs.stop) - 1) // node
    if one_node or (inside and whole):
        return _device_seconds(machine, 0, busiest, 0)
    return _device_seconds(machine, 0, 0, busiest)


def host_move_seconds(machine: Machine, shape: ModelShape, *ends: End) -> float:
    """What an offloaded end adds: its shard crosses the host's link."""
    return sum(machine.host_seconds(shard_bytes(machine, shape, end)) for end in ends if end.offload)


def staging_bytes(machine: Machine, shape: ModelShape, end: End) -> float:
    """A bucket for sending and one for receiving."""
    return 2 * min(BUCKET_BYTES, shard_bytes(machine, shape, end))


def shard_bytes(machine: Machine, shape: ModelShape, end: End) -> float:
    trained = max(stage.trained for stage, _ in share(shape, end.layout.tp, end.layout.pp).kinds)
    return trained * machine.dtype_bytes / (end.layout.dp if end.sharded else 1)


def _device_seconds(machine: Machine, local: float, inside: float, between: float) -> float:
    """Every byte is also copied once on the device: into place, or through a bucket."""
    seconds = 2 * (local + inside + between) / machine.bandwidth
    for size, across_nodes in ((inside, False), (between, True)):
        if buckets := -(-size // BUCKET_BYTES):
            seconds += buckets * machine.send_seconds(size / buckets, across_nodes)
    return seconds
