import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from .. import tiny

# vLLM wants heads of 32 or more, and splits only evenly. There are still more embedding rows than tokens.
EVEN = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "intermediate_size": 96,
}


@pytest.fixture(scope="session")
def actor(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("vllm") / "actor", tie_word_embeddings=True, **EVEN)


@pytest.fixture(scope="session")
def process():
    """One process for all engines without Ray, since importing vLLM is most of the cost."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        yield executor
