"""One Ray for all tests: two nodes on this host, each with two logical GPUs, and one pool of four CPU workers."""

import logging
import os
import tempfile
from pathlib import Path

import pytest

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.pop("RAY_ADDRESS", None)
_CACHE = tempfile.TemporaryDirectory(prefix="rlhf-ray-cache-")  # no test plans with the user's own profile
os.environ["RLHF_RAY_CACHE"] = _CACHE.name
ROOT = Path(__file__).parent.parent
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


@pytest.fixture
def said(monkeypatch):
    """The package's warnings, as a list of texts. A command that another test has run keeps them from `caplog`."""
    texts, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: texts.append(record.getMessage())
    monkeypatch.setattr(logging.getLogger("rlhf_ray"), "handlers", [handler])
    return texts


@pytest.fixture(scope="session")
def ray_cluster():
    import ray
    from ray.cluster_utils import Cluster

    from rlhf_ray.cluster.connection import loopback_only

    with loopback_only():
        cluster = Cluster()
        for _ in range(2):
            cluster.add_node(num_cpus=1, num_gpus=2, object_store_memory=2**28)
        ray.init(address=cluster.address)
        yield cluster
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture(scope="session")
def _shared_pool(ray_cluster):
    from rlhf_ray.driver.pool import WorkerPool

    pool = WorkerPool(wait_seconds=30, call_timeout=120)
    yield pool
    pool.close()


@pytest.fixture
def pool(_shared_pool):
    """Devices 0 and 1 are on one node, and 2 and 3 on the other. Starting workers costs more than most tests."""
    from planner.geometry.layout import Placement

    from .harness import CLUSTER

    _shared_pool.grow({"tests": Placement(range(4))}, CLUSTER)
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
