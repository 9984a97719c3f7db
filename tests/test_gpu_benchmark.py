import json
import os
import subprocess
import sys

import pytest

from jobs.benchmarks.gpu.__main__ import CHECKS, LIMITS, PARTS, chosen_stages, run_stage

from .conftest import ROOT

pytestmark = pytest.mark.slow


def test_every_stage_runs_on_a_cpu_without_ray_vllm_or_pydantic(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.modules.update(dict.fromkeys(['ray', 'vllm', 'pydantic', 'cloudpickle']))"
    )
    command = [
        sys.executable,
        "-m",
        "jobs.benchmarks.gpu",
        "--device",
        "cpu",
        "--json",
        tmp_path / "gpu.json",
    ]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True)
    stages = json.loads((tmp_path / "gpu.json").read_text())["stages"]
    assert {name: stage["ok"] for name, stage in stages.items()} == dict.fromkeys(LIMITS, True)
    assert stages["grpo_small"]["logprob_gap"] < 1e-5 and stages["grpo_small"]["step_seconds"] > 0


@pytest.mark.parametrize("part", PARTS)
def test_a_part_ends_within_nine_minutes_even_if_every_stage_takes_its_limit(part):
    stages = chosen_stages([part])
    side_by_side = max((LIMITS[name] for name in stages if name in CHECKS), default=0)
    in_turn = sum(LIMITS[name] for name in stages if name not in CHECKS)
    assert stages and LIMITS["ceilings"] + side_by_side + in_turn <= 9 * 60


def test_a_failed_stage_gives_its_error():
    result = run_stage("attention", "cpu", 120, known={})
    assert not result["ok"] and "KeyError: 'tflops'" in result["error"]
