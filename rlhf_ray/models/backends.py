"""The ways to run a model: our own decoder for a known family, transformers' forward pass, or a tower alone."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from planner.geometry.layout import Layout

from .devices import upload
from .layers.decoder import PipelineStage
from .loading import router_corrections
from .parallel.collectives import CommGroup
from .spec import ModelSpec
from .stock import StockModel
from .vision.encoding import load_tower

LocalModel = PipelineStage | StockModel


class ModelBackend(Protocol):
    packs_sequences: bool  # it takes them end to end, with shared prefixes once; otherwise they are padded
    loads_weights: bool  # `build` gives them their values; otherwise they are read piece by piece

    def build(
        self,
        spec: ModelSpec,
        layout: Layout,
        rank: int,
        tp: CommGroup,
        ep: CommGroup,
        dtype: torch.dtype,
        device: torch.device,
        shard: Callable[[LocalModel], None],
    ) -> LocalModel:
        """A rank's part of the model. It calls `shard` before any weight takes memory on the device."""


class DecoderBackend:
    packs_sequences = True
    loads_weights = False

    def build(
        self,
        spec: ModelSpec,
        layout: Layout,
        rank: int,
        tp: CommGroup,
        ep: CommGroup,
        dtype: torch.dtype,
        device: torch.device,
        shard: Callable[[LocalModel], None],
    ) -> LocalModel:
        model = PipelineStage(spec, layout, rank, tp, dtype, device, ep)
        shard(model)
        for index, correction in router_corrections(spec, model.banks, device.type != "meta").items():
            model.banks[index].correction = upload(correction, device)
        return model.to_empty(device=device)


class StockBackend:
    packs_sequences = False
    loads_weights = True

    def build(
        self,
        spec: ModelSpec,
        layout: Layout,
        rank: int,
        tp: CommGroup,
        ep: CommGroup,
        dtype: torch.dtype,
        device: torch.device,
        shard: Callable[[LocalModel], None],
    ) -> LocalModel:
        model = StockModel.load(spec, dtype)
        for parameter in model.parameters():  # they may be mapped from the file
            parameter.data = parameter.data.to(dtype=dtype, copy=True).contiguous()
        shard(model)
        return model.to(device)


class TowerBackend:
    """For the call of a frozen tower, which is never sharded."""

    packs_sequences = False
    loads_weights = True

    def build(
        self,
        spec: ModelSpec,
        layout: Layout,
        rank: int,
        tp: CommGroup,
        ep: CommGroup,
        dtype: torch.dtype,
        device: torch.device,
        shard: Callable[[LocalModel], None],
    ) -> Any:
        return load_tower(spec, dtype, device)


def backend_for(spec: ModelSpec) -> ModelBackend:
    if spec.shape.is_tower:
        return TowerBackend()
    return DecoderBackend() if spec.shape.splittable else StockBackend()
