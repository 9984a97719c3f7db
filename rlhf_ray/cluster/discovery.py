"""What is there: the devices of this machine, or of the Ray cluster that it is connected to."""

import importlib.metadata
import importlib.util
import logging
import re
import subprocess
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import psutil

from planner.hardware import profiles
from planner.hardware.cluster import Cluster
from planner.hardware.profiles import GIB, Hardware

from ..errors import JobError

log = logging.getLogger(__name__)

MAX_CPU_DEVICES = 4  # a node, by default: each device is a process with its own copy of the libraries
ASK_SECONDS = 20.0  # for a node to say which GPUs it has


class _Gpus(NamedTuple):
    """Those of one node. Sizes are in GiB, and None where the node did not tell."""

    number: int
    name: str
    memory_gib: float | None = None
    host_memory_gib: float | None = None
    recurrent_kernels: bool = False
    flash_attention_3: bool = False  # it is installed


def local_cluster() -> Cluster:
    import torch

    if torch.cuda.is_available():
        found = torch.cuda.get_device_properties(0)
        sizes = found.total_memory / GIB, psutil.virtual_memory().total / GIB
        gpus = _Gpus(
            torch.cuda.device_count(), found.name, *sizes, _has_recurrent_kernels(), _has_flash_attention_3()
        )
        return Cluster(1, gpus.number, _profile(gpus))
    host = profiles.named_hardware("cpu")
    return Cluster(1, min(host.cores, MAX_CPU_DEVICES), host)


def ray_cluster(cpu: bool = False) -> Cluster:
    """The largest set of like nodes: those with GPUs, unless there are none or `cpu` is set."""
    import ray

    alive = [node for node in ray.nodes() if node["Alive"]]
    if not cpu and (found := _ask([node for node in alive if node["Resources"].get("GPU", 0) >= 1])):
        kinds = Counter((gpus.number, gpus.name) for gpus in found)
        kind = max(kinds, key=lambda kind: kind[0] * kinds[kind])
        alike = [gpus for gpus in found if gpus[:2] == kind]
        smallest = min(alike, key=lambda gpus: gpus.memory_gib or 0)
        smallest = smallest._replace(
            recurrent_kernels=all(gpus.recurrent_kernels for gpus in alike),
            flash_attention_3=all(gpus.flash_attention_3 for gpus in alike),
        )
        return Cluster(len(alike), kind[0], _profile(smallest))
    nodes = [node["Resources"] for node in alive]
    with_cpus = [node for node in nodes if node.get("CPU", 0) >= 1] or [{"CPU": 1, "memory": 2**34}]
    cores = int(min(node["CPU"] for node in with_cpus))
    memory = min(node["memory"] + node.get("object_store_memory", 0) for node in with_cpus)
    return Cluster(len(with_cpus), min(cores, MAX_CPU_DEVICES), profiles.cpu_hardware(cores, int(memory)))


