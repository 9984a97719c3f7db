from functools import cache

import pytest
import torch
import transformers

from rlhf_ray.models.describe import describe_model
from tests import tiny

from .pool import Pool


@pytest.fixture(scope="session")
def pool():
    ranks = Pool(4)
    yield ranks
    ranks.close()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Gives the spec of a tiny saved model. "hybrid" has convolution layers, and so runs on the stock path."""

    @cache
    def folder(family, labels, layers):
        path = tmp_path_factory.mktemp(family)
        if family == "hybrid":
            return save_hybrid(path)
        depth = {"num_hidden_layers": layers} if layers else {}
        return tiny.save_model(path, family, labels=labels, **depth)

    def spec(family="llama", labels=None, layers=None, **options):
        found = describe_model(
            folder(family, labels, layers), **{"head": "classifier" if labels else "lm", **options}
        )
        assert not found.shape.splittable or found.numerics  # so that the ranks need no transformers
        return found

    return spec


@pytest.fixture(autouse=True)
def one_thread():
    """Tiny tensors gain nothing from threads, and lose much when cores are busy."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def save_hybrid(path):
    config = transformers.Lfm2Config(
        vocab_size=tiny.EMBEDDING_ROWS,
        hidden_size=24,
        intermediate_size=40,
        block_multiple_of=8,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        layer_types=["conv", "full_attention", "conv"],
        initializer_range=0.2,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(path)
    tiny.tokenizer().save_pretrained(path)
    return str(path)
