"""Placements that the user fixes: reading them from a job file, and checking them against job and cluster."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .dataflow.graph import Dataflow
from .dataflow.lengths import longest_lengths
from .engines.drafting import MAX_DRAFT_TOKENS
from .engines.rules import ENGINE_RULES
from .errors import PlanError, unknown_name_error
from .geometry.layout import Layout, Placement
from .hardware.cluster import Cluster, format_devices

DEGREES = ("dp", "tp", "pp", "cp", "ep", "vpp")
SWITCHES = ("recompute", "sequence_parallel", "offload", "queue", "defer_reduction")
OPTIONS = (
    "zero",
    "micro_batch_tokens",
    *SWITCHES,
    "kv_cache_tokens",
    "tail_replicas",
    "tail_share",
    "draft_tokens",
)


@dataclass(frozen=True)
class PinnedCall:
    devices: range
    layout: Layout
    options: Mapping[str, Any] = field(default_factory=dict)  # those left out are searched

    @classmethod
    def of(cls, at: Placement) -> "PinnedCall":
        options = {option: getattr(at, option) for option in OPTIONS}
        return cls(at.devices, at.layout, {key: value for key, value in options.items() if value is not None})

    def placement(self) -> Placement:
        return Placement(self.devices, self.layout, **self.options)


def parse_pins(mapping: Mapping[str, Any]) -> dict[str, PinnedCall]:
    """Reads a job file's `plan:` mapping. What needs the job or the cluster is left to `check_pins`."""
    return {name: _parse_pin(name, entry) for name, entry in mapping.items()}


def check_pins(pins: Mapping[str, PinnedCall], flow: Dataflow, cluster: Cluster) -> None:
    names = [call.name for call in flow.placed]
    for name, pin in pins.items():
        if name not in names:
            raise unknown_name_error("call in the plan", name, names)
        call = flow.call(name)
        if pin.devices.stop > cluster.size:
            raise PlanError(
                f"plan.{name} wants devices {format_devices(pin.devices)}, but the cluster has {cluster.size} "
                f"({format_devices(range(cluster.size))}). Choose among those, or enlarge the cluster."
            )
        rules = ENGINE_RULES[call.engine]
        if problem := rules.layout_problem(call, flow.shape(call), pin.layout):
            raise PlanError(f"plan.{name} cannot run {call.model} as {pin.layout}: {problem.rstrip('.')}.")
        if call.kind == "generate" and pin.options.get("zero") == 3:
            raise PlanError(
                f"plan.{name} has zero: 3, which would gather every weight for every token. "
                "Split a generate call with tp or pp instead."
            )
        if call.is_tower and pin.options.get("zero") == 3:
            raise PlanError(f"plan.{name} has zero: 3, but a tower is held whole. Leave it out.")
        if call.kind == "generate" and pin.layout.cp > 1:
            raise PlanError(
                f"plan.{name} has cp: {pin.layout.cp}, but context parallelism is for inference and training. "
                "Split a generate call's cache with tp or pp instead."
            )
        if call.kind == "generate" and pin.layout.vpp > 1:
            raise PlanError(
                f"plan.{name} has vpp: {pin.layout.vpp}, but an interleaved pipeline is for inference and training. "
                "Leave it out."
            )
        if pin.options.get("defer_reduction") and (call.kind != "train" or pin.options.get("zero") != 3):
            raise PlanError(
                f"plan.{name} has defer_reduction, which is for a train call with zero: 3. "
                "No other reduces gradients between micro-batches. Pin that too, or leave it out."
            )
        if tail := pin.options.get("tail_replicas"):
            if pin.layout.shares_experts:
                raise PlanError(
                    f"plan.{name} has tail_replicas, but with its ep no replica can run alone. Leave one out."
                )
            if not call.is_sampler:
                raise PlanError(
                    f"plan.{name} has tail_replicas, but only a generate call that draws a step's samples has "
                    "stragglers. Leave it out."
                )
            if tail >= pin.layout.dp:
                raise PlanError(
                    f"plan.{name}.tail_replicas is {tail}, which frees none of its {pin.layout.dp} DP replicas. "
                    "Lower it, or leave it out."
                )
        if pin.options.get("draft_tokens") and call.kind != "generate":
            raise PlanError(f"plan.{name} has draft_tokens, which is for a generate call. Leave it out.")
        if pin.options.get("draft_tokens") and not call.active_drafter:
            raise PlanError(
                f"plan.{name} has draft_tokens, but nothing drafts for that call on the {call.engine} engine. "
                "Name a generation.drafter, or leave it out."
            )
        tokens = sum(longest_lengths(call.work))
        if call.kind == "generate" and pin.options.get("kv_cache_tokens", tokens) < tokens:
            raise PlanError(
                f"plan.{name}.kv_cache_tokens is {pin.options['kv_cache_tokens']}, and one sequence may need "
                f"{tokens}. Raise it, or leave it out."
            )


