"""The trackers, against their own back ends on this disk."""

import json
import os
import subprocess
import sys

import pytest

from rlhf_ray.jobfile import load_job
from rlhf_ray.launch.trackers import Trackers, close_for_the_dead
from rlhf_ray.output.run_folder import RunFolder

from . import jobs

pytestmark = pytest.mark.slow

ODD = {"reward/f/pass@1": 1.0, "reward/f/a#": 2.0, "reward/f/a!": 3.0, "reward/f/../x/": 4.0, "loss": 5.0}


@pytest.fixture
def folder(job_file, tmp_path):
    with RunFolder(tmp_path / "run").claimed(*jobs.checked(job_file)):
        return RunFolder(tmp_path / "run")


def test_mlflow_gets_every_metric_the_parameters_and_the_outcome(job_file, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)
    import mlflow

    address = f"sqlite:///{tmp_path}/mlflow.db"
    tracked = f"trackers.mlflow.tracking_uri={address}"

    def only_run():
        client = mlflow.MlflowClient(address)
        (run,) = client.search_runs([client.get_experiment_by_name("rlhf-ray").experiment_id])
        return run

    with pytest.raises(KeyError), Trackers(load_job(job_file, [tracked]), folder, 0, True) as trackers:
        trackers.log({"step": 1, **ODD})
        raise KeyError
    run = only_run()
    assert run.info.status == "FAILED" and sorted(run.data.metrics.values()) == sorted(ODD.values())
    assert run.data.metrics["reward/f/pass_at_1"] == 1 and run.data.params["models.actor.lr"] == "0.01"

    longer = load_job(job_file, [tracked, "steps=9"])
    with Trackers(longer, folder, 1, True) as trackers:
        trackers.log({"step": 2, "loss": 6.0})
    run = only_run()
    assert (run.info.status, run.data.metrics["loss"], run.data.tags["steps"]) == ("FINISHED", 6, "9")
    close_for_the_dead(longer, folder, "stopped")
    assert only_run().info.status == "KILLED"


WANDB = """
import sys
from pathlib import Path
from rlhf_ray.jobfile import load_job
from rlhf_ray.launch.trackers import Trackers
from rlhf_ray.output.run_folder import RunFolder

job = load_job(Path(sys.argv[1]), ["trackers.wandb.mode=offline", sys.argv[2]])
with Trackers(job, RunFolder(Path(job.output)), 0, True) as trackers:
    trackers.log({"step": 1, "reward/f/pass@1": 0.5})
    raise KeyError
"""


def test_wandb_gets_the_metrics_the_config_and_the_outcome(job_file, folder, tmp_path):
    """In a process of its own, since wandb starts a service and takes over standard output."""
    from wandb.proto.wandb_internal_pb2 import Record

    quiet = {"WANDB_ERROR_REPORTING": "false", "WANDB_MODE": "offline", "HOME": str(tmp_path)}
    done = subprocess.run(
        [
            sys.executable,
            "-c",
            WANDB,
            job_file,
            "generation.environment={class: a:b, kwargs: {word: PLANTED}}",
        ],
        env=os.environ | quiet,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert "KeyError" in done.stderr, done.stderr
    (file,) = folder.path.glob(f"wandb/offline-run-*/run-{folder.id}.wandb")
    sent = [path for path in file.parent.rglob("*") if path.is_file() and path.parent.name != "logs"]
    assert not any(b"PLANTED" in path.read_bytes() for path in sent)
    data, records = file.read_bytes()[7:], []
    while data:  # LevelDB's log: a checksum, a length and a type before each record
        size = int.from_bytes(data[4:6], "little")
        records.append(Record.FromString(data[7 : 7 + size]))
        data = data[7 + size :]
    logged = {"".join(i.nested_key) or i.key: i.value_json for record in records for i in record.history.item}
    config = {
        item.key: json.loads(item.value_json) for record in records for item in record.run.config.update
    }
    assert (logged["reward/f/pass@1"], logged["step"], config["batch_size"]) == ("0.5", "1", 4)
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1]
