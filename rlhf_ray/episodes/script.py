"""Plays an episode in which the model's turns are given as text, as `rlhf-ray check` does."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..data.example import Example
from ..engines.messages import EpisodeState
from .episode import EpisodeLimits, find_turn_end
from .host import EpisodeHost, EpisodeSpec

_EXAMPLES = {"integer": 1, "number": 1, "boolean": True}


async def play_script(
    host: EpisodeHost, spec: EpisodeSpec, example: Example, turns: Iterable[str], key: int = 0
) -> EpisodeState:
    """Gives the episode's state once it has ended, or the turns have."""
    dialogue = spec.dialogue()
    limits = EpisodeLimits.of(spec.generation, spec.sampling, spec.max_context)

    async def advance_episode(drawn: np.ndarray) -> EpisodeState:
        return await host.advance("script", key, example, 0, limits, drawn, seen=None, pause=False)

    drawn = np.zeros(0, np.int32)
    state = await advance_episode(drawn)
    for text in turns:
        if not state.room:
            break
        ids = dialogue.as_turn(text)[: state.room]
        sampled = int(np.count_nonzero(state.trained))
        end = find_turn_end(ids, spec.sampling, sampled, state.stop_strings)
        drawn = np.append(drawn, np.array(ids[:end], np.int32))
        state = await advance_episode(drawn)
    return state


def example_value(schema: Any) -> Any:
    """A value that a JSON schema is likely to allow."""
    if not isinstance(schema, dict):
        return "1"
    if "default" in schema:
        return schema["default"]
    if schema.get("enum"):
        return schema["enum"][0]
    if schema.get("anyOf"):
        return example_value(schema["anyOf"][0])
    kind = schema.get("type", "string")
    if isinstance(kind, list):
        kind = kind[0]
    if kind == "object":
        properties = schema.get("properties", {})
        return {name: example_value(properties.get(name)) for name in schema.get("required") or ()}
    if kind == "array":
        return [example_value(schema.get("items"))]
    return _EXAMPLES.get(kind, "1")
