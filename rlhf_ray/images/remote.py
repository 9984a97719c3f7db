"""Lets a Ray actor read images that lie on the disk of the host that read the data."""

import ray

from .files import REMOTE_READERS, BadImage, FileSpan

_READ_SECONDS = 600


def read_other_hosts() -> None:
    """From now on, this process asks that host for any image that it does not find on its own disk."""
    REMOTE_READERS[:] = [_read_on_its_host]


def _read_on_its_host(span: FileSpan) -> bytes:
    problem = "that host is not in the Ray cluster"
    read = ray.remote(num_cpus=0)(FileSpan.read_here)
    for node in ray.nodes():
        if node["Alive"] and node["NodeManagerHostname"] == span.host:
            there = read.options(label_selector={"ray.io/node-id": node["NodeID"]})
            try:
                return ray.get(there.remote(span), timeout=_READ_SECONDS)
            except ray.exceptions.RayError as error:
                problem = str(getattr(error, "cause", error))
    raise BadImage(f"{span.path} cannot be read on {span.host}: {problem}")
