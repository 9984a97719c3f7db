"""What the driver checks before any worker starts: that weights are whole, and our decoder is right."""

import json
import tempfile
from functools import cache

import numpy as np
import torch

from planner.geometry.layout import Layout
from planner.geometry.shards import logical_tensors, rank_pieces
from planner.shapes.model import text_config
from planner.shapes.towers import TOWER_PREFIX

from ..errors import JobError
from .backends import DecoderBackend
from .checkpoint.files import weight_files
from .checkpoint.fresh import is_fresh
from .checkpoint.naming import module_name, stored_parts
from .checkpoint.stored import StoredWeights, list_stored
from .describe import describe_model
from .forward_constants import config_object
from .layers.block import ForwardOptions
from .layers.pack import PackedBatch
from .loading import correction_names, load_pieces
from .parallel.collectives import CommGroup
from .quiet import quiet_transformers
from .spec import ModelSpec
from .stock import StockModel
from .vision.tower import has_stored_tower, list_tower_tensors

_TOLERANCE = 1e-3  # of the largest logit; rounding stays a hundred times below it


def check_weights(spec: ModelSpec) -> None:
    """Fetches the weights, and raises JobError unless they are whole and we compute what transformers does."""
    if not spec.shape.splittable:
        for file in weight_files(spec.path, spec.commit):
            list_stored(file)
        StockModel.load(spec, "auto")
        return
    _check_tensors(spec)
    try:
        spec.numerics  # noqa: B018 (cached from here on)
        gap = _gap(spec.config_json)
        problem = None if gap <= _TOLERANCE else f"its logits differ by {gap:.2g} of the largest"
    except Exception as error:  # an option that we do not know of can fail in any way
        problem = f"{type(error).__name__}: {error}"
    if problem:
        raise JobError(
            f"On a small random copy of {spec.path}, our decoder does not match transformers ({problem}). "
            "Set `stock: true` on the model to run it on its stock forward pass, data-parallel only."
        )


def _check_tensors(spec: ModelSpec) -> None:
    checkpoint = StoredWeights(spec)
    wanted: dict[str, tuple[int, ...]] = dict.fromkeys(correction_names(spec).values(), (spec.shape.experts,))
    for tensor, dims in logical_tensors(spec.shape).items():
        for part in () if is_fresh(spec, tensor) else stored_parts(spec, tensor, dims):
            size = (part.start + len(part.rows), *dims[1 if part.expert is None else 2 :])
            size = (*size[:-2], size[-1], size[-2]) if part.transposed else size
            wanted[part.name] = max(wanted.get(part.name, ()), size)
    # A copy without any of its tower still does for text.
    if spec.frozen_tower and has_stored_tower(spec, checkpoint):
        wanted |= {name.removeprefix(TOWER_PREFIX): dims for name, dims in list_tower_tensors(spec)}
    for name, size in wanted.items():
        if name not in checkpoint.dims:
            raise JobError(
                f"Model {spec.path} lacks the tensor {name}, so it would run on random weights. "
                "Give a complete checkpoint."
            )
        if checkpoint.dims[name] != size:
            raise JobError(
                f"Model {spec.path} stores {name} as {list(checkpoint.dims[name])}, but its config.json "
                f"gives {list(size)}. Correct the config."
            )
    head, embedding = f"{spec.family.head}.weight", f"{module_name(spec, '', 'embedding')}.weight"
    if spec.shape.tied and head in checkpoint.dims:
        box = ((0, min(spec.shape.vocab, 64)), (0, spec.shape.hidden))
        if not torch.equal(checkpoint.read(head, box), checkpoint.read(embedding, box)):
            raise JobError(
                f"Model {spec.path} ties its embeddings, but stores a different {head}. "
                "Set tie_word_embeddings to false in its config.json."
            )


@cache
def _gap(config_json: str) -> float:
    """How far our logits are from transformers' on a shrunken random model with the same options."""
    from transformers import AutoModelForCausalLM

    tokens, cpu = np.arange(12) * 5, torch.device("cpu")
    with (
        quiet_transformers(),
        torch.random.fork_rng(devices=[]),
        torch.no_grad(),
        tempfile.TemporaryDirectory() as folder,
    ):
        torch.default_generator.manual_seed(0)
        config = config_object(_shrunk(text_config(json.loads(config_json))))
        stock = AutoModelForCausalLM.from_config(
            config, attn_implementation="eager", dtype=torch.float32
        ).eval()
        for parameter in stock.parameters():
            parameter.normal_(std=parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 1.0)
        expected = stock(torch.as_tensor(tokens)[None], use_cache=False).logits[0]
        stock.save_pretrained(folder)
        small = describe_model(folder, head="lm")
        stage = DecoderBackend().build(
            small, Layout(), 0, CommGroup(), CommGroup(), torch.float32, cpu, lambda _: None
        )
        load_pieces(small, rank_pieces(small.shape, Layout(), 0), stage.tensors())
        logits, _ = stage(
            PackedBatch([(0, [tokens])], cpu), None, torch.nn.functional.linear, ForwardOptions()
        )
    if cap := small.numerics.logit_softcap:
        logits = torch.tanh(logits / cap) * cap
    return float((logits - expected).abs().max() / expected.abs().max())


def _shrunk(stored: dict) -> dict:
    """Only sizes change. Heads keep their width, on which the rotary frequencies depend."""
    full = config_object(stored)
    config = full.to_dict()
    width = config.get("head_dim") or full.hidden_size // full.num_attention_heads
    sizes = {
        **dict.fromkeys(("num_hidden_layers", "n_layer", "num_attention_heads", "n_head"), 2),
        **dict.fromkeys(("hidden_size", "n_embd"), 2 * width),
        **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "n_inner", "moe_latent_size"), 24),
        **dict.fromkeys(("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"), 24),
        **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "mamba_head_dim", "ssm_state_size"), 16),
        **dict.fromkeys(("linear_num_key_heads", "n_groups", "n_group"), 2),
        **dict.fromkeys(("linear_num_value_heads", "mamba_num_heads"), 4),
        **dict.fromkeys(("topk_group", "first_k_dense_replace"), 1),
        **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
        **{"num_key_value_heads": 1, "num_experts_per_tok": 2, "vocab_size": 64, "sliding_window": 5},
    }
    config |= {key: size for key, size in sizes.items() if config.get(key)}
    if config.get("kv_lora_rank"):
        config["num_key_value_heads"] = 2
    for key in ("layer_types", "mlp_layer_types"):
        if kinds := config.get(key):
            config[key] = [min(kinds), max(kinds)]
    if kinds := config.get("layers_block_type"):
        config["layers_block_type"] = sorted(set(kinds))
    config.pop("quantization_config", None)
    return config | dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
