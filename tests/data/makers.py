"""The makers' own chat templates, as the installed TRL ships them, on a small tokenizer with each family's tokens."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tokenizers import AddedToken

from .. import tiny

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"  # without importing it, which loads torch
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))

BAR = "\uff5c"
_SPECIAL = re.compile(
    rf"<\|[\w/\"]+\|>|<{BAR}[\w▁]+{BAR}>|<\|\w+>|<\w+\|>|\[/?(?:INST|THINK|ARGS|TOOL_\w+)\]|<\w+_of_\w+>|</assistant>"
)
_ORDINARY = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value|function_calls)>")
# By the start of a template's name: the stop tokens in its model's generation_config.json, with its EOS first.
_STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": [f"<{BAR}end▁of▁sentence{BAR}>"],
    "diffusion_gemma": ["<eos>", "<turn|>", "<|tool_response>"],
    "gemma4": ["<eos>", "<turn|>", "<|tool_response>"],
    "gemma": ["<eos>", "<end_of_turn>"],
    "glm": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|endoftext|>", "<|call|>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["<eos>", "</assistant>"],
    "llama": ["<|eot_id|>", "<|end_of_text|>", "<|eom_id|>"],
    "mistral": ["</s>"],
    "muse": ["<|eot|>"],
    "olmo": ["<|endoftext|>", "<|im_end|>"],
    "phi3": ["<|endoftext|>", "<|end|>"],
    "phi4_mini": ["<|endoftext|>", "<|end|>"],
    "smolvlm": ["<end_of_utterance>"],
    "": ["<|im_end|>", "<|endoftext|>"],
}
_UNLISTED = {"phi": ["<|user|>", "<|assistant|>", "<|system|>", "<|tool_call|>", "<|/tool_call|>"]}


def stop_tokens(name):
    return next(tokens for start, tokens in _STOPS.items() if name.startswith(start))


def stop_ids(name):
    return maker_tokenizer(name).convert_tokens_to_ids(stop_tokens(name))


@cache
def maker_tokenizer(name):
    template = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    tokenizer = tiny.tokenizer()
    specials = {*_SPECIAL.findall(template), *stop_tokens(name), *_UNLISTED.get(name[:3], ())}
    tokenizer.add_tokens([AddedToken(text, special=True, normalized=False) for text in sorted(specials)])
    tokenizer.add_tokens(
        [AddedToken(text, normalized=False) for text in sorted(set(_ORDINARY.findall(template)))]
    )
    tokenizer.eos_token = stop_tokens(name)[0]
    tokenizer.chat_template = template
    return tokenizer
