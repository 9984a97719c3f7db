"""An experiment's models on a pool of workers, under the plan in force.

A change of plan keeps the training state exactly, and never has two plans' shards on a device at once.
"""

import logging
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import networkx as nx

from planner.dataflow import tasks
from planner.dataflow.graph import Dataflow
from planner.dataflow.selection import without_selection
from planner.engines.drafting import DraftSchedule
from planner.estimator.estimate import estimate
from planner.hardware.profiles import FAST_PATHS, GIB
from planner.plan import Plan

from ..errors import JobError
from ..experiment import engine_choice
from ..experiment.prepared_graph import PreparedGraph
from ..experiment.towers import tower_specs
from ..models.exporting.export import export_files, finish_export
from ..models.exporting.export_listing import refuse_to_replace, write_listing
from ..util.files import atomic_folder
from ..worker.deployment import Deployment
from .actor_group import ActorGroup
from .node_files import refuse_unreadable_models
from .pool import WorkerPool
from .vllm_sizing import vllm_settings

log = logging.getLogger(__name__)


class DeployedModels:
    plan: Plan

    def __init__(
        self, pool: WorkerPool, prepared: PreparedGraph, flow: Dataflow, plan: Plan, dtype: str
    ) -> None:
        self.pool = pool
        self.prepared = prepared
        resolved = prepared.resolved
        self._resolved = resolved
        engine_choice.require_installed(resolved, plan.cluster.hardware.kind)
        refuse_unreadable_models(pool, resolved, flow, plan)
        pool.grow(plan.calls, plan.cluster)
        self._dtype = pool.dtype(dtype)
        if plan.cluster.hardware.kind == "gpu" and pool.device_type != "cuda":
            log.warning(
                "The plan is for GPUs, but torch finds no CUDA in the workers, so they run on the CPU."
            )
        self._refuse_smaller_gpus(plan)
        flow = flow.on_engines(plan.engines)
        self._deploy(flow, self._price_as_found(flow, plan))

    def apply(self, flow: Dataflow, plan: Plan) -> None:
        """Moves the training state from worker to worker, through their host memory."""
        flow = flow.on_engines(plan.engines)
        if (plan.calls, plan.engines) == (self.plan.calls, self.plan.engines):
            self._adopt_plan(flow, plan)
            return
        pool = self.pool
        before = self.deployment
        after = self._describe_deployment(flow, plan)
        updates = self.count_updates()
        holders = list(pool.workers)
        refuse_unreadable_models(pool, self._resolved, flow, plan)
        pool.grow(plan.calls, plan.cluster)
        plan = self._price_as_found(flow, plan)
        pool.call_workers("offloading state", "move_state_to_host", devices=holders)
        for role in before.homes:
            sharding = before.state_sharding(role)
            devices = sorted({*sharding.devices, *after.state_sharding(role).devices})
            pool.call_workers(f"moving {role}", "move_host_state", role, sharding, after, devices=devices)
        pool.shrink(plan.calls)
        self._deploy(flow, plan)
        self.set_updates(updates)

    def follow_schedules(self, schedules: dict[str, DraftSchedule]) -> None:
        """Rounds that start from now on have these drafts."""
        self.plan = replace(self.plan, draft_schedules=schedules)

    def actor_group(self, call: str) -> ActorGroup:
        return ActorGroup(self.pool, self.deployment.replicas[call])

    def end_generation(self, call: str, replicas: range | None = None) -> None:
        """Lets an engine with weights of its own drop them, on those DP replicas or on all."""
        replica = self.deployment.replicas[call]
        if replica in self.deployment.engines:
            self.actor_group(call).end_generation(
                call, range(replica.layout.dp) if replicas is None else replicas
            )

    def tasks_without_selection(self) -> nx.MultiDiGraph:
        """The task graph of a step that draws all of its rows to their end, as an evaluation does."""
        return tasks.lower_to_tasks(without_selection(self.flow), self.plan.calls)

    def count_updates(self) -> dict[str, int]:
        """Adam's count of updates, by role."""
        counts = {}
        for role in self.deployment.optimizers:
            first = self.deployment.homes[role].devices[0]
            counts[role] = self.pool.call_workers(role, "count_updates", role, devices=[first])[first]
        return counts

    def set_updates(self, counts: Mapping[str, int]) -> None:
        for role in self.deployment.optimizers:
            self.pool.call_workers(
                role, "set_updates", role, counts[role], devices=self.deployment.homes[role].devices
            )

    def export(self, role: str, path: Path) -> None:
        if role not in self.deployment.homes:
            raise JobError(f"{role!r} is not a trained model. These are: {', '.join(self.deployment.homes)}.")
        refuse_to_replace(path, [spec.path for spec in self.deployment.specs.values()])
        spec = self.deployment.specs[role]
        home = self.deployment.homes[role]
        files = export_files(spec, len(home.devices))
        with atomic_folder(path) as folder:
            written = self.pool.call_workers(
                f"exporting {role}", "export", role, home, files, str(folder), devices=home.devices
            )
            weight_map = {name: file for part in written.values() for name, file in part.items()}
            finish_export(spec, folder, weight_map, stop_ids=self.prepared.stop_ids(role))
            if self._resolved.chat_template:
                self._resolved.tokenizers[role].save_pretrained(folder)
            write_listing(folder)

    def _price_as_found(self, flow: Dataflow, plan: Plan) -> Plan:
        """The plan, priced with the kernels that the workers' GPUs really take."""
        hardware = plan.cluster.hardware
        lacks = self.pool.find_missing_fast_paths(hardware.lacks)
        found = hardware
        if self.pool.device_type == "cuda":
            found = replace(found, flash_attention_3="flash_attention_3" not in lacks)
        new = [name for name in lacks if hardware.counts_on(name)]
        if new:
            for name in new:
                log.warning("%s does not work on these GPUs, so %s.", name, FAST_PATHS[name])
            found = replace(found, lacks=(*hardware.lacks, *new))
        shapes = [model.shape for model in flow.models.values()]
        recurrent = [shape for shape in shapes if shape.recurrent and shape.splittable]
        if recurrent and hardware.kind == "gpu" and self._dtype != "float32":
            found = replace(found, recurrent_kernels=self.pool.takes_recurrent_kernels(recurrent))
        if found == hardware:
            return plan
        dtype_bytes = 4 if self._dtype == "float32" else 2
        cluster = replace(plan.cluster, device=found)
        return estimate(replace(flow, chunks=plan.chunks), cluster, plan.calls, dtype_bytes)

    def _refuse_smaller_gpus(self, plan: Plan) -> None:
        hardware = plan.cluster.hardware
        for device in self.pool.gpu_bytes.keys() & set(plan.devices):
            needs = plan.peak_memory_gib[device]
            has = self.pool.gpu_bytes[device] / GIB
            if needs > has:
                raise JobError(
                    f"cluster: the plan needs {needs:.1f} GiB on device {device}, which has {has:.1f} and not "
                    f"the {hardware.memory_gib:.1f} of {hardware.name}. Correct cluster.device, or leave it out."
                )

    def _deploy(self, flow: Dataflow, plan: Plan) -> None:
        self._adopt_plan(flow, plan)
        self.deployment = self._describe_deployment(flow, plan)
        start = time.monotonic()
        threads = self.pool.threads(plan.calls)
        self.pool.run(
            "loading", lambda device, worker: worker.deploy.remote(self.deployment, threads[device])
        )
        self.load_seconds = time.monotonic() - start

    def _adopt_plan(self, flow: Dataflow, plan: Plan) -> None:
        self.plan = plan
        self.flow = replace(flow, chunks=plan.chunks)
        self.pool.progress.predicted_seconds = plan.call_seconds
        self.tasks = tasks.lower_to_tasks(self.flow, plan.calls)

    def _describe_deployment(self, flow: Dataflow, plan: Plan) -> Deployment:
        resolved = self._resolved
        emas = {
            role: model.config.ema for role, model in resolved.models.items() if model.config.ema is not None
        }
        replicas = tasks.replicas_by_call(flow, plan.calls)
        engines = {}
        for replica in replicas.values():
            if replica.engine == "vllm":
                engines[replica] = vllm_settings(self.prepared, replica, flow, plan, self._dtype)
        drafters = {}
        for call in flow.placed:
            if call.active_drafter and plan.calls[call.name].draft_tokens != 0:
                drafters[call.name] = resolved.drafters[call.name]
        return Deployment(
            specs=resolved.specs | tower_specs(resolved),
            optimizers=resolved.optimizers,
            emas=emas,
            dtype=self._dtype,
            kinds={call.name: call.kind for call in flow.placed},
            placements=plan.calls,
            replicas=replicas,
            devices_per_node=plan.cluster.devices_per_node,
            engines=engines,
            drafters=drafters,
        )
