"""What `generation.drafter` names: its spec for the workers, and the planner's view of it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from planner.dataflow.drafter import ASSUMED_ACCEPTANCE, Drafter, DrafterKind
from planner.engines.builtin import can_roll_back
from planner.shapes.catalog import known_config
from planner.shapes.model import ModelShape

from ..data import load_tokenizer
from ..errors import JobError
from ..models import draft_heads
from ..models.checkpoint.files import config_file, read_json
from ..models.describe import describe_model
from ..models.drafter import DrafterSpec
from ..models.spec import ModelSpec

MOST_PADDING = 4096  # rows by which the embeddings of two models with one tokenizer may differ
# What peers call a method, in the place where we take a drafter.
_METHODS = {
    "ngram": "Here that is `suffix`",
    "eagle": "Give the head's path or Hub name",
    "eagle3": "Give the head's path or Hub name",
    "draft_model": "Give the small model's path or Hub name",
}


def describe_drafter(given: str, target: ModelSpec, by_name: bool = False) -> DrafterSpec | None:
    """None if nothing drafts. `by_name` takes a well-known small model without its files, which serves to plan.

    Raises JobError if it cannot draft for that model, as far as the two configs tell.
    """
    if given == "none" or (given == "auto" and not can_roll_back(target.shape)):
        return None
    if given in ("auto", "suffix"):
        return DrafterSpec("suffix")
    try:
        if given == "mtp":
            return draft_heads.describe_own_head(target)
        if given.lower() in _METHODS and not Path(given).exists():
            raise JobError(f"{given} is the name of a method. {_METHODS[given.lower()]}.")
        return _describe_outline(given, target) if by_name else _describe_files(given, target)
    except JobError as error:
        raise JobError(f"generation.drafter: {error}") from None


def planned_drafter(given: str, spec: DrafterSpec | None, acceptance: float | None) -> Drafter | None:
    if spec is None:
        return None
    kind: DrafterKind = "head" if spec.is_head else "model" if spec.model else "suffix"
    return Drafter(
        kind=kind,
        acceptance=ASSUMED_ACCEPTANCE[kind] if acceptance is None else acceptance,
        shape=spec.model.shape if spec.model else None,
        builtin_only=given == "auto",
    )


def refuse_other_tokenizer(small: ModelSpec, target: ModelSpec, tokenizer: Any) -> None:
    """Raises JobError unless the small model gives each token the id that the target's `tokenizer` does."""
    try:
        own = load_tokenizer(small.path, revision=small.commit)
    except JobError as error:
        raise JobError(f"generation.drafter: {error}") from None
    difference = _first_difference(own.get_vocab(), tokenizer.get_vocab())
    if difference:
        raise JobError(f"generation.drafter: {_other_tokenizer(small, target, difference)}")


def _describe_outline(given: str, target: ModelSpec) -> DrafterSpec:
    """No tokenizer is at hand, so only a vocabulary of quite another size shows the wrong one."""
    known = None if Path(given).exists() else known_config(given)
    if known:
        small = ModelSpec(given, ModelShape.from_config(known), json.dumps(known))
        drafter = DrafterSpec("model", given, model=small)
    else:
        drafter = _describe_files(given, target)
    if drafter.model and abs(drafter.model.shape.vocab - target.shape.vocab) > MOST_PADDING:
        difference = f"it has {drafter.model.shape.vocab:,} tokens, and not {target.shape.vocab:,}"
        raise JobError(_other_tokenizer(drafter.model, target, difference))
    return drafter


def _other_tokenizer(small: ModelSpec, target: ModelSpec, difference: str) -> str:
    return (
        f"{small.path} has another tokenizer than {target.path}: {difference}. "
        "Choose a small model of the same family, or `suffix`."
    )


def _describe_files(path: str, target: ModelSpec) -> DrafterSpec:
    file = config_file(path)
    config = read_json(file)
    commit = None if Path(path).is_dir() else file.parent.name
    if draft_heads.is_head(path, commit, config):
        return draft_heads.describe_head(path, commit, config, target)
    small = describe_model(path, head="lm")
    return DrafterSpec("model", small.path, small.commit, model=small)


def _first_difference(small: Mapping[str, int], target: Mapping[str, int]) -> str | None:
    """Either may have added a few tokens at its end, as a tuned model does to its base."""
    target_tokens = {id: token for token, id in target.items()}
    for token, id in sorted(small.items(), key=lambda pair: pair[1]):
        if target_tokens.get(id, token) != token:
            return f"its id {id} is {token!r}, and not {target_tokens[id]!r}"
    return None
