import json
import subprocess
import sys

import cloudpickle
import pytest

from rlhf_ray.errors import JobError
from rlhf_ray.util.user_code import load_object

ALGORITHM = """
from dataclasses import dataclass

import beside
from parts.more import triple

@dataclass
class Settings:
    offset: "int" = 1

def build(x):
    return beside.double(triple(x)) + Settings().offset
"""


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_a_file_and_its_siblings_reach_a_process_that_lacks_them(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/more.py").write_text("def triple(x): return 3 * x")
    (tmp_path / "beside.py").write_text("def double(x): return 2 * x")
    (tmp_path / "my-algorithm.py").write_text(ALGORITHM)
    pickled = cloudpickle.dumps(load_object(f"{tmp_path}/my-algorithm.py:build"))
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer)(7))"
    assert subprocess.check_output([sys.executable, "-c", program], input=pickled) == b"43\n"


def test_a_module():
    assert load_object("json:JSONDecoder.decode") is json.JSONDecoder.decode


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("good.py", "Write path/file.py:name"),
        ("missing.py:build", "file not found"),
        ("good.py:biuld", "Did you mean 'build'"),
        ("missing:build", "no module 'missing'"),
        ("bad.py:build", r'(?s)Traceback[^\n]*\n  File "[^"]*bad.py", line 1.*ZeroDivisionError'),
    ],
)
def test_errors(tmp_path, monkeypatch, target, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "good.py").write_text("def build(): ...")
    (tmp_path / "bad.py").write_text("1 / 0")
    with pytest.raises(JobError, match=message):
        load_object(target)
