"""A run with a checkpoint of version 2, and partial rollouts in it, goes on as its own release did."""

import json
import shutil

import pyarrow.parquet as pq

from ..conftest import ROOT
from . import jobs
from .test_version_1 import build_model

FIXTURE = ROOT / "tests/fixtures/version_2"


def test_the_run_resumes_under_its_own_plan_with_the_same_rows_and_tokens(pool, tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    build_model(tmp_path)
    output = tmp_path / "run"
    given = jobs.orders(tmp_path / "job.yaml", output=str(output), plan=str(output / "plan.json"), steps=6)
    assert jobs.run(given, pool) == [4, 5, 6]
    samples = pq.read_table(output / "samples", columns=["step", "row", "response_ids"]).to_pylist()
    assert samples == json.loads((FIXTURE / "straight.json").read_text())
