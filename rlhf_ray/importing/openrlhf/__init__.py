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
    if "pretrain" in flags:
        raise JobError(
            f"--pretrain is a flag of OpenRLHF before 0.10, and we read those of {TABLE.release}, such as "
            "--actor.model_name_or_path. Its README has the new name of each."
        )
    if "model.model_name_or_path" in flags:
        raise JobError(
            "--model.model_name_or_path is a flag of OpenRLHF's SFT, DPO and reward models, and we import only "
            "train_ppo_ray. For those, start from jobs/sft.yaml, jobs/dpo.yaml or jobs/reward_model.yaml."
        )
    return PeerSettings(TABLE, from_file | flags, dict(DEFAULTS), from_file.keys() - flags.keys())
