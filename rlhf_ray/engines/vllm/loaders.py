"""Two ways to put an update's buckets into vLLM's model, both through vLLM's own reloading."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_pp_group
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.model_executor.model_loader import reload

from ...models.loading import correction_names, router_corrections
from ...models.spec import ModelSpec
from .cpu_build import repack_experts
from .model_view import tied_embedding, vllm_tensors
from .weights import WeightsNotice

NamedTensors = list[tuple[str, Tensor]]


class InPlaceLoader:
    """On a GPU. vLLM traces its loaders once, and from then on a bucket is one batch of copies into its weights.

    It derives its own tensors from the weights, such as FlashInfer's copy of the sinks, only once all have come.
    """

    def __init__(self, model: Any, model_config: Any, device: torch.device) -> None:
        self._model = model
        self._model_config = model_config
        self._device = device
        self._plan: Any = None

    def start_update(self) -> None:
        reload.start_reload(self._model)

    def load_buckets(self, notice: WeightsNotice, buckets: Iterable[dict[str, Tensor]]) -> None:
        spec = notice.spec
        corrections = _router_corrections(spec, self._device)
        whole_class = _is_whole_class(self._model_config)
        is_first = self._plan is None
        if is_first:
            self._plan = reload.plan_loads(self._model, _describe(notice, corrections, whole_class))
        loaded = self._load(corrections)
        first_experts = notice.first_experts
        for bucket in buckets:
            loaded |= self._load(list(vllm_tensors(spec, bucket, first_experts, whole_class)))
        self._refuse_missing(loaded)
        if is_first:
            self._refuse_unsent(loaded)

    def finish_update(self) -> None:
        reload.finish_reload(self._model, self._model_config, self._device)

    def _load(self, tensors: NamedTensors) -> set[str]:
        """Gives the names of the parameters that it has written to."""
        planned = []
        others = []
        loaded: set[str] = set()
        for name, tensor in tensors:
            writes = self._plan.entries[name].writes
            if writes is None:
                others.append((name, tensor))
            else:
                planned.append((name, tensor))
                loaded.update(f"{write.module}.{write.tensor}" for write in writes)
        reload.load_planned(self._model, self._plan, planned)
        if others:
            loaded.update(self._model.load_weights(others))
        return loaded

    def _refuse_missing(self, loaded: set[str]) -> None:
        """vLLM holds an update only to the one before, so what the first leaves out would stay random for good."""
        parameters = dict(self._model.named_parameters(remove_duplicate=False))
        written = {id(parameters[name]) for name in loaded if name in parameters}
        if get_pp_group().world_size > 1:
            # Some families build the embedding or the last norm on every stage, though only one uses it.
            parameters = {name: each for name, each in parameters.items() if re.search(r"\.\d+\.", name)}
        # vLLM marks those that a checkpoint must bring. It derives the others from them.
        missing = [
            name
            for name, parameter in parameters.items()
            if hasattr(parameter, "_ckpt") and id(parameter) not in written
        ]
        if missing:
            raise RuntimeError(
                f"vLLM's model has {len(missing)} parameters that the trainer's lacks, such as {missing[0]}. "
                "Use generation.engine=builtin."
            )

    def _refuse_unsent(self, loaded: set[str]) -> None:
        """In the first update, all of a tensor but this rank's shard is NaN."""
        for name, parameter in self._model.named_parameters():
            if name in loaded and parameter.sum().isnan():
                raise RuntimeError(
                    f"vLLM's {name} has NaN, so it cuts that otherwise than this rlhf-ray expects. "
                    "Use a tp of 1 for generation, or generation.engine=builtin."
                )


class LayerwiseLoader:
    """With FP8 weights, and on the CPU build. vLLM collects each layer's tensors, and rounds or repacks them."""

    def __init__(self, model: Any, model_config: Any, device: torch.device) -> None:
        self._model = model
        self._model_config = model_config
        self._device = device
        self._sinks: NamedTensors = []

    def start_update(self) -> None:
        reload.initialize_layerwise_reload(self._model)
        self._sinks = []

    def load_buckets(self, notice: WeightsNotice, buckets: Iterable[dict[str, Tensor]]) -> None:
        self._model.load_weights(self._tensors(notice, buckets))

    def finish_update(self) -> None:
        reload.finalize_layerwise_reload(self._model, self._model_config)
        if self._sinks:
            self._model.load_weights(self._sinks)
        if self._device.type == "cpu":
            repack_experts(self._model)

    def _tensors(
        self, notice: WeightsNotice, buckets: Iterable[dict[str, Tensor]]
    ) -> Iterator[tuple[str, Tensor]]:
        spec = notice.spec
        first_experts = notice.first_experts
        whole_class = _is_whole_class(self._model_config)
        head = spec.family.head if whole_class and spec.shape.splittable else "lm_head"
        modules = dict(self._model.named_modules(remove_duplicate=False))
        embedding = tied_embedding(spec) if any(name.endswith("lm_head") for name in modules) else None
        yield from _router_corrections(spec, self._device)
        for bucket in buckets:
            # vLLM keeps what it is given until a layer is complete, so it must never see the buffer itself.
            copies = {name: view.clone() for name, view in bucket.items()}
            for name, tensor in vllm_tensors(spec, copies, first_experts, whole_class):
                # gpt-oss's sinks, and its experts when they come whole, pass by the loaders that this reload records.
                if name.endswith(".sinks"):
                    self._sinks.append((name, tensor))
                elif spec.shape.has_sinks and ".experts." in name:
                    for number, expert in enumerate(tensor):
                        yield name.replace(".experts.", f".experts.{number}."), expert
                else:
                    yield name, tensor
            # vLLM holds a repacked copy of a tied head.
            if embedding in copies:
                yield f"{head}.weight", copies[embedding]


def _is_whole_class(model_config: Any) -> bool:
    return hasattr(model_config.hf_config, "vision_config")


def _router_corrections(spec: ModelSpec, device: torch.device) -> NamedTensors:
    """No update changes these, so they come from the model's files."""
    names = correction_names(spec)
    return [(names[layer], tensor.to(device)) for layer, tensor in router_corrections(spec, names).items()]


def _describe(notice: WeightsNotice, corrections: NamedTensors, whole_class: bool) -> list[ParamMeta]:
    logical = {
        name: torch.empty(slot.dims, dtype=notice.dtype, device="meta")
        for bucket in notice.buckets
        for name, slot in bucket.items()
    }
    tensors = [*corrections, *vllm_tensors(notice.spec, logical, notice.first_experts, whole_class)]
    return [ParamMeta(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors]
