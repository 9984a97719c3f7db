"""Checks that every node can read the models of its calls, before any of them loads."""

from collections.abc import Iterator
from typing import NamedTuple

import ray

from planner.dataflow.graph import Dataflow
from planner.plan import Plan

from ..cluster.hosts import host_name
from ..errors import JobError
from ..experiment.resolved_graph import ResolvedGraph
from ..experiment.towers import tower_specs
from ..models.checkpoint.identity import file_stamps, identify_model, is_same_model
from .pool import WorkerPool


class _ModelFiles(NamedTuple):
    path: str
    commit: str | None


def refuse_unreadable_models(pool: WorkerPool, resolved: ResolvedGraph, flow: Dataflow, plan: Plan) -> None:
    """Raises JobError if a node lacks a model or drafter of its calls, or has another at that path.

    A node fetches a Hub model meanwhile, once for all of its workers. The driver's node has done so already.
    """
    here = ray.get_runtime_context().get_node_id()
    width = plan.cluster.devices_per_node
    nodes = pool.find_nodes(plan.calls, plan.cluster)
    read = ray.remote(num_cpus=0, max_retries=0)(is_same_model)
    devices_by_files: dict[_ModelFiles, set[int]] = {}
    for call, files in _files_of_calls(resolved, flow.on_engines(plan.engines)):
        devices_by_files.setdefault(files, set()).update(plan.calls[call].devices)
    for files, devices in devices_by_files.items():
        # The lowest device stands for its node.
        first_devices = {nodes[device // width]["NodeID"]: device for device in sorted(devices, reverse=True)}
        first_devices.pop(here, None)
        if not first_devices:
            continue
        role = next(
            (role for role, spec in resolved.specs.items() if (spec.path, spec.commit) == files), None
        )
        identity = resolved.fingerprints[role] if role else identify_model(*files)
        stamps = file_stamps(files.path)
        asked = {}
        for node_id, device in first_devices.items():
            there = read.options(label_selector={"ray.io/node-id": node_id})
            asked[device] = there.remote(*files, identity, stamps)
        for device, found in pool.gather(f"reading {files.path}", asked).items():
            node = f"The node {host_name(nodes[device // width])}"
            if isinstance(found, JobError):
                what = f"the {role} model" if role else "the drafter"
                raise JobError(f"{node} cannot read {what}, and runs a call of it. {found}")
            if not found:
                raise JobError(f"{node} has another model at {files.path} than this one has. Copy it again.")


def _files_of_calls(resolved: ResolvedGraph, flow: Dataflow) -> Iterator[tuple[str, _ModelFiles]]:
    specs = resolved.specs | tower_specs(resolved)
    for call in flow.placed:
        spec = specs[str(call.model)]
        yield call.name, _ModelFiles(spec.path, spec.commit)
        drafter = resolved.drafters[call.name] if call.active_drafter else None
        if drafter and drafter.path:
            yield call.name, _ModelFiles(drafter.path, drafter.commit)
