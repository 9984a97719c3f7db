"""Tiny random models that read images, and what plain transformers makes of a conversation for them."""

import io
from functools import cache
from unittest.mock import patch

import numpy as np
import torch
import transformers
from PIL import Image

from tests import tiny

_QWEN_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
_GEMMA_TOKENS = ["<start_of_image>", "<image_soft_token>", "<end_of_image>"]
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_IDEFICS_TOKENS = ["<fake_token_around_image>", "<image>", "<global-img>", "<end_of_utterance>", *_TILES]
IMAGE_ID = tiny.TOKENS + 1
VOCAB = tiny.TOKENS + 13

_TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 37,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "bos_token_id": tiny.BOS_ID,
    "eos_token_id": tiny.EOS_ID,
    "pad_token_id": tiny.EOS_ID,
}
_QWEN_IDS = {
    f"{name}_token_id": tiny.TOKENS + place
    for place, name in enumerate(("vision_start", "image", "vision_end", "video"))
}
_QWEN_TOWER = {"depth": 3, "num_heads": 2, "patch_size": 4, "initializer_range": 0.1}
_QWEN3_TOWER = _QWEN_TOWER | {"hidden_size": 16, "intermediate_size": 24, "num_position_embeddings": 16}
_SIGLIP = {
    "num_hidden_layers": 2,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
    "initializer_range": 0.1,
}
FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "gemma3", "idefics3")


def _template(placeholder):
    return (
        "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\n' }}"
        "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
        "{% for part in message['content'] %}"
        f"{{{{ '{placeholder}' if part['type'] == 'image' else part['text'] }}}}"
        "{% endfor %}{% endif %}{{ '<|im_end|>\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    )


def _qwen_config(family, text):
    head_dim = text["hidden_size"] // text["num_attention_heads"]
    share = 0.5 if family == "qwen3_5" else 1.0
    third = int(head_dim * share) // 6
    sections = [int(head_dim * share) // 2 - 2 * third, third, third]
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    tower = _QWEN3_TOWER | {"out_hidden_size": text["hidden_size"]}
    if family == "qwen2_vl":
        tower = _QWEN_TOWER | {"embed_dim": 16, "hidden_size": text["hidden_size"]}
    elif family == "qwen2_5_vl":
        tower = _QWEN_TOWER | {
            "hidden_size": 16,
            "intermediate_size": 24,
            "out_hidden_size": text["hidden_size"],
        }
        tower |= {"window_size": 16, "fullatt_block_indexes": [1]}
    elif family == "qwen3_5":
        kinds = ["linear_attention", "full_attention"] * 2
        text = text | tiny._DELTA | {"head_dim": head_dim, "layer_types": kinds}
        rope["partial_rotary_factor"] = share
    else:
        text = text | {"head_dim": head_dim}
        tower |= {"deepstack_visual_indexes": [0, 1, 2]}
    if family == "qwen3_vl_moe":
        text = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20} | text
    return {"text_config": text | {"rope_parameters": rope}, "vision_config": tower, **_QWEN_IDS}


def _config(family, text):
    if family.startswith("qwen"):
        return _qwen_config(family, text)
    if family == "gemma3":
        kinds = ["sliding_attention", "full_attention"] * 2
        text = {"head_dim": 12, "sliding_window": 6, "layer_types": kinds} | text
        ids = {
            "boi_token_index": tiny.TOKENS,
            "image_token_index": IMAGE_ID,
            "eoi_token_index": tiny.TOKENS + 2,
        }
        return {"text_config": text, "vision_config": _SIGLIP, "mm_tokens_per_image": 16, **ids}
    text = text | {"model_type": "llama"}
    if family == "llava":
        tower = _SIGLIP | {"model_type": "clip_vision_model"}
        return {"text_config": text, "vision_config": tower, "image_token_index": IMAGE_ID}
    own = {"scale_factor": 2, "image_token_id": IMAGE_ID, "pad_token_id": tiny.EOS_ID}
    return {"text_config": text, "vision_config": _SIGLIP, **own}


def _processor(family):
    tokenizer = tiny.tokenizer()
    if family.startswith("qwen"):
        tokenizer.add_tokens(_QWEN_TOKENS, special_tokens=True)
        template = _template("".join(_QWEN_TOKENS[:3]))
        pixels = transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=256, max_pixels=1600)
        name = "Qwen2_5_VLProcessor" if family.startswith("qwen2") else "Qwen3VLProcessor"
        # Its video processor would need torchvision.
        with patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
            return getattr(transformers, name)(pixels, tokenizer, None, chat_template=template)
    if family == "gemma3":
        tokenizer.add_tokens(_GEMMA_TOKENS, special_tokens=True)
        names = ("boi_token", "image_token", "eoi_token")
        tokenizer._set_model_specific_special_tokens(dict(zip(names, _GEMMA_TOKENS, strict=True)))
        pixels = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
        return transformers.Gemma3Processor(
            pixels, tokenizer, _template(_GEMMA_TOKENS[0]), image_seq_length=16
        )
    tokenizer.add_tokens(_IDEFICS_TOKENS, special_tokens=True)
    if family == "llava":
        pixels = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
        own = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        return transformers.LlavaProcessor(pixels, tokenizer, chat_template=_template("<image>"), **own)
    pixels = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 32}, max_image_size={"longest_edge": 16}
    )
    return transformers.Idefics3Processor(pixels, tokenizer, 4, _template("<image>"))


