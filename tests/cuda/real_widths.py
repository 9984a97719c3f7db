"""Each family at the widths of one of its published models, with one layer of each kind and weights of zero."""

import json
import math
import struct

import torch

from planner.geometry.shards import logical_tensors
from planner.shapes.catalog import known_config
from planner.shapes.model import ModelShape
from rlhf_ray.models.describe import describe_model
from rlhf_ray.models.exporting.export import checkpoint_tensors
from rlhf_ray.models.forward_constants import config_object
from rlhf_ray.models.loading import correction_names
from rlhf_ray.models.spec import ModelSpec

ONE_LAYER = {"num_hidden_layers": 1}
WINDOW_AND_FULL = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
DELTA_AND_FULL = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
DENSE_AND_SPARSE = {"num_hidden_layers": 2, "first_k_dense_replace": 1}

# A config that states no size has transformers' defaults, which are those of the family's first model.
CONFIGS = {
    "llama": known_config("meta-llama/Llama-3.1-8B") | ONE_LAYER,
    "mistral": {"model_type": "mistral"} | ONE_LAYER,
    "qwen2": known_config("Qwen/Qwen2.5-1.5B") | ONE_LAYER,
    "qwen3": known_config("Qwen/Qwen3-8B") | ONE_LAYER,
    "seed_oss": known_config("ByteDance-Seed/Seed-OSS-36B-Base") | ONE_LAYER,
    "gemma": {"model_type": "gemma"} | ONE_LAYER,
    "gemma2": {"model_type": "gemma2"} | WINDOW_AND_FULL,
    "gemma3_text": known_config("google/gemma-3-4b") | WINDOW_AND_FULL,
    "gpt2": {"model_type": "gpt2", "n_layer": 1},
    "gpt_neox": {"model_type": "gpt_neox"} | ONE_LAYER,
    "granite": {"model_type": "granite"} | ONE_LAYER,
    "olmo2": {"model_type": "olmo2"} | ONE_LAYER,
    "olmo3": {"model_type": "olmo3"} | WINDOW_AND_FULL,
    "phi3": known_config("microsoft/phi-4") | ONE_LAYER,
    "mixtral": {"model_type": "mixtral"} | ONE_LAYER,
    "qwen3_moe": known_config("Qwen/Qwen3-30B-A3B") | ONE_LAYER,
    "qwen3_next": known_config("Qwen/Qwen3-Next-80B-A3B") | DELTA_AND_FULL,
    "qwen3_5_text": known_config("Qwen/Qwen3.5-9B") | DELTA_AND_FULL,
    "qwen3_5_moe_text": known_config("Qwen/Qwen3.5-35B-A3B") | DELTA_AND_FULL,
    # All 256 experts of one layer would not train on one card.
    "deepseek_v3": known_config("deepseek-ai/DeepSeek-V3") | DENSE_AND_SPARSE | {"n_routed_experts": 16},
    "glm4_moe_lite": known_config("zai-org/GLM-4.7-Flash") | DENSE_AND_SPARSE,
    "glm4_moe": known_config("zai-org/GLM-4.5-Air") | DENSE_AND_SPARSE | {"n_routed_experts": 32},
    "gpt_oss": known_config("openai/gpt-oss-20b") | WINDOW_AND_FULL,
    "nemotron_h": known_config("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B")
    | {"num_hidden_layers": 3, "hybrid_override_pattern": "ME*"},
}


def outline(family, **changes):
    """A spec with no files."""
    config = json.loads(config_object(CONFIGS[family] | changes).to_json_string(use_diff=False))
    return ModelSpec(family, ModelShape.from_config(config), json.dumps(config))


def save_model(folder, family, lora=None, more_tensors=None, **changes):
    """Gives its spec. `more_tensors` takes the dimensions of the stored tensors, and gives those of others."""
    spec = outline(family, **changes)
    stored = dict.fromkeys(correction_names(spec).values(), (spec.shape.experts,))
    for name, dims in logical_tensors(spec.shape).items():
        for key, tensor in checkpoint_tensors(spec, name, torch.empty(dims, device="meta")):
            stored[key] = tuple(tensor.shape)
    architectures = [spec.family.classes.removesuffix("Text") + "ForCausalLM"]
    config = spec.config | {"architectures": architectures, "dtype": "bfloat16"}
    save_zeros(folder, config, stored | (more_tensors(stored) if more_tensors else {}))
    return describe_model(str(folder), head="lm", lora=lora)


def save_zeros(folder, config, stored):
    """The weights' file is one large hole, and so takes no time to write."""
    header = {}
    size = 0
    for key, dims in stored.items():
        header[key] = {"dtype": "BF16", "shape": dims, "data_offsets": [size, size + 2 * math.prod(dims)]}
        size += 2 * math.prod(dims)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + size)
