"""Any other architecture: transformers' own forward pass on right-padded batches, behind Stage's interface."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from planner.geometry.shards import is_trained
from planner.shapes.model import ModelShape

from ..errors import JobError
from ..images.tokens import ImageInput
from .checkpoint.files import weight_files
from .checkpoint.fresh import fresh_tensor, is_fresh
from .devices import upload
from .layers.block import ForwardOptions
from .layers.decoder import HeadFunction
from .layers.pack import PackedBatch
from .quiet import quiet_transformers
from .spec import ModelSpec

_HEADS = ("score", "classifier", "pre_classifier", "pooler")


class StockModel(nn.Module):
    """Its tensors have the stock model's own names. An adapter is `lora_a` and `lora_b` of its projection."""

    def __init__(self, spec: ModelSpec, model: Any) -> None:
        super().__init__()
        self.model, self.spec, self.options = model.eval(), spec, ForwardOptions()
        # Not a tower's, which a rank without images does not run.
        self.blocks = _blocks(model.get_decoder() if _has_tower(model) else model)
        # A decoder's classifier has a score at every token. An encoder's has one for the whole sequence.
        self.by_token = not spec.shape.labels or (
            isinstance(getattr(model, "score", None), nn.Linear)
            and model.score.bias is None
            and type(model).__module__.startswith("transformers.")
        )
        if spec.lora:
            self._add_adapters(spec.lora.targets, spec.lora.scale)
        for name, parameter in self.tensors().items():
            parameter.requires_grad_(is_trained(spec.shape, name))
        for block in self.blocks:
            block.forward = partial(self._run_block, block.forward)

    @classmethod
    def load(cls, spec: ModelSpec, dtype: torch.dtype | str) -> "StockModel":
        weight_files(spec.path, spec.commit)
        config = _config(spec)
        # The default kernel would leave out a softcap without a word.
        eager = {"attn_implementation": "eager"} if getattr(config, "attn_logit_softcapping", None) else {}
        with quiet_transformers(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(spec.seed)
            model, report = _auto_class(spec).from_pretrained(
                spec.path,
                revision=spec.commit,
                config=config,
                dtype=dtype,
                trust_remote_code=spec.trust_remote_code,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **eager,
            )
        absent = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        absent = {name for name in absent if not (spec.fresh_head and set(name.split(".")) & set(_HEADS))}
        if absent:
            raise JobError(
                f"Model {spec.path} lacks {min(absent)} in the size that its config gives ({len(absent)} such "
                "tensors in all), so it would run on random weights. Give a complete checkpoint."
            )
        stock = cls(spec, model)
        for name, parameter in stock.tensors().items():
            if is_fresh(spec, name):
                parameter.data = fresh_tensor(spec, name, tuple(parameter.shape)).to(parameter.dtype)
        return stock

    def tensors(self) -> dict[str, nn.Parameter]:
        return dict(self.model.named_parameters())

    def forward(
        self, pack: PackedBatch, x: None, read: HeadFunction, options: ForwardOptions
    ) -> tuple[Any, None]:
        """`read` gets no weight where the model has applied its own head."""
        self.options, device = options, pack.tokens.device
        lengths = torch.tensor([len(sequence) for sequence in pack.sequences], device=device)
        real = torch.arange(max(map(len, pack.sequences)), device=device) < lengths[:, None]
        pad = getattr(self.model.config, "pad_token_id", None) or 0
        ids = torch.full_like(real, pad if 0 <= pad < self.spec.shape.vocab else 0, dtype=torch.long)
        inputs = {"input_ids": ids.masked_scatter_(real, pack.tokens), "attention_mask": real.long()}
        if pack.images:
            is_image = torch.zeros_like(real).masked_scatter_(real, ~pack.images.is_text[:, 0])
            images = [image for placed in pack.images.placed for image, _ in placed]
            inputs |= self.image_inputs(inputs["input_ids"], is_image, images)
        if self.spec.shape.trains_tower and torch.is_grad_enabled():
            read = partial(self._read_with_tower, read)
        if not self.by_token:
            return read(self.model(**inputs).logits, None), None
        rows = real.flatten().nonzero()[:, 0][pack.rows]
        if self.spec.shape.labels:
            hidden = self.model.base_model(**inputs, use_cache=False)[0]
            return read(hidden.flatten(0, 1)[rows], self.model.score.weight), None
        return read(self.model(**inputs, use_cache=False).logits.flatten(0, 1)[rows], None), None

    def image_inputs(self, ids: Tensor, is_image: Tensor, images: Sequence[ImageInput]) -> dict[str, Tensor]:
        """The model's arguments for a batch [sequences, tokens] with those images, in the order of their places."""
        assert self.spec.processor
        inputs = {"input_ids": ids.masked_fill(is_image, self.model.config.image_token_id)}
        for name, value in self.spec.processor.pixel_inputs([image.file for image in images]).items():
            inputs[name] = upload(value, ids.device, self.model.dtype if value.is_floating_point() else None)
        taken = inspect.signature(self.model.forward).parameters
        for name in ("mm_token_type_ids", "token_type_ids"):
            if name in taken:
                inputs[name] = is_image.long()
        return inputs

    def _read_with_tower(self, read: HeadFunction, features: Tensor, weight: Tensor | None) -> Any:
        """Without this, a rank that has no image would leave the tower out of FSDP's reduction."""
        tower = [
            each for name, each in self.tensors().items() if name.startswith(self.spec.shape.stock_tower)
        ]
        return read(features + sum(each.flatten()[:0].sum() for each in tower), weight)

    def _run_block(self, forward: Callable, *args: Any, **kwargs: Any) -> Any:
        """transformers recomputes only in training mode, which would switch dropout on."""
        if self.options.recompute and torch.is_grad_enabled():
            return checkpoint(forward, *args, use_reentrant=False, **kwargs)
        return forward(*args, **kwargs)

    def _add_adapters(self, targets: tuple[str, ...], scale: float) -> None:
        def adapt(linear: Any, inputs: tuple[Tensor], y: Tensor) -> Tensor:
            return y + inputs[0] @ linear.lora_a.T @ linear.lora_b.T * scale if self.options.adapters else y

        found = [
            (name.rpartition(".")[2], module)
            for block in self.blocks
            for name, module in block.named_modules()
            if type(module) is nn.Linear
        ]
        names = sorted({name for name, _ in found})
        if set(targets) - set(names) or not names:
            raise JobError(
                f"LoRA cannot adapt {', '.join(sorted(set(targets) - set(names))) or 'any projection'} of "
                f"{self.spec.path}. Its layers have these linear modules: {', '.join(names) or 'none'}."
            )
        rank = self.spec.shape.lora_rank
        for name, linear in found:
            if name in targets or not targets:
                linear.lora_a = nn.Parameter(linear.weight.new_empty(rank, linear.in_features))
                linear.lora_b = nn.Parameter(linear.weight.new_empty(linear.out_features, rank))
                linear.register_forward_hook(adapt)


def meta_model(spec: ModelSpec) -> StockModel:
    """The model without storage."""
    config = _config(spec)
    try:
        with quiet_transformers(), torch.device("meta"):
            model = _auto_class(spec).from_config(config, trust_remote_code=spec.trust_remote_code)
    except Exception as error:  # a model's own code raises many kinds
        kind = "a sequence classifier" if spec.shape.labels else "a causal language model"
        raise JobError(f"transformers cannot build {spec.path} as {kind}: {_first_line(error)}") from None
    return StockModel(spec, model)


def stock_shape(spec: ModelSpec) -> ModelShape:
    """Its shape on this path, with the stock model's own tensors."""
    stock = meta_model(spec)
    tensors = tuple((name, tuple(tensor.shape) or (1,)) for name, tensor in stock.tensors().items())
    shape = replace(spec.shape, splittable=False, stock_tensors=tensors)
    if not _has_tower(stock.model):
        return replace(shape, tower=None)
    base = stock.model.base_model_prefix
    of_decoder = set(stock.model.get_decoder().parameters())
    tower = [
        name for name, each in stock.tensors().items() if name.startswith(base) and each not in of_decoder
    ]
    return replace(shape, stock_tower=tuple(dict.fromkeys(".".join(name.split(".")[:2]) for name in tower)))


def _has_tower(model: Any) -> bool:
    return hasattr(model.base_model, "get_image_features")


def _auto_class(spec: ModelSpec) -> Any:
    import transformers
    from transformers.models.auto import modeling_auto

    if spec.shape.labels:
        return transformers.AutoModelForSequenceClassification
    kind = spec.config.get("model_type")
    is_causal = kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if not is_causal and kind in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _config(spec: ModelSpec) -> Any:
    from transformers import CONFIG_MAPPING, AutoConfig

    stored = spec.config
    if stored.get("quantization_config"):
        raise JobError(
            f"Model {spec.path} is quantized. Only FP8 and MXFP4 load, and only in a known family. "
            "Give the unquantized model."
        )
    if (
        stored.get("auto_map")
        and stored.get("model_type") not in CONFIG_MAPPING
        and not spec.trust_remote_code
    ):
        raise JobError(
            f"Model {spec.path} needs code from its own repository to run. "
            "If you trust that code, set `trust_remote_code: true`."
        )
    try:
        config = AutoConfig.from_pretrained(
            spec.path, revision=spec.commit, trust_remote_code=spec.trust_remote_code
        )
    except (ValueError, OSError) as error:
        raise JobError(f"transformers cannot read the config of {spec.path}: {_first_line(error)}") from None
    if spec.fresh_head:
        config.num_labels = 1
    if not spec.shape.labels and (
        stored.get("use_bidirectional_attention")
        or stored.get("is_causal") is False
        or any(name.endswith("ForMaskedLM") for name in stored.get("architectures") or ())
    ):
        raise JobError(
            f"Model {spec.path} lets tokens see later ones, so it cannot be a policy. Give a causal model."
        )
    return config


def _blocks(module: nn.Module) -> list[Any]:
    """The repeated layers: members of the outermost module lists."""
    if isinstance(module, nn.ModuleList):
        return [block for block in module if next(block.children(), None) is not None]
    return [block for child in module.children() for block in _blocks(child)]


def _first_line(error: Exception) -> str:
    return str(error).strip().split("\n")[0]
