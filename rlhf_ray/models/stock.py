"""Any other architecture: transformers' own forward pass on right-padded batches, behind Stage's interface."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from planner.geometry.shards import is_trained
from planner.shapes.model import Dims

from ..errors import JobError
from .checkpoint.files import weight_files
from .checkpoint.fresh import fresh_tensor, is_fresh
from .layers.block import ForwardOptions
from .layers.decoder import HeadFunction
from .layers.pack import PackedBatch
from .spec import ModelSpec

_HEADS = ("score", "classifier", "pre_classifier", "pooler")


class StockModel(nn.Module):
    """Its tensors have the stock model's own names. An adapter is `lora_a` and `lora_b` of its projection."""

    def __init__(self, spec: ModelSpec, model: Any) -> None:
        super().__init__()
        self.model, self.spec, self.options = model.eval(), spec, ForwardOptions()
        self.blocks = _blocks(model)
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
        if not self.by_token:
            return read(self.model(**inputs).logits, None), None
        rows = real.flatten().nonzero()[:, 0][pack.rows]
        if self.spec.shape.labels:
            hidden = self.model.base_model(**inputs, use_cache=False)[0]
            return read(hidden.flatten(0, 1)[rows], self.model.score.weight), None
        return read(self.model(**inputs, use_cache=False).logits.flatten(0, 1)[rows], None), None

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


def list_tensors(spec: ModelSpec) -> tuple[tuple[str, Dims], ...]:
    return tuple((name, tuple(tensor.shape) or (1,)) for name, tensor in meta_model(spec).tensors().items())


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Without transformers' progress bars and loading reports, whose findings we raise ourselves."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _auto_class(spec: ModelSpec) -> Any:
    import transformers

    return getattr(
        transformers, "AutoModelFor" + ("SequenceClassification" if spec.shape.labels else "CausalLM")
    )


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
