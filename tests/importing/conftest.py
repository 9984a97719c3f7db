import os
import sys
from unittest import mock

import pytest

from rlhf_ray import cli
from rlhf_ray.util import redaction


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    """An import puts the secrets that it finds into its process's variables, and hides them from then on."""
    monkeypatch.setattr(redaction, "_stand_ins", {})
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs `rlhf-ray` in this process and in an empty folder. Gives its exit status, and all it said on one line."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["rlhf-ray", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        printed = capsys.readouterr()
        return ended.value.code, " ".join((printed.out + printed.err).split())

    return run
