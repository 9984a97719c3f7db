"""A run's helpers, and which of them gets each piece of work on tokens.

A small run has only the driver's own helper, since processes would take longer to start than they save. A large one,
or one with a reward on `all_nodes`, has helpers on the driver's node and on those of its plan. Then the driver reads
no tokens and no texts, unless a user's map that is not `remote` takes them.
"""

import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from planner.estimator.samples import CORES_PER_HELPER, HELPERS_PER_NODE
from planner.geometry.layout import Placement
from planner.shapes.model import ModelShape

from ..buffer.groups import SampleSet
from ..buffer.metrics import MetricTotals
from ..cluster.hosts import RayNode, host_name
from ..cluster.ray_internals import ping
from ..episodes.summary import MODEL_POSITIONS
from ..errors import JobError, RunError, WorkerLostError
from ..experiment.loading import sequence_limits
from ..experiment.scorers import started_scorers
from ..experiment.setup import ExperimentSetup
from ..graph.columns import Columns, merge_columns, with_table
from ..graph.nodes import ScoreGroups, TrainNode
from ..util.redaction import known_secrets
from ..worker.helper import HelperSetup, MapRequest, MapResult, SampleHelper, Surroundings
from ..worker.minibatches import deal_call
from ..worker.object_store import load_columns
from ..worker.requests import BatchRequest
from ..worker.sample_table import TableRequest
from .pool import WorkerPool
from .reward_hosts import Helper, RewardHosts

LARGE_RUN_TOKENS = 2**19  # that a step may sample; they take half a second to decode
PIECE_SAMPLES = 256  # of one task, so that a helper's memory does not grow with the batch
ENOUGH_HELPERS = 16  # from which on a node has only one
_THREADS = 4  # of a helper, beside one for each reward, so that no wait or write holds up its other work
_CLOSE_SECONDS = 15.0


