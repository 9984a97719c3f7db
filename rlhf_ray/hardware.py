"""What is there: the devices of this machine, or of the Ray cluster that it is connected to."""

import logging
from collections import Counter

from planner import hardware
from planner.cluster import Cluster
from planner.hardware import Hardware

log = logging.getLogger(__name__)

MAX_CPU_DEVICES = 4  # a node, by default: each device is a process with its own copy of the libraries


def local_cluster() -> Cluster:
    import torch

    if torch.cuda.is_available():
        found = torch.cuda.get_device_properties(0)
        return Cluster(1, torch.cuda.device_count(), _gpu(found.name, found.total_memory))
    host = hardware.named("cpu")
    return Cluster(1, min(host.cores, MAX_CPU_DEVICES), host)


def ray_cluster(cpu: bool = False) -> Cluster:
    """The largest set of like nodes: those with GPUs, unless there are none or `cpu` is set."""
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    with_gpus = Counter((int(node["GPU"]), _accelerator(node)) for node in nodes if node.get("GPU", 0) >= 1)
    if with_gpus and not cpu:
        (gpus, name), count = max(with_gpus.items(), key=lambda item: item[0][0] * item[1])
        return Cluster(count, gpus, _gpu(name, None))
    with_cpus = [node for node in nodes if node.get("CPU", 0) >= 1] or [{"CPU": 1, "memory": 2**34}]
    cores = int(min(node["CPU"] for node in with_cpus))
    memory = min(node["memory"] + node.get("object_store_memory", 0) for node in with_cpus)
    return Cluster(len(with_cpus), min(cores, MAX_CPU_DEVICES), hardware.cpu(cores, int(memory)))


def remaining(cluster: Cluster) -> Cluster | None:
    """The largest part of `cluster` that Ray's live nodes can hold, if any."""
    import ray

    from .runtime.placement import bundle

    needs = bundle(cluster)
    room = [
        min(int(node["Resources"].get(name, 0) / amount + 1e-6) for name, amount in needs.items())
        for node in ray.nodes()
        if node["Alive"]
    ]
    room = sorted((min(each, cluster.devices_per_node) for each in room if each), reverse=True)
    parts = [Cluster(nodes, each, cluster.device) for nodes, each in enumerate(room[: cluster.nodes], 1)]
    return max(parts, key=lambda part: part.size, default=None)


def _accelerator(resources: dict[str, float]) -> str:
    return next((key.partition(":")[2] for key in resources if key.startswith("accelerator_type:")), "")


def _gpu(name: str, memory_bytes: int | None) -> Hardware:
    if known := hardware.recognise(name):
        return known
    log.warning(
        "No profile for the GPU %r, so it is planned as an A100. Describe it in cluster.device.", name
    )
    memory = {"memory_gib": memory_bytes / 2**30} if memory_bytes else {}
    return Hardware.from_dict({"like": "a100-40gb", "name": name or "gpu", **memory})
