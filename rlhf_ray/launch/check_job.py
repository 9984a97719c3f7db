"""`rlhf-ray check`: all that can go wrong before a worker starts, and a look at what the model will see."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
from rich.console import Console

from planner.geometry.shards import parameter_count

from ..data import Example, render_example
from ..data.example import BrokenRow, MaskedTokens
from ..data.tool_calls import ToolCall
from ..engines.messages import EpisodeState
from ..episodes.host import EpisodeHost, EpisodeSpec
from ..episodes.script import example_value, play_script
from ..episodes.summary import EpisodeSummary, episode_sample
from ..errors import JobError, RunError
from ..experiment.scorers import started_scorers
from ..jobfile import Job
from ..rewards import RewardSample

TRIAL_ROWS, TRIAL_TOOLS, TRIAL_STEPS = 4, 8, 3
TRIAL_RESPONSE = "The answer is 42."
_WRITTEN_FOR = {"trl": "TRL", "gymnasium": "Gymnasium or GEM", "skyrl": "SkyRL", "openrlhf": "OpenRLHF"}


def check_job(job: Job, console: Console) -> None:
    setup = job.experiment().setup
    resolved = setup.resolved
    tokenizer = resolved.tokenizers[resolved.lead]

    def say(text: str) -> None:
        console.print(text, markup=False, highlight=False, soft_wrap=True)

    for split, rows in (("train", setup.train), ("eval", setup.eval)):
        if rows is not None:
            found = rows.lengths
            trained = (
                f", trained {found.trained_mean:.1f} (at most {found.trained_max})"
                if found.trained_max
                else ""
            )
            say(
                f"data.{split}: {len(rows)} rows, {rows.dropped} dropped and {rows.truncated} truncated as overlong"
            )
            say(f"  mean tokens: prompt {found.prompt_mean:.1f} (at most {found.prompt_max}){trained}")
            say(f"  other columns: {', '.join(rows.column_names) or 'none'}")
    for role, spec in resolved.specs.items():
        say(
            f"{role}: {spec.path}, {parameter_count(spec.shape):,} parameters"
            + (f". {spec.notice}" if spec.notice else "")
        )

    examples = setup.train.take(range(min(TRIAL_ROWS, len(setup.train))))
    ids = np.array(tokenizer.encode(TRIAL_RESPONSE, add_special_tokens=False), np.int32)
    samples = [RewardSample(example, ids, TRIAL_RESPONSE, TRIAL_RESPONSE) for example in examples]
    first = examples[0]
    if specs := setup.episode_specs:
        name, episodes = next(iter(specs.items()))
        state = asyncio.run(_play_trial(episodes, first))
        for line in _describe_trial(episodes, state):
            say(line)
        decoder = resolved.decoders[name]
        samples = [
            episode_sample(decoder, first, state.tokens, state.trained, state.summary, state.environment)
        ]
        first = replace(first, sequences=(MaskedTokens(state.tokens, state.trained),))
    where = "in that episode" if specs else f"on the first {len(samples)} rows"
    with started_scorers(setup) as scorers:
        for name, scorer in scorers.items():
            try:
                scores = scorer.score(samples, 0)
            except RunError as error:
                raise JobError(str(error)) from None
            shown = [
                "failed" if bad else f"{score:g}"
                for score, bad in zip(scores.values, scores.failed, strict=True)
            ]
            say(f"reward {name}, for {TRIAL_RESPONSE!r} {where}: {', '.join(shown)}")
    say(f"\n{first.where}:")
    console.print(render_example(first, tokenizer))


async def _play_trial(spec: EpisodeSpec, example: Example) -> EpisodeState:
    """A stand-in for the model calls the first tools with made-up arguments, and then answers."""
    schemas, dialogue, turns = spec.interface.schemas, spec.dialogue(), []
    for function in (schema["function"] for schema in schemas[:TRIAL_TOOLS]):
        arguments = example_value({**(function.get("parameters") or {}), "type": "object"})
        with suppress(BrokenRow):  # a template that asks for calls, but does not write them
            turns.append(dialogue.written(ToolCall(function["name"], arguments, "a1b2c3d4e"), schemas))
    turns += [TRIAL_RESPONSE] * TRIAL_STEPS
    tokens = sum(len(dialogue.encode(turn)) + 1 for turn in turns)
    limits = {"max_turns": len(turns), "max_new_tokens": tokens, "min_new_tokens": 0, "max_turn_tokens": None}
    spec = replace(spec, generation=spec.generation.model_copy(update=limits | {"max_episode_tokens": None}))
    host = EpisodeHost(spec)
    try:
        return await play_script(host, spec, example, turns + [TRIAL_RESPONSE] * tokens)
    finally:
        await host.close()


def _describe_trial(spec: EpisodeSpec, state: EpisodeState) -> Iterator[str]:
    episode, interface = EpisodeSummary.from_json(state.summary), spec.interface
    if episode.failure:
        raise JobError(
            f"{spec.generation.episode_keys}: an episode on the first row failed. {episode.failure}"
        )
    if interface.schemas:
        yield f"tools: {', '.join(interface.owners)}. They run with your rights, in no sandbox."
    if interface.environment:
        yield f"environment: recognised as written for {_WRITTEN_FOR[interface.environment]}"
    reward = "none" if episode.reward is None else f"{episode.reward:g}"
    yield (
        f"one episode without a model: {len(episode.texts)} turns, {episode.tool_calls} tool calls, "
        f"{episode.tool_errors} tool errors" + f", reward {reward}" * interface.rewarding
    )
