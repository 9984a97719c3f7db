"""ZeRO 3 on FSDP2: which modules are gathered as one, which is gathered next, and when gradients are reduced."""

from itertools import pairwise
from typing import Any

import torch

from ..models.backends import LocalModel
from ..models.layers.decoder import DecoderLayer, PipelineStage
from .mesh import Mesh


class ShardedUnits:
    """Shards a model over its copies. The units are its layers, their experts under EP, and the rest as the root."""

    def __init__(self, model: LocalModel, mesh: Mesh) -> None:
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        policy = MixedPrecisionPolicy(reduce_dtype=torch.float32, cast_forward_inputs=False)
        banks = list(getattr(model, "banks", {}).values()) if mesh.ep.size > 1 else []
        groups = [(module, mesh.copies) for module in (*model.blocks, model)]
        whole = None
        if mesh.expert_copies.size > 1:
            groups[:0] = [(bank, mesh.expert_copies) for bank in banks]
        else:
            whole = {parameter for bank in banks for parameter in bank.parameters()}
        meshes = {
            group: DeviceMesh.from_group(group.handle, mesh.device.type)
            for group in {each for _, each in groups}
        }
        self._units: list[Any] = []
        for module, group in groups:
            unit: Any = fully_shard(module, mesh=meshes[group], mp_policy=policy, ignored_params=whole)
            unit.set_gradient_divide_factor(1.0)  # losses are already divided by global counts
            unit.set_force_sum_reduction_for_comms(True)
            self._units.append(unit)
        self._root = self._units[-1]
        if mesh.layout.vpp > 1:  # or the pass of every chunk would gather it again
            self._root.set_reshard_after_backward(False, recurse=False)

        # By chunk and layer. A stock model may run its blocks in any order, so FSDP is left to find that.
        self._chunks: list[list[list[Any]]] = []
        if isinstance(model, PipelineStage):
            self._chunks = [[self._units_of(layer) for layer in chunk] for chunk in model.chunks]
        for layers in self._chunks:
            _prefetch_neighbours(layers)

    def begin_pass(self, chunk: int) -> None:
        """Has the root start the gather of the layer that a pass of this chunk runs first, in either direction."""
        if self._chunks:
            self._root.set_modules_to_forward_prefetch(self._chunks[chunk][0])
            self._root.set_modules_to_backward_prefetch(self._chunks[chunk][-1])

    def set_reducing(self, chunk: int, reduces: bool) -> None:
        """Whether the next backward pass of a chunk reduces its gradients. Until one does, they add up whole.

        The root goes with chunk 0, whose backward pass is a micro-batch's last.
        """
        if not self._chunks:
            self._root.set_requires_gradient_sync(reduces)
            return
        for layer, *_ in self._chunks[chunk]:
            layer.set_requires_gradient_sync(reduces)
        self._root.set_requires_gradient_sync(reduces and chunk == 0, recurse=False)

    def reshard(self) -> None:
        for unit in self._units:
            unit.reshard()

    def _units_of(self, layer: DecoderLayer) -> list[Any]:
        return [module for module in (layer, layer.bank) if module in self._units]


def _prefetch_neighbours(layers: list[list[Any]]) -> None:
    """Each layer starts the next one's gather before it computes.

    Left alone, FSDP gathers ahead only as far as the host runs ahead of the device, and with EP the host waits in each
    layer. In the backward pass it follows the latest forward pass, which in a pipeline may be another chunk's.
    """
    for units in layers:
        for unit in units:  # with an empty list FSDP would guess, and this one is gathered already
            unit.set_modules_to_backward_prefetch([unit])
    for earlier, later in pairwise(layers):
        earlier[0].set_modules_to_forward_prefetch(later)
        later[0].set_modules_to_backward_prefetch(earlier)
