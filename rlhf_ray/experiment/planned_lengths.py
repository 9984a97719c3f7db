"""The lengths to plan for: those of a job's `workload`, and else those of its data."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace

from planner.dataflow.graph import ImageLoad, Quantiles

from ..data import DatasetLengths
from ..errors import JobError
from ..settings import WorkloadSettings
from ..settings.domains import laid_over
from .episode_lengths import with_episodes
from .resolved_graph import ResolvedGraph
from .run_lengths import lengths_in_folder, lengths_of, turns_of
from .token_lengths import DomainLengths, TokenLengths, longest_response, mixed_lengths

log = logging.getLogger(__name__)


def lengths_to_plan(
    resolved: ResolvedGraph, given: WorkloadSettings, rows: int, read_lengths: Callable[[str], DatasetLengths]
) -> TokenLengths:
    """The lengths in a step of that many rows.

    `read_lengths` gives those of a domain's rows, and is called only for what the workload leaves open.
    """
    if not resolved.graph.domains:
        return _lengths_of_domain(resolved, "", given, rows, read_lengths)
    domains = {}
    for name, share in resolved.domain_shares.items():
        own = laid_over(given, resolved.graph.domains[name].workload, f"domains.{name}.workload")
        lengths = _lengths_of_domain(resolved, name, own, math.ceil(share * rows), read_lengths)
        for node in resolved.samplers[:1]:
            positions = resolved.outline(node.role).shape.max_positions
            longest = longest_response(node.generation.of_domain(name), lengths, positions)
            lengths = replace(lengths, max_response=longest)
        domains[name] = DomainLengths(share, lengths)
    return mixed_lengths(domains)


def _lengths_of_domain(
    resolved: ResolvedGraph,
    domain: str,
    given: WorkloadSettings,
    rows: int,
    read_lengths: Callable[[str], DatasetLengths],
) -> TokenLengths:
    if given.prompt_tokens:
        prompt: float = given.prompt_tokens
        max_prompt = given.prompt_tokens
        common = 0
    else:
        prompt = read_lengths(domain).prompt_mean
        max_prompt = read_lengths(domain).prompt_max
        common = read_lengths(domain).prompt_common
    generates = bool(resolved.samplers)
    response: float | None = None
    max_response: int | None = None
    quantiles: Quantiles = ()
    correlation = 0.0
    turns = None
    if isinstance(given.new_tokens, str):
        earlier = lengths_in_folder(given.new_tokens, domain)
        quantiles, correlation = lengths_of(earlier)
        turns = turns_of(earlier)
    elif isinstance(given.new_tokens, dict):
        quantiles = tuple(given.new_tokens.items())
    elif given.new_tokens:
        response = given.new_tokens
        max_response = given.new_tokens
    elif not generates:
        response = read_lengths(domain).trained_mean
        max_response = read_lengths(domain).trained_max
    if quantiles and not generates:
        max_response = math.ceil(quantiles[-1][1])
    if given.group_correlation is not None:
        correlation = given.group_correlation
    _warn_beyond_positions(resolved, domain, max_prompt, max_response)
    lengths = TokenLengths(
        prompt=prompt,
        max_prompt=max_prompt,
        response=response,
        max_response=max_response,
        common=common,
        quantiles=quantiles,
        correlation=correlation,
        images=_images_of_domain(resolved, domain, given, read_lengths),
    )
    for node in resolved.samplers:
        generation = node.generation.of_domain(domain)
        if generation.has_episodes:
            return with_episodes(lengths, generation, given, rows, turns)
    return lengths


def _images_of_domain(
    resolved: ResolvedGraph,
    domain: str,
    given: WorkloadSettings,
    read_lengths: Callable[[str], DatasetLengths],
) -> ImageLoad | None:
    """A workload without images spares the reading of the data only until the models' files are read anyway."""
    if given.image_tokens:
        if resolved.outline(resolved.lead).shape.tower is None:
            path = resolved.models[resolved.lead].config.path
            raise JobError(f"workload.image_tokens is given, but no vision tower is known of {path}.")
        return ImageLoad(given.images_per_prompt, given.image_tokens, given.image_tokens)
    if not (resolved.has_specs and resolved.specs[resolved.lead].processor):
        return None
    found = read_lengths(domain)
    return (
        ImageLoad(found.images_mean, found.image_tokens_mean, found.image_tokens_max)
        if found.images_mean
        else None
    )


def _warn_beyond_positions(resolved: ResolvedGraph, domain: str, prompt: int, response: int | None) -> None:
    """Rows that long are refused when they are read, but a `workload` is planned for as it is given."""
    limits = [node.generation.of_domain(domain).max_new_tokens for node in resolved.samplers]
    longest = prompt + max([response or 0, *limits])
    for role, model in resolved.models.items():
        if model.head == "classifier" or role in resolved.graph.judge_roles:
            continue
        positions = resolved.outline(role).shape.max_positions
        if 0 < positions < longest:
            log.warning(
                "A sequence may have %s tokens here, but %s has only %s positions.",
                f"{longest:,}",
                model.config.path,
                f"{positions:,}",
            )
            return
