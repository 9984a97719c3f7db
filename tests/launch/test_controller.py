"""Stopping, resuming and failing, with the controller in this process."""

import json
import resource
import socket
import struct

import pytest

import rlhf_ray as rr
from rlhf_ray.cluster import hosts
from rlhf_ray.driver.replanning import Replanner
from rlhf_ray.errors import WorkerLostError
from rlhf_ray.launch import elasticity
from rlhf_ray.worker import passes

from .. import harness
from . import jobs

pytestmark = pytest.mark.slow

THREE = {name: {"devices": "0-2", "dp": 3} for name in jobs.CALLS}
TWO = {name: {"devices": "2-3", "tp": 2} for name in jobs.CALLS}


def on_worker(pool, device, function):
    return pool.run("a test", lambda _, worker: worker.__ray_call__.remote(function), [device])[device]


def trained_on(output):
    """The step and device of each training call in a run's trace."""
    events = json.loads((output / "trace.json").read_text())["traceEvents"]
    return [(event["args"]["step"], event["tid"]) for event in events if event["name"] == "actor_train"]


def tensorboard_scalars(folder, tag):
    """As TensorBoard shows them: a session's start hides what was written before, from its step on."""
    from tensorboardX.proto.event_pb2 import Event

    shown = {}
    for file in sorted(folder.iterdir(), key=lambda path: path.stat().st_mtime_ns):
        data = file.read_bytes()
        while data:
            (size,) = struct.unpack("<Q", data[:8])
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            if event.HasField("session_log"):
                shown = {step: value for step, value in shown.items() if step < event.step}
            shown.update((event.step, each.simple_value) for each in event.summary.value if each.tag == tag)
    return shown


def test_a_run_extended_stopped_and_resumed_on_other_devices_equals_a_straight_one(
    job_file, straight, pool, tmp_path
):
    output, board = tmp_path / "run", {"trackers": "tensorboard"}
    assert jobs.run(jobs.orders(job_file, steps=2, plan=THREE, **board), pool) == [1, 2]  # an epoch's end
    assert jobs.run(jobs.orders(job_file, plan=TWO, **board), pool, stop_after=3) == [3]
    assert jobs.checkpoints(output) == ["step-000002", "step-000003"]
    assert jobs.run(jobs.orders(job_file, **board), pool) == [4, 5, 6]
    assert jobs.run(jobs.orders(job_file), pool) == []

    found = jobs.result(output)
    harness.assert_same(found, straight)
    rows = [sample["row"] for sample in found.samples]
    assert sorted(rows[:8]) == sorted(rows[8:16]) == sorted(rows[16:]) == list(range(8))
    assert jobs.checkpoints(output) == ["step-000004", "step-000006"]
    trained = trained_on(output)
    assert trained == [(1, 0), (1, 1), (1, 2), (2, 0), (2, 1), (2, 2), (3, 2), (3, 3), (4, 0), (5, 0), (6, 0)]
    rewards = {line["step"]: line["reward"] for line in found.metrics}
    assert tensorboard_scalars(output / "tensorboard", "reward") == pytest.approx(rewards)


@pytest.mark.parametrize(("changes", "moved_to"), [({}, [2, 3]), ({"replan": False}, [0])])
def test_a_job_plans_again_unless_told_not_to_and_its_folder_follows(
    changes, moved_to, job_file, pool, tmp_path, monkeypatch
):
    def move(replanner, *_):
        """In place of the search, whose answer would depend on the load on this machine."""
        replanner._driver.apply(replanner._driver.setup.plan(harness.CLUSTER, TWO))
        return True

    monkeypatch.setattr(Replanner, "_search", move)
    jobs.run(jobs.orders(job_file, steps=7, checkpoint_every=4, **changes), pool)

    trained = trained_on(tmp_path / "run")
    assert [device for step, device in trained if step == 4] == [0]
    assert [device for step, device in trained if step == 5] == moved_to
    stored = rr.Plan.load(tmp_path / "run/plan.json")
    assert list(stored.calls["actor_train"].devices) == moved_to


