"""Checks that every node can read the models of its calls, before any of them loads."""

import ray

from planner.dataflow.graph import Dataflow
from planner.plan import Plan

from ..cluster.hosts import host_name
from ..errors import JobError
from ..experiment.resolved_graph import ResolvedGraph
from ..models.checkpoint.identity import file_stamps, is_same_model
from .pool import WorkerPool


def refuse_unreadable_models(pool: WorkerPool, resolved: ResolvedGraph, flow: Dataflow, plan: Plan) -> None:
    """Raises JobError if a node lacks a model of its calls, or has another at that path.

    A node fetches a Hub model meanwhile, once for all of its workers. The driver's node has done so already.
    """
    here = ray.get_runtime_context().get_node_id()
    width = plan.cluster.devices_per_node
    nodes = pool.find_nodes(plan.calls, plan.cluster)
    read = ray.remote(num_cpus=0, max_retries=0)(is_same_model)
    devices_by_source: dict[tuple[str, str | None], set[int]] = {}
    for call in flow.placed:
        spec = resolved.specs[str(call.model)]
        devices_by_source.setdefault((spec.path, spec.commit), set()).update(plan.calls[call.name].devices)
    for source, devices in devices_by_source.items():
        role = next(role for role, spec in resolved.specs.items() if (spec.path, spec.commit) == source)
        # The lowest device stands for its node.
        first_devices = {nodes[device // width]["NodeID"]: device for device in sorted(devices, reverse=True)}
        path, commit = source
        stamps = file_stamps(path)
        asked = {}
        for node_id, device in first_devices.items():
            if node_id != here:
                there = read.options(label_selector={"ray.io/node-id": node_id})
                asked[device] = there.remote(path, commit, resolved.fingerprints[role], stamps)
        for device, found in pool.gather(f"reading {path}", asked).items():
            node = f"The node {host_name(nodes[device // width])}"
            if isinstance(found, JobError):
                raise JobError(f"{node} cannot read the {role} model, and runs a call of it. {found}")
            if not found:
                raise JobError(f"{node} has another model at {path} than this one has. Copy it again.")
