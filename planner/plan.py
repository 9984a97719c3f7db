"""An execution plan with what is predicted of it, and its file."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .dataflow.graph import EngineName
from .engines.drafting import DraftSchedule
from .errors import PlanError
from .geometry.layout import Placement
from .hardware.cluster import Cluster
from .pins import OPTIONS, parse_pins

VERSION = 1


@dataclass(frozen=True)
class PlannedTransfer:
    """Weights that move each step, between the replicas of two calls."""

    model: str
    source: str
    target: str
    bytes: int  # those that leave their device
    seconds: float


@dataclass(frozen=True)
class TimelineSpan:
    """One task on a timeline. Times are seconds from the start of the step."""

    name: str
    devices: tuple[int, ...]
    start: float
    end: float


@dataclass(frozen=True)
class GenerationBound:
    """What most of a generate call's decoding is spent on."""

    name: str  # "cache size", "cache bandwidth", "longest sample", "weights", "arithmetic" or "tools"
    share: float  # of the time


@dataclass(frozen=True)
class Plan:
    """Where each call runs and in which layout, with the time and memory that are predicted for that."""

    calls: dict[str, Placement]
    cluster: Cluster
    step_seconds: float = 0.0  # in the steady state
    symmetric_step_seconds: float | None = None  # None if no symmetric plan fits
    lower_bound_seconds: float = 0.0  # no plan of the search space is faster
    call_seconds: dict[str, float] = field(default_factory=dict)
    transfers: tuple[PlannedTransfer, ...] = ()
    timeline: tuple[TimelineSpan, ...] = ()  # of one step, which may overlap the next
    critical_path: tuple[str, ...] = ()
    peak_memory_gib: tuple[float, ...] = ()  # per device
    host_memory_gib: tuple[
        float, ...
    ] = ()  # per node: samples, and what is offloaded or a CPU's devices hold
    fullest_device_gib: dict[str, float] = field(default_factory=dict)  # its peak, item by item
    chunks: int = 1  # in which responses stream to the calls after generation; 1 is whole calls
    colocated_step_seconds: float | None = None  # of the on-policy baseline; None if that does not fit
    generation_bounds: dict[str, GenerationBound] = field(default_factory=dict)  # by generate call
    engines: dict[str, EngineName] = field(default_factory=dict)  # likewise
    draft_schedules: dict[str, DraftSchedule] = field(default_factory=dict)  # of those that have a drafter
    colocated_drafted_step_seconds: float | None = None  # of that baseline with the job's drafter

    @property
    def devices(self) -> list[int]:
        """Those that run a call."""
        return sorted({device for at in self.calls.values() for device in at.devices})

    @property
    def fits(self) -> bool:
        hardware = self.cluster.hardware
        on_devices = max(self.peak_memory_gib, default=0) <= hardware.memory_gib
        return on_devices and max(self.host_memory_gib, default=0) <= hardware.host_memory_gib

    @property
    def keeps_headroom(self) -> bool:
        return self.fits and max(self.peak_memory_gib, default=0) <= self.cluster.usable_gib

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "cluster": self.cluster.to_dict(),
            "step_seconds": self.step_seconds,
            "symmetric_step_seconds": self.symmetric_step_seconds,
            "colocated_step_seconds": self.colocated_step_seconds,
            "colocated_drafted_step_seconds": self.colocated_drafted_step_seconds,
            "lower_bound_seconds": self.lower_bound_seconds,
            "calls": {
                name: {
                    "devices": list(at.devices),
                    **asdict(at.layout),
                    **{option: getattr(at, option) for option in OPTIONS},
                    "seconds": self.call_seconds.get(name, 0.0),
                }
                for name, at in self.calls.items()
            },
            "chunks": self.chunks,
            "engines": dict(self.engines),
            "draft_schedules": {
                name: [{"up_to_samples": rows, "draft_tokens": length} for rows, length in schedule]
                for name, schedule in self.draft_schedules.items()
            },
            "generation_bounds": {name: asdict(bound) for name, bound in self.generation_bounds.items()},
            "transfers": [
                {"model": t.model, "from": t.source, "to": t.target, "bytes": t.bytes, "seconds": t.seconds}
                for t in self.transfers
            ],
            "timeline": [{**asdict(span), "devices": list(span.devices)} for span in self.timeline],
            "critical_path": list(self.critical_path),
            "peak_memory_gib": list(self.peak_memory_gib),
            "host_memory_gib": list(self.host_memory_gib),
            "fullest_device_gib": dict(self.fullest_device_gib),
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Plan":
        """Only `version` and `calls` are needed: the rest is predicted again before a plan is used."""
        if stored["version"] != VERSION:
            raise PlanError(
                f"It has version {stored['version']!r}, and this release reads version {VERSION}. "
                "Upgrade rlhf-ray, or make the plan again."
            )
        calls = {name: pin.placement() for name, pin in parse_pins(stored["calls"]).items()}
        if not calls:
            raise PlanError("It places no call.")
        chunks = stored.get("chunks", 1)
        if type(chunks) is not int or not 1 <= chunks <= 16:
            raise PlanError(f"Its chunks is {chunks!r}, and must be a whole number from 1 to 16.")
        devices = max(at.devices.stop for at in calls.values())
        return cls(
            calls,
            Cluster(**stored.get("cluster", {"devices_per_node": devices})),
            stored.get("step_seconds", 0.0),
            stored.get("symmetric_step_seconds"),
            stored.get("lower_bound_seconds", 0.0),
            {name: call.get("seconds", 0.0) for name, call in stored["calls"].items()},
            tuple(
                PlannedTransfer(t["model"], t["from"], t["to"], t["bytes"], t["seconds"])
                for t in stored.get("transfers", ())
            ),
            tuple(
                TimelineSpan(s["name"], tuple(s["devices"]), s["start"], s["end"])
                for s in stored.get("timeline", ())
            ),
            tuple(stored.get("critical_path", ())),
            tuple(stored.get("peak_memory_gib", ())),
            tuple(stored.get("host_memory_gib", ())),
            dict(stored.get("fullest_device_gib", {})),
            chunks,
            stored.get("colocated_step_seconds"),
            {name: GenerationBound(**bound) for name, bound in stored.get("generation_bounds", {}).items()},
            dict(stored.get("engines", {})),
            {
                name: tuple((each["up_to_samples"], each["draft_tokens"]) for each in schedule)
                for name, schedule in stored.get("draft_schedules", {}).items()
            },
            stored.get("colocated_drafted_step_seconds"),
        )

    def save(self, path: str | Path) -> None:
        Path(path).write_text(json.dumps(self.to_dict(), indent=1) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: str | Path) -> "Plan":
        again = "Write one with `rlhf-ray plan JOB.yaml --out PLAN.json`."
        try:
            return cls.from_dict(json.loads(Path(path).read_text(encoding="utf-8")))
        except OSError as error:
            raise PlanError(f"The plan file {path} cannot be read: {error.strerror}. {again}") from None
        except PlanError as error:
            raise PlanError(f"The plan file {path} cannot be used. {error}") from None
        except KeyError as error:
            raise PlanError(f"The plan file {path} is damaged: it lacks {error}. {again}") from None
        except (ValueError, TypeError, AttributeError) as error:
            raise PlanError(f"The plan file {path} is damaged: {error}. {again}") from None
