"""The makers' vLLM takes weights and ready features for each family that reads images, at real widths."""

import json

import numpy as np
import pytest

from planner.shapes.catalog import known_config
from planner.shapes.model import ModelShape
from rlhf_ray.engines.generation.protocol import GenerationRequest
from rlhf_ray.engines.messages import SamplingParams
from rlhf_ray.images.files import ImageFile
from rlhf_ray.images.processors import ImageProcessor
from rlhf_ray.images.tokens import ImageInput
from rlhf_ray.models.forward_constants import config_object
from rlhf_ray.models.spec import ModelSpec

from .processes import in_new_process
from .real_widths import CONFIGS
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
        "text_config": CONFIGS["qwen3_5_text"],
        "vision_config": {"out_hidden_size": 4096},
    },
    "gemma3": {
        "model_type": "gemma3",
        "text_config": CONFIGS["gemma3_text"],
        "vision_config": {"image_size": 896, "patch_size": 14},
    },
}


def generate_from_an_image(family):
    config = json.loads(config_object(WHOLE_CONFIGS[family]).to_json_string(use_diff=False))
    shape = ModelShape.from_config(config)
    spec = ModelSpec(family, shape, json.dumps(config), processor=ImageProcessor("{}", IMAGE_TOKENS))
    features = np.zeros(2 * IMAGE_TOKENS * shape.tower.feature_width, np.uint8)
    grid = None if family == "gemma3" else (16, 16)
    image = ImageInput(ImageFile("a picture", 448, 448, b"", b""), IMAGE_TOKENS, grid, features)
    prompt = np.concatenate([PROMPT[:100], image.ids, PROMPT[:20]])
    banned = (spec.image_token_id,)
    request = GenerationRequest(prompt, [0, 1], [10, 20], SamplingParams(6), images=[image])

    with started(spec, updates=2, placeholder_ids=banned, sees_images=True) as (engine, _):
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
def test_it_has_no_tower_and_takes_an_image_once_for_its_group_after_each_update(family):
    lengths, times_given, tower_weights, sees_both_ways = in_new_process(generate_from_an_image, family)
    assert lengths == [6] * 4
    assert times_given == 2
    assert tower_weights == []
    assert sees_both_ways == (family == "gemma3")
