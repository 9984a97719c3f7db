"""A PPO plan that is split over two hosts gives the result of one device, whatever happens to them."""

import json
import re
import shutil
import sys
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from .. import harness, machine
from ..images import rules, seeing
from ..images.test_rows import FIRST
from ..images.test_showing import write_job
from ..launch import jobs
from .lab import HEAD, Lab

pytestmark = [pytest.mark.hosts, pytest.mark.timeout(1200)]

SPLIT = {
    "actor_gen": {"devices": "0-1", "tp": 2},
    "ref_inf": {"devices": [1]},
    "critic_inf": {"devices": "0-1", "dp": 2},
    "actor_train": {"devices": "0-1", "dp": 2, "zero": 3},
    "critic_train": {"devices": "0-1", "pp": 2},
}
BETA = r"beta \(10\.55\.0\.2\)"


def train(job_file, lab):
    overrides = [f"output={lab.shared}/run", "cluster.devices_per_node=1", f"plan={json.dumps(SPLIT)}"]
    return [sys.executable, "-m", "rlhf_ray", "train", job_file, *overrides]


def test_a_submitted_job_outlives_a_dropped_link_a_power_cut_and_a_cut_link(job_file, straight, tmp_path):
    log = tmp_path / "job.log"
    for step in (2, 3, 4, 5):
        (tmp_path / f"hold-{step}").touch()

    def wait_for(condition):
        machine.wait_for(lambda: condition() or job.poll() is not None, log.read_text)
        assert condition(), log.read_text()

    def arrives_at(step):
        wait_for((tmp_path / f"at-{step}").exists)
        (tmp_path / f"at-{step}").unlink()
        return json.loads((output / "plan.json").read_text())["cluster"]["nodes"]

    def goes_on(step):
        (tmp_path / f"hold-{step}").unlink()

    with Lab(dashboard=True) as lab:
        output = lab.seen_from_here(lab.shared / "run")
        files = shutil.move(job_file.parent, lab.seen_from_here(lab.disk / "job"))  # beta has no copy
        submit = [Path(sys.executable).with_name("ray"), "job", "submit", f"--address=http://{HEAD}:8265"]
        command = [*submit, f"--working-dir={lab.disk / files.name}", "--", *train("job.yaml", lab)]
        job = lab.start("alpha", "env", "-u", "RAY_ADDRESS", *command, log=log)

        assert arrives_at(2) == 2
        lab.link("beta", is_up=False)
        goes_on(2)
        time.sleep(10)
        lab.link("beta", is_up=True)

        assert arrives_at(3) == 2 and "Restart" not in log.read_text()
        lab.power_off("beta")
        goes_on(3)

        assert arrives_at(4) == 1
        lab.power_on("beta")
        wait_for(lambda: re.search(f"{BETA} is there", log.read_text()))
        goes_on(4)

        assert arrives_at(5) == 2
        lab.link("beta", is_up=False)
        goes_on(5)

        assert arrives_at(6) == 1
        assert job.wait(300) == 0, log.read_text()
        harness.assert_same(jobs.result(output), straight)

    lost = (
        rf"Waiting for the host {BETA}.*?The host {BETA}, with device \d, did not answer for 20 s during "
        r"([^\n]* of step \d|the work on samples).*?Restart \d.*?Only 1 x cpu remain"
    )
    assert re.search(
        rf"(?s)Waiting for the host {BETA}.*?{BETA} answers again.*?{lost}.*?Resuming after step 2"
        rf".*?There are 2 x cpu in 2 nodes now.*?Resuming after step 4.*?{lost}.*?Resuming after step 4.*Done",
        log.read_text(),
    ), log.read_text()


def test_a_model_on_one_host_and_a_full_disk_are_named_and_no_dashboard_is_needed(
    job_file, straight, models, tmp_path
):
    with Lab(dashboard=False) as lab:
        shutil.copytree(models.actor, lab.seen_from_here(lab.disk / "model"))
        said = lab.run("alpha", *train(job_file, lab), f"models.actor.path={lab.disk}/model", status=2)
        assert re.search(rf"\nError: The node {BETA} cannot read the actor model[^\n]*\n$", said), said
        assert "Traceback" not in said

        (tmp_path / "hold-4").touch()
        log, filler = tmp_path / "job.log", lab.seen_from_here(lab.shared / "filler")
        job = lab.start("alpha", *train(job_file, lab), log=log)
        machine.wait_for(lambda: (tmp_path / "at-4").exists() or job.poll() is not None, log.read_text)
        filler.write_bytes(bytes(shutil.disk_usage(filler.parent).free - 100_000))
        (tmp_path / "hold-4").unlink()
        assert job.wait(200) == 1
        assert re.search(r"\nError: The checkpoint of step 4 does not fit[^\n]*\n$", log.read_text()), (
            log.read_text()
        )

        filler.unlink()
        said = lab.run("alpha", *train(job_file, lab))
        ours = ("Plan for", "Resuming after step 2", "step ", "Done", "actor_gen runs")
        assert [
            line
            for line in jobs.lines_said(said)
            if not line.startswith((*ours, "Starting", "Loading", "Running"))
        ] == []
        harness.assert_same(jobs.result(lab.seen_from_here(lab.shared / "run")), straight)


def test_images_on_the_drivers_disk_reach_a_tower_on_another_host(tmp_path):
    actor = seeing.save_model(tmp_path / "model", "idefics3")
    with Lab(dashboard=False) as lab:
        write_job(lab.seen_from_here(lab.disk), actor)
        command = [
            sys.executable,
            "-m",
            "rlhf_ray",
            "train",
            lab.disk / "job.yaml",
            "cluster.devices_per_node=1",
        ]
        plan = {name: {"devices": "0-1", "dp": 2} for name in ("actor_gen", "actor_train")}
        options = ["cluster.nodes=2", "models.actor.train_vision=true", f"output={lab.shared}/run"]
        lab.run("alpha", *command, *options, f"plan={json.dumps(plan)}")
        samples = pq.read_table(lab.seen_from_here(lab.shared / "run/samples")).to_pylist()
    assert len(samples) == 4
    for sample in samples:
        (reward,) = rules.by_brightness([[{"content": sample["response"]}]], [[FIRST]])
        assert sample["reward"] == pytest.approx(reward)
