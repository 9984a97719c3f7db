"""Plays an episode in which the model's turns are given as text."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..data.example import Example
from ..engines.messages import EpisodeState
from .episode import EpisodeLimits
from .host import EpisodeHost, EpisodeSpec


async def play_script(
    host: EpisodeHost, spec: EpisodeSpec, example: Example, turns: Iterable[str], key: int = 0
) -> EpisodeState:
    """Returns when the episode has ended, or the turns have."""
    dialogue, drawn = spec.dialogue(), np.zeros(0, np.int32)
    limits = EpisodeLimits.of(spec.generation, spec.sampling, spec.max_context)
    state = await host.advance("script", key, example, 0, limits, drawn, None, False)
    for text in turns:
        if not state.room:
            break
        ids = dialogue.as_turn(text)[: state.room]
        # As an engine would, it stops at the first stop token or stop string.
        sampled = int(state.trained.sum())
        ends = (at for at in range(1, len(ids)) if spec.sampling.stops(ids, at, sampled, state.stop_strings))
        drawn = np.append(drawn, ids[: next(ends, None)]).astype(np.int32)
        state = await host.advance("script", key, example, 0, limits, drawn, None, False)
    return state


def example_value(schema: Any) -> Any:
    """One that a JSON schema is likely to allow."""
    if not isinstance(schema, dict):
        return "1"
    if "default" in schema or schema.get("enum"):
        return schema.get("default", (schema.get("enum") or [None])[0])
    if schema.get("anyOf"):
        return example_value(schema["anyOf"][0])
    kind = schema.get("type", "string")
    kind = kind[0] if isinstance(kind, list) else kind
    if kind == "object":
        return {
            name: example_value(schema.get("properties", {}).get(name))
            for name in schema.get("required") or ()
        }
    return {"integer": 1, "number": 1, "boolean": True, "array": [example_value(schema.get("items"))]}.get(
        kind, "1"
    )
