import re
import tomllib

from packaging.requirements import Requirement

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


def test_what_users_install_is_what_was_checked():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [Requirement(text) for text in project["dependencies"] + project["optional-dependencies"]["vllm"]]
    ranges = {each.name: each.specifier for each in wanted}
    assert list(ranges["torch"].filter(["2.11.0", "2.14.1", "2.15.0"])) == ["2.11.0", "2.14.1"]
    assert list(ranges["vllm"].filter(["0.32.0", "0.33.0"])) == ["0.32.0"]
    assert "vllm download-kernels" in (ROOT / "docs/vllm.md").read_text()
