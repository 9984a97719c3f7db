"""Finds the model to serve, and all that can be wrong with it before Ray starts."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

from ..data import stop_token_ids
from ..errors import JobError
from ..experiment.tokenizers import tokenizer_of
from ..models.checkpoint.files import generation_config, read_config, stated_stop_ids
from ..models.checks import check_weights
from ..models.describe import describe_model
from ..models.spec import ModelSpec
from .options import MAX_CONTEXT, ServeOptions
from .run_habits import RunHabits, read_habits

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServedModel:
    name: str
    spec: ModelSpec
    context: int  # the most tokens in a sequence
    stop_ids: tuple[int, ...] = ()  # of a policy
    label: int | None = None  # of a reward model: the output that is its score
    habits: RunHabits = field(default_factory=RunHabits)  # of a policy

    @property
    def route(self) -> str:
        return "/v1" if self.label is None else "/get_reward"


def find_target(given: str, options: ServeOptions) -> ServedModel:
    export = _export(Path(given))
    path = export or given
    classes = read_config(path).get("architectures") or ()
    scores = any(str(name).endswith("ForSequenceClassification") for name in classes)
    spec = describe_model(
        path, head="classifier" if scores else "lm", trust_remote_code=options.trust_remote_code
    )
    name, context, label = options.name or given, _context(spec, options), _label(spec, options.label)
    tokenizer = tokenizer_of(spec)
    check_weights(spec)
    if scores:
        return ServedModel(name, spec, context, label=label)
    if not spec.shape.splittable:
        log.warning("%s runs on its stock forward pass, so a streamed answer arrives all at once.", given)
    stated = stated_stop_ids(generation_config(spec.path, spec.commit))
    habits = read_habits(Path(given)) if export else RunHabits()
    return ServedModel(name, spec, context, stop_token_ids(tokenizer, stated), habits=habits)


def _export(folder: Path) -> str | None:
    """What a run has trained; None if this is no run."""
    if (folder / "config.json").exists():
        return None
    for role in ("actor", "reward"):
        if (folder / "export" / role).is_dir():
            return str(folder / "export" / role)
    if others := sorted(folder.glob("export/[!.]*")):
        raise JobError(f"The run {folder} has no actor or reward model. Name its export: {others[0]}.")
    if (folder / "run.json").exists():
        raise JobError(
            f"The run {folder} has no export, which is written when training ends. Wait for that, or resume it "
            "with `rlhf-ray train`."
        )
    return None


def _context(spec: ModelSpec, options: ServeOptions) -> int:
    most, asked = spec.shape.max_positions or 2**31, options.max_context
    if asked and asked > most:
        raise JobError(f"--max-context is {asked}, but {spec.path} takes at most {most} tokens.")
    return asked or (most if spec.shape.labels else min(most, MAX_CONTEXT))


def _label(spec: ModelSpec, label: str | None) -> int | None:
    if not spec.shape.labels:
        if label is not None:
            raise JobError(f"--label picks a class of a reward model, but {spec.path} is a policy.")
        return None
    is_index = label is not None and label.isdecimal() and label not in spec.label_names
    try:
        return spec.label_index(int(str(label)) if is_index else label)
    except JobError:
        raise JobError(
            f"--label must pick a class of {spec.path}, by its index or as one of "
            f"{', '.join(spec.label_names)}, but it is {'missing' if label is None else repr(label)}."
        ) from None
