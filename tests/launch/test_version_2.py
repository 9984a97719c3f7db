"""A run with a checkpoint of version 2, with partial rollouts or steps drawn ahead, goes on as its release did."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

from ..conftest import ROOT
from . import jobs
from .test_version_1 import build_model


@pytest.mark.parametrize("name, last", [("version_2", 3), ("version_2_ahead", 2)])
def test_the_run_resumes_under_its_own_plan_with_the_same_rows_and_tokens(name, last, pool, tmp_path):
    fixture = ROOT / "tests/fixtures" / name
    shutil.copytree(fixture, tmp_path, dirs_exist_ok=True)
    build_model(tmp_path)
    output = tmp_path / "run"
    given = jobs.orders(tmp_path / "job.yaml", output=str(output), plan=str(output / "plan.json"), steps=6)
    assert jobs.run(given, pool) == list(range(last + 1, 7))
    samples = pq.read_table(output / "samples", columns=["step", "row", "response_ids"]).to_pylist()
    assert samples == json.loads((fixture / "straight.json").read_text())
