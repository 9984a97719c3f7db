"""The arguments of `python -m verl.trainer.main_ppo`."""

from collections.abc import Sequence
from pathlib import Path

from ..draft import JobDraft
from ..project import ImportedProject
from .algorithm import import_algorithm
from .arguments import read_arguments
from .layout import import_layout
from .models import import_models
from .rewards import import_rewards
from .rollout import import_data, import_generation
from .trainer import import_trainer


def import_project(words: Sequence[str], folder: Path) -> ImportedProject:
    draft = JobDraft(read_arguments(words), folder)
    import_algorithm(draft)
    import_models(draft)
    import_rewards(draft)
    import_data(draft)
    import_generation(draft)
    import_trainer(draft)
    draft.settings.raise_refusals()
    return import_layout(draft)
