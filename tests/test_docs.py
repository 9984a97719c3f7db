import re

import rlhf_ray as rr

from . import plain
from .conftest import ROOT


def test_the_documented_python_example_runs(models, ray_cluster, tmp_path, monkeypatch, capsys):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/python-api.md").read_text(), re.S)[1]
    monkeypatch.chdir(tmp_path)
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", models.actor), {"__name__": "example"})
    steps = re.findall(r"^(\d) ([\d.]+)$", capsys.readouterr().out, re.M)
    assert [number for number, _ in steps] == ["1", "2", "3", "4"]
    assert int(steps[-1][1]) == 4 * plain.language_model(tmp_path / "policy").num_parameters()


def test_every_public_name_loads():
    assert [getattr(rr, name).__name__.rpartition(".")[2] for name in rr.__all__] == rr.__all__
