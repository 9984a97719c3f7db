"""The makers' vLLM takes weights and ready features for each family that reads images, at real widths."""

import json

import numpy as np
import pytest
import torch

from planner.geometry.shards import logical_tensors
from planner.shapes.catalog import known_config
from planner.shapes.model import ModelShape
from rlhf_ray.engines.generation.protocol import GenerationRequest
from rlhf_ray.engines.messages import SamplingParams
from rlhf_ray.experiment.drafters import describe_drafter
from rlhf_ray.images.files import ImageFile
from rlhf_ray.images.processors import ImageProcessor
from rlhf_ray.images.tokens import ImageInput
from rlhf_ray.models.exporting.export import checkpoint_tensors
from rlhf_ray.models.forward_constants import config_object
from rlhf_ray.models.spec import ModelSpec

from .processes import in_new_process
from .real_widths import CONFIGS, save_zeros
from .vllm_engines import PROMPT, started

pytestmark = pytest.mark.timeout(1500)

IMAGE_TOKENS = 256


def shallow(name, layers, sections):
    config = known_config(name)
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": sections}
    config["text_config"] |= {"num_hidden_layers": layers, "rope_parameters": rope}
    return config


WHOLE_CONFIGS = {
    "qwen2_5_vl": shallow("Qwen/Qwen2.5-VL-7B-Instruct", 1, [16, 24, 24]),
    "qwen3_vl": shallow("Qwen/Qwen3-VL-2B-Instruct", 3, [24, 20, 20]),
    "qwen3_5": {
        "model_type": "qwen3_5",
        "text_config": CONFIGS["qwen3_5_text"] | {"mtp_num_hidden_layers": 1},
        "vision_config": {"out_hidden_size": 4096},
    },
    "gemma3": {
        "model_type": "gemma3",
        "text_config": CONFIGS["gemma3_text"],
        "vision_config": {"image_size": 896, "patch_size": 14},
    },
}


def save_own_head(folder, spec):
    """Qwen3.5's MTP head, which is all that vLLM reads from the files of a trained model."""
    hidden = spec.shape.hidden
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    stored = {"mtp.fc.weight": (hidden, 2 * hidden)} | {f"mtp.{name}.weight": (hidden,) for name in norms}
    for name, dims in logical_tensors(spec.shape).items():
        for key, tensor in checkpoint_tensors(spec, name, torch.empty(dims, device="meta")):
            stored[key] = tuple(tensor.shape)
            if ".layers.1." in key:
                stored["mtp.layers.0." + key.partition(".layers.1.")[2]] = stored[key]
    save_zeros(folder, spec.config, stored)


def generate_from_an_image(family, folder):
    """Qwen3.5 drafts with its own head. Qwen3-VL, whose first layers take further inputs, is compiled."""
    config = json.loads(config_object(WHOLE_CONFIGS[family]).to_json_string(use_diff=False))
    shape = ModelShape.from_config(config)
    spec = ModelSpec(str(folder), shape, json.dumps(config), processor=ImageProcessor("{}", IMAGE_TOKENS))
    features = np.zeros(2 * IMAGE_TOKENS * shape.tower.feature_width, np.uint8)
    grid = None if family == "gemma3" else (16, 16)
    image = ImageInput(ImageFile("a picture", 448, 448, b"", b""), IMAGE_TOKENS, grid, features)
    prompt = np.concatenate([PROMPT[:100], image.ids, PROMPT[:20]])
    options = {"placeholder_ids": (spec.image_token_id,), "sees_images": True, "eager": family != "qwen3_vl"}
    if family == "qwen3_5":
        save_own_head(folder, spec)
        options |= {"drafter": describe_drafter("mtp", spec), "draft_schedule": ((4, 2),)}
    request = GenerationRequest(prompt, [0, 1], [10, 20], SamplingParams(6), images=[image])

    with started(spec, updates=2, **options) as (engine, _):
        (model,) = engine._llm.apply_model(lambda model: model)
        given = []
        model.embed_multimodal = lambda embed=model.embed_multimodal, **inputs: (
            given.append(1) or embed(**inputs)
        )
        lengths = []
        for _ in range(2):
            engine.sleep()
            engine.prepare_update()
            engine.update_weights()
            lengths += [len(response.tokens) for response in engine.turn([request], steps=100)]
        towers = [name for name, _ in model.named_parameters() if "vis" in name]
        return lengths, len(given), towers, engine._llm.llm_engine.model_config.is_mm_prefix_lm


@pytest.mark.parametrize("family", WHOLE_CONFIGS)
def test_it_has_no_tower_and_takes_an_image_once_for_its_group_after_each_update(tmp_path, family):
    lengths, times_given, tower_weights, sees_both_ways = in_new_process(
        generate_from_an_image, family, tmp_path
    )
    assert lengths == [6] * 4
    assert times_given == 2
    assert tower_weights == []
    assert sees_both_ways == (family == "gemma3")
