"""Reads one set of a job's rows for its graph, and checks that they have what the graph needs."""

import logging
from collections.abc import Mapping
from typing import Any

from .. import data as datasets
from .. import settings
from ..data import DataOptions, Dataset
from ..episodes.summary import MODEL_POSITIONS
from ..errors import JobError
from ..graph.nodes import InferNode, in_domain, runs_on
from ..models.vision.describe import why_blind
from .episode_rows import options_for_episodes
from .resolved_graph import ResolvedGraph

log = logging.getLogger(__name__)

_ROWS_LOOKED_AT = 1000


def load_rows(
    resolved: ResolvedGraph,
    given: settings.DataSettings,
    domain: str,
    *,
    key: str,
    source: Any,
    max_rows: int | None,
    held_out: bool = False,
) -> Dataset:
    """Reads the set that the job has under `key`, with the settings of its domain."""
    most = max_sequence_tokens(resolved, given)
    max_prompt = given.max_prompt_tokens
    if resolved.samplers and most:
        samplers = resolved.eval_samplers if held_out else resolved.samplers
        new = max(node.generation.of_domain(domain).max_new_tokens for node in samplers)
        total_tokens = samplers[0].generation.max_total_tokens
        if total_tokens and total_tokens <= (given.max_tokens or total_tokens):
            # A response takes what room its prompt leaves.
            new = 1
        if new >= most:
            section = "evaluation" if held_out else "generation"
            raise JobError(
                f"{section}.max_new_tokens is {new}, which leaves no room for a prompt in the {most} tokens "
                "that a sequence may have. Lower it."
            )
        max_prompt = min(max_prompt or most, most - new)
    if not resolved.origin.has_begun:
        _check_reward_models(resolved, domain, held_out)
    options = DataOptions(
        columns=given.columns,
        max_prompt_tokens=max_prompt,
        max_tokens=most,
        overlong=given.overlong,
        chat=given.chat,
        system_prompt=given.system_prompt,
        chat_template_kwargs=given.chat_template_kwargs,
        invalid=given.invalid,
        lenient=resolved.origin.lenient,
        max_rows=max_rows,
        why_blind=why_blind(resolved.specs[resolved.lead]),
    )
    kind = resolved.graph.data_kind
    assert kind is not None
    tokenizer = resolved.tokenizers[resolved.lead]
    played = next((each for each in resolved.episodes.values() if each.domain == domain), None)
    if played:
        interface = resolved.interfaces[in_domain(played.node.name, domain)]
        options = options_for_episodes(
            played.generation, interface, resolved.tokenizers[played.node.role], options
        )
    loaded = datasets.load_dataset(source, kind, tokenizer, options, held_out=held_out)
    missing = resolved.graph.required_columns - set(loaded.column_names)
    if missing:
        raise JobError(f"{key}: {settings.unknown_name('column', min(missing), loaded.column_names)}")
    _check_kinds(loaded, resolved.graph.column_kinds)
    if loaded.dropped or loaded.truncated:
        log.warning("%s: %d overlong rows dropped, %d truncated.", key, loaded.dropped, loaded.truncated)
    if resolved.samplers and not played:
        _warn_of_tool_rows(loaded, key)
    for notice in loaded.notices:
        log.warning("%s: %s", key, notice)
    return loaded


def max_sequence_tokens(resolved: ResolvedGraph, given: settings.DataSettings) -> int | None:
    return min(sequence_limits(resolved, given).values(), default=None)


def sequence_limits(resolved: ResolvedGraph, given: settings.DataSettings) -> dict[str, int]:
    """Those on a prompt and all that follows it, by the name that a sample's `cut_by` has for each."""
    limits = {MODEL_POSITIONS: resolved.max_positions, "max_tokens": given.max_tokens}
    for sampler in resolved.samplers[:1]:
        limits["max_total_tokens"] = sampler.generation.max_total_tokens
    return {name: tokens for name, tokens in limits.items() if tokens}


def _check_reward_models(resolved: ResolvedGraph, domain: str, held_out: bool) -> None:
    """An overlong input loses its start. If a response alone can fill it, the score may be of no prompt at all."""
    for node in resolved.nodes.values():
        if not isinstance(node, InferNode) or node.role not in resolved.graph.reward_models:
            continue
        if not runs_on(node, domain):
            continue
        positions = resolved.specs[node.role].shape.max_positions
        for sampler in resolved.eval_samplers if held_out else resolved.samplers:
            given = sampler.generation.of_domain(domain)
            # Its default is far more than most need.
            is_stated = given.has_episodes and given.max_episode_tokens
            longest = given.episode_tokens if is_stated else given.max_new_tokens
            if positions and longest >= positions and sampler.name in resolved.graph.ancestors(node.name):
                key = "max_episode_tokens" if is_stated else "max_new_tokens"
                raise JobError(
                    f"{'evaluation' if held_out else 'generation'}.{key} allows {longest:,} tokens, and the reward "
                    f"model {resolved.specs[node.role].path} reads {positions:,}, so a long response would push out "
                    "its whole prompt. Lower it, or choose a reward model with more positions."
                )


def _warn_of_tool_rows(rows: Dataset, key: str) -> None:
    """It looks at rows from all over the set."""
    if "agent_name" not in rows.column_names:
        return
    for example in rows.take(range(0, len(rows), 1 + len(rows) // _ROWS_LOOKED_AT)):
        if example.columns["agent_name"] == "tool_agent":
            log.warning("%s: %s is for verl's tool_agent, but gets no generation.tools.", key, example.where)
            return


def _check_kinds(rows: Dataset, kinds: Mapping[str, Any]) -> None:
    if not kinds:
        return
    for index in range(len(rows)):
        (example,) = rows.take([index])
        for name, kind in kinds.items():
            settings.parse_settings(kind, example.columns.get(name), f"{example.where}: {name}")
