"""Loads a model's tokenizer."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import JobError
from ..images.processors import ImageProcessor
from .templates.image_markup import ImageMarkup


def load_tokenizer(
    path: str | Path,
    *,
    revision: str | None = None,
    trust_remote_code: bool = False,
    chat_template: str | None = None,
) -> Any:
    """The tokenizer of a model folder or Hub name. `chat_template` is Jinja text, or a file of it."""
    if not Path(path).is_dir() and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", str(path)):
        raise JobError(f"Cannot load a tokenizer from {path}: there is no such folder.")
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            str(path), revision=revision, trust_remote_code=trust_remote_code
        )
    except Exception as error:  # the tokenizers library raises plain Exception
        reason = str(error).strip().partition("\n")[0]
        raise JobError(
            f"Cannot load a tokenizer from {path}: {reason}\n"
            "Give a Hub name, or a folder with the model's tokenizer files."
        ) from error
    # From a config.json alone, transformers builds a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise JobError(f"{path} has no tokenizer files. Save the model's tokenizer there.")
    if chat_template is not None:
        tokenizer.chat_template = _template_text(chat_template)
    return tokenizer


def teach_images(tokenizer: Any, processor: ImageProcessor, config: Mapping[str, Any]) -> None:
    """From now on it encodes conversations with images. `config` has the ids of the model's tokens for them."""
    if 0 <= config.get("image_token_id", -1) < len(tokenizer):
        tokenizer.image_markup = ImageMarkup(tokenizer, processor, config)


def _template_text(template: str) -> str:
    if "{{" in template or "{%" in template:
        return template
    try:
        return Path(template).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise JobError(f"chat_template is neither Jinja text nor a readable file: {error}") from error
