"""Starts one rank of an engine of the makers' vLLM. Call these in a new process."""

import multiprocessing
import os
import tempfile
from contextlib import contextmanager
from multiprocessing.connection import Listener
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from planner.engines.vllm_weights import rank_buckets
from planner.geometry.layout import Layout
from rlhf_ray.engines.generation.protocol import GenerationRequest
from rlhf_ray.engines.vllm import engine as engine_module
from rlhf_ray.engines.vllm.engine import VllmEngine
from rlhf_ray.engines.vllm.process import LOOPBACK, RankPlace, set_environment
from rlhf_ray.engines.vllm.settings import VllmSettings, llm_arguments
from rlhf_ray.engines.vllm.weights import send_weights
from rlhf_ray.worker.world import ProcessWorld

from .real_widths import save_model

# More than a pass may have, so that it is cut into chunks.
PROMPT = np.arange(1, 301)
DEVICE = torch.device("cuda", 0)
ONE_RANK = Layout()


def send_zeros(connection, spec, buckets, updates, has_buffer):
    def gather(into):
        for tensor in into.values():
            tensor.zero_()
        has_buffer.set()

    for _ in range(updates):
        send_weights(
            connection, spec, buckets, gather, dtype=torch.bfloat16, device=DEVICE, timeout_seconds=1200
        )
    # Its buffer must outlast the receiver's view of it.
    connection.poll(1200)


@contextmanager
def started(model, updates=1, lora=None, layout=ONE_RANK, rank=0, rendezvous=None, eager=True, **options):
    """An engine with random weights, and a process that sends it that many updates. `model` is a family or a spec.

    Several ranks share the one card, and so each is told that it has a node to itself.
    """
    from vllm.model_executor.models import registry

    # It would import vLLM once more, in another process, just to look at the model's class.
    registry._run_in_subprocess = lambda function: function()

    def arguments(*given, **named):
        return llm_arguments(*given, **named) | {"enforce_eager": eager}

    with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/weights") as listener:
        spec = save_model(Path(folder, "model"), model, lora) if isinstance(model, str) else model
        vocab = spec.shape.vocab - 5
        settings = VllmSettings(spec, "bfloat16", layout, vocab, 512, 8, 8192, 256, True, **options)
        buckets = rank_buckets(spec.shape, layout, rank, 2)
        context = multiprocessing.get_context("fork")
        has_buffer = context.Event()
        sender = context.Process(
            target=lambda: send_zeros(listener.accept(), spec, buckets, updates, has_buffer), daemon=True
        )
        # Before this process has touched the GPU.
        sender.start()
        place = RankPlace(rank, gpus=("0",), tp_spans_nodes=layout.tp > 1, weights_socket=listener.address)
        engine = VllmEngine()
        try:
            if rendezvous:
                os.environ["NCCL_HOSTID"] = f"rank-{rank}"
                set_environment(place)
                ProcessWorld(LOOPBACK, DEVICE).join(rank, layout.size, rendezvous)
            with patch.object(engine_module, "llm_arguments", arguments):
                engine.start(settings, place)
            # Until then, the sender changes what is free on the card.
            assert not updates or has_buffer.wait(300)
            yield engine, spec
        finally:
            sender.kill()
        torch.distributed.destroy_process_group()


def used_bytes():
    free, total = torch.cuda.mem_get_info()
    return total - free


def generate(engine, sampling, **options):
    request = GenerationRequest(PROMPT, [0, 1], [10, 20], sampling, **options)
    return engine.turn([request], steps=100)
