"""Heads that draft from a model's hidden states: telling one from a small model, and whether it suits a model."""

import json
from collections.abc import Mapping
from typing import Any

from .drafter import DrafterSpec
from .spec import ModelSpec


def is_head(config: Mapping[str, Any]) -> bool:
    """Whether a config.json is that of a head."""
    return any("eagle" in name.lower() for name in config.get("architectures") or ())


def describe_head(path: str, commit: str | None, config: Mapping[str, Any], target: ModelSpec) -> DrafterSpec:
    """A head in files of its own."""
    return DrafterSpec("head", path, commit, json.dumps(config))


def describe_own_head(target: ModelSpec) -> DrafterSpec:
    """The model's MTP head."""
    return DrafterSpec("mtp", target.path, target.commit)
