"""One rank's share of one stored copy of a model."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from planner.geometry import shards
from planner.geometry.layout import Placement

from ..errors import JobError
from ..models.backends import LocalModel, backend_for
from ..models.layers.block import ForwardOptions
from ..models.loading import load_pieces
from ..models.ops.flash import FLASH_ATTENTION, FUSED_SINKS
from ..models.parallel.collectives import CommGroup
from ..models.parallel.symmetric_memory import OVERLAP_GROUPS
from ..models.spec import ModelSpec
from .mesh import Mesh
from .offload import CpuOffloader
from .sharding import ShardedUnits


class Replica:
    """`sharded` cuts the weights over their copies too, under FSDP2. Without `load`, trained tensors start at zero."""

    def __init__(
        self, spec: ModelSpec, mesh: Mesh, *, dtype: torch.dtype, sharded: bool = False, load: bool = True
    ) -> None:
        shape, device = spec.shape, mesh.device
        if problem := shards.layout_problem(shape, mesh.layout):
            raise ValueError(f"{spec.path} cannot run as {mesh.layout}: {problem}.")
        self.spec, self.mesh, self.dtype, self.loaded = spec, mesh, dtype, load
        self.sharded = sharded and mesh.copies.size > 1
        self.backend = backend_for(spec)
        self.units: ShardedUnits | None = None
        self.model = self.backend.build(
            spec, mesh.layout, mesh.rank, mesh.tp, mesh.ep, dtype, device, self.shard
        )
        self.parameters = self.model.tensors()
        local = {name: local_tensor(parameter) for name, parameter in self.parameters.items()}
        self._weights = {name: tensor for name, tensor in local.items() if tensor.numel()}
        self._offloader = CpuOffloader(local.values())
        if not self.backend.loads_weights:
            self._load()
        self.flash = shape.takes_flash(dtype.itemsize) and FLASH_ATTENTION.usable(device)
        if shape.has_sinks:
            self.flash = self.flash and FUSED_SINKS.usable(device)
        self.graphs: Any = None  # recorded decode steps, kept from one generate call to the next

    def weights(self) -> dict[str, Tensor]:
        """The local tensors, which may be overwritten in place. Ask again after `offload` or `onload`."""
        return {name: self._offloader.locate(tensor) for name, tensor in self._weights.items()}

    def offload(self) -> None:
        self.graphs = None  # the weights will come back at other addresses
        self._offloader.leave()

    def onload(self) -> None:
        self._offloader.come_back()

    def forward_options(self, placement: Placement) -> ForwardOptions:
        """Those that a placement decides, for inference and training alike. Collective in TP, the first time."""
        splits = placement.sequence_parallel
        overlap = splits and OVERLAP_GROUPS.usable(self.mesh.tp, self.mesh.device)
        return ForwardOptions(sequence_parallel=splits, overlap=overlap)

    def check_tokens(self, tokens: np.ndarray) -> None:
        """Under TP, an id beyond the vocabulary would silently embed as zeros."""
        vocab = self.spec.shape.vocab
        lowest = np.iinfo(np.int32).min if self.spec.shape.tower else 0  # an image's ids are negative
        if vocab and not lowest <= tokens.min() <= tokens.max() < vocab:
            raise JobError(
                f"Token ids run from {tokens.min()} to {tokens.max()}, but the vocabulary of {self.spec.path} "
                f"has {vocab}. Models that read the same tokens must share a tokenizer."
            )

    def copies_of(self, tensor: str) -> CommGroup:
        """The ranks that hold the same part of it."""
        return self.mesh.expert_copies if self.spreads(tensor) else self.mesh.copies

    def spreads(self, tensor: str) -> bool:
        """Whether EP splits it, and not TP."""
        return self.mesh.ep.size > 1 and shards.tensor_specs(self.spec.shape)[tensor].routed

    def reshard(self) -> None:
        """Drop what FSDP keeps gathered after a forward pass, or it would outlive the next change of weights."""
        if self.units:
            self.units.reshard()

    def _load(self) -> None:
        shape, wanted = self.spec.shape, []
        for piece in shards.rank_pieces(shape, self.mesh.layout, self.mesh.rank, sharded=self.sharded):
            if self.loaded or not shards.is_trained(shape, piece.tensor):
                wanted.append(piece)
            else:
                self._weights[piece.tensor].zero_()
        if wanted:
            load_pieces(self.spec, wanted, self._weights)

    def shard(self, model: LocalModel) -> None:
        if self.sharded:
            self.units = ShardedUnits(model, self.mesh)


def local_tensor(tensor: Any) -> Tensor:
    """A parameter or gradient, under FSDP or not, as a plain tensor on the same storage."""
    return torch.atleast_1d(getattr(tensor, "_local_tensor", tensor).detach())
