"""One Ray for each pytest process: two nodes on this host, each with two logical GPUs, and four CPU workers."""

import gc
import logging
import os
import sys
import tempfile
import warnings
from pathlib import Path

import pytest

gc.set_threshold(50_000)  # as in tests/startup
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.pop("RAY_ADDRESS", None)
# The tests start hundreds of processes, each of which would otherwise compile all that it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# Tiny tensors gain nothing from threads, which spin while they wait for a core that another test has.
os.environ.setdefault("OMP_NUM_THREADS", "1")
_CACHE = tempfile.TemporaryDirectory(prefix="rlhf-ray-cache-")  # no test plans with the user's own profile
os.environ["RLHF_RAY_CACHE"] = _CACHE.name
ROOT = Path(__file__).parent.parent
POOL_LIMITS = {"wait_seconds": 30, "call_timeout": 120}
_PATHS = [str(ROOT), os.environ.get("PYTHONPATH"), str(ROOT / "tests/startup")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _PATHS))


def pytest_collection_modifyitems(items):
    """Files that use Ray go last: once it has started, it takes a tenth of a core even while it is idle."""
    on_ray = {item.path for item in items if "ray_cluster" in item.fixturenames}
    items.sort(key=lambda item: item.path in on_ray)


def pytest_collection_finish():
    """What has been imported lasts, so later collections need not walk it."""
    gc.freeze()


@pytest.fixture
def said(monkeypatch):
    """The package's warnings, as a list of texts. A command that another test has run keeps them from `caplog`."""
    texts, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: texts.append(record.getMessage())
    monkeypatch.setattr(logging.getLogger("rlhf_ray"), "handlers", [handler])
    return texts


def add_node(cluster, num_gpus=2):
    """Ray gives a node only seconds to start, which busy cores may miss. Every test on Ray would then fail."""
    node = {"num_cpus": 1, "num_gpus": num_gpus, "object_store_memory": 2**28}
    # Otherwise the dashboard and its agent want fixed ports, and Ray goes without them if another Ray has those.
    node |= {"dashboard_port": None, "dashboard_agent_listen_port": 0}
    try:
        return cluster.add_node(**node)
    except Exception as error:
        if "timed out during startup" not in str(error):
            raise
        return cluster.add_node(**node)


@pytest.fixture(scope="session")
def ray_cluster():
    import ray
    from ray.cluster_utils import Cluster

    from rlhf_ray.cluster.connection import environment_with, loopback_only

    # Other tests run a Ray beside this one. Ray looks in its folder for the cluster to ask, and needs a short
    # path for its sockets.
    with (
        tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as folder,
        environment_with({"RAY_TMPDIR": folder}),
        loopback_only(),
    ):
        cluster = Cluster()
        for _ in range(2):
            add_node(cluster)
        ray.init(address=cluster.address)
        yield cluster
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture(scope="session")
def _shared_pool(ray_cluster):
    from rlhf_ray.driver.pool import WorkerPool

    pool = WorkerPool(**POOL_LIMITS)
    yield pool
    pool.close()


@pytest.fixture
def pool(_shared_pool):
    """Devices 0 and 1 are on one node, and 2 and 3 on the other. Starting workers costs more than most tests."""
    from planner.geometry.layout import Placement
    from rlhf_ray.errors import WorkerLostError

    from .harness import CLUSTER

    placements = {"tests": Placement(range(4))}
    try:
        _shared_pool.grow(placements, CLUSTER)
    except WorkerLostError as error:
        # A worker that has died as it started would stay in the pool, and fail every later test.
        warnings.warn(f"The tests' workers are started again: {error}", stacklevel=1)
        _shared_pool.close()
        _shared_pool.__init__(**POOL_LIMITS)
        _shared_pool.grow(placements, CLUSTER)

    def freeze(worker):
        """Each deployment collects garbage, which need not walk the libraries that earlier tests have loaded."""
        worker.clear()
        gc.freeze()

    _shared_pool.run("freezing", lambda _, worker: worker.__ray_call__.remote(freeze))
    return _shared_pool


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Paths of a tiny actor with tied embeddings, a critic, a reward model, and a classifier of another kind."""
    from types import SimpleNamespace

    from . import tiny

    folder = tmp_path_factory.mktemp("models")
    return SimpleNamespace(
        actor=tiny.save_model(folder / "actor", tie_word_embeddings=True),
        other=tiny.save_model(folder / "other", seed=3, tie_word_embeddings=True),
        critic=tiny.save_model(folder / "critic", seed=1, labels=1),
        reward=tiny.save_model(folder / "reward", seed=2, labels=1),
        encoder=tiny.save_encoder_classifier(folder / "encoder"),
    )
