"""Plays episodes with real user code in real processes, and a script in the place of the model."""

import asyncio
import json
from dataclasses import dataclass

import rlhf_ray as rr
from rlhf_ray.episodes.host import EpisodeHost
from rlhf_ray.episodes.script import play_script
from rlhf_ray.episodes.summary import EpisodeSummary

from ..conftest import ROOT

TEMPLATE = str(ROOT / "jobs/tools.jinja")
ROWS = [{"prompt": "go", "answer": 5}]


def call(name, /, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def setup_of(model, generation, rows=ROWS, rewards=None, **data):
    graph = rr.algorithms.generate(model, {"max_new_tokens": 1000, **generation}, rewards or [nothing])
    setup = rr.Experiment(graph, {"train": rows, "chat_template": TEMPLATE, **data}).setup
    setup.check()
    return setup


def nothing(completions, **_):
    return [None] * len(completions)


@dataclass
class Played:
    state: object
    summary: EpisodeSummary
    text: str  # of all tokens
    trained: str

    def said(self, role):
        later = self.summary.messages[self.summary.prompt_messages :]
        return [message["content"] for message in later if message["role"] == role]


def hosted(setup, work):
    """Runs `work(host, spec, examples)`."""
    spec, examples = setup.episode_specs["actor_gen"], setup.train.take(range(len(setup.train)))

    async def run():
        host = EpisodeHost(spec)
        try:
            return await work(host, spec, examples)
        finally:
            await host.close()

    return asyncio.run(run())


def play(setup, *scripts):
    """All at once. Script n plays row n, or the last row."""

    async def work(host, spec, examples):
        rows = [examples[min(key, len(examples) - 1)] for key in range(len(scripts))]
        return await asyncio.gather(
            *(play_script(host, spec, rows[key], turns, key) for key, turns in enumerate(scripts))
        )

    return [played(setup, state) for state in hosted(setup, work)]


def played(setup, state):
    decode = setup.resolved.tokenizers["actor"].decode
    assert not state.room, f"it wants more turns after {decode(state.tokens)}"
    return Played(
        state,
        EpisodeSummary.from_json(state.summary),
        decode(state.tokens),
        decode(state.tokens[state.trained]),
    )
