"""`rlhf-ray check`: all that can go wrong before a worker starts, and a look at what the model will see."""

import asyncio
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from textwrap import indent

import numpy as np
import psutil
from rich.console import Console

from planner.geometry.shards import parameter_count

from .. import data
from ..data import Example, render_example
from ..data.example import BrokenRow, MaskedTokens
from ..data.rows.domains import rows_by_domain
from ..data.syntax.tool_calls import ToolCall
from ..data.templates.messages import message_text
from ..engines.messages import EpisodeState
from ..episodes.host import EpisodeHost, EpisodeSpec
from ..episodes.results import WRITTEN_FOR
from ..episodes.row_choices import interface_of_row
from ..episodes.script import example_value, play_script
from ..episodes.summary import EpisodeSummary, episode_sample
from ..errors import JobError, RunError
from ..experiment.judge_checks import refuse_unfit_judges
from ..experiment.prepared_graph import PreparedGraph
from ..experiment.row_sets import eval_key, train_key
from ..experiment.scorers import started_scorers
from ..experiment.setup import ExperimentSetup
from ..graph.nodes import runs_on
from ..graph.trajectory import Trajectory
from ..images.tokens import pack_images
from ..jobfile import Job
from ..models.draft_heads import check_head_weights
from ..rewards.account import RewardAccount
from ..rewards.conventions import RewardInput
from ..rewards.judge_question import JudgeQuestion
from ..rewards.replies import ScoreFailure
from ..rewards.scores import RewardSample, RewardScorer
from ..settings.domains import naming_domain
from ..util.redaction import redact

TRIAL_ROWS = 4
TRIAL_TOOLS = 8
TRIAL_STEPS = 3
TRIAL_RESPONSE = "The answer is 42."


def check_job(job: Job, console: Console, response: str | None = None, call_tools: bool = False) -> None:
    """Checks a job and prints what it finds. It calls a tool only with `call_tools`, or where `response` does."""
    setup = job.experiment().setup
    resolved = setup.resolved
    refuse_unfit_judges(setup.prepared, setup.rows_by_domain)
    for line in (*_describe_inputs(setup), *_checked_drafters(setup)):
        _say(console, line)
    if job.cluster.device:
        # It refuses what no engine can do there. Without a device, the job may be meant for another machine.
        setup.flow_on(job.cluster.resolve())
    if response is not None and not (resolved.samplers and "reward" in resolved.graph.logs):
        raise JobError("--response: this job has no rewards.")
    if response is not None:
        _refuse_large_judges(setup)
    with started_scorers(setup, interactive=True) as scorers:
        for domain, rows in setup.rows_by_domain.items():
            if domain:
                _say(
                    console,
                    f"\nDomain {domain}, {resolved.domain_shares.get(domain, 0):.0%} of the training rows:",
                )
            own = {name: scorer for name, scorer in scorers.items() if runs_on(resolved.nodes[name], domain)}
            examples = rows.take(range(min(TRIAL_ROWS, len(rows))))
            with naming_domain(domain):
                _try_rows(setup, console, own, examples, response, call_tools)


def _say(console: Console, text: str) -> None:
    console.print(redact(text), markup=False, highlight=False, soft_wrap=True)


def _refuse_large_judges(setup: ExperimentSetup) -> None:
    """`--response` runs them on this machine's CPU, in float32."""
    for node in setup.resolved.judges:
        spec = setup.resolved.specs[node.role]
        needs_gib = 4 * parameter_count(spec.shape) / 2**30
        has_gib = psutil.virtual_memory().available / 2**30
        if needs_gib > has_gib:
            raise JobError(
                f"--response would run the judge {spec.path} on this machine's CPU, for which it needs "
                f"{needs_gib:.0f} GiB, and {has_gib:.0f} are free. Try it on the cluster with `rlhf-ray eval`."
            )


