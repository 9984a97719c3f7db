"""The process of one of an engine's ranks: its variables, and what it changes in vLLM."""

import logging
import os
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import psutil

from planner.engines.drafting import DRAFT_LENGTHS, longest_draft

from .cpu_build import mend_cpu_build
from .images import keep_deep_features, load_no_processor
from .settings import VllmSettings

LOOPBACK = "127.0.0.1"
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # this process is the engine's own already
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",  # standard output is kept for results
    "VLLM_RELOAD_MODE": "auto",
}
# vLLM warns of these, one with a traceback, though they follow from what it is asked for: no tokenizer, no second
# process, log-probs, whose kernel it compiles at first use, the plan's budget and drafts, a head outside a pipeline,
# and updates of FP8 weights, which bring no rotary tables and send a bias after its matrix.
_HARMLESS_WARNINGS = {
    "vllm.renderers.base": (
        "Chat template warmup failed",
        "ulti-modal warmup failed",
        "Using None for EOS token id",
    ),
    "vllm.engine.arg_utils": ("The global random seed is set",),
    "vllm.utils.jit_monitor": ("Triton kernel JIT compilation during inference",),
    "vllm.v1.core.encoder_cache_manager": ("so one image item fits",),
    "vllm.config.vllm": ("max_num_scheduled_tokens is set to",),
    "vllm.v1.worker.gpu.spec_decode.mtp.config": ("will run multiple times of forward on same MTP layer",),
    "vllm.model_executor.models.interfaces": ("sets `supports_pp=True`, but does not accept",),
    "vllm.model_executor.model_loader.reload.layerwise": (
        "RotaryEmbedding: Failed to load",
        "MB of device memory to buffers",
    ),
}


@dataclass(frozen=True)
class RankPlace:
    """Where one rank of an engine runs. Ranks count as those of its `Layout` do."""

    rank: int = 0
    gpus: tuple[str, ...] = ()  # of the engine's ranks on this node, in their order; none on a CPU
    local_rank: int = 0  # its place among those ranks
    threads: int = 1
    host: str = LOOPBACK  # the node's address in Ray, if the engine spans nodes
    tp_spans_nodes: bool = False  # in any of the engine's TP groups
    weights_socket: str = ""  # from which it takes any new weights


def set_environment(place: RankPlace) -> None:
    """Before this process imports vLLM, or touches a GPU."""
    os.environ.update(ENVIRONMENT, RANK=str(place.rank), LOCAL_RANK=str(place.local_rank))
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING" if place.gpus else "ERROR")
    # vLLM would find its address by way of a public DNS server's.
    os.environ["VLLM_HOST_IP"] = place.host
    if place.host == LOOPBACK:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == place.host for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
    if place.tp_spans_nodes:
        os.environ.update(VLLM_ALLREDUCE_USE_SYMM_MEM="0", VLLM_ALLREDUCE_USE_FLASHINFER="0")
    if place.gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(place.gpus)
    else:
        # Its cores are shared with the workers, and a CPU node may have no compiler.
        os.environ.update(
            VLLM_CPU_OMP_THREADS_BIND="nobind", OMP_NUM_THREADS=str(place.threads), TORCHDYNAMO_DISABLE="1"
        )


def adapt_vllm(settings: VllmSettings, place: RankPlace) -> None:
    """What no argument of vLLM's can ask for. Before the engine starts."""
    drafter = settings.active_drafter
    tower = settings.spec.shape.tower
    _hide_harmless_warnings()
    _make_no_message_queues()
    if not place.gpus:
        mend_cpu_build()
    if settings.sees_images:
        load_no_processor(settings.longest_image)
    if settings.sees_images and tower and tower.deep_layers:
        keep_deep_features()
    if settings.records_routes:
        _keep_routes_on_every_rank()
    if drafter and settings.layout.shares_experts:
        _keep_draft_schedule()
    if drafter and place.gpus:
        _record_every_draft_length(longest_draft(settings.draft_schedule))
    if drafter and drafter.model and place.gpus:
        _give_small_model_float32_logits()
    if drafter and drafter.kind == "mtp":
        from .own_head import register_own_head

        register_own_head(settings.spec)


def _hide_harmless_warnings() -> None:
    for logger, texts in _HARMLESS_WARNINGS.items():
        logging.getLogger(logger).addFilter(partial(_is_news, texts))


def _make_no_message_queues() -> None:
    """A TP group would get one, which has a socket, and a file in /dev/shm that outlives a killed process.

    Without it, vLLM sends the few objects that it would carry through the group itself.
    """
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

    MessageQueue.create_from_process_group = staticmethod(lambda *_, **__: None)


def _keep_routes_on_every_rank() -> None:
    """vLLM keeps them on the first TP rank alone, but here every rank has a scheduler that asks for them."""
    from vllm.distributed.aux_output_connector import worker

    worker.get_tp_group = partial(SimpleNamespace, is_first_rank=True)


def _keep_draft_schedule() -> None:
    """vLLM drops it, lest replicas that share experts choose different lengths. Ours agree on one for each pass."""
    from vllm.config import VllmConfig

    VllmConfig._maybe_disable_dynamic_sd_for_data_parallel = lambda _: None  # noqa: SLF001


def _record_every_draft_length(longest: int) -> None:
    """vLLM has CUDA graphs only for the lengths that it starts with. A run may come to want shorter ones, or none."""
    from vllm.config import VllmConfig
    from vllm.v1.worker.gpu.spec_decode.autoregressive import cudagraph_utils

    lengths = [0, *(length for length in DRAFT_LENGTHS if length < longest), longest]
    planned_queries = VllmConfig.get_decode_cudagraph_query_lens

    def query_lengths(config: Any, widest: int) -> dict[int, int]:
        """By the rows of each request, the most requests."""
        if widest <= longest:
            # That is a drafter's own pass.
            return planned_queries(config, widest)
        return {widest - longest + length: config.scheduler_config.max_num_seqs for length in lengths}

    VllmConfig.get_decode_cudagraph_query_lens = query_lengths
    cudagraph_utils.build_dynamic_sd_schedule_lookup = lambda *_, **__: lengths


def _give_small_model_float32_logits() -> None:
    """vLLM keeps a drafter's logits in the type of the target's, but does not tell a small model of that type."""
    from vllm.config import SpeculativeConfig

    SpeculativeConfig._select_draft_hf_overrides = staticmethod(lambda _: {"head_dtype": "float32"})  # noqa: SLF001


def _is_news(harmless: tuple[str, ...], record: logging.LogRecord) -> bool:
    message = record.getMessage()
    return not any(text in message for text in harmless)
