"""An experiment's models on a pool of workers, under the plan in force."""

import logging
import math
import time
from dataclasses import replace
from pathlib import Path

import networkx as nx

from planner.dataflow import tasks
from planner.dataflow.graph import CallWorkload, Dataflow
from planner.engines.rollouts import concurrent_samples, replica_samples
from planner.estimator.estimate import estimate
from planner.geometry.layout import Placement
from planner.hardware.profiles import FAST_PATHS, GIB
from planner.plan import Plan

from ..engines.vllm.settings import VllmSettings
from ..errors import JobError
from ..experiment import engine_choice
from ..experiment.resolved_graph import ResolvedGraph
from ..models.exporting.export import export_files, finish_export
from ..models.exporting.export_listing import refuse_to_replace, write_listing
from ..util.files import atomic_folder
from ..worker.deployment import Deployment
from .node_files import refuse_unreadable_models
from .pool import WorkerPool

log = logging.getLogger(__name__)

VLLM_SEQUENCES = 256  # that may always decode at once; their logits fit in what is set aside for its process


class DeployedModels:
    def __init__(
        self, pool: WorkerPool, resolved: ResolvedGraph, flow: Dataflow, plan: Plan, dtype: str
    ) -> None:
        self.pool, self._resolved = pool, resolved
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
        self._deploy(flow, self._as_found(flow, plan))

    def apply(self, flow: Dataflow, plan: Plan) -> None:
        """Moves the training state from worker to worker, through their host memory."""
        flow = flow.on_engines(plan.engines)
        if (plan.calls, plan.engines) == (self.plan.calls, self.plan.engines):
            self._follow(flow, plan)
            return
        pool, before, after = self.pool, self.deployment, self._describe(flow, plan)
        updates = self.updates()
        holders = list(pool.workers)
        refuse_unreadable_models(pool, self._resolved, flow, plan)
        pool.grow(plan.calls, plan.cluster)
        plan = self._as_found(flow, plan)
        pool.run("offloading state", lambda _, worker: worker.move_state_to_host.remote(), holders)
        for role in before.homes:
            sharding = before.state_sharding(role)
            devices = sorted({*sharding.devices, *after.state_sharding(role).devices})
            pool.run(f"moving {role}", lambda _, w: w.move_host_state.remote(role, sharding, after), devices)  # noqa: B023
        pool.shrink(plan.calls)
        self._deploy(flow, plan)
        self.updates(updates)

    def uncut_tasks(self) -> nx.MultiDiGraph:
        """The task graph without partial rollouts."""
        return tasks.lower_to_tasks(self.flow.uncut(), self.plan.calls)

    def updates(self, counts: dict[str, int] | None = None) -> dict[str, int]:
        """Adam's count of updates by role, after setting them if they are given."""
        found = {}
        for role in self.deployment.optimizers:
            count, devices = counts[role] if counts else None, self.deployment.homes[role].devices
            replies = self.pool.run(role, lambda _, w: w.updates.remote(role, count), devices)  # noqa: B023
            found[role] = replies[devices[0]]
        return found

    def export(self, role: str, path: Path) -> None:
        if role not in self.deployment.homes:
            raise JobError(f"{role!r} is not a trained model. These are: {', '.join(self.deployment.homes)}.")
        refuse_to_replace(path, [spec.path for spec in self.deployment.specs.values()])
        spec, home = self.deployment.specs[role], self.deployment.homes[role]
        files = export_files(spec, len(home.devices))
        with atomic_folder(path) as folder:
            written = self.pool.run(
                f"exporting {role}",
                lambda _, w: w.export.remote(role, home, files, str(folder)),
                home.devices,
            )
            weight_map = {name: file for part in written.values() for name, file in part.items()}
            finish_export(spec, folder, weight_map, stop_ids=self._resolved.stop_ids(role))
            if self._resolved.chat_template:
                self._resolved.tokenizers[role].save_pretrained(folder)
            write_listing(folder)

    def _as_found(self, flow: Dataflow, plan: Plan) -> Plan:
        """The plan, priced with the kernels that the workers' GPUs really take."""
        hardware = plan.cluster.hardware
        lacks = self.pool.lacking(hardware.lacks)
        found = hardware
        if new := [name for name in lacks if name not in hardware.lacks]:
            for name in new:
                log.warning("%s does not work on these GPUs, so %s.", name, FAST_PATHS[name])
            found = replace(found, lacks=lacks)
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
            needs, has = plan.peak_memory_gib[device], self.pool.gpu_bytes[device] / GIB
            if needs > has:
                raise JobError(
                    f"cluster: the plan needs {needs:.1f} GiB on device {device}, which has {has:.1f} and not "
                    f"the {hardware.memory_gib:.1f} of {hardware.name}. Correct cluster.device, or leave it out."
                )

    def _deploy(self, flow: Dataflow, plan: Plan) -> None:
        self._follow(flow, plan)
        self.deployment, start = self._describe(flow, plan), time.monotonic()
        threads = self.pool.threads(plan.calls)
        self.pool.run(
            "loading", lambda device, worker: worker.deploy.remote(self.deployment, threads[device])
        )
        self.load_seconds = time.monotonic() - start

    def _follow(self, flow: Dataflow, plan: Plan) -> None:
        self.plan, self.flow = plan, replace(flow, chunks=plan.chunks)
        self.pool.progress.predicted_seconds = plan.call_seconds
        self.tasks = tasks.lower_to_tasks(self.flow, plan.calls)

    def _describe(self, flow: Dataflow, plan: Plan) -> Deployment:
        resolved = self._resolved
        emas = {
            role: model.config.ema for role, model in resolved.models.items() if model.config.ema is not None
        }
        replicas = tasks.replicas_by_call(flow, plan.calls)
        return Deployment(
            resolved.specs,
            resolved.optimizers,
            emas,
            self._dtype,
            {call.name: call.kind for call in flow.placed},
            plan.calls,
            replicas,
            plan.cluster.devices_per_node,
            {each: self._engine(each, flow, plan) for each in replicas.values() if each.engine == "vllm"},
        )

    def _engine(self, replica: tasks.ReplicaSpec, flow: Dataflow, plan: Plan) -> VllmSettings:
        """Large enough for each call that shares it."""
        resolved, spec = self._resolved, self._resolved.specs[replica.model]
        samplings = [resolved.samplings[name] for name in replica.calls]
        placements = [plan.calls[name] for name in replica.calls]
        tokens = resolved.longest_prompt + max(
            node.generation.episode_tokens
            for node in (*resolved.samplers, *resolved.eval_samplers)
            if node.name in replica.calls
        )
        calls = [(flow.call(name).work, plan.calls[name]) for name in replica.calls]
        sequences = max(
            concurrent_samples(spec.shape, work, _most_samples(work, at), at.kv_cache_tokens)
            for work, at in calls
        )
        if any(sampling.min_new_tokens < sampling.max_new_tokens for sampling in samplings):
            # Responses may be far shorter than the plan assumed, and vLLM preempts if they are not.
            sequences = max(sequences, *(min(VLLM_SEQUENCES, _most_samples(*call)) for call in calls))
        return VllmSettings(
            spec,
            self._dtype,
            replica.layout.tp,
            vocab=samplings[0].vocab or spec.shape.vocab,
            max_tokens=min(tokens, spec.shape.max_positions or tokens),
            max_sequences=sequences,
            kv_cache_tokens=max(at.kv_cache_tokens or sequences * tokens for at in placements),
            micro_batch_tokens=max(at.micro_batch_tokens for at in placements),
            trained=replica.model in resolved.trained,
            fp8_cache=flow.call(replica.name).fp8_cache,
            records_routes=any(sampling.records_routes for sampling in samplings),
            returns_masks=any(engine_choice.needs_masks(resolved, name) for name in replica.calls),
        )


def _most_samples(work: CallWorkload, at: Placement) -> int:
    """That one replica may get. With partial rollouts the count changes from step to step."""
    stragglers = math.ceil(at.tail_share * work.sequences / at.tail_replicas) if at.tail_replicas else 0
    return max(stragglers, replica_samples(work, at.layout.dp) * min(2, work.slices))