def _parse_pin(name: str, entry: Any) -> PinnedCall:
    if isinstance(entry, PinnedCall | Placement):
        at = entry if isinstance(entry, PinnedCall) else PinnedCall.of(entry)
        entry = {"devices": at.devices, **{key: getattr(at.layout, key) for key in DEGREES}, **at.options}
    if not isinstance(entry, Mapping):
        raise PlanError(f'plan.{name} is {entry!r}, and must be a mapping such as {{devices: "0-3", dp: 4}}.')
    # `seconds` is there when a call is pasted from a plan file.
    values = {key: value for key, value in entry.items() if key != "seconds" and value is not None}
    for key, value in values.items():
        if key not in ("devices", *DEGREES, *OPTIONS):
            raise unknown_name_error(f"key of plan.{name}", key, ("devices", *DEGREES, *OPTIONS))
        if key in SWITCHES:
            valid, wanted = isinstance(value, bool), "true or false"
        elif key == "zero":
            valid, wanted = type(value) is int and value in (0, 1, 3), "0, 1 or 3"
        elif key == "tail_replicas":
            valid, wanted = type(value) is int and value >= 0, "a whole number from 0"
        elif key == "draft_tokens":
            valid = type(value) is int and 0 <= value <= MAX_DRAFT_TOKENS
            wanted = f"a whole number from 0 to {MAX_DRAFT_TOKENS}"
        elif key == "tail_share":
            valid, wanted = type(value) is float and 0 < value < 1, "a number between 0 and 1"
        else:
            valid, wanted = key == "devices" or (type(value) is int and value > 0), "a whole number from 1"
        if not valid:
            raise PlanError(f"plan.{name}.{key} is {value!r}, and must be {wanted}.")
    devices = _parse_devices(name, values.get("devices"))
    layout = Layout(*(values.get(key, 1) for key in DEGREES))
    if layout.size != len(devices):
        counted = "1 device" if len(devices) == 1 else f"{len(devices)} devices"
        raise PlanError(
            f"plan.{name} has {counted} ({format_devices(devices)}), but dp {layout.dp} x tp {layout.tp} x pp "
            f"{layout.pp}{f' x cp {layout.cp}' * (layout.cp > 1)} is {layout.size}. The degrees must multiply to the "
            "number of devices, and one that is left out is 1." + " ep adds no devices." * (layout.ep > 1)
        )
    return PinnedCall(devices, layout, {key: values[key] for key in OPTIONS if key in values})


def _parse_devices(name: str, given: Any) -> range:
    devices = range(0)
    if isinstance(given, list | tuple | range):
        if given and all(type(device) is int and device >= 0 for device in given):
            devices = range(min(given), min(given) + len(given))
            if sorted(given) != list(devices):
                raise PlanError(f"plan.{name}.devices is {given}. They must be consecutive, each named once.")
    elif found := re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", str(given)):
        devices = range(int(found[1]), int(found[2] or found[1]) + 1)
    if not devices:
        said = "missing" if given is None else repr(given)
        raise PlanError(f'plan.{name}.devices is {said}. Write a device, a list such as [0, 1], or "0-3".')
    return devices
