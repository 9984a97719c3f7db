"""Reads how a model takes images, from its processor's files. Loads no torch."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from planner.shapes.families import FAMILIES

from ...images.processors import PROCESSORS, ImageProcessor, StockProcessor
from ..checkpoint.files import find_model_file, read_json
from ..spec import ModelSpec

_IMAGE_FILE = "preprocessor_config.json"
_WHOLE_FILE = "processor_config.json"
_VIDEO_FILE = "video_preprocessor_config.json"


def read_processor(spec: ModelSpec, max_pixels: int | None) -> ImageProcessor | None:
    """None if the model has no tower, or no files that say how to prepare an image for it."""
    if spec.shape.tower is None:
        return None
    whole = _read_if_there(spec, _WHOLE_FILE)
    settings = whole.get("image_processor") or _read_if_there(spec, _IMAGE_FILE)
    if not settings:
        return None
    config = spec.config
    family = FAMILIES.get(config["model_type"])
    if family is None or family.vision is None:
        return StockProcessor(json.dumps(settings), 0, spec.path, spec.commit, spec.trust_remote_code)
    tower = spec.shape.tower
    processor = PROCESSORS[family.vision.kind](
        json.dumps(settings), tower.tile_patches // tower.patches_per_token
    )
    if max_pixels is None:
        return processor
    return replace(processor, settings_json=json.dumps(processor.limited(max_pixels)))


def why_blind(spec: ModelSpec) -> str:
    """Why it cannot read images, given that it cannot."""
    if "vision_config" not in spec.config:
        return f"{spec.path} reads only text"
    if spec.shape.tower is None:
        return f"transformers loads {spec.path} without its vision tower on the stock path"
    if spec.processor:
        return f"the tokenizer of {spec.path} lacks the image token that its config.json names"
    return f"{spec.path} has no {_IMAGE_FILE}, which says how to prepare an image for it"


def processor_template(spec: ModelSpec) -> str | None:
    """The chat template of its processor, where that lies in a file which its tokenizer does not read."""
    if spec.processor is None or find_model_file(spec.path, "chat_template.jinja", spec.commit):
        return None
    return _read_if_there(spec, "chat_template.json").get("chat_template")


def write_processor_files(spec: ModelSpec, folder: Path) -> None:
    """The model's own, with the sizes that it has been trained at."""
    for name in (_IMAGE_FILE, _WHOLE_FILE, _VIDEO_FILE):
        if found := find_model_file(spec.path, name, spec.commit):
            shutil.copyfile(found, folder / name)
    if spec.processor is None:
        return
    if (folder / _IMAGE_FILE).exists():
        _write(folder / _IMAGE_FILE, spec.processor.settings)
    whole = _read_if_there(spec, _WHOLE_FILE)
    if "image_processor" in whole:
        _write(folder / _WHOLE_FILE, whole | {"image_processor": spec.processor.settings})


def _read_if_there(spec: ModelSpec, name: str) -> dict[str, Any]:
    file = find_model_file(spec.path, name, spec.commit)
    return read_json(file) if file else {}


def _write(file: Path, content: Mapping[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
