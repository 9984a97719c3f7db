"""`rlhf-ray train` as a user runs it, on its embedded Ray."""

import ipaddress
import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pyarrow.parquet as pq
import pytest
import yaml

from .. import machine, plain
from . import jobs

pytestmark = pytest.mark.slow

METRICS = {"step", "step_seconds", "predicted_step_seconds", "loss", "grad_norm", "reallocated_bytes"}
RL_METRICS = {"reward", "kl", "response_tokens", "logprob_gap", "reward_failures"}
SAMPLES = {"step", "row", "prompt", "prompt_ids", "response", "response_ids", "reward"}
TWO_DEVICES = ["cluster={devices_per_node: 2, device: cpu}", "plan={actor_train: {devices: 0-1, dp: 2}}"]


def started_with(marker):
    """By their environment, so that a process that has left the tree counts too."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("TEST_RUN") == marker:
                found.append(process)
    return found


@contextmanager
def held_in_step(step, job_file, *overrides):
    """Yields the command and all its processes, and afterwards checks that none is left."""
    gates = job_file.parent.parent
    (gates / f"hold-{step}").touch()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    with (gates / "stderr").open("w") as stderr:
        command = psutil.Popen(
            [sys.executable, "-m", "rlhf_ray", "train", str(job_file), *TWO_DEVICES, *overrides],
            env=environment | {"TEST_RUN": str(gates)},
            stdout=subprocess.PIPE,
            stderr=stderr,
            start_new_session=True,
        )
    processes = []
    try:
        machine.wait_for(lambda: (gates / f"at-{step}").exists() or command.poll() is not None)
        assert command.poll() is None, (gates / "stderr").read_text()
        processes = command.children(recursive=True)
        yield command, processes
        left = [each for each in {*processes, *started_with(str(gates))} if machine.is_alive(each.pid)]
        assert not left, [each.cmdline() for each in left]
    finally:
        for process in [command, *processes]:
            with suppress(psutil.Error):
                process.kill()


def idle_worker(processes):
    """Ray names a process after the call that it runs, and inference may still run beside the held reward."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.name() == "ray::Worker":
                return process
    return None


def listening(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for connection in process.net_connections("tcp"):
                if connection.status == psutil.CONN_LISTEN:
                    address = ipaddress.ip_address(connection.laddr.ip)
                    yield getattr(address, "ipv4_mapped", None) or address, process.cmdline()[:3]


def test_ppo_fills_its_folder_on_loopback_and_leaves_no_process_at_its_end_or_on_ctrl_c(job_file, tmp_path):
    output, held_out = tmp_path / "run", f"data.eval={job_file.parent / 'rows.jsonl'}"
    with held_in_step(3, job_file, held_out, "steps=3", "eval_every=2") as (command, processes):
        sockets = list(listening([command, *processes]))
        assert len(sockets) > 5 and [each for each in sockets if not each[0].is_loopback] == []
        (tmp_path / "hold-3").unlink()
        assert command.communicate(timeout=200)[0] == b"" and command.returncode == 0
    said = [line.split()[0] for line in jobs.lines_said((tmp_path / "stderr").read_text())]
    assert said == [
        *["actor_gen", "Plan", "Starting", "Ray", "Starting", "Loading", "Evaluating", "step", "Running"],
        *["step"] * 3,
        "Done:",
    ], (tmp_path / "stderr").read_text()

    lines = jobs.result(output).metrics
    assert [line["step"] for line in lines] == [0, 1, 2, 3]
    assert all(line.keys() >= METRICS | RL_METRICS for line in lines[1:])
    assert [line["step"] for line in lines if "eval_reward" in line] == [0, 2, 3]
    samples = pq.read_table(output / "samples")
    assert set(samples.column_names) >= SAMPLES and samples.num_rows == 12
    for row in samples.to_pylist():
        assert row["shaped_reward"] == pytest.approx(row["reward"], abs=1e-5)
        advantage = (row["return"] - row["value"] - row["advantage_mean"]) / (row["advantage_std"] + 1e-5)
        assert row["advantage"] == pytest.approx(advantage, abs=1e-4)
    assert yaml.safe_load((output / "job.yaml").read_text())["steps"] == 3
    assert json.loads((output / "plan.json").read_text())["calls"]["actor_train"]["devices"] == [0, 1]
    assert json.loads((output / "trace.json").read_text())["traceEvents"]
    assert (output / "report.html").exists()
    assert jobs.checkpoints(output) == ["step-000002", "step-000003"]
    assert plain.language_model(output / "export/actor").config.tie_word_embeddings

    with held_in_step(5, job_file, "checkpoint_every=100") as (command, _):
        machine.wait_for(lambda: "step 4/" in (tmp_path / "stderr").read_text())
        os.killpg(command.pid, signal.SIGINT)  # as a terminal does
        assert command.wait(100) == 130
    assert "Traceback" not in (tmp_path / "stderr").read_text()
    assert jobs.checkpoints(output) == ["step-000003", "step-000004"]


def test_sigterm_to_the_whole_process_group_saves(job_file, tmp_path):
    with held_in_step(3, job_file, "steps=50", "checkpoint_every=100") as (command, _):
        os.killpg(command.pid, signal.SIGTERM)  # as `timeout` does
        machine.wait_for(lambda: "Stopping after" in (tmp_path / "stderr").read_text())
        (tmp_path / "hold-3").unlink()
        assert command.wait(100) == 0
    # The rewards of step 3 may begin before the launcher has recorded step 2.
    last = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])["step"]
    assert f"Stopped after step {last}." in (tmp_path / "stderr").read_text()
    assert jobs.checkpoints(tmp_path / "run") == [f"step-{last:06}"]


def test_a_lost_worker_is_replaced_and_sigterm_saves(job_file, tmp_path):
    with held_in_step(3, job_file, "steps=50") as (command, processes):
        machine.wait_for(lambda: idle_worker(processes)).kill()
        (tmp_path / "hold-3").unlink()
        machine.wait_for(lambda: "Resuming after step" in (tmp_path / "stderr").read_text())
        command.terminate()
        assert command.wait(100) == 0
    said = (tmp_path / "stderr").read_text()
    assert (
        "Restart 1 of at most 3." in said and "The same command resumes." in said and "Traceback" not in said
    )
    steps = [json.loads(line)["step"] for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert steps == list(range(1, len(steps) + 1))
