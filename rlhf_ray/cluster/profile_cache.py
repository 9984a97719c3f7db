"""Measured profiles on disk, each under a name that follows from the hardware that it describes."""

import hashlib
import json
import logging
import platform
import re
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path

from planner.hardware.cluster import Cluster
from planner.hardware.profiles import Hardware, cpu_hardware, recognise_gpu

from ..errors import RunError
from ..util.files import atomic_file, cache_folder

log = logging.getLogger(__name__)

VERSION = 1
# These say what a job may use, not how fast the device is, so they stay as the job or the cluster gives them.
_GIVEN = ("name", "memory_gib", "host_memory_gib", "lacks", "recurrent_kernels")
# These came after the first profiles, whose names they must not change while they have their defaults.
_LATER = (
    "bare_kernels",
    "product_seconds",
    "attention_seconds",
    "cache_read_speed",
    "portable_attention_share",
)
BUSY = (
    0.15  # of a host's cores: where other processes took more, they slowed the probes. Ray's own take less.
)


def path_for(hardware: Hardware) -> Path:
    """By the device and the constants that a job sets by hand. Not by shipped ones, which a release may change."""
    name, on_cpu = hardware.name.removesuffix("-like"), hardware.kind == "cpu"
    shipped = cpu_hardware(hardware.cores, 1) if on_cpu else recognise_gpu(name)
    identity = {
        key: value
        for key, value in asdict(hardware).items()
        if key not in (*_GIVEN, "origin") and value != getattr(shipped, key, None)
    }
    identity = {
        key: value for key, value in identity.items() if key not in _LATER or value != getattr(Hardware, key)
    }
    identity |= {"name": name, "processor": f"{hardware.cores} x {_processor()}" if on_cpu else None}
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return cache_folder() / f"profile-{re.sub(r'[^a-z0-9]+', '-', name.lower())[:40]}-{digest[:12]}.json"


def store_profile(
    unmeasured: Hardware, measured: Hardware, models: list[str], busy_share: float = 0.0
) -> Path:
    path = path_for(unmeasured)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        stored = {"version": VERSION, "models": models, "busy_share": busy_share}
        text = json.dumps(stored | {"hardware": measured.to_dict()}, indent=1)
        with atomic_file(path) as partial:
            partial.write_text(text)
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror}. Set RLHF_RAY_CACHE to another folder."
        ) from None
    return path


def busy_warning(path: Path, busy_share: float) -> str | None:
    if busy_share <= BUSY:
        return None
    return (
        f"The profile {path} was measured on a busy host: other processes took {busy_share:.0%} of its cores. "
        "Times predicted from it may be too long. Run `rlhf-ray profile` again while the host is idle."
    )


def with_cached_profile(cluster: Cluster) -> Cluster:
    """The cluster with the cached profile of its hardware, if there is one."""
    given, path = cluster.hardware, path_for(cluster.hardware)
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] != VERSION:
            raise ValueError(f"it has version {stored['version']!r}, and this release reads {VERSION}")
        measured, models = Hardware.from_dict(stored["hardware"]), ", ".join(stored["models"])
        if (measured.kind, measured.cores) != (given.kind, given.cores):
            raise ValueError("it describes other hardware")
        warning = busy_warning(path, stored.get("busy_share", 0.0))
    except (FileNotFoundError, NotADirectoryError):
        return cluster
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        _say(logging.WARNING, f"Ignoring the profile {path} ({error}). Run `rlhf-ray profile` to replace it.")
        return cluster
    _say(logging.INFO, f"Planning with the profile {path}, measured on {models}.")
    if warning:
        _say(logging.WARNING, warning)
    return replace(cluster, device=replace(measured, **{key: getattr(given, key) for key in _GIVEN}))


@cache  # once, however often a run plans
def _say(level: int, message: str) -> None:
    log.log(level, message)


@cache
def _processor() -> str:
    """Hosts of different kinds may share a home folder."""
    with suppress(OSError):
        lines = re.findall(
            r"^(?:model name|cpu family|model|CPU part)\s*:.*", Path("/proc/cpuinfo").read_text(), re.M
        )
        return " ".join(sorted(set(lines)))
    return platform.machine()
