"""One run, in which a worker is killed in each kind of task, and another hangs."""

import importlib
import itertools
import os
import signal
import threading
from contextlib import closing

import psutil
import pytest

from rlhf_ray.driver.pool import WorkerPool
from rlhf_ray.errors import WorkerLostError

from .. import harness, machine
from . import jobs

pytestmark = pytest.mark.slow

PLAN = {name: {"devices": "0-1", "dp": 2} for name in jobs.CALLS} | {
    "actor_gen": {"devices": "0-1", "tp": 2},
    "actor_train": {"devices": "0-1", "dp": 2, "zero": 1},
}
# The device, the function in which it fails, its count of calls before that, the signal, and what is then said.
FAULTS = [
    (1, "builtin_host.run_round", 1, signal.SIGKILL, "device 1 died during actor_gen of step 2"),
    (0, "model_worker.reallocate", 2, signal.SIGKILL, "device 0 died during reallocate .* of step 3"),
    (1, "state_files.write_state", 1, signal.SIGKILL, "device 1 died during saving critic"),
    (0, "passes.run_train", 4, signal.SIGKILL, r"device 0 died during \w+_train of step 5"),
    (
        1,
        "passes.run_train",
        0,
        signal.SIGSTOP,
        r"\w+_train of step 5 made no progress for 12 s\. On device 1: no sign of life\. If",
    ),
]


def sabotage(worker, target, spared, number):
    module_name, name = target.split(".")
    module, count = importlib.import_module(f"rlhf_ray.worker.{module_name}"), itertools.count()
    original = getattr(module, name)

    def failing(*args, **more):
        if next(count) == spared:
            os.kill(os.getpid(), number)
        return original(*args, **more)

    setattr(module, name, failing)
    return os.getpid()


def lose_patience(pool, pid):
    """Only once the worker has stopped: until then, its first calls may take long on busy cores."""
    machine.wait_for(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    pool._call_timeout = 12


def test_the_device_and_the_task_are_named_and_the_result_is_that_of_a_straight_run(
    job_file, straight, pool, tmp_path, monkeypatch
):
    monkeypatch.setattr("rlhf_ray.driver.pool.DEATH_NOTICE_SECONDS", 20)
    given = jobs.orders(job_file, plan=PLAN, keep_checkpoints=1)
    # By value, so that a worker need not import the tests and all that they import.
    import ray.cloudpickle

    ray.cloudpickle.register_pickle_by_value(importlib.import_module(__name__))
    for device, target, spared, number, message in FAULTS:
        with closing(WorkerPool(30, 120)) as doomed:
            doomed.grow(given.plan.calls, given.plan.cluster)
            arm = doomed.workers[device].__ray_call__.remote(sabotage, target, spared, number)
            pid = doomed.gather("arming", {device: arm})[device]
            if number == signal.SIGSTOP:
                threading.Thread(target=lose_patience, args=(doomed, pid), daemon=True).start()
            with pytest.raises(WorkerLostError, match=message):
                jobs.run(given, doomed)
            if number == signal.SIGSTOP:
                os.kill(pid, signal.SIGKILL)
    assert jobs.run(given, pool) == [5, 6]
    harness.assert_same(jobs.result(tmp_path / "run"), straight)


def test_partial_rollouts_go_on_across_a_kill_as_if_nothing_had_happened(job_file, pool, tmp_path):
    import ray.cloudpickle

    ray.cloudpickle.register_pickle_by_value(importlib.import_module(__name__))
    keys = {"algorithm": {"name": "ppo", "max_staleness": 2}, "generation.partial_rollouts": True}
    keys["generation.max_new_tokens"] = 20
    jobs.run(jobs.orders(job_file, **keys, output=str(tmp_path / "straight")), pool)
    given = jobs.orders(job_file, **keys, plan=PLAN)
    with closing(WorkerPool(30, 120)) as doomed:
        doomed.grow(given.plan.calls, given.plan.cluster)
        arm = doomed.workers[1].__ray_call__.remote(sabotage, "builtin_host.run_round", 3, signal.SIGKILL)
        doomed.gather("arming", {1: arm})
        with pytest.raises(WorkerLostError, match="actor_gen of step 4"):
            jobs.run(given, doomed)
    assert (
        tmp_path / "run/checkpoints" / jobs.checkpoints(tmp_path / "run")[-1] / "held-actor_gen.arrow"
    ).exists()
    assert jobs.run(given, pool) == [3, 4, 5, 6]
    harness.assert_same(jobs.result(tmp_path / "run"), jobs.result(tmp_path / "straight"))

    _, setup = jobs.checked(
        job_file, "generation.max_new_tokens=20", f"workload.new_tokens={tmp_path / 'run'}"
    )
    lengths = [len(sample["response_ids"]) for sample in jobs.result(tmp_path / "run").samples]
    assert setup.dataflow.call("actor_gen").work.response_tokens == pytest.approx(
        sum(lengths) / len(lengths), rel=0.15
    )
