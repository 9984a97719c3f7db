"""The scheduler on its own, with threads for devices and barriers for collectives."""

import queue
import random
import threading
import time

import pytest

import rlhf_ray as rr
from planner.dataflow.tasks import END, lower_to_tasks, replicas_by_call, unroll
from rlhf_ray.driver.scheduler import TaskScheduler
from tests.placements import random_placements

from .. import harness

STEPS = 4


@pytest.fixture(scope="module", params=[0, 1, 2])
def flow(request, models):
    graph = rr.algorithms.ppo(
        models.actor, [{"model": models.reward}], ref={"ema": 0.9}, max_staleness=request.param
    )
    return rr.Experiment(graph, workload={"prompt_tokens": 8}).setup.dataflow


def run(flow, seed):
    """Returns each task's start and end, and the version of the weights that each call found."""
    rng, placements = random.Random(seed), random_placements(flow, harness.CLUSTER, seed)
    tasks, stored = lower_to_tasks(flow, placements), replicas_by_call(flow, placements)
    versions = {replica: 0 if replica.home else None for replica in stored.values()}
    inboxes, times, seen = [queue.SimpleQueue() for _ in range(4)], {}, {}

    def device(inbox):
        while barrier := inbox.get():
            barrier.wait(120)
            barrier.wait(120)

    def dispatch(step, task):
        devices, delay = {number for mesh in task.devices for number in mesh}, rng.random() / 1000
        barrier = threading.Barrier(len(devices) + 1)
        for number in devices:
            inboxes[number].put(barrier)

        def finish():
            barrier.wait(120)
            start = time.monotonic()
            time.sleep(delay)
            if task.target:
                versions[task.target] = versions[task.source]
            elif task.name in stored:
                seen[step, task.name] = versions[stored[task.name]]
                if task.call.kind == "train":
                    versions[stored[task.name]] += 1
            times[step, task.name] = (start, time.monotonic())
            barrier.wait(120)

        return finish

    for inbox in inboxes:
        threading.Thread(target=device, args=(inbox,), daemon=True).start()
    scheduler = TaskScheduler(tasks, dispatch, {END: 0})
    for step in range(1, STEPS + 1):
        assert scheduler.advance(STEPS) == step
        assert versions[stored["actor_train"]] == versions[stored["critic_train"]] == step
    scheduler.settle()
    for inbox in inboxes:
        inbox.put(None)
    return tasks, times, seen


def test_overlapping_calls_with_random_delays_all_finish_in_order_on_the_right_weights(flow):
    lag = flow.call("actor_gen").staleness
    for seed in range(50 if lag == 0 else 10):
        tasks, times, seen = run(flow, seed)
        for before, after in unroll(tasks, range(1, STEPS + 1)).edges:
            if END not in (before[1], after[1]):
                assert times[before][1] <= times[after][0]
        for step in range(1, STEPS + 1):
            assert seen[step, "actor_gen"] == max(0, step - 1 - lag)
            assert seen[step, "critic_inf"] == seen[step, "ref_inf"] == step - 1


def test_a_failed_task_stops_the_run_for_good(flow):
    def dispatch(step, task):
        return lambda: 1 / (task.name != "critic_inf")

    scheduler = TaskScheduler(
        lower_to_tasks(flow, random_placements(flow, harness.CLUSTER, 0)), dispatch, {END: 0}
    )
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            scheduler.advance(1)
