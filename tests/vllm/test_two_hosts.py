"""One engine on two simulated hosts. It lies here since `make test-hosts` has no vLLM."""

import importlib.util
import json
import re
import shutil
import sys

import pytest
import yaml

from .. import machine
from ..harness import PROMPTS
from ..hosts import lab
from . import heads

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="run `make test-vllm`"),
    pytest.mark.timeout(1200),
]

REWARD = """
import pathlib, time

def score(completions, **_):
    folder = pathlib.Path(__file__).parent
    (folder / "scoring").touch()
    deadline = time.monotonic() + 50
    while not (folder / "go-on").exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    return [float(len(each) % 3) for each in completions]
"""


def write_job(folder, hosts):
    (folder / "reward.py").write_text(REWARD)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in PROMPTS))
    job = {
        "algorithm": {"name": "grpo"},
        "models": {"actor": {"path": heads.save_target(folder / "actor"), "lr": 3e-4}},
        "rewards": [{"function": "reward.py:score"}],
        "data": {"train": "rows.jsonl"},
        "generation": {"engine": "vllm", "drafter": f"{hosts.disk}/small", "max_new_tokens": 24},
        "batch_size": 2,
        "steps": 4,
        "cluster": {"nodes": 2, "devices_per_node": 1},
        "plan": {
            "actor_gen": {"devices": "0-1", "tp": 2, "draft_tokens": 2},
            "actor_train": {"devices": "0-1", "pp": 2},
        },
        "output": f"{hosts.shared}/run",
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    return [sys.executable, "-m", "rlhf_ray", "train", folder / "job.yaml"]


def test_tp_spans_two_hosts_on_their_own_addresses_and_a_small_model_drafts(tmp_path):
    if not lab.is_possible():
        pytest.skip("this needs root, iproute2, and a kernel that allows namespaces")
    small = heads.save_small_model(tmp_path / "small")
    log = tmp_path / "job.log"
    with lab.Lab(dashboard=False) as hosts:
        train = write_job(tmp_path, hosts)
        shutil.copytree(small, hosts.seen_from_here(hosts.disk / "small"))
        said = hosts.run("alpha", *train, status=2)
        assert re.search(r"The node beta \S+ cannot read the drafter", said), said

        shutil.copytree(small, hosts.seen_from_here(hosts.disk / "small", "beta"))
        job = hosts.start("alpha", *train, log=log)
        machine.wait_for(lambda: (tmp_path / "scoring").exists() or job.poll() is not None, log.read_text)
        sockets = {name: hosts.run(name, "ss", "--no-header", "-ltnp") for name in lab.NAMES}
        (tmp_path / "go-on").touch()
        assert job.wait(400) == 0, log.read_text()
        lines = hosts.seen_from_here(hosts.shared / "run/metrics.jsonl").read_text().splitlines()

    for name, address in lab.NAMES.items():
        listening = [line.split()[3] for line in sockets[name].splitlines() if "Vllm" in line]
        # The one on every address is Ray's own, which each actor has.
        assert len([each for each in listening if not each.startswith(f"{address}:")]) <= 1 < len(listening)
    steps = [step for step in map(json.loads, lines) if "loss" in step]
    assert len(steps) == 4 and max(step["logprob_gap"] for step in steps) < 1e-4
    assert min(step["draft_acceptance"] for step in steps) > 0.6
    assert "Traceback" not in log.read_text()
