"""A model's tokenizer, with what its processor adds to it."""

from typing import Any

from ..data.tokenizer import load_tokenizer, teach_images
from ..models.forward_constants import image_config
from ..models.spec import ModelSpec
from ..models.vision.describe import processor_template


def tokenizer_of(spec: ModelSpec, chat_template: str | None = None) -> Any:
    """`chat_template` is Jinja text, or a file of it. If the model reads images, so does its tokenizer."""
    tokenizer = load_tokenizer(
        spec.path,
        revision=spec.commit,
        trust_remote_code=spec.trust_remote_code,
        chat_template=chat_template or processor_template(spec),
    )
    if spec.processor:
        teach_images(tokenizer, spec.processor, image_config(spec.config))
    return tokenizer
