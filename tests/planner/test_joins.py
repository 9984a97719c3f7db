"""The passes in which turns join, as the planner counts them and as the real scheduler makes them."""

from dataclasses import replace

import numpy as np
import pytest

import rlhf_ray as rr
from jobs.benchmarks.flows import fixed_work, shape
from planner.dataflow.graph import EpisodeShape
from planner.engines.builtin import STEPS_BETWEEN_JOINS
from planner.engines.rollouts import step_cohorts
from planner.estimator.call_time import call_seconds
from planner.estimator.decode_time import decode_course
from planner.estimator.join_time import count_joins
from planner.estimator.machine import Machine
from planner.estimator.pass_time import token_seconds
from planner.geometry.layout import Layout, Placement
from planner.geometry.rank_sizes import rank_sizes
from planner.hardware.profiles import GIB, H100
from rlhf_ray.engines.generation.blocks import BlockAllocator
from rlhf_ray.engines.generation.protocol import GenerationRequest
from rlhf_ray.engines.generation.samples import samples_of
from rlhf_ray.engines.generation.scheduler import BatchScheduler
from rlhf_ray.engines.messages import SamplingParams

QWEN, MACHINE, ONE = shape("Qwen/Qwen3-8B"), Machine(H100, 8, 2), Placement(range(1), micro_batch_tokens=4096)
PART = rank_sizes(QWEN, Layout())
PROMPT, DRAWN = 20, 400  # tokens of an episode


def play(episodes, turns, steps_between_joins):
    """Each turn is followed by one observed token. Gives each pass's samples, and whether any of them joined."""
    random = np.random.default_rng(0)
    scheduler = BatchScheduler(
        BlockAllocator(64 * episodes, episodes, 512, reuses=True), 1, 4096, steps_between_joins
    )
    ends = [{*random.choice(np.arange(1, DRAWN), turns - 1, replace=False), DRAWN} for _ in range(episodes)]

    def add_turn(id, tokens, drawn):
        sampling = SamplingParams(min(end for end in ends[id] if end > drawn) - drawn)
        scheduler.add_samples(samples_of(GenerationRequest(tokens, [id], [id], sampling, sampled=drawn), 512))

    for id in range(episodes):
        add_turn(id, np.full(PROMPT, id), 0)
    passes = []
    while work := scheduler.schedule_pass(0):
        passes.append((len(work.samples), bool(work.joining)))
        tokens = scheduler.finish_pass(0, work, [(1, 0.0, 0)] * len(work.samples))
        for sample, token in zip(work.samples, tokens, strict=True):
            if token.finish and sample.step < DRAWN:
                add_turn(sample.id, np.append(sample.sequence, 2), sample.step)
    assert sum(rows for rows, _ in passes) == episodes * DRAWN
    return passes


def seconds_of(passes):
    return sum(
        token_seconds(MACHINE, PART, Layout(), rows, 220, graphs=not joined) for rows, joined in passes
    )


@pytest.mark.parametrize(("episodes", "turns"), [(4, 3), (64, 5), (64, 10)])
def test_episodes_are_priced_as_the_scheduler_runs_them(episodes, turns):
    passes, length = play(episodes, turns, STEPS_BETWEEN_JOINS), DRAWN + turns - 1
    work = replace(fixed_work(episodes, PROMPT, length), episodes=EpisodeShape(turns, DRAWN / length))
    course = decode_course(MACHINE, PART, work, ONE, step_cohorts(work), 1)
    later_joins = sum(joined for _, joined in passes[1:])
    assert count_joins(work, ONE, course).passes == pytest.approx(later_joins, rel=0.2)
    assert call_seconds(MACHINE, "generate", QWEN, work, ONE) == pytest.approx(seconds_of(passes), rel=0.08)


def test_turns_that_join_together_save_half_of_the_time():
    assert seconds_of(play(64, 5, STEPS_BETWEEN_JOINS)) < 0.55 * seconds_of(play(64, 5, 0))


def test_recorded_routes_take_host_memory_and_little_time():
    def planned(routing_replay):
        graph = rr.algorithms.grpo("Qwen/Qwen3-30B-A3B", [len], {"routing_replay": routing_replay})
        experiment = rr.Experiment(graph, batch_size=512, workload={"prompt_tokens": 100, "new_tokens": 200})
        each = {"devices": "0-15", "dp": 8, "tp": 2, "offload": False}
        pins = {"actor_gen": each, "actor_train": each | {"zero": 3}}
        return experiment.plan(rr.Cluster(2, 8, "h100"), pins, streaming=False)

    plain, replayed = planned(False), planned(True)
    routes = np.zeros((200, 48, 8), np.int16).nbytes * 512 * 8  # in Ray's store, and as arrays
    assert replayed.host_memory_gib[0] - plain.host_memory_gib[0] == pytest.approx(2 * routes / GIB, rel=0.01)
    for name in ("actor_gen", "actor_train"):
        assert 1 < replayed.call_seconds[name] / plain.call_seconds[name] < 1.05
