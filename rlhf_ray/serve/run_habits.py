"""How a run prompted its policy and read its replies, so that it is served as it was trained."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ..errors import JobError
from ..util.trees import map_texts
from ..util.variables import with_variables


@dataclass(frozen=True)
class RunHabits:
    """The defaults are those of a model that comes from no run."""

    system_prompt: str | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    stop: tuple[str, ...] = ()
    tool_format: str = "auto"


def read_habits(run: Path) -> RunHabits:
    path = run / "job.yaml"
    if not path.exists() and not (run / "run.json").exists():  # a folder of exports alone
        return RunHabits()
    try:
        job = yaml.safe_load(path.read_bytes())
        data = _filled(job.get("data"), "data", ("system_prompt", "chat_template_kwargs"))
        generation = _filled(job.get("generation"), "generation", ("stop", "tool_format"))
        stop = generation.get("stop") or ()
        return RunHabits(
            # An agent brings its own messages, in training too.
            system_prompt=None if generation.get("agent") else data.get("system_prompt"),
            template_kwargs=dict(data.get("chat_template_kwargs") or {}),
            stop=(stop,) if isinstance(stop, str) else tuple(stop),
            tool_format=generation.get("tool_format", "auto"),
        )
    except (OSError, yaml.YAMLError, AttributeError, TypeError):
        raise JobError(
            f"{path} is missing or damaged, and says how the run prompted its model. Restore it, or serve "
            f"{run / 'export' / 'actor'} without the run's system prompt, template options and stop strings."
        ) from None


def _filled(section: dict[str, Any] | None, name: str, needed: tuple[str, ...]) -> dict[str, Any]:
    """With its `${env:NAME}` filled in. Only the variables of the `needed` keys must be set."""
    return map_texts(
        lambda key, text: with_variables(text, f"{name}.{key}", key.startswith(needed)), section or {}
    )
