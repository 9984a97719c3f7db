"""The Ray actor that owns one device."""

import gc
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa
import ray
import torch

from planner.shapes.model import ModelShape

from ..engines.allocator import keep_freed_memory
from ..errors import RunError
from ..graph.columns import split_off_bulk
from ..images.remote import read_other_hosts
from ..models.fast_paths import FAST_PATH_BY_NAME, missing_fast_paths, takes_recurrent_kernels
from ..util.imports import without_collections
from ..util.signals import end_at_sigterm
from . import health
from .deployment import Deployment
from .heartbeat import start_heartbeat
from .model_worker import ModelWorker
from .object_store import load_columns
from .requests import (
    FEATURES,
    BatchRequest,
    CallInputs,
    CallRequest,
    RoundRequest,
    RowImages,
    TaskReport,
    TowerRequest,
)
from .vllm_replica import VllmReplica
from .world import ProcessWorld, Rendezvous


class Worker(ModelWorker):
    """A synchronous actor: it runs its tasks one at a time, in the order that the driver sent them."""

    def __init__(self, number: int, heartbeat_key: str) -> None:
        end_at_sigterm()
        start_heartbeat(heartbeat_key)
        read_other_hosts()
        gpu = next(map(str, ray.get_gpu_ids()), None)
        # Counting GPUs does not start CUDA, which on a broken one may hang. That is left to the check.
        cuda = gpu is not None and torch.cuda.device_count() > 0
        device = torch.device("cuda", gpu_index(gpu)) if gpu and cuda else torch.device("cpu")
        if not cuda:
            keep_freed_memory()
        address = ray.util.get_node_ip_address()
        self._place = f"GPU {gpu} of {address}" if cuda else f"on {address}"
        super().__init__(number, ProcessWorld(address, device), partial(VllmReplica, device=device, gpu=gpu))
        # A full collection would otherwise walk all of torch, and stall every peer meanwhile.
        gc.freeze()

    def __repr__(self) -> str:
        return f"device {self.number}"

    def describe(self) -> tuple[str, str]:
        """The type of its device, and where an operator finds that."""
        return self._device.type, self._place

    def check_device(self) -> int | None:
        """Raises RunError if the device is broken. Returns a GPU's bytes."""
        try:
            return health.check_device(self._device)
        except RuntimeError as error:
            raise RunError(f"device {self.number} ({self._place}) is broken: {error}") from None

    def check_link(self, pairs: Sequence[tuple[int, int]]) -> str | None:
        """Says what is wrong with the link of its own pair of devices, if anything."""
        rank_pairs = [(self.ranks[first], self.ranks[second]) for first, second in pairs]
        return health.check_link(rank_pairs, self._device)

    def deploy(self, deployment: Deployment, threads: int) -> None:
        # A stock model imports transformers.
        with without_collections():
            super().deploy(deployment, threads)

    def connect(self) -> None:
        self._world.connect()

    def find_missing_fast_paths(self, avoid: Sequence[str]) -> tuple[str, ...]:
        """The fast paths that its GPU does not take, after it has switched off those to `avoid`."""
        for name in avoid:
            FAST_PATH_BY_NAME[name].verdicts[self._device] = False
        return missing_fast_paths(self._device)

    def takes_recurrent_kernels(self, shapes: Sequence[ModelShape]) -> bool:
        return all(takes_recurrent_kernels(shape, self._device) for shape in shapes)

    def host_rendezvous(self) -> Rendezvous:
        return self._world.host_rendezvous(Path(ray.get_runtime_context().get_temp_dir()))

    def call(self, request: CallRequest, inputs: CallInputs) -> Iterator[TaskReport | pa.Table]:
        """Yields for each chunk a report and then, if it has one, the table of its arrays and texts."""
        start = time.time()
        inputs = inputs._replace(columns=load_columns(inputs.columns))
        if not isinstance(request, TowerRequest):
            request = replace(request, images=self._load_features(request, inputs))
        for chunk in self.run(request, inputs):
            columns, table = split_off_bulk(chunk.columns)
            end = self._now()
            yield TaskReport(
                device=self.number,
                start=start,
                end=end,
                columns=columns,
                has_table=table is not None,
                metrics=chunk.metrics,
                drafts=chunk.drafts,
            )
            if table is not None:
                yield table
            start = end

    def _load_features(self, request: RoundRequest | BatchRequest, inputs: CallInputs) -> RowImages:
        """A first stage gets the features of its replica's own rows. Other stages need only the images' sizes."""
        replica = self._deployment.replicas[request.node.name]
        is_first = replica.layout.coordinates(replica.devices.index(self.number)).pp == 0
        rows = set(request.images)
        if inputs.parts is not None:
            rows &= {row for part in inputs.parts for row, _ in part.ids}
        images = {(row, number): image for row in rows for number, image in enumerate(request.images[row])}
        features = {id: image.features if is_first else None for id, image in images.items()}
        loaded = load_columns({FEATURES: features})[FEATURES]
        return {
            row: tuple(
                replace(image, features=loaded[row, number])
                for number, image in enumerate(request.images[row])
            )
            for row in rows
        }


def gpu_index(gpu: str) -> int:
    """torch's number for the GPU with that id in Ray. Ray may be set to leave all of a node's GPUs visible."""
    visible = [id.strip() for id in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    return visible.index(gpu) if gpu in visible else int(gpu)
