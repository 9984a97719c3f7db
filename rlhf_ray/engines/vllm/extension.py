"""What runs inside each of vLLM's workers. vLLM imports this by its name, which also registers the transfer engine.

vLLM's own `ipc` engine needs the trainer's whole tensors at once and works only on a GPU, and its `nccl` engine
cannot share a GPU with the trainer. So the buckets of `weights.py` come in as one more of its transfer engines.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Client
from typing import Any

from torch import Tensor
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)

from ..cuda_memory import release_cached_memory
from .images import clear_deep_features, given_features
from .loaders import InPlaceLoader, LayerwiseLoader
from .settings import FP8_SCHEME, TRANSFER_BACKEND
from .weights import receive_buckets


class WorkerExtension:
    """vLLM mixes this into its worker."""

    get_model: Callable[[], Any]

    def hide_spare_rows(self, vocab: int, placeholder_ids: tuple[int, ...]) -> None:
        """vLLM would draw the embedding's rows beyond the tokens, and the tokens that stand for an image."""

        def hide(_module: Any, _inputs: Any, logits: Tensor | None) -> None:
            if logits is None:
                return
            if logits.shape[-1] > vocab:
                logits[..., vocab:] = -math.inf
            for token in placeholder_ids:
                logits[..., token] = -math.inf

        for name, module in self.get_model().named_modules():
            if name.rpartition(".")[2] == "logits_processor":
                module.register_forward_hook(hide)

    def take_features(self) -> None:
        """Not every family's model takes ready features by itself."""
        self.get_model().embed_multimodal = given_features


@dataclass
class SenderAddress(WeightTransferInitInfo):
    address: str


@dataclass
class WholeModel(WeightTransferUpdateInfo):
    """An update has all weights, and the sender says how they come."""


class BucketTransferEngine(WeightTransferEngine[SenderAddress, WholeModel]):
    init_info_cls = SenderAddress
    update_info_cls = WholeModel

    def init_transfer_engine(self, init_info: SenderAddress) -> None:
        self._sender = Client(init_info.address, "AF_UNIX")
        in_place = self.device.type == "cuda" and self.model_config.quantization != FP8_SCHEME
        loader = InPlaceLoader if in_place else LayerwiseLoader
        self._loader = loader(self.model, self.model_config, self.device)

    def start_weight_update(self) -> None:
        self._loader.start_update()

    def receive_weights(self, update_info: WholeModel) -> None:
        try:
            notice = self._sender.recv()
            buckets: Iterator[dict[str, Tensor]] = receive_buckets(self._sender, notice, self.device)
            self._loader.load_buckets(notice, buckets)
        except BaseException:
            self._sender.close()  # or the sender would wait for a reply
            raise

    def finish_weight_update(self) -> None:
        self._loader.finish_update()
        clear_deep_features(self.model)
        release_cached_memory(self.device)  # sleeping frees only weights and cache

    def shutdown(self) -> None:
        """The socket closes with the process."""


WeightTransferEngineFactory.register_engine(TRANSFER_BACKEND, BucketTransferEngine)
