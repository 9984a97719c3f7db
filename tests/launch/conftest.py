import pytest

from . import jobs

_results = {}


@pytest.fixture
def job_file(models, tmp_path):
    """Its run folder is tmp_path / "run"."""
    return jobs.write(tmp_path, models)


@pytest.fixture
def straight(models, pool, tmp_path_factory):
    """What the job leaves when it runs on one device, and nothing happens to it."""
    if not _results:
        folder = tmp_path_factory.mktemp("straight")
        jobs.run(jobs.orders(jobs.write(folder, models)), pool)
        _results["straight"] = jobs.result(folder / "run")
    return _results["straight"]