def _try_rows(
    setup: ExperimentSetup,
    console: Console,
    scorers: Mapping[str, RewardScorer],
    examples: list[Example],
    response: str | None,
    call_tools: bool,
) -> None:
    """Plays an episode on the first of one domain's rows, if it has episodes, and tries its rewards."""
    prepared = setup.prepared
    resolved = setup.resolved
    tokenizer = resolved.tokenizers[resolved.lead]
    text = TRIAL_RESPONSE if response is None else response
    first = examples[0]
    ids = np.array(tokenizer.encode(text, add_special_tokens=False), np.int32)
    samples = [RewardSample(example, ids, text, text) for example in examples]
    outputs = []
    hint = ""
    played = next((key for key, each in resolved.episodes.items() if each.domain == first.domain), None)
    if played:
        episodes = replace(setup.episode_specs[played], calls_tools=call_tools or response is not None)
        state = asyncio.run(_play_trial(episodes, first, response))
        if episodes.interface.schemas and not episodes.calls_tools:
            hint = "\nIts tools gave stand-in results. --call-tools calls them."
        for line in _describe_trial(episodes, state):
            _say(console, line)
        decoder = prepared.decoders[resolved.episodes[played].node.name]
        samples = [
            episode_sample(
                decoder, first, state.tokens, state.trained, state.summary, state.environment, state.images
            )
        ]
        examples = [first]
        trajectory = _trajectory_of(state.tokens, state.trained, state.summary, state.environment)
        outputs = [replace(trajectory, images=pack_images(state.images))]
        whole = MaskedTokens(state.tokens, state.trained)
        first = replace(first, sequences=(whole,), images=(*first.images, *state.images))
    elif response is not None:
        outputs = [_as_sampled(setup, example, ids) for example in examples]
    where = "in that episode" if played else f"on the first {len(samples)} rows"
    try:
        if response is None:
            lines = _trial_scores(scorers, samples)
        else:
            lines = _whole_scores(prepared, scorers, examples, outputs)
        for name, shown in lines:
            _say(console, f"{name}, for {text!r:.200} {where}: {shown}")
    except (JobError, RunError) as error:
        raise JobError(f"{error}{hint}") from None
    for node in resolved.judges:
        judge = resolved.graph.reward_functions[node.reward].judge
        if judge and runs_on(node, first.domain):
            question = message_text(
                JudgeQuestion(judge).messages_for(
                    RewardInput.of(samples[0]), prepared.sees_images(node.role)
                )[-1]
            )
            _say(
                console,
                f"reward {node.reward} is the call {node.name}. It would be asked:\n{indent(question, '  ')}",
            )
    _say(console, f"\n{first.where}:")
    console.print(render_example(first, tokenizer))


def _describe_inputs(setup: ExperimentSetup) -> Iterator[str]:
    """The lines on each set of rows, and on each model."""
    sets = {train_key(domain): rows for domain, rows in rows_by_domain(setup.train).items()}
    for name, rows in setup.eval_sets.items():
        sets[eval_key(setup.resolved, name)] = rows
    for key, rows in sets.items():
        found = rows.lengths
        tokens = f"prompt {found.prompt_mean:.1f} (at most {found.prompt_max})"
        if found.trained_max:
            tokens += f", trained {found.trained_mean:.1f} (at most {found.trained_max})"
        yield f"{key}: {len(rows)} rows, {rows.dropped} dropped and {rows.truncated} truncated as overlong"
        yield f"  mean tokens: {tokens}"
        if found.images_mean:
            sizes = f"{found.image_tokens_mean:.1f} tokens (at most {found.image_tokens_max})"
            yield f"  images: {found.images_mean:.2f} a row, each of {sizes}"
        yield f"  other columns: {', '.join(rows.column_names) or 'none'}"
    for role, spec in setup.resolved.specs.items():
        line = f"{role}: {spec.path}, {parameter_count(spec.shape):,} parameters"
        if spec.notice:
            line += f". {spec.notice}"
        yield line


def _checked_drafters(setup: ExperimentSetup) -> Iterator[str]:
    """A line on each drafter with weights. Those of a head are checked if that takes no download."""
    resolved = setup.resolved
    for node in resolved.generators:
        drafter = resolved.drafters.get(node.name)
        if drafter is None or drafter.kind == "suffix":
            continue
        if drafter.is_head and Path(drafter.path).is_dir():
            check_head_weights(drafter, resolved.specs[node.role])
        kind = "a head" if drafter.is_head else "a small model"
        yield f"drafter of {node.name}: {kind}, from {drafter.path}"


def _trial_scores(
    scorers: Mapping[str, RewardScorer], samples: list[RewardSample]
) -> Iterator[tuple[str, str]]:
    for name, scorer in scorers.items():
        scores = scorer.score(samples, 0)
        _refuse_broken_reward(name, scores.failures, samples[0].example)
        shown = []
        for score, failed in zip(scores.values, scores.failed, strict=True):
            shown.append("failed" if failed else f"{score:g}")
        yield f"reward {name}", ", ".join(shown)


def _whole_scores(
    prepared: PreparedGraph,
    scorers: Mapping[str, RewardScorer],
    examples: list[Example],
    outputs: list[Trajectory],
) -> Iterator[tuple[str, str]]:
    """Each reward with what else it has said, and then their weighted sum."""
    from .local_rewards import score_locally  # it loads the engines

    graph = prepared.resolved.graph
    columns = score_locally(prepared, scorers, examples, outputs)
    accounts = []
    if graph.logged_reward:
        accounts = [account for _, account in sorted(columns[graph.logged_reward.account.key].items())]
    names = accounts[0].scores if accounts else []
    for name in names:
        _refuse_broken_reward(name, [account.failures.get(name) for account in accounts], examples[0])
        yield f"reward {name}", ", ".join(_describe_score(account, name) for account in accounts)
    totals = sorted(columns[graph.logs["reward"].key].items())
    yield "sum of rewards", ", ".join(f"{total:g}".replace("nan", "none") for _, total in totals)


