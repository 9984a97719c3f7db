"""Made-up samples for one round of a generate call: all of them, with the lengths that the plan expects.

A round is the whole call, or either round of a call with a tail. With partial rollouts it draws one slice. Each is made
from the workload alone, so every rank makes the same without having seen the round before.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from types import SimpleNamespace
from typing import Any

import numpy as np

from planner.dataflow.graph import Call, CallWorkload
from planner.dataflow.lengths import longest_lengths, response_lengths
from planner.dataflow.tasks import Task
from planner.engines.rollouts import SINGLY, UNLIMITED, first_round_sizes, replica_samples, step_cohorts
from planner.geometry.layout import Placement
from planner.shapes.model import ModelShape

from ..engines.generation.episodes import EpisodeAccess
from ..engines.generation.queue import GenerationRound
from ..graph.columns import Columns
from ..graph.nodes import BATCH, GenerateNode, Value
from ..worker.generation import sample_keys
from ..worker.requests import CallInputs, RoundRequest
from .batches import made_up_routes, made_up_tokens
from .episodes import MadeUpEpisodes
from .images import put_images
from .script import STOP, RehearsalScript


@dataclass(frozen=True)
class MadeUpSamples:
    """What each sample draws, by its index. Lengths count the tokens that it draws, and so no observations."""

    drawn: np.ndarray  # before this round
    budgets: np.ndarray  # in this round; 0 for one that takes no part
    turn_tokens: np.ndarray  # after each so many it draws STOP
    route: np.ndarray | None  # that every token takes
    vocab: int

    def token(self, index: int, step: int) -> int:
        """Tokens differ between samples, or a prefix cache would share their blocks."""
        if (step + 1) % self._turn_list[index] == 0:
            return STOP
        return 1 + index % (self.vocab - 1)

    def earlier_tokens(self, index: int) -> np.ndarray:
        tokens = np.full(self.drawn[index], 1 + index % (self.vocab - 1), np.int32)
        tokens[self.turn_tokens[index] - 1 :: self.turn_tokens[index]] = STOP
        return tokens

    @cached_property
    def _turn_list(self) -> list[int]:
        return self.turn_tokens.tolist()


@dataclass(frozen=True)
class MadeUpRound:
    """A round as a worker gets it, and the samples that it is to draw."""

    request: RoundRequest
    inputs: CallInputs
    samples: MadeUpSamples


def made_up_round(script: RehearsalScript, task: Task, most_tokens: int | None = None) -> MadeUpRound:
    """A task's round. With `most_tokens`, what is left to draw shrinks in proportion until no sample has more."""
    call = task.call
    assert call
    work = call.work
    shape = script.flow.shape(call)
    placement = script.plan.calls[call.name]
    sampling = script.sampling(call)
    is_second = task.round == "tail"
    samples = _made_up_samples(
        work,
        placement,
        is_second=is_second,
        most_tokens=most_tokens,
        shape=shape,
        records_routes=sampling.records_routes,
    )

    generation: Any = SimpleNamespace(
        samples_per_prompt=work.group_size,
        has_episodes=work.episodes is not None,
        routing_replay=sampling.records_routes,
    )
    node = GenerateNode(call.name, str(call.model), Value(BATCH, "tokens"), generation, staleness=0)
    prompts = _prompts(work, placement, shape, len(samples.drawn) // work.group_size)
    images = {row: put_images(script, call, row, prompt) for row, prompt in enumerate(prompts)}
    columns: Columns = {node.prompts.key: {(row, 0): prompt for row, prompt in enumerate(prompts)}}
    budgets = None
    if is_second or work.slices > 1:
        indices = np.flatnonzero(samples.budgets).tolist()
        budgets = {divmod(index, work.group_size): int(samples.budgets[index]) for index in indices}
        columns |= _resumed_columns(node, samples, sampling.truncates)

    round = _generation_round(call, placement, shape, is_second)
    if call.is_judge:
        round = replace(round, replicas=task.replicas)
    if work.episodes:
        keys = sample_keys(f"/{call.name}", list(range(len(prompts))), work.group_size)
        turn_tokens = dict(zip(keys.tolist(), samples.turn_tokens.tolist(), strict=True))
        max_tokens = longest_lengths(work)[1]
        source = MadeUpEpisodes(
            prompts, turn_tokens, work.episodes, max_tokens, shape.max_positions or UNLIMITED
        )
        round = replace(round, episodes=EpisodeAccess(source, max_tokens))
    request = RoundRequest(node, sampling, round=round, budgets=budgets, images=images)
    return MadeUpRound(request, CallInputs(columns), samples)


def _generation_round(
    call: Call, placement: Placement, shape: ModelShape, is_second: bool
) -> GenerationRound:
    if is_second:
        return GenerationRound(sizes=SINGLY, replicas=tuple(range(placement.tail_replicas)) or None)
    leave = int(placement.tail_share * replica_samples(call.work, 1)) if placement.tail_replicas else 0
    return GenerationRound(call.name, first_round_sizes(call.work, shape, placement), leave=leave)


def _made_up_samples(
    work: CallWorkload,
    placement: Placement,
    is_second: bool,
    most_tokens: int | None,
    shape: ModelShape,
    records_routes: bool,
) -> MadeUpSamples:
    drawn, left, total = _slice_lengths(work) if work.slices > 1 else _whole_lengths(work)
    if is_second:
        done = np.minimum(left, int(np.quantile(left, 1 - placement.tail_share)))
        done[0] = min(done[0], left[0] - 1)
        drawn = drawn + done
        left = left - done
    if most_tokens and left.max() > most_tokens:
        shortened = np.ceil(left * most_tokens / left.max())
        total = total - left + shortened
        left = shortened
    share = work.episodes.sampled_share if work.episodes else 1.0
    turns = ceil(work.episodes.turns) if work.episodes else 1
    turn_tokens = np.ceil(total * share / turns).astype(int)
    return MadeUpSamples(
        drawn=np.minimum(drawn * share, turn_tokens * turns - 1).astype(int),
        budgets=np.ceil(left * share).astype(int),
        turn_tokens=turn_tokens,
        route=made_up_routes(shape, 1)[0] if records_routes else None,
        vocab=shape.vocab,
    )


def _whole_lengths(work: CallWorkload) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each sample's tokens before the round, in it, and in all. The first is the longest of a step."""
    lengths = response_lengths(work)
    total = np.rint(lengths.tokens[_spread(lengths.shares, work.sequences)]).astype(int)
    total[0] = round(lengths.longest_of(work.groups))
    total = np.maximum(1, total)
    return np.zeros_like(total), total, total


def _slice_lengths(work: CallWorkload) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The same with partial rollouts, where a step draws one slice of each of several steps' samples."""
    cohorts = step_cohorts(work)
    count = ceil(cohorts.samples.sum() / work.group_size) * work.group_size
    kinds = _spread(cohorts.samples, count)
    # The first sample is the longest that a step is expected to have.
    is_expected = cohorts.samples.cumsum() <= count - 0.5
    kinds[0] = np.argmax(np.where(is_expected, cohorts.drawn + cohorts.left, 0))
    drawn = cohorts.drawn[kinds].astype(int)
    left = np.maximum(1, cohorts.left[kinds].astype(int))
    # One that uses up a whole slice goes on in the next step.
    goes_on = (left == left.max()) & (drawn + left < longest_lengths(work)[1])
    return drawn, left, drawn + left + goes_on


def _spread(weights: np.ndarray, count: int) -> np.ndarray:
    """That many indices in a fixed disorder, each as often as its weight says."""
    places = (np.random.default_rng(0).permutation(count) + 0.5) / count
    return np.searchsorted(weights.cumsum() / weights.sum(), places)


def _prompts(work: CallWorkload, placement: Placement, shape: ModelShape, rows: int) -> list[np.ndarray]:
    """Each replica gets one of the longest, and the others are of mean length."""
    longest = longest_lengths(work)[0]
    mean = max(1, round(work.prompt_tokens))
    return [made_up_tokens(shape, row, longest if row < placement.layout.dp else mean) for row in range(rows)]


def _resumed_columns(node: GenerateNode, samples: MadeUpSamples, truncates: bool) -> Columns:
    columns: Columns = {}
    for index in np.flatnonzero(samples.budgets).tolist():
        count = samples.drawn[index]
        fields = {
            "response": samples.earlier_tokens(index),
            "logprobs": np.zeros(count, np.float32),
        }
        if truncates:
            fields["kept"] = np.ones(count, np.int32)
        if samples.route is not None:
            fields["routes"] = np.tile(samples.route, count)
        id = divmod(index, node.generation.samples_per_prompt)
        for name, entry in fields.items():
            columns.setdefault(node.output(name).key, {})[id] = entry
    return columns
