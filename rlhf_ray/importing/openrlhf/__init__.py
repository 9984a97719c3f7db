"""The arguments of `python -m openrlhf.cli.train_ppo_ray`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...errors import JobError
from ..draft import JobDraft
from ..flags import flatten_sections, read_config_file, read_flags
from ..peer_settings import PeerSettings
from ..project import ImportedProject
from .algorithm import import_algorithm
from .flat_flags import rename_flat_flags
from .layout import import_layout
from .models import import_models, import_rewards
from .rollout import import_data, import_generation, import_trainer
from .table import DEFAULTS, TABLE


def import_project(words: Sequence[str], folder: Path) -> ImportedProject:
    draft = JobDraft(_read_arguments(words), folder)
    import_algorithm(draft)
    import_models(draft)
    import_rewards(draft)
    import_data(draft)
    import_generation(draft)
    import_trainer(draft)
    draft.settings.raise_refusals()
    return import_layout(draft)


def _read_arguments(words: Sequence[str]) -> PeerSettings:
    flags = read_flags(words)
    from_file: dict[str, Any] = {}
    if "config" in flags:
        from_file = dict(flatten_sections(read_config_file(str(flags.pop("config")))))
    if "model.model_name_or_path" in flags or "dataset" in flags:
        raise JobError(
            "These are flags of OpenRLHF's SFT, DPO or reward models, and we import only "
            "train_ppo_ray. For those, start from jobs/sft.yaml, jobs/dpo.yaml or jobs/reward_model.yaml."
        )
    given, spellings = rename_flat_flags(from_file | flags)
    return PeerSettings(TABLE, given, dict(DEFAULTS), from_file.keys() - flags.keys(), spellings)