class HelperPool:
    """Any thread may call it. Making it loads the rewards, and raises JobError if one does not fit the data."""

    def __init__(self, setup: ExperimentSetup, call_timeout: float, score_groups: ScoreGroups) -> None:
        resolved = setup.resolved
        self._setup = setup
        self._call_timeout = call_timeout
        self._helpers: list[Helper] = []  # the first is on the driver's node
        self._scorers = ExitStack()
        tokens_per_row = sum(
            each.outputs[0].per_row * each.generation.max_new_tokens for each in resolved.samplers
        )
        self._is_large = setup.batch_size * tokens_per_row >= LARGE_RUN_TOKENS
        self._spreads_rewards = any(config.all_nodes for config in resolved.graph.reward_functions.values())
        self.is_remote = self._is_large or self._spreads_rewards
        scorers = {} if self.is_remote else self._scorers.enter_context(started_scorers(setup))
        self.has_images = setup.prepared.sees_images(resolved.lead)
        self.has_cut_prompts = any(rows.truncated for rows in (setup.train, *setup.eval_sets.values()))
        limits = sequence_limits(resolved, setup.data)
        self.sequence_limit = min(limits, key=limits.__getitem__, default=MODEL_POSITIONS)
        self._shared = HelperSetup(
            resolved.specs, resolved.tokenizers, setup.prepared.decoders, known_secrets()
        )
        self._own = SampleHelper(self._shared, scorers, score_groups)

    def launch(self, pool: WorkerPool, plan_nodes: Iterable[RayNode]) -> None:
        """Returns at once, so that they start beside the workers."""
        if not self.is_remote:
            return
        self._pool = pool
        here = ray.get_runtime_context().get_node_id()
        home = next(node for node in ray.nodes() if node["NodeID"] == here)
        nodes = {here: home} | {node["NodeID"]: node for node in plan_nodes}
        shared = ray.put(self._shared)
        threads = _THREADS + len(self._setup.resolved.graph.scorers)
        most = min(HELPERS_PER_NODE, math.ceil(ENOUGH_HELPERS / len(nodes))) if self._is_large else 1
        for node_id, node in nodes.items():
            cores = int(node["Resources"].get("CPU", 0))
            there = NodeAffinitySchedulingStrategy(node_id, soft=False)
            actor_class = ray.remote(SampleHelper).options(
                num_cpus=0, max_concurrency=threads, scheduling_strategy=there
            )
            for number in range(max(1, min(most, cores // CORES_PER_HELPER))):
                self._helpers.append(
                    Helper(actor_class.remote(shared), host_name(node), first_on_node=not number)
                )
        self._next_helper = cycle(self._helpers)

    def wait_until_started(self) -> None:
        if not self._helpers:
            return
        entering = []
        for helper in self._helpers:
            is_home = helper is self._helpers[0]
            runs_rewards = is_home or (self._spreads_rewards and helper.first_on_node)
            variables = dict(os.environ) if runs_rewards else {}
            own = Surroundings(str(Path.cwd()), list(sys.path), variables, is_home)
            entering.append((helper, helper.actor.enter_surroundings.remote(own)))
        for helper, ref in entering:
            self._wait_for(helper, ref)
        self._reward_hosts = RewardHosts(self._setup, self._helpers, self._wait_for)

    def run_map(self, request: MapRequest) -> MapResult:
        node = request.node
        if not (node.remote and self._helpers):
            return self._own.run_map(request)
        if node.name in self._setup.resolved.graph.scorers:
            hosts = self._reward_hosts.hosts_of(node.name)
            result = self._run_pieces(request, hosts)
            self._reward_hosts.try_other_nodes(request, result)
            return result
        count = 1 if node.scope == "batch" else self._count_pieces(len(request.ids))
        return self._run_pieces(request, [next(self._next_helper) for _ in range(count)])

    def deal_samples(
        self, request: BatchRequest, columns: Columns, shape: ModelShape, placement: Placement
    ) -> list[ray.ObjectRef]:
        """The inputs of each DP replica that takes part. With helpers, it returns before they are ready."""
        if not self._helpers:
            return [ray.put(share) for share in deal_call(request, load_columns(columns), shape, placement)]
        if isinstance(request.node, TrainNode):  # a helper has no use for the user's code
            request = replace(request, node=replace(request.node, loss=len, skip=None, rounded=None))
        count = len(request.replicas or range(placement.layout.dp))
        deal = next(self._next_helper).actor.deal_samples.options(num_returns=count)
        shares = deal.remote(request, columns, shape, placement)
        return shares if count > 1 else [shares]

    def split_samples(self, samples: SampleSet) -> list[SampleSet]:
        """Into runs of whole rows, one for each task."""
        count = self._count_pieces(len(samples)) if self._helpers else 1
        return [samples.of_rows(sorted(rows)) for rows in _split_rows(samples.groups, count)]

    def start_tables(self, requests: Sequence[TableRequest]) -> list[pa.Table | ray.ObjectRef]:
        if not self._helpers:
            return [self._own.build_table(request) for request in requests]
        return [next(self._next_helper).actor.build_table.remote(request) for request in requests]

    def fetch_table(self, part: pa.Table | ray.ObjectRef) -> pa.Table:
        """A copy, which outlives Ray."""
        if isinstance(part, pa.Table):
            return part
        table = self._wait_for(self._helpers[0], part)
        return pa.Table.from_batches(
            [batch.copy_to(pa.default_cpu_memory_manager()) for batch in table.to_batches()]
        )

    def start_call_here(self, function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        """Runs a function that needs the driver's files. Returns what waits for its result."""
        if not self._helpers:
            result = function(*arguments)
            return lambda: result
        home = self._helpers[0]
        ref = home.actor.call_function.remote(function, *arguments)
        return lambda: self._wait_for(home, ref)

    def close_own_scorers(self) -> None:
        """Those in the driver's own process, which start before Ray does."""
        self._scorers.close()

    def close(self) -> None:
        if not self._helpers:
            return
        with suppress(ray.exceptions.RayError):
            reachable = [helper for helper in self._helpers if helper.host not in self._pool.lost_hosts]
            closing = [helper.actor.close_scorers.remote() for helper in reachable]
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
            for helper in self._helpers:
                ray.kill(helper.actor)

    def _count_pieces(self, samples: int) -> int:
        return max(len(self._helpers), math.ceil(samples / PIECE_SAMPLES))

    def _run_pieces(self, request: MapRequest, helpers: Sequence[Helper]) -> MapResult:
        runs = _split_rows(request.examples, len(helpers))
        started = []
        for helper, rows in zip(helpers, runs, strict=False):
            piece = (
                request if len(runs) == 1 else request.of_samples([id for id in request.ids if id[0] in rows])
            )
            started.append((helper, *helper.actor.run_map_into_table.options(num_returns=2).remote(piece)))
        columns = []
        metrics = MetricTotals()
        for helper, result_ref, table_ref in started:
            result = self._wait_for(helper, result_ref)
            columns.append(with_table(result.columns, table_ref))
            metrics.merge(result.metrics)
        return MapResult(merge_columns(columns), metrics, result.state)

    def _wait_for(self, helper: Helper, ref: ray.ObjectRef) -> Any:
        """A reward bounds its own waits. So this lasts for as long as the helper answers."""
        asked = time.monotonic()
        answer = None
        while not ray.wait([ref], timeout=1.0)[0]:
            self._pool.refuse_lost_hosts("the work on samples")
            if answer is None or ray.wait([answer], timeout=0)[0]:
                asked = time.monotonic()
                answer = ping(helper.actor)
            elif time.monotonic() - asked > self._call_timeout:
                raise WorkerLostError(
                    f"A process that works on samples on {helper.host} has not answered for {self._call_timeout:g} s. "
                    "If it may stand still for that long, raise cluster.call_timeout."
                )
        try:
            return ray.get(ref)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, JobError | RunError | OSError):
                raise error.cause from None
            if not isinstance(error.cause, ray.exceptions.RayError):
                raise RunError(f"The work on samples failed on {helper.host}:\n{error}") from None
            lost: Exception = error
        except ray.exceptions.RayError as error:
            lost = error
        raise WorkerLostError(f"A process that works on samples was lost, or samples that it needs.\n{lost}")


def _split_rows(rows: Iterable[int], count: int) -> list[set[int]]:
    ordered = sorted(rows)
    return [set(run.tolist()) for run in np.array_split(ordered, min(count, len(ordered)))]
