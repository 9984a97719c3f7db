"""Decode steps as CUDA graphs, which replace hundreds of launches by one.

A graph holds addresses, not values. Reallocation overwrites weights in place, and the attention kernel looks the
cache's address up, so graphs outlive both. They are recorded again only if an offload has moved the weights.
But one that reads recurrent states, or the cache without that kernel, lasts only for its call.
"""

import logging
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from planner.engines.builtin import GRAPH_ROWS, is_graphable
from planner.engines.paging import blocks_for
from planner.geometry.shards import held_units, stage_layers
from planner.shapes.layers import LatentAttention

from ...models.ops.paged_attention import PAGED_ATTENTION, KVCache
from ..replica import Replica
from .batches import FIELDS

log = logging.getLogger(__name__)

SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 448, GRAPH_ROWS)

_WIDTHS = 16

StepResults = tuple[Tensor, ...]  # each has a row for each sample
DecodeStep = Callable[[], StepResults]
GraphRecorder = Callable[[DecodeStep], DecodeStep]  # turns a step into one that replays it


def _cuda_recorder(device: torch.device) -> GraphRecorder | None:
    """All its graphs share their working memory."""
    if not PAGED_ATTENTION.usable(device):
        return None
    pool = torch.cuda.graph_pool_handle()

    def record(step: DecodeStep) -> DecodeStep:
        step()  # libraries set themselves up and kernels compile at first use, which cannot be recorded
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            results = step()

        def replay() -> StepResults:
            graph.replay()
            return results

        return replay

    return record


RECORDERS: dict[str, Callable[[torch.device], GraphRecorder | None]] = {"cuda": _cuda_recorder}


class CudaGraphs:
    """A replica's graphs, and the cache that they read. Each is recorded when a step first needs it."""

    def __init__(self, replica: Replica, max_tokens: int) -> None:
        shape, mesh, device = replica.spec.shape, replica.mesh, replica.mesh.device
        self.cache = _cache_for(replica)
        self.max_tokens = 1 << (max_tokens - 1).bit_length()  # so that slightly longer prompts fit too
        self.addresses = _addresses(replica)
        self.recorded: dict[tuple[int, Hashable], DecodeStep] = {}
        self._record = (
            RECORDERS[device.type](device)
            if device.type in RECORDERS and is_graphable(shape, mesh.layout)
            else None
        )
        # The same on all ranks of a replica, even after one has failed to record.
        self.available = self._record is not None
        self._alone, self._recurrent = mesh.tp.size == 1, shape.recurrent
        rows = GRAPH_ROWS if self._record else 0
        self._inputs = torch.zeros(
            rows, FIELDS + blocks_for(self.max_tokens), dtype=torch.long, device=device
        )
        self._hidden = torch.zeros(
            0 if mesh.first else rows, shape.hidden, dtype=replica.dtype, device=device
        )

    def run(
        self,
        step: Callable[[Tensor, Tensor | None], StepResults],
        variant: Hashable,
        inputs: Tensor,
        hidden: Tensor | None,
    ) -> StepResults | None:
        """`step(inputs, hidden)`, padded to the next of a few sizes. None if no graph can hold it.

        Steps of one `variant` must launch the same kernels.
        """
        rows, width = inputs.shape
        if self._record is None or rows > GRAPH_ROWS:
            return None
        size = next(size for size in SIZES if size >= rows)
        columns = None
        if not self.cache.kernel:
            # It copies as many blocks as a row has, so that is one of a few numbers too.
            columns = width + -width % -(-self._inputs.shape[1] // _WIDTHS)
            variant = variant, columns
        self._inputs[:rows, :width] = inputs
        if rows < size:
            self._inputs[rows:size, : FIELDS + 1] = 0  # position 0 of block 0
        if hidden is not None:
            self._hidden[:rows] = hidden
        if (size, variant) not in self.recorded:
            padded = self._inputs[:size, :columns], None if hidden is None else self._hidden[:size]
            # Recording runs the step, which must not advance a sample's state.
            self._inputs[:rows, FIELDS - 1] = 0
            try:
                self.recorded[size, variant] = self._record(lambda: step(*padded))
            except RuntimeError as error:
                if not self._alone:  # the other ranks may be anywhere in their collectives
                    raise
                log.warning("CUDA graphs could not be recorded, so decoding runs without them: %s", error)
                self._record = None
                return None
            self._inputs[:rows, :width] = inputs
        results = self.recorded[size, variant]()
        return tuple(result[:rows].clone() for result in results)  # the next replay overwrites them

    def release(self) -> None:
        """Frees the cache, and the graphs that hold addresses which go with it."""
        if self._record and (self._recurrent or not self.cache.kernel):
            device = self._inputs.device
            self.recorded, self._record = (
                {},
                RECORDERS[device.type](device),
            )  # a pool ends with its last graph
        self.cache.release()


def graphs_for(replica: Replica, max_tokens: int) -> CudaGraphs:
    """Those of the replica's last generate call, if they are still right."""
    old = replica.graphs
    stale = old is None or old.max_tokens < max_tokens or old.addresses != _addresses(replica)
    del old
    tp = replica.mesh.tp
    if tp.size > 1:  # recording runs collectives, so TP ranks do it together
        stale = tp.sum_(torch.full((1,), int(stale), device=replica.mesh.device)).item() > 0 or stale
    if stale:
        replica.graphs = None  # their memory goes before more is taken
        replica.graphs = CudaGraphs(replica, max_tokens)
    return replica.graphs


def _cache_for(replica: Replica) -> KVCache:
    shape, mesh = replica.spec.shape, replica.mesh
    mixers = (shape.layer_specs[n].mixer for n in stage_layers(shape, mesh.pp.size, mesh.pp.rank))
    caching = [mixer for mixer in mixers if mixer and mixer.sizes.cached.width]
    heads, width, latent = 1, 1, False
    if caching:
        band, latent = caching[0].sizes.cached, isinstance(caching[0], LatentAttention)
        heads, width = len(held_units(band, mesh.tp.size, mesh.tp.rank)), band.width // (2 - latent)
    return KVCache(len(caching), heads, width, replica.dtype, mesh.device, latent, shape.takes_paged_kernel)


def _addresses(replica: Replica) -> list[int]:
    return [tensor.data_ptr() for tensor in replica.weights().values()]
