"""Replicas that share a queue, with sessions that count tokens instead of drawing them."""

import numpy as np
import pytest
import torch.distributed as dist

from planner.engines.rollouts import QueueSizes
from rlhf_ray.engines.generation.queue import GenerationRound, ReplicaShare
from rlhf_ray.engines.messages import Response, SamplingParams

LENGTHS = [40, 40, *[2] * 22]  # the first group's are long


def finish_times(round):
    """Runs two replicas in turns of one token. Gives each sample's replica, turn, and whether it finished."""
    clocks, found = [0, 0], {}

    def replica(number):
        running = {}

        def turn(requests):
            running.update({id: LENGTHS[id] for request in requests for id in request.ids})
            clocks[number] += 1
            for id in list(running)[:2]:  # its cache holds two
                running[id] -= 1
            ended = [id for id, left in running.items() if not left]
            for id in ended:
                del running[id]
            return [Response(id, np.zeros(LENGTHS[id]), None, None, False) for id in ended]

        def withdraw():
            return [Response(id, np.zeros(0), None, None, False, finished=False) for id in running]

        share = ReplicaShare([np.zeros(3)] * 12, 2, np.arange(24), SamplingParams(), round, 2, number)
        return share.draw(turn, withdraw)

    # A replica cannot be stopped between two of its responses, so the one that is behind goes next.
    replicas = {number: replica(number) for number in (1, 0)}
    while replicas:
        number = min(replicas, key=clocks.__getitem__)
        if response := next(replicas[number], None):
            assert response.index not in found
            found[response.index] = number, clocks[number], response.finished
        else:
            del replicas[number]
    return found


@pytest.fixture
def store(tmp_path):
    return dist.FileStore(str(tmp_path / "store"), 1)


def test_a_replica_with_long_samples_takes_no_more(store):
    dealt = finish_times(GenerationRound())
    queued = finish_times(GenerationRound("round", QueueSizes(2, 2, 2), store=store))
    assert dealt.keys() == queued.keys() == set(range(24))
    assert [max(turn for _, turn, _ in each.values()) for each in (dealt, queued)] == [50, 40]
    assert [id for id, (number, *_) in queued.items() if number == 0] == [0, 1]
    assert not store.check(["round/taken"]) and not store.check(["round/left"])


def test_a_round_stops_when_few_samples_are_left(store):
    found = finish_times(GenerationRound("round", QueueSizes(2, 2, 2), leave=6, store=store))
    assert 18 <= sum(finished for *_, finished in found.values()) < 24
    assert not store.check(["round/pause"])