def test_a_full_disk_and_damaged_checkpoints_lose_no_more_than_they_must(job_file, straight, pool, tmp_path):
    output = tmp_path / "run"
    jobs.run(jobs.orders(job_file, steps=2), pool)

    def limit_files(size):
        return lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    on_worker(pool, 0, limit_files(100_000))
    try:
        with pytest.raises(rr.RunError, match="checkpoint of step 4 does not fit") as raised:
            jobs.run(jobs.orders(job_file, keep_checkpoints=1), pool)
    finally:
        on_worker(pool, 0, limit_files(resource.RLIM_INFINITY))
    assert not isinstance(raised.value, WorkerLostError)
    assert jobs.checkpoints(output) == ["step-000002"]
    with (output / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "rew')

    assert jobs.run(jobs.orders(job_file, keep_checkpoints=3), pool) == [3, 4, 5, 6]
    (output / "checkpoints/step-000006/critic-00000.safetensors").write_bytes(b"")
    manifest = output / "checkpoints/step-000004/manifest.json"
    manifest.write_text(manifest.read_text().replace('"position": 16', '"position": 17'))
    assert jobs.run(jobs.orders(job_file), pool) == [3, 4, 5, 6]
    harness.assert_same(jobs.result(output), straight)

    for name in jobs.checkpoints(output):
        (output / "checkpoints" / name / "manifest.json").unlink()
    with pytest.raises(rr.JobError, match="No earlier one is left"):
        jobs.run(jobs.orders(job_file), pool)
    assert len(jobs.result(output).metrics) == jobs.STEPS


def test_a_restart_goes_on_without_a_silent_node_and_gives_up_without_any(job_file, pool, monkeypatch):
    job, setup = jobs.checked(job_file, "cluster.nodes=3", "cluster.wait_seconds=0")
    whole = setup.plan(job.cluster.resolve(), {name: {"devices": "0-5", "dp": 6} for name in jobs.CALLS})
    live, _ = hosts.live_and_silent_nodes()
    monkeypatch.setattr(elasticity, "LEAST_WAIT_SECONDS", 0.1)
    with socket.socket() as closed:  # bound, so that nobody else listens there
        closed.bind(("127.0.0.1", 0))
        gone = live[0] | {"NodeID": "0" * 56, "NodeManagerPort": closed.getsockname()[1]}
        monkeypatch.setattr(hosts.ray, "nodes", lambda: [*live, gone])
        assert hosts.live_and_silent_nodes() == (live, [gone])
        elastic = elasticity.ElasticPlan(job, setup, whole)
        elastic.start_again(pool)
        assert elastic.plan.cluster.size == 4

        monkeypatch.setattr(hosts.ray, "nodes", lambda: [gone])
        with pytest.raises(rr.RunError, match=r"cannot start again\. cluster: wanted 6"):
            elasticity.ElasticPlan(job, setup, whole).start_again(pool)


def test_a_folder_that_the_workers_do_not_share_is_refused_before_any_step(
    job_file, pool, tmp_path, monkeypatch
):
    monkeypatch.setattr("rlhf_ray.launch.recovery.VISIBLE_SECONDS", 0)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(rr.JobError, match=r"device 0.*cannot see"):
        jobs.run(jobs.orders(job_file, output="/proc/self/cwd/run"), pool)  # another folder in each process
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_running_out_of_memory_gives_predicted_beside_actual_use_and_is_final(job_file, pool):
    def be_greedy(worker):
        import torch

        def train(*_):
            passes.run_train = original
            torch.empty(2**55)

        original, passes.run_train = passes.run_train, train

    given = jobs.orders(job_file)
    on_worker(pool, 0, be_greedy)
    predicted = f"{given.plan.peak_memory_gib[0]:.2f}"
    message = (
        rf"(?s)Out of memory: \w+_train of step 1.*peak at {predicted} GiB.*had used \d\.\d\d GiB.*recompute"
    )
    with pytest.raises(rr.RunError, match=message) as raised:
        jobs.run(given, pool)
    assert not isinstance(raised.value, WorkerLostError)
