"""TRL counts samples on each process, and updates. A job counts prompts, and steps."""

import math
from typing import NamedTuple

from pydantic import PositiveFloat, PositiveInt

from ..common_keys import count_whole_batches, set_checkpoints
from ..draft import JobDraft

BATCH_SOURCES = (
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "generation_batch_size",
    "steps_per_generation",
)


class Batches(NamedTuple):
    """Of one step, which is one of TRL's generations."""

    prompts: int
    minibatches: int
    update_epochs: int
    micro_batches: int  # of one update, over all processes

    @property
    def updates(self) -> int:
        return self.minibatches * self.update_epochs

    def count_steps(self, updates: float) -> int:
        return math.ceil(updates / self.updates)


def count_batches(draft: JobDraft, processes: int) -> Batches:
    settings = draft.settings
    pass_samples = processes * settings.read("per_device_train_batch_size", PositiveInt)
    accumulation = settings.read("gradient_accumulation_steps", PositiveInt)
    passes = settings.read("steps_per_generation", PositiveInt | None) or accumulation
    samples = settings.read("generation_batch_size", PositiveInt | None) or passes * pass_samples
    update_samples = accumulation * pass_samples
    if samples % update_samples:
        settings.refuse(
            "gradient_accumulation_steps",
            f"An update would have {update_samples:,} samples, which must divide the {samples:,} of a generation.",
        )
    group_size = settings.read("num_generations", PositiveInt)
    if samples % group_size:
        settings.refuse("num_generations", f"It must divide the {samples:,} samples of a generation.")
    return Batches(
        prompts=max(1, samples // group_size),
        minibatches=max(1, samples // update_samples),
        update_epochs=settings.read("num_iterations", PositiveInt),
        micro_batches=processes * accumulation,
    )


def import_run_length(draft: JobDraft, batches: Batches) -> None:
    settings = draft.settings
    draft.set("batch_size", batches.prompts, *BATCH_SOURCES, "num_generations")
    updates = settings.read("max_steps", int)
    if updates > 0:
        draft.set("steps", batches.count_steps(updates), "max_steps")
        if updates % batches.updates:
            draft.note(f"A step has {batches.updates} updates, so --max_steps is rounded up to whole steps.")
    else:
        epochs = settings.read("num_train_epochs", PositiveFloat)
        if not epochs.is_integer():
            settings.refuse("num_train_epochs", "We count whole epochs. Give --max_steps instead.")
        draft.set("epochs", math.ceil(epochs), "num_train_epochs")
        count_whole_batches(draft)

    if settings.read("eval_strategy", str) == "steps":
        source = "logging_steps" if settings.read("eval_steps") is None else "eval_steps"
        draft.set("eval_every", _read_interval(draft, source, batches) or None, source)
    every_steps = (
        _read_interval(draft, "save_steps", batches) if settings.peek("save_strategy") == "steps" else 0
    )
    set_checkpoints(draft, every_steps, "save_steps", "save_total_limit")
    if "epoch" in (settings.read("eval_strategy"), settings.peek("save_strategy")):
        draft.note("We save and evaluate by steps, not by epochs. See checkpoint_every and eval_every.")


def _read_interval(draft: JobDraft, source: str, batches: Batches) -> int:
    """In steps. Below 1 it is a share of the run, and that is 0 steps while the run's length is not known."""
    interval = draft.settings.read(source, float)
    if interval < 1:
        interval *= max(0, draft.settings.read("max_steps", int))
    return batches.count_steps(interval)
