"""Loads a model on one device, and gives the ASGI application that serves it."""

from collections.abc import Callable
from functools import partial

import psutil
import torch

from planner.engines.paging import BLOCK_TOKENS, kv_bytes_per_token
from planner.geometry.layout import Layout
from planner.geometry.rank_sizes import rank_sizes

from ..engines.generation.builtin import BuiltinEngine
from ..engines.generation.protocol import GenerationEngine
from ..engines.generation.stock import StockEngine
from ..engines.mesh import MeshFactory
from ..engines.replica import Replica
from ..experiment.tokenizers import tokenizer_of
from ..openai_api.app import AdmissionOptions, ApiApp
from .batcher import RequestBatcher
from .options import MAX_BATCH, ServeOptions
from .policy import PolicyService
from .reward import RewardService
from .target import ServedModel

_GPU_CACHE_SHARE = 0.7  # of what the weights leave free; the rest is for activations and logits
_CPU_CACHE_BYTES = 2**31


def load_app(target: ServedModel, options: ServeOptions, device: str) -> ApiApp:
    auto = "bfloat16" if device == "cuda" else "float32"
    mesh = MeshFactory(device).get([0], Layout())
    assert mesh
    replica = Replica(
        target.spec, mesh, dtype=getattr(torch, auto if options.dtype == "auto" else options.dtype)
    )
    tokenizer = tokenizer_of(target.spec)
    admission = AdmissionOptions(options.key_digest, options.max_requests, options.max_request_mib)
    if target.label is not None:
        return ApiApp(RewardService(target, tokenizer, replica), admission)
    batcher = RequestBatcher(_engine_maker(replica, options.max_batch, target.context))
    return ApiApp(PolicyService(target, tokenizer, batcher), admission)


def _engine_maker(replica: Replica, max_batch: int | None, context: int) -> Callable[[], GenerationEngine]:
    tokens = min(_cache_tokens(replica, context), (max_batch or MAX_BATCH) * (context + BLOCK_TOKENS))
    if not replica.spec.shape.splittable:  # its cache is not paged
        return partial(StockEngine, replica, max_batch or max(1, tokens // context), context)
    samples = max_batch or MAX_BATCH
    return partial(BuiltinEngine, replica, max_samples=samples, max_tokens=context, cache_tokens=tokens)


def _cache_tokens(replica: Replica, context: int) -> int:
    """How many the device has room for."""
    shape, device = replica.spec.shape, replica.mesh.device
    token_bytes = kv_bytes_per_token(rank_sizes(shape, Layout()).stages[0], replica.dtype.itemsize, context)
    if device.type == "cuda":
        room = _GPU_CACHE_SHARE * torch.cuda.mem_get_info(device)[0]
    else:
        room = min(_CPU_CACHE_BYTES, psutil.virtual_memory().available / 4)
    return int(room // max(1, token_bytes))
