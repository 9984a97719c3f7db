import pytest

from ..launch.conftest import job_file, straight  # noqa: F401
from . import lab


@pytest.fixture(scope="session", autouse=True)
def _namespaces():
    if not lab.is_possible():
        pytest.skip("this needs root, iproute2, and a kernel that allows namespaces")
