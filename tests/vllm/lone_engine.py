"""An engine of one rank, without Ray. Call these in the fixture `process`."""

import gc
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from multiprocessing.connection import Listener

import torch

from planner.engines.vllm_weights import rank_buckets
from planner.geometry import shards
from planner.geometry.layout import Layout
from rlhf_ray.engines.vllm.engine import VllmEngine
from rlhf_ray.engines.vllm.process import RankPlace
from rlhf_ray.engines.vllm.weights import send_weights
from rlhf_ray.models.loading import load_pieces


def forget_last_engine():
    """A model with experts cannot use the process groups of the engine before it."""
    from vllm.distributed import cleanup_dist_env_and_memory
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform

    # It would import vLLM once more, in another process, just to look at the model's class.
    registry._run_in_subprocess = lambda function: function()
    # Done a second time, it trips over the modules that drafting n-grams has imported.
    platform = type(current_platform)
    platform.register_triton_kernel_overrides = staticmethod(cache(platform.register_triton_kernel_overrides))
    gc.collect()
    cleanup_dist_env_and_memory()


def start_and_fill(settings):
    """It starts with random weights, and is sent those of the model's files."""
    forget_last_engine()
    spec = settings.spec
    engine = VllmEngine()
    whole = shards.rank_pieces(spec.shape, Layout(), 0)

    def gather(into):
        load_pieces(spec, [piece for piece in whole if piece.tensor in into], into)

    with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/weights") as listener:
        engine.start(settings, RankPlace(weights_socket=listener.address))
        connection = listener.accept()
    options = {"dtype": getattr(torch, settings.dtype), "device": torch.device("cpu"), "timeout_seconds": 60}
    with ThreadPoolExecutor(1) as threads:
        buckets = rank_buckets(spec.shape, Layout(), 0, 4)
        threads.submit(send_weights, connection, spec, buckets, gather, **options)
        engine.update_weights()
    return engine
