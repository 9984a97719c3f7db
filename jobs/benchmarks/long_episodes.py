"""What an episode of 400 turns costs the process that hosts it, over one of 50. Linear is 8 times.

    python -m jobs.benchmarks.long_episodes [--rounds 5] [--words 100]

A script writes the model's turns, so no engine runs. The time is that process's CPU time, without the user's code.
It also prints the memory of the process that a paused episode keeps.
"""

import argparse
import asyncio
import json
import time
import tracemalloc
from dataclasses import replace
from typing import Any

import psutil

import rlhf_ray as rr
from rlhf_ray.episodes.host import EpisodeHost, EpisodeSpec
from rlhf_ray.episodes.script import play_script
from rlhf_ray.episodes.summary import EpisodeSummary

from . import long_episode_code as code

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = "jobs/tools.jinja"
SHORT_TURNS = 50
LONG_TURNS = 400
PAUSED_EPISODES = 32
MAX_TOKENS = 2**22
MIB = 2**20


def no_reward(completions: list, **_: Any) -> list[None]:
    return [None] * len(completions)


def episode_spec(keys: dict[str, Any], words: int) -> tuple[EpisodeSpec, Any]:
    """The spec of a job with these generation keys, for a model with positions to spare, and its one row."""
    generation = {"max_new_tokens": 1000, "max_turns": LONG_TURNS + 1, **keys}
    graph = rr.algorithms.generate(MODEL, generation, [no_reward])
    data = {"train": [{"prompt": "Walk on.", "words": words}], "chat_template": TEMPLATE}
    setup = rr.Experiment(graph, data).setup
    setup.check()
    spec = setup.episode_specs["actor_gen"]
    spec = replace(
        spec,
        generation=spec.generation.model_copy(update={"max_episode_tokens": MAX_TOKENS}),
        sampling=replace(spec.sampling, max_new_tokens=MAX_TOKENS),
        max_context=MAX_TOKENS,
    )
    return spec, setup.train.take([0])[0]


async def measure_costs(spec: EpisodeSpec, example: Any, turn: str, rounds: int) -> str:
    """The cells of one row of the table."""
    host = EpisodeHost(spec)

    async def cpu_seconds(turns: int) -> float:
        start = time.process_time()
        state = await play_script(host, spec, example, [turn] * (turns - 1) + [code.LAST_TURN])
        seconds = time.process_time() - start
        summary = EpisodeSummary.from_json(state.summary)
        if summary.failure or len(summary.texts) != turns or len(state.starts):
            raise RuntimeError(f"It had {len(summary.texts)} of {turns} turns. {summary.failure}")
        await host.clear()
        return seconds

    try:
        await host.start()
        short = []
        long = []
        for _ in range(rounds):
            short.append(await cpu_seconds(SHORT_TURNS))
            long.append(await cpu_seconds(LONG_TURNS))

        tracemalloc.start()
        await cpu_seconds(LONG_TURNS)
        peak_mib = tracemalloc.get_traced_memory()[1] / MIB
        tracemalloc.stop()

        before = set(psutil.Process().children(recursive=True))
        for key in range(PAUSED_EPISODES):
            await play_script(host, spec, example, [turn] * 5, key)
        kept = set(psutil.Process().children(recursive=True)) - before
        paused_mib = sum(process.memory_full_info().uss for process in kept) / PAUSED_EPISODES / MIB
    finally:
        await host.close()
    ratio = min(long) / min(short)
    return f"{min(short):.3f} | {min(long):.3f} | {ratio:.1f}x | {peak_mib:.0f} | {paused_mib:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5, help="of which the fastest counts")
    parser.add_argument("--words", type=int, default=100, help="in each observation")
    given = parser.parse_args()
    call = json.dumps({"name": "look", "arguments": {"words": given.words}})
    calling_turn = f"I will look around.<tool_call>{call}</tool_call>"
    kinds: dict[str, tuple[dict[str, Any], str]] = {
        "Environment": ({"environment": f"{code.__file__}:Corridor"}, "I go north."),
        "Tool": ({"tools": [f"{code.__file__}:look"]}, calling_turn),
        "Agent, chat completions": ({"agent": f"{code.__file__}:chat_agent"}, calling_turn),
        "Agent, responses": ({"agent": f"{code.__file__}:responses_agent"}, calling_turn),
    }
    print(f"| | {SHORT_TURNS} turns, s | {LONG_TURNS} turns, s | Ratio | Peak MiB | Paused MiB |")
    print("|---|--:|--:|--:|--:|--:|")
    for title, (keys, turn) in kinds.items():
        spec, example = episode_spec(keys, given.words)
        cells = asyncio.run(measure_costs(spec, example, turn, given.rounds))
        print(f"| {title} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