processor = cache(_processor)


def save_model(path, family, seed=0, **text):
    """With its tokenizer and its processor's files. `text` changes its decoder's config."""
    config = transformers.AutoConfig.for_model(family, **_config(family, _TEXT | text))
    model = tiny._random(transformers.AutoModelForImageTextToText, config, seed)
    if family == "gemma3":  # it starts at zero
        generator = torch.Generator().manual_seed(seed)
        model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(
            std=0.3, generator=generator
        )
    model.save_pretrained(path)
    whole = _processor(family)
    whole.tokenizer.chat_template = whole.chat_template
    if family.startswith("qwen"):
        whole.image_processor.save_pretrained(path)
        whole.tokenizer.save_pretrained(path)
    else:
        whole.save_pretrained(path)
    return str(path)


def load(path):
    model = transformers.AutoModelForImageTextToText.from_pretrained(path, attn_implementation="eager")
    return model.eval()


def picture(seed, size=(40, 24), mode="RGB"):
    noise = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 4), np.uint8)
    return Image.fromarray(noise).convert(mode)


def as_bytes(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def asked(*pieces):
    """A user's message of texts and PIL images, as transformers takes it."""
    parts = [
        {"type": "text", "text": piece} if isinstance(piece, str) else {"type": "image", "image": piece}
        for piece in pieces
    ]
    return {"role": "user", "content": parts}


def model_inputs(whole, messages, generation_prompt=True):
    """What a processor gives for one conversation."""
    parts = [
        part for message in messages if isinstance(message["content"], list) for part in message["content"]
    ]
    images = [part["image"] for part in parts if part["type"] == "image"]
    text = whole.tokenizer.apply_chat_template(
        messages, chat_template=whole.chat_template, tokenize=False, add_generation_prompt=generation_prompt
    )
    return dict(
        whole(text=[text], images=[images] if images else None, return_tensors="pt", add_special_tokens=False)
    )


def continued(inputs, response):
    """The inputs for a prompt followed by those tokens."""
    response = torch.as_tensor(response, dtype=torch.long)[None]
    added = {"input_ids": response, "attention_mask": torch.ones_like(response)}
    added |= dict.fromkeys(("mm_token_type_ids", "token_type_ids"), torch.zeros_like(response))
    return {
        name: torch.cat([value, added[name]], 1) if name in added else value for name, value in inputs.items()
    }


def logprobs(model, inputs, response, banned=(), temperature=1.0):
    """Of a response's tokens, under a distribution without those that are `banned`."""
    logits = model(**continued(inputs, response)).logits[0, -len(response) - 1 : -1] / temperature
    logits = logits.index_fill(1, torch.tensor(banned, dtype=torch.long), -torch.inf)
    return logits.log_softmax(-1).gather(1, torch.as_tensor(response, dtype=torch.long)[:, None])[:, 0]


@torch.no_grad()
def greedy(model, inputs, count, banned):
    """Without a cache, so that each token's positions are worked out anew."""
    tokens = []
    for _ in range(count):
        logits = model(**continued(inputs, tokens)).logits[0, -1]
        logits[list(banned)] = -torch.inf
        tokens.append(int(logits.argmax()))
    return tokens
