"""The simulator against schedules worked out by hand."""

import pytest

from jobs.benchmarks.flows import fixed_work, grpo
from planner.dataflow.tasks import lower_to_tasks
from planner.estimator.simulate import UnrolledTasks, device_mask, simulate
from planner.geometry.layout import Layout, Placement

from .jobs import TINY, TINY_PPO

PPO = {"actor_gen": 10, "reward_inf": 1, "ref_inf": 2, "critic_inf": 3, "actor_train": 6, "critic_train": 5}


def run(flow, seconds, **meshes):
    meshes = {call.name: meshes.get(call.name, range(1)) for call in flow.placed}
    schedule = UnrolledTasks(
        lower_to_tasks(flow, {name: Placement(m, Layout(len(m))) for name, m in meshes.items()})
    )
    masks = [
        sum(1 << device for device in {d for mesh in task.devices for d in mesh}) for task in schedule.tasks
    ]
    return simulate(schedule, [seconds.get(task.name, 0) for task in schedule.tasks], masks)


def test_a_mask_has_a_bit_for_each_device():
    assert device_mask(range(2, 5)) == 0b11100


def test_one_device_runs_the_calls_in_turn():
    assert run(TINY_PPO, PPO).step_seconds == pytest.approx(27)


def test_calls_on_disjoint_devices_overlap():
    trace = run(TINY_PPO, PPO, critic_inf=range(1, 2), critic_train=range(1, 2), ref_inf=range(2, 3))
    assert trace.step_seconds == pytest.approx(10 + 3 + 6)
    assert {task.name for task in trace.critical_path()} == {
        "actor_gen",
        "critic_inf",
        "advantages",
        "actor_train",
    }


def test_a_slow_critic_trains_during_the_next_generation():
    apart = {"critic_inf": range(1, 2), "critic_train": range(1, 2)}
    assert run(TINY_PPO, PPO | {"critic_train": 16}, **apart).step_seconds == pytest.approx(19)
    assert run(TINY_PPO, PPO | {"critic_train": 30}, **apart).step_seconds == pytest.approx(33)


def test_a_call_waits_for_all_of_its_devices():
    both = run(TINY_PPO, PPO, critic_inf=range(1, 2), critic_train=range(1, 2), ref_inf=range(2))
    assert both.step_seconds == pytest.approx(10 + 1 + 2 + 3 + 6)


@pytest.mark.parametrize(("staleness", "expected"), [(0, 1 + 10 + 4 + 6), (1, 1 + 10)])
def test_a_lag_lets_generation_overlap_training_and_a_transfer_holds_both_meshes(staleness, expected):
    """With a lag, the next transfer goes ahead of ref_inf, which is ready as soon, so generation never waits."""
    flow = grpo(TINY, fixed_work(4, 8, 8), staleness=staleness)
    seconds = {"actor_gen": 10, "reward": 4, "ref_inf": 2, "actor_train": 6, "actor_train>actor_gen": 1}
    assert run(flow, seconds, actor_gen=range(1, 2)).step_seconds == pytest.approx(expected)