def _refuse_broken_reward(name: str, failures: list[ScoreFailure | None], first: Example) -> None:
    if failures[0] and all(failures):
        raise JobError(
            f"Reward {name} failed on all {len(failures)} rows. For row {first.row} ({first.where}):\n"
            f"{failures[0].reason}"
        )


def _describe_score(account: RewardAccount, name: str) -> str:
    if name in account.failures:
        return f"failed ({account.failures[name].reason.splitlines()[-1]})"
    said = f" {json.dumps(account.extras[name])}" if name in account.extras else ""
    return f"{account.scores[name]:g}".replace("nan", "none") + said


def _as_sampled(setup: ExperimentSetup, example: Example, ids: np.ndarray) -> Trajectory:
    """The sample that the model would have drawn by writing those tokens and ending its turn."""
    tokenizer = setup.resolved.tokenizers[setup.resolved.lead]
    ends = (*setup.train.end_tokens, *data.stop_token_ids(tokenizer))
    prompt = example.sequences[0].ids
    tokens = np.concatenate([prompt, np.array([*ids, *ends[:1]], np.int32)])
    return _trajectory_of(tokens, np.arange(len(tokens)) >= len(prompt), episode="", environment=b"")


def _trajectory_of(tokens: np.ndarray, trained: np.ndarray, episode: str, environment: bytes) -> Trajectory:
    response = tokens[trained]
    logprobs = np.zeros(len(response), np.float32)
    return Trajectory(
        tokens,
        trained,
        response,
        logprobs,
        truncated=False,
        episode=episode,
        environment=environment,
        images=pack_images(()),
    )


async def _play_trial(spec: EpisodeSpec, example: Example, response: str | None) -> EpisodeState:
    """A stand-in for the model gives `response`, or calls the first tools with made-up arguments and answers."""
    interface = interface_of_row(spec.interface, example.source)
    schemas = interface.schemas
    dialogue = spec.dialogue()
    turns = []
    if response is None:
        for schema in schemas[:TRIAL_TOOLS]:
            function = schema["function"]
            arguments = example_value({**(function.get("parameters") or {}), "type": "object"})
            # A template may ask for calls, but not write them.
            with suppress(BrokenRow):
                turns.append(dialogue.written(ToolCall(function["name"], arguments, "a1b2c3d4e"), schemas))
        turns += [TRIAL_RESPONSE] * TRIAL_STEPS
    else:
        turns.append(response)
    tokens = sum(len(dialogue.encode(turn)) + 1 for turn in turns)
    limits = {"max_turns": len(turns), "max_new_tokens": tokens, "min_new_tokens": 0, "max_turn_tokens": None}
    spec = replace(spec, generation=spec.generation.model_copy(update=limits | {"max_episode_tokens": None}))
    spec = replace(spec, sampling=replace(spec.sampling, max_new_tokens=tokens, min_new_tokens=0))
    host = EpisodeHost(spec)
    try:
        state = await play_script(host, spec, example, turns + [TRIAL_RESPONSE] * tokens)
        return await _scored_alone(host, example, state)
    finally:
        await host.close()


async def _scored_alone(host: EpisodeHost, example: Example, state: EpisodeState) -> EpisodeState:
    """A rubric that scores whole groups gets a group of one."""
    episode = EpisodeSummary.from_json(state.summary)
    if episode.failure or not episode.group_state:
        return state
    results = await host.score_group(example, [episode.group_state])
    if isinstance(results, ScoreFailure):
        episode.failure = results.reason
    else:
        episode.reward = results[0].reward
        episode.metrics = dict(results[0].metrics)
    episode.group_state = ""
    return replace(state, summary=episode.to_json())


def _describe_trial(spec: EpisodeSpec, state: EpisodeState) -> Iterator[str]:
    episode = EpisodeSummary.from_json(state.summary)
    interface = spec.interface
    if episode.failure:
        raise JobError(
            f"{spec.generation.episode_keys}: an episode on the first row failed. {episode.failure}"
        )
    if interface.schemas:
        yield f"tools: {', '.join(interface.owners)}. They run with your rights, in no sandbox."
        if not spec.calls_tools:
            yield "  None was called. --call-tools calls them, with made-up arguments."
    if interface.kinds:
        yield f"environment: recognised as written for {' and '.join(WRITTEN_FOR[kind] for kind in interface.kinds)}"
    if interface.choices:
        yield f"  Each row's `{interface.column}` chooses among {', '.join(interface.choices)}."
    reward = "none" if episode.reward is None else f"{episode.reward:g}"
    line = (
        f"one episode without a model: {len(episode.texts)} turns, {episode.tool_calls} tool calls, "
        f"{episode.tool_errors} tool errors"
    )
    if interface.rewarding:
        line += f", reward {reward}"
    yield line
