import pytest
from transformers import GenerationConfig

from .. import tiny


@pytest.fixture(scope="package")
def run(tmp_path_factory):
    """A run whose actor has a tokenizer that adds a BOS, and so many stop ids that some answers end early."""
    folder = tmp_path_factory.mktemp("run")
    actor = tiny.save_model(folder / "export" / "actor")
    tiny.tokenizer(bos=True).save_pretrained(actor)
    GenerationConfig(eos_token_id=[tiny.EOS_ID, *range(20, 30)], pad_token_id=tiny.EOS_ID).save_pretrained(
        actor
    )
    return folder