def nodes_of_other_kinds(cluster: Cluster, nodes: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """By the id of each node that a plan for this cluster must keep off, the name of its GPUs.

    There are none if all GPUs are alike, whatever the job calls them. Raises JobError if none is of the plan's kind.
    """
    nodes = [node for node in nodes if node["Alive"] and node["Resources"].get("GPU", 0) >= 1]
    if cluster.hardware.kind != "gpu" or len(nodes) < 2:
        return {}
    found = dict(zip((node["NodeID"] for node in nodes), _ask(nodes), strict=True))
    names = {id: gpus.name for id, gpus in found.items() if gpus.name}
    if len({_kind(name) for name in names.values()}) < 2:
        return {}
    others = {id: name for id, name in names.items() if _kind(name) != _kind(cluster.hardware.name)}
    if len(others) == len(names):
        raise JobError(
            f"cluster: the plan is for {cluster.hardware.name}, but the nodes have "
            f"{' and '.join(sorted(set(names.values())))}. A job runs on one kind of GPU: name it in cluster.device."
        )
    return others


def _kind(gpu: str) -> tuple[float, float] | str:
    """Equal for the names that Ray, nvidia-smi and a job give to one card."""
    known = profiles.recognise_gpu(gpu)
    return (known.tflops, known.memory_gib) if known else gpu.lower()


def remaining_cluster(cluster: Cluster, nodes: Iterable[Mapping[str, Any]]) -> Cluster | None:
    """The largest part of `cluster` that these nodes of Ray can hold, if any."""
    from .placement import resource_bundle

    needs = resource_bundle(cluster)
    room = [
        min(int(node["Resources"].get(name, 0) / amount + 1e-6) for name, amount in needs.items())
        for node in nodes
    ]
    room = sorted((min(each, cluster.devices_per_node) for each in room if each), reverse=True)
    parts = [
        replace(cluster, nodes=count, devices_per_node=each)
        for count, each in enumerate(room[: cluster.nodes], 1)
    ]
    return max(parts, key=lambda part: part.size, default=None)


def _ask(nodes: list[Mapping[str, Any]]) -> list[_Gpus]:
    """Ray's accelerator type leaves out a GPU's size and form, so it serves only if a node does not answer."""
    import ray

    task = ray.remote(num_cpus=0, max_retries=0)(_smallest_gpu)
    asked = [task.options(label_selector={"ray.io/node-id": node["NodeID"]}).remote() for node in nodes]
    answered = ray.wait(asked, num_returns=len(asked), timeout=ASK_SECONDS)[0] if asked else []
    found = []
    for node, answer in zip(nodes, asked, strict=True):
        resources, told = node["Resources"], None
        if answer in answered:
            with suppress(ray.exceptions.RayError):
                told = ray.get(answer)
        if told:
            host = (resources["memory"] + resources.get("object_store_memory", 0)) / GIB
            found.append(_Gpus(int(resources["GPU"]), told[0], told[1], host, *told[2:]))
        else:
            types = (key.partition(":")[2] for key in resources if key.startswith("accelerator_type:"))
            found.append(_Gpus(int(resources["GPU"]), next(types, "")))
    return found


def _smallest_gpu() -> tuple[str, float, bool, bool] | None:
    """Its name, the GiB that CUDA will see, and whether its node has the recurrent kernels and FlashAttention-3.

    nvidia-smi needs no GPU to be free, and no import of torch.
    """
    query = ["nvidia-smi", "--query-gpu=name,memory.total,memory.reserved", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(query, capture_output=True, text=True, check=True, timeout=ASK_SECONDS).stdout
        rows = [line.rsplit(",", 2) for line in lines.splitlines()]
        gib, name = min(((int(total) - int(kept)) / 1024, name) for name, total, kept in rows)
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
    return name, gib, _has_recurrent_kernels(), _has_flash_attention_3()


def _has_flash_attention_3() -> bool:
    return importlib.util.find_spec("flash_attn_interface") is not None


def _has_recurrent_kernels() -> bool:
    """Whether flash-linear-attention is installed, with a Triton under which it has a backward pass on every GPU."""
    try:
        importlib.metadata.version("fla-core")
        triton = importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        return False
    return [int(number) for number in re.findall(r"\d+", triton)[:3]] >= [3, 7, 1]


def _profile(gpus: _Gpus) -> Hardware:
    known = profiles.recognise_gpu(gpus.name)
    if not known:
        log.warning(
            "No profile for the GPU %r, so it is priced as an A100. Describe it in cluster.device.", gpus.name
        )
        known = Hardware.from_dict({"like": "a100-40gb", "name": gpus.name or "gpu"})
    is_hopper = re.search(r"(?<![a-z])g?h(100|200?|800)", known.name) is not None
    known = replace(
        known,
        recurrent_kernels=gpus.recurrent_kernels,
        flash_attention_3=gpus.flash_attention_3 and is_hopper,
    )
    if gpus.memory_gib is None or gpus.host_memory_gib is None:
        log.warning("nvidia-smi did not tell the GPUs' memory, so %.0f GiB are assumed.", known.memory_gib)
        return known
    return replace(known, memory_gib=gpus.memory_gib, host_memory_gib=gpus.host_memory_gib)
