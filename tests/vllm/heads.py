"""A tiny model whose next token mostly follows from its last, and heads that are built to know that.

So a head that has its weights is mostly right, and one with random weights is mostly wrong.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from .. import tiny
from .conftest import EVEN

HIDDEN = EVEN["hidden_size"]
FFN = EVEN["intermediate_size"]
EYE = torch.eye(HIDDEN)
FIRST_HALF = torch.cat([EYE, 0 * EYE], dim=1)
LAYER_CONFIG = {
    **EVEN,
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "vocab_size": tiny.EMBEDDING_ROWS,
    "max_position_embeddings": 32,  # published heads too state fewer than their models take
    "tie_word_embeddings": False,
}


def save_target(folder, family="llama", **changes):
    """Every such model has the same two end matrices, so a smaller one drafts well for a larger."""
    sizes = EVEN | {"num_hidden_layers": 4, "initializer_range": 0.05, "tie_word_embeddings": False}
    path = tiny.save_model(folder, family, **sizes | changes)
    generator = torch.Generator().manual_seed(0)
    ends = {
        name: scale * torch.randn(tiny.EMBEDDING_ROWS, HIDDEN, generator=generator)
        for name, scale in (("model.embed_tokens.weight", 1.0), ("lm_head.weight", 0.3))
    }
    _change_weights(path, ends | {"model.norm.weight": torch.ones(HIDDEN)})
    return path


def save_small_model(folder):
    return save_target(folder, num_hidden_layers=1)


def save_eagle(folder, **changes):
    """As EAGLE's authors publish one: a plain config, and a pickle."""
    weights = {f"layers.0.{name}": tensor for name, tensor in _silent_layer(HIDDEN).items()}
    Path(folder).mkdir(parents=True)
    torch.save(weights | {"fc.weight": FIRST_HALF}, Path(folder, "pytorch_model.bin"))
    Path(folder, "config.json").write_text(json.dumps(LAYER_CONFIG | changes))
    return str(folder)


def save_eagle3(folder, target, speculators=False):
    """It sees the last token only through attention, so each token attends to itself. It drafts 256 of the ids."""
    first, second = FIRST_HALF.chunk(2)
    layer = _silent_layer(2 * HIDDEN) | {
        "self_attn.q_proj.weight": 4 * torch.cat([first, first, second, second]),
        "self_attn.k_proj.weight": 4 * FIRST_HALF,
        "self_attn.v_proj.weight": FIRST_HALF,
        "self_attn.o_proj.weight": torch.block_diag(*[torch.eye(HIDDEN // 2, HIDDEN)] * 2),
        "input_layernorm.weight": torch.ones(HIDDEN),
        "hidden_norm.weight": torch.ones(HIDDEN),
    }
    weights = {f"midlayer.{name}": tensor for name, tensor in layer.items()} | {
        "fc.weight": torch.zeros(HIDDEN, 3 * HIDDEN),
        "norm.weight": torch.ones(HIDDEN),
        "lm_head.weight": load_file(f"{target}/model.safetensors")["lm_head.weight"][3:259],
        "d2t": torch.full((256,), 3),
    }
    config = {"draft_vocab_size": 256, "eagle_aux_hidden_state_layer_ids": [1, 2, 3]}
    if speculators:
        method = {"proposal_type": "greedy", "speculative_tokens": 3}
        config |= {
            "architectures": ["Eagle3Speculator"],
            "speculators_model_type": "eagle3",
            "speculators_config": {"proposal_methods": [method], "verifier": {"name_or_path": target}},
            "transformer_layer_config": LAYER_CONFIG,
        }
    else:
        config |= LAYER_CONFIG | {"architectures": ["LlamaForCausalLMEagle3"]}
    Path(folder).mkdir(parents=True)
    save_file({name: each.clone() for name, each in weights.items()}, Path(folder, "model.safetensors"))
    Path(folder, "config.json").write_text(json.dumps(config))
    return str(folder)


def save_target_with_mtp(folder, **changes):
    """As GLM-4.5 has it: one more layer after the last."""
    path = save_target(folder, "glm4_moe", moe_intermediate_size=32, num_nextn_predict_layers=1, **changes)
    stored = load_file(f"{path}/model.safetensors")
    last = {
        name.removeprefix("model.layers.3."): tensor
        for name, tensor in stored.items()
        if name.startswith("model.layers.3.")
    }
    head = last | {
        "eh_proj.weight": FIRST_HALF,
        "embed_tokens.weight": stored["model.embed_tokens.weight"],
        "shared_head.head.weight": stored["lm_head.weight"],
        **{f"{name}.weight": torch.ones(HIDDEN) for name in ("enorm", "hnorm", "shared_head.norm")},
    }
    _change_weights(path, {f"model.layers.4.{name}": tensor.clone() for name, tensor in head.items()})
    return path


def _silent_layer(inputs):
    dims = {
        "self_attn.q_proj": (2 * HIDDEN, inputs),
        "self_attn.k_proj": (HIDDEN, inputs),
        "self_attn.v_proj": (HIDDEN, inputs),
        "self_attn.o_proj": (HIDDEN, 2 * HIDDEN),
        "mlp.gate_proj": (FFN, HIDDEN),
        "mlp.up_proj": (FFN, HIDDEN),
        "mlp.down_proj": (HIDDEN, FFN),
        "post_attention_layernorm": (HIDDEN,),
    }
    return {f"{name}.weight": torch.zeros(size) for name, size in dims.items()}


def _change_weights(path, changes):
    file = f"{path}/model.safetensors"
    save_file(load_file(file) | changes, file, {"format": "pt"})
