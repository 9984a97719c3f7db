"""The devices that a plan may use, numbered node by node."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ..errors import PlanError
from .profiles import Hardware, named_hardware

HEADROOM = 0.07  # the memory model's mean error on published runs
MAX_NODES, MAX_DEVICES_PER_NODE, MAX_DEVICES = 4096, 128, 32768


@dataclass(frozen=True)
class Cluster:
    """`headroom` is the share of each GPU's memory that a plan leaves free, where any plan can."""

    nodes: int = 1
    devices_per_node: int = 1
    device: str | Hardware = "cpu"
    headroom: float = HEADROOM

    def __post_init__(self) -> None:
        for key in ("nodes", "devices_per_node"):
            value = getattr(self, key)
            if type(value) is not int or value < 1:
                raise PlanError(f"The cluster's {key} is {value!r}, and must be a whole number from 1.")
        if self.nodes > MAX_NODES or self.devices_per_node > MAX_DEVICES_PER_NODE or self.size > MAX_DEVICES:
            raise PlanError(
                f"{self.nodes:,} nodes with {self.devices_per_node:,} devices_per_node are over the limits of "
                f"{MAX_NODES:,} nodes, {MAX_DEVICES_PER_NODE} devices on each, and {MAX_DEVICES:,} in all."
            )
        if type(self.headroom) not in (int, float) or not 0 <= self.headroom <= 0.9:
            raise PlanError(
                f"The cluster's headroom is {self.headroom!r}, and must be a share from 0 to 0.9."
            )
        if isinstance(self.device, Mapping):
            object.__setattr__(self, "device", Hardware.from_dict(self.device))
        _ = self.hardware  # an unknown name is refused here, not at its first use

    @property
    def size(self) -> int:
        return self.nodes * self.devices_per_node

    @cached_property
    def hardware(self) -> Hardware:
        return self.device if isinstance(self.device, Hardware) else named_hardware(self.device)

    @property
    def usable_gib(self) -> float:
        """Of one device's memory."""
        return self.hardware.memory_gib * (1 - self.headroom if self.hardware.kind == "gpu" else 1)

    def resized(self, devices: int) -> "Cluster":
        """The smallest cluster of such nodes with that many devices. Only a lone node may be part full."""
        nodes = -(-devices // self.devices_per_node)
        return replace(self, nodes=nodes, devices_per_node=min(devices, self.devices_per_node))

    def to_dict(self) -> dict[str, Any]:
        device = self.device if isinstance(self.device, str) else self.device.to_dict()
        given = {"headroom": self.headroom} if self.headroom != HEADROOM else {}
        return {"nodes": self.nodes, "devices_per_node": self.devices_per_node, "device": device, **given}

    def __str__(self) -> str:
        nodes = f" in {self.nodes} nodes" if self.nodes > 1 else ""
        return f"{self.size} x {self.hardware.name}{nodes}"


def format_devices(devices: range) -> str:
    """A mesh as a job file writes it: `3` or `0-7`."""
    return str(devices[0]) if len(devices) == 1 else f"{devices[0]}-{devices[-1]}"
