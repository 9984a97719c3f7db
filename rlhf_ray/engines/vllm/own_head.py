"""Loads a model's MTP head from its files, where vLLM knows the model by its config alone."""

from typing import Any

from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from ...models.checkpoint.stored import StoredWeights
from ...models.draft_heads import own_head_tensors
from ...models.spec import ModelSpec
from .draft_settings import OWN_HEAD_FORMAT


def register_own_head(spec: ModelSpec) -> None:
    """A quantised head is read as floats, as the trainer reads the rest. It shares the model's two end matrices."""

    @register_model_loader(OWN_HEAD_FORMAT)
    class OwnHeadLoader(BaseModelLoader):
        def download_model(self, model_config: Any) -> None:
            """Every node has fetched the model already."""

        def load_weights(self, model: Any, model_config: Any) -> None:
            stored = StoredWeights(spec)
            model.load_weights((name, stored.read(name)) for name in own_head_tensors(spec, stored.dims))
