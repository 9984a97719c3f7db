"""Decode steps as CUDA graphs, which replace thousands of launches by one.

A graph holds addresses, not values. Reallocation overwrites weights in place, so graphs outlive it; they are
recorded again only when the weights or the cache lie elsewhere, as they may after an offload.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from planner.layers import GRAPH_ROWS

from ..models.decoder import Options
from .cache import Cache, Decode
from .replica import Replica

log = logging.getLogger(__name__)

Step = Callable[[], Tensor]


class CudaRecorder:
    """Turns a step into one that replays it. All its graphs share their working memory."""

    def __init__(self) -> None:
        self.pool = torch.cuda.graph_pool_handle()

    def __call__(self, step: Step) -> Step:
        step()  # libraries set themselves up at first use, which cannot be recorded
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self.pool, capture_error_mode="thread_local"):
            output = step()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


RECORDERS: dict[str, Callable[[], Callable[[Step], Step]]] = {"cuda": CudaRecorder}


class Graphs:
    """A graph for each lane and each of a few batch sizes. A step is padded to the next size with free slots."""

    def __init__(self, replica: Replica, cache: Cache, lanes: Sequence[range]) -> None:
        mesh, rows = replica.mesh, min(GRAPH_ROWS, max(map(len, lanes)))
        self.key = _key(replica, cache, lanes)
        self.inputs = torch.zeros(2, rows, dtype=torch.long, device=mesh.device)
        self.hidden = torch.zeros(rows, replica.spec.shape.hidden, dtype=replica.dtype, device=mesh.device)
        self.steps: dict[int, dict[int, Step]] = {lane.start: {} for lane in lanes}
        record = RECORDERS[mesh.device.type]()
        for lane in lanes:
            for size in reversed(batch_sizes(len(lane))):  # the largest first, so the rest fit in its memory
                hidden = None if mesh.first else self.hidden[:size]
                step = partial(_step, replica.model, cache, lane.start, self.inputs[:, :size], hidden)
                self.steps[lane.start][size] = record(step)

    def run(self, first: int, inputs: Tensor, hidden: Tensor | None) -> Tensor | None:
        """Tokens and positions [2, rows] give the stage's output; None if no graph is that large."""
        rows = inputs.shape[1]
        size = min((size for size in self.steps[first] if size >= rows), default=None)
        if size is None:
            return None
        self.inputs[:, :rows] = inputs
        self.inputs[:, rows:size] = 0
        if hidden is not None:
            self.hidden[:rows] = hidden
        return self.steps[first][size]()[:rows].clone()  # the next replay overwrites it


def graphs_for(replica: Replica, cache: Cache, lanes: Sequence[range]) -> Graphs | None:
    """The replica's graphs, recorded now if need be; None where there are none to be had."""
    mesh = replica.mesh
    if mesh.device.type not in RECORDERS or replica.graphs is False:
        return None
    stale = replica.graphs is None or replica.graphs.key != _key(replica, cache, lanes)
    if any(mesh.tp.gather_objects(stale)):  # recording runs collectives, so TP ranks do it together
        replica.graphs = None
        try:
            replica.graphs = Graphs(replica, cache, lanes)
        except RuntimeError as error:
            if mesh.tp.size > 1:  # the other ranks may be anywhere in their collectives
                raise
            log.warning("CUDA graphs could not be recorded, so decoding runs without them: %s", error)
            replica.graphs = False
    return replica.graphs or None


def batch_sizes(slots: int) -> list[int]:
    most = min(slots, GRAPH_ROWS)
    return [*(size for size in (1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 384) if size < most), most]


def features(rows: Tensor, weight: Tensor | None) -> Tensor:
    """As a head, leaves the logits to the caller: a graph would keep them for ever."""
    return rows


def _step(model: Any, cache: Cache, first: int, inputs: Tensor, hidden: Tensor | None) -> Tensor:
    return model(Decode(cache, first, inputs[0], inputs[1]), hidden, features, Options())[0]


def _key(replica: Replica, cache: Cache, lanes: Sequence[range]) -> tuple:
    addresses = [tensor.data_ptr() for tensor in (cache.data, *replica.weights().values())]
    return (*addresses, cache.data.shape, *lanes)
