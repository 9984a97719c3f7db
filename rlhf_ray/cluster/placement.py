"""Derives Ray placement groups from a plan, and reserves them."""

import logging
import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import groupby

import ray
from ray.util.placement_group import PlacementGroup

from planner.geometry.layout import Placement
from planner.hardware.cluster import Cluster, format_devices

from ..errors import JobError

log = logging.getLogger(__name__)

QUIET_SECONDS = 3.0  # of a wait for devices, before it is announced
CPUS_PER_WORKER = 0.1  # a token claim: a node may have more CPU devices than cores, and they share them


@dataclass(frozen=True)
class DeviceCell:
    """Neighbouring devices of one node that run the same calls. Each cell is one placement group."""

    node: int
    devices: range
    calls: tuple[str, ...]

    @property
    def name(self) -> str:
        return f"devices {format_devices(self.devices)}: {' '.join(self.calls)}"


def device_cells(
    placements: Mapping[str, Placement], cluster: Cluster, held: Collection[int] = ()
) -> list[DeviceCell]:
    """Covers the devices that the plan uses, but for those `held` already. An idle device is not reserved."""

    def use(device: int) -> tuple[int, tuple[str, ...]]:
        calls = tuple(name for name, at in placements.items() if device in at.devices and device not in held)
        return device // cluster.devices_per_node, calls

    runs = ((node, calls, list(run)) for (node, calls), run in groupby(range(cluster.size), use))
    return [DeviceCell(node, range(run[0], run[-1] + 1), calls) for node, calls, run in runs if calls]


def resource_bundle(cluster: Cluster, devices: int = 1) -> dict[str, float]:
    gpus = {"GPU": float(devices)} if cluster.hardware.kind == "gpu" else {}
    return {"CPU": round(CPUS_PER_WORKER * devices, 4), **gpus}


def find_nodes(
    wanted: Mapping[int, int], cluster: Cluster, taken: Collection[str], wait_seconds: float, prefix: str
) -> dict[int, str]:
    """A Ray node of its own for each node of the plan, given its count of devices.

    Asking through a placement group lets an autoscaler see the demand.
    """
    selector = [{"ray.io/node-id": f"!in({','.join(taken)})"}] * len(wanted) if taken else None
    bundles = [resource_bundle(cluster, count) for count in wanted.values()]
    name = f"{prefix} survey {uuid.uuid4().hex[:4]}"
    survey = ray.util.placement_group(bundles, "STRICT_SPREAD", name=name, bundle_label_selector=selector)
    try:
        wait_for(survey, cluster, wait_seconds)
        found = ray.util.placement_group_table(survey)["bundles_to_node_id"]
    finally:
        ray.util.remove_placement_group(survey)
    return {node: found[index] for index, node in enumerate(wanted)}


def reserve_cell(cell: DeviceCell, cluster: Cluster, node_id: str, prefix: str) -> PlacementGroup:
    count = len(cell.devices)
    return ray.util.placement_group(
        [resource_bundle(cluster)] * count,
        "STRICT_PACK",
        name=f"{prefix} {cell.name}",
        bundle_label_selector=[{"ray.io/node-id": node_id}] * count,
    )


def wait_for(group: PlacementGroup, cluster: Cluster, wait_seconds: float) -> None:
    if group.wait(min(wait_seconds, QUIET_SECONDS)):
        return
    if wait_seconds > QUIET_SECONDS:
        log.info("Waiting up to %g s for %s.", wait_seconds, cluster)
    if wait_seconds <= QUIET_SECONDS or not group.wait(wait_seconds - QUIET_SECONDS):
        nodes = sum(node["Alive"] for node in ray.nodes())
        total, free = ray.cluster_resources(), ray.available_resources()
        kind = cluster.hardware.kind.upper()
        raise JobError(
            f"cluster: wanted {cluster.size} {kind} devices on {cluster.nodes} node(s), but after "
            f"{wait_seconds:g} s Ray has {nodes} node(s) with {total.get(kind, 0):g} {kind}s, of which "
            f"{free.get(kind, 0):g} are available. Ask for less, add nodes, or raise cluster.wait_seconds."
        )
