"""Decode steps as CUDA graphs, which replace hundreds of launches by one.

A graph holds addresses, not values. Reallocation overwrites weights in place, and the attention kernel looks the
cache's address up, so graphs outlive both. They are recorded again only if an offload has moved the weights.
But one that reads recurrent states, or the cache without that kernel, lasts only for its call.
"""

import logging
from collections.abc import Callable, Hashable
from functools import partial
from math import ceil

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

# The rows for which a graph may be recorded.
SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 448, GRAPH_ROWS)
# Without the paged kernel: how many widths of the block table have graphs of their own.
_WIDTHS = 16

# Each has a row for each sample.
StepResults = tuple[Tensor, ...]
DecodeStep = Callable[[], StepResults]
# Turns a step into one that replays it.
GraphRecorder = Callable[[DecodeStep], DecodeStep]


def _cuda_recorder(device: torch.device) -> GraphRecorder | None:
    """A recorder whose graphs all share their working memory. None if this device cannot have graphs."""
    if not PAGED_ATTENTION.usable(device):
        return None
    pool = torch.cuda.graph_pool_handle()

    def record(step: DecodeStep) -> DecodeStep:
        # Libraries set themselves up and kernels compile at first use, which cannot be recorded.
        step()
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
        shape = replica.spec.shape
        mesh = replica.mesh
        device = mesh.device
        self.cache = _make_cache(replica)
        # The next power of two, so that slightly longer prompts fit too.
        self.max_tokens = 1 << (max_tokens - 1).bit_length()
        self.addresses = _weight_addresses(replica)
        self.recorded: dict[tuple[int, Hashable], DecodeStep] = {}
        self._record: GraphRecorder | None = None
        if device.type in RECORDERS and is_graphable(shape, mesh.layout):
            self._record = RECORDERS[device.type](device)
        # The same on all ranks of a replica, even after one has failed to record.
        self.available = self._record is not None
        self._has_tp_peers = mesh.tp.size > 1
        self._is_recurrent = shape.recurrent

        # Every graph reads its inputs from these two.
        rows = GRAPH_ROWS if self._record else 0
        hidden_rows = 0 if mesh.first else rows
        columns = FIELDS + blocks_for(self.max_tokens)
        self._inputs = torch.zeros(rows, columns, dtype=torch.long, device=device)
        self._hidden = torch.zeros(hidden_rows, shape.hidden, dtype=replica.dtype, device=device)

    def run_step(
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
            stride = ceil(self._inputs.shape[1] / _WIDTHS)
            columns = ceil(width / stride) * stride
            variant = (variant, columns)
        self._inputs[:rows, :width] = inputs
        if rows < size:
            # A padding row is at position 0 of block 0.
            self._inputs[rows:size, : FIELDS + 1] = 0
        if hidden is not None:
            self._hidden[:rows] = hidden

        if (size, variant) not in self.recorded:
            padded_hidden = None if hidden is None else self._hidden[:size]
            padded_step = partial(step, self._inputs[:size, :columns], padded_hidden)
            # Recording runs the step, which must not advance a sample's state.
            self._inputs[:rows, FIELDS - 1] = 0
            try:
                self.recorded[size, variant] = self._record(padded_step)
            except RuntimeError as error:
                # The other ranks may be anywhere in their collectives.
                if self._has_tp_peers:
                    raise
                log.warning("CUDA graphs could not be recorded, so decoding runs without them: %s", error)
                self._record = None
                return None
            self._inputs[:rows, :width] = inputs
        results = self.recorded[size, variant]()
        # The next replay overwrites them.
        return tuple(result[:rows].clone() for result in results)

    def release_cache(self) -> None:
        """Frees the cache, and the graphs that hold addresses which go with it."""
        if self._record and (self._is_recurrent or not self.cache.kernel):
            device = self._inputs.device
            self.recorded = {}
            # A recorder's pool of memory ends with its last graph.
            self._record = RECORDERS[device.type](device)
        self.cache.release()


def graphs_for(replica: Replica, max_tokens: int) -> CudaGraphs:
    """Those of the replica's last generate call if they are still right, or else new ones."""
    is_stale = _has_stale_graphs(replica, max_tokens)
    tp = replica.mesh.tp
    if tp.size > 1:
        # Recording runs collectives, so TP ranks do it together.
        stale_ranks = tp.sum_(torch.full((1,), int(is_stale), device=replica.mesh.device))
        is_stale = stale_ranks.item() > 0 or is_stale
    if is_stale:
        # Their memory goes before more is taken.
        replica.graphs = None
        replica.graphs = CudaGraphs(replica, max_tokens)
    return replica.graphs


def _has_stale_graphs(replica: Replica, max_tokens: int) -> bool:
    graphs = replica.graphs
    return graphs is None or graphs.max_tokens < max_tokens or graphs.addresses != _weight_addresses(replica)


def _make_cache(replica: Replica) -> KVCache:
    """An empty cache for the layers and heads of this rank."""
    shape = replica.spec.shape
    mesh = replica.mesh
    caching_mixers = []
    for layer in stage_layers(shape, mesh.pp.size, mesh.pp.rank):
        mixer = shape.layer_specs[layer].mixer
        if mixer and mixer.sizes.cached.width:
            caching_mixers.append(mixer)
    heads = 1
    width = 1
    is_latent = False
    if caching_mixers:
        band = caching_mixers[0].sizes.cached
        is_latent = isinstance(caching_mixers[0], LatentAttention)
        heads = len(held_units(band, mesh.tp.size, mesh.tp.rank))
        # A band has the keys and the values, or one latent that serves as both.
        width = band.width if is_latent else band.width // 2
    layers = len(caching_mixers)
    return KVCache(layers, heads, width, replica.dtype, mesh.device, is_latent, shape.takes_paged_kernel)


def _weight_addresses(replica: Replica) -> list[int]:
    return [tensor.data_ptr() for tensor in replica.weights().values()]
