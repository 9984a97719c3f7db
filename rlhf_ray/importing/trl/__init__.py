"""The arguments of `trl grpo` and `trl rloo`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...errors import JobError
from ..draft import JobDraft
from ..flags import read_config_file, read_flags
from ..peer_settings import PeerSettings
from ..project import ImportedProject
from .algorithm import import_algorithm
from .batches import count_batches, import_run_length
from .launch import import_launch, import_layout
from .models import import_models
from .rollout import import_data, import_generation, import_rewards, import_trainer
from .table import COMMAND_DEFAULTS, DEFAULTS, TABLE, UNSUPPORTED

_EXAMPLE_JOBS = {
    "sft": "sft",
    "dpo": "dpo",
    "kto": "dpo",
    "reward": "reward_model",
    "distillation": "distill",
}


def import_project(words: Sequence[str], folder: Path) -> ImportedProject:
    command = "grpo"
    if words and not words[0].startswith("-"):
        command, *words = words
    if command in _EXAMPLE_JOBS:
        raise JobError(
            f"We import `trl grpo` and `trl rloo`. For `trl {command}`, start from jobs/{_EXAMPLE_JOBS[command]}.yaml."
        )
    if command not in COMMAND_DEFAULTS:
        raise JobError(f"TRL's command is {command!r:.80}, but we import `trl grpo` and `trl rloo`.")
    draft = JobDraft(_read_arguments(words, DEFAULTS | COMMAND_DEFAULTS[command]), folder)
    launch = import_launch(draft)
    batches = count_batches(draft, launch.processes)
    import_algorithm(draft, command, batches)
    import_models(draft, batches)
    import_rewards(draft)
    import_data(draft)
    import_generation(draft)
    import_run_length(draft, batches)
    import_trainer(draft)
    draft.settings.raise_refusals()
    return import_layout(draft, launch)


def _read_arguments(words: Sequence[str], defaults: dict[str, Any]) -> PeerSettings:
    flags: dict[str, Any] = {}
    for name, value in read_flags(words).items():
        # A switch that is on by default is turned off as `--no_name`.
        switch = name.removeprefix("no_")
        if switch != name and (
            switch in defaults or switch in UNSUPPORTED or TABLE.planned.fullmatch(switch)
        ):
            flags[switch] = False
        else:
            flags[name] = None if value in ("None", "null") else value
    from_file: dict[str, Any] = {}
    if "config" in flags:
        config = read_config_file(str(flags.pop("config")))
        from_file = {str(name): value for name, value in config.items()}
    given = from_file | flags
    spellings = {}
    if "torch_dtype" in given:
        given.setdefault("dtype", given.pop("torch_dtype"))
        spellings["dtype"] = "torch_dtype"
    return PeerSettings(TABLE, given, defaults, from_file.keys() - flags.keys(), spellings)
