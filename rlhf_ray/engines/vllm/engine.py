"""One data-parallel replica of a generate call on vLLM. It takes over its process, so give it a new one."""

import hashlib
import json
import math
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from planner.engines.paging import BLOCK_TOKENS, kv_bytes_per_token, tokens_per_state
from planner.engines.vllm import MAX_COUNTED_TOP_K
from planner.geometry.layout import Layout
from planner.geometry.rank_sizes import rank_sizes
from planner.shapes.model import text_config

from ...models.files import weight_files
from ...models.spec import ModelSpec
from ..generation.protocol import EngineSession, GenerationRequest, SampledToken, check_request
from ..messages import Response, SamplingParams

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    # An engine never leaves its node. vLLM would find its address by way of a public DNS server's.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # this process is the engine's own already
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",  # standard output is kept for results
}
CPU_BLOCK_TOKENS = 32
TURN_STEPS = 16  # between two answers to the worker, each of which leaves the device idle for a moment
EPISODE_STEPS = 4  # the same for episodes, whose tools and next turns wait for it


@dataclass(frozen=True)
class VllmSettings:
    """All that is fixed when an engine starts."""

    spec: ModelSpec
    dtype: str
    tp: int
    vocab: int  # the tokenizer's size
    max_tokens: int  # of a prompt with its response
    max_sequences: int  # that decode at once
    kv_cache_tokens: int
    micro_batch_tokens: int
    trained: bool  # an update comes before the first call
    fp8_cache: bool = False

    @property
    def replaced(self) -> bool:
        """Whether an update replaces all that vLLM would load. A stock model may have stored buffers."""
        return self.trained and self.spec.shape.splittable


class VllmEngine:
    """A `GenerationEngine`. Asleep, it holds no memory for weights or cache. Its methods wake what they need."""

    def start(self, settings: VllmSettings, addresses: list[str], gpus: list[str], threads: int) -> None:
        """Each TP rank gets the GPU of that number, if any, and takes its weights from that address."""
        os.environ.update(ENVIRONMENT)
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING" if gpus else "ERROR")
        if gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        else:  # its cores are shared with the workers, and a CPU node may have no compiler
            os.environ.update(
                VLLM_CPU_OMP_THREADS_BIND="nobind", OMP_NUM_THREADS=str(threads), TORCHDYNAMO_DISABLE="1"
            )
        import torch
        from vllm import LLM

        torch.set_num_threads(threads)
        self._settings, self.max_tokens = settings, settings.max_tokens
        self._running: dict[int, tuple[GenerationRequest, list[int]]] = {}  # with the tokens so far
        self._folder = tempfile.TemporaryDirectory()
        self._llm = LLM(_model_folder(settings, self._folder.name), **_arguments(settings, bool(gpus)))
        self._llm.collective_rpc("attach", args=(addresses, settings.vocab))
        self._awake: Literal["all", "weights", "none"] = "all"
        self._has_weights = not settings.replaced
        self._unused_updates = 0
        self._session = EngineSession(self)

    def sleep(self) -> None:
        """Weights that a call will still read wait in host memory. Any others are dropped.

        Each call has an update of its own, but an evaluation may come between the two.
        """
        if self._awake == "none":
            return
        drop = self._settings.replaced and not self._unused_updates
        self._llm.sleep(2 if drop else 1)
        self._awake, self._has_weights = "none", self._has_weights and not drop

    def prepare_update(self) -> None:
        """Wakes the weights alone: the source of the update may be using the cache's memory."""
        if self._awake == "none":
            self._llm.wake_up(["weights"])
            self._awake = "weights"

    def update(self) -> None:
        """Ends once every rank has had all its buckets."""
        self._llm.collective_rpc("receive_weights")
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept cached prompts from the weights before.")
        self._has_weights = True
        self._unused_updates += 1

    def turn(self, requests: Sequence[GenerationRequest], steps: int = TURN_STEPS) -> list[Response]:
        """The steps run here, so only whole responses cross to the worker."""
        return self._session.turn(requests, steps)

    def withdraw(self) -> list[Response]:
        return self._session.withdraw()

    def end_call(self) -> None:
        self._unused_updates = max(0, self._unused_updates - 1)

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def add(self, request: GenerationRequest) -> None:
        check_request(request, self.max_tokens)
        if not self._has_weights:
            raise RuntimeError("vLLM was asked to generate with no update since it dropped its weights.")
        if self._awake != "all":
            self._llm.wake_up(["kv_cache"] if self._awake == "weights" else None)
            self._awake = "all"
        for id, key in zip(request.ids, request.keys, strict=True):
            earlier = request.earlier(id)
            parameters = _parameters(request, key, len(earlier), request.limit(id, self.max_tokens))
            prompt = {"prompt_token_ids": request.prompt.tolist() + earlier}
            self._llm.llm_engine.add_request(str(id), prompt, parameters)
            self._running[id] = request, earlier

    def step(self) -> list[SampledToken]:
        """Unless a sample may be cut short, its tokens all come when it ends, which spares vLLM an output for each."""
        tokens = []
        for one in self._llm.llm_engine.step():
            id = int(one.request_id)
            if id in self._running:
                tokens += _tokens(id, one.outputs[0], *self._running[id], one.finished)
                if one.finished:
                    del self._running[id]
                elif (
                    tokens and tokens[-1].finish and tokens[-1].id == id
                ):  # at a stop string, which vLLM cannot see without a tokenizer
                    self.cancel(id)
        return tokens

    def cancel(self, id: int) -> None:
        if self._running.pop(id, None):
            self._llm.llm_engine.abort_request([str(id)])


def _model_folder(settings: VllmSettings, scratch: str) -> str:
    from .model_view import language_config

    spec = settings.spec
    if not settings.replaced:
        return str(weight_files(spec.path, spec.commit)[0].parent)
    Path(scratch, "config.json").write_text(json.dumps(language_config(spec)), encoding="utf-8")
    return scratch


def _arguments(settings: VllmSettings, gpu: bool) -> dict[str, Any]:
    spec = settings.spec
    block = BLOCK_TOKENS if gpu else CPU_BLOCK_TOKENS
    # vLLM keeps a block for itself, and pads its groups of layers where their windows differ.
    blocks = -(-max(settings.kv_cache_tokens, 2 * settings.max_tokens) // block) + 2
    # The CPU build fails on a seeded request whose prompt it has cut into chunks.
    budget = settings.micro_batch_tokens if gpu else max(settings.micro_batch_tokens, settings.max_tokens)
    # YaRN stretches a model beyond the positions that its config states, and vLLM goes by those.
    stretched = spec.shape.max_positions > text_config(spec.config).get(
        "max_position_embeddings", spec.shape.max_positions
    )
    overrides: dict[str, Any] = {"max_position_embeddings": spec.shape.max_positions} if stretched else {}
    sequences = settings.max_sequences
    if spec.shape.recurrent:
        sequences = min(sequences, blocks * block // tokens_per_state(settings.max_tokens))
        # vLLM grows its blocks until one holds a state, and each sample then fills a part of one.
        blocks += 2 * -(-settings.max_tokens // block)
    return {
        "hf_overrides": overrides,
        "language_model_only": "vision_config" in spec.config and not settings.replaced,
        "trust_remote_code": spec.trust_remote_code,
        "load_format": "dummy" if settings.replaced else "auto",
        "dtype": settings.dtype,
        "tensor_parallel_size": settings.tp,
        "distributed_executor_backend": "uni" if settings.tp == 1 else "mp",
        "worker_extension_cls": f"{__package__}.weights.WeightReceiver",
        "skip_tokenizer_init": True,
        "generation_config": "vllm",  # the job alone sets the sampling
        "logprobs_mode": "processed_logprobs",  # after temperature and masks
        "max_logprobs": MAX_COUNTED_TOP_K,
        "max_model_len": settings.max_tokens,
        "max_num_seqs": sequences,
        "max_num_batched_tokens": max(budget, settings.max_sequences),
        "enable_chunked_prefill": gpu,
        "enable_prefix_caching": not spec.shape.recurrent,
        "block_size": block,
        "kv_cache_memory_bytes": int(blocks * block * _cache_bytes(settings)),
        "kv_cache_dtype": "fp8" if settings.fp8_cache else "auto",
        "gpu_memory_utilization": 0.01,  # with the cache's size given, this is only what must be free at the start
        "enable_sleep_mode": gpu,
        "enforce_eager": not gpu,
        "disable_log_stats": True,
    }


def _cache_bytes(settings: VllmSettings) -> float:
    """For one token on one rank."""
    shape, size = settings.spec.shape, 1 if settings.fp8_cache else 4 if settings.dtype == "float32" else 2
    return kv_bytes_per_token(rank_sizes(shape, Layout(tp=settings.tp)).stages[0], size, settings.max_tokens)


def _parameters(request: GenerationRequest, key: int, drawn: int, limit: int) -> Any:
    """For one sample. With `n`, vLLM would seed a prompt's samples by their place in this replica's share."""
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    if (
        before := request.sampled + drawn
    ):  # with the same seed, it would use again the random numbers that chose its first tokens
        key = int.from_bytes(hashlib.blake2b(f"{key}/{before}".encode(), digest_size=8).digest(), "little")
    sampling = request.sampling
    return SamplingParams(
        seed=key >> 1,
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        max_tokens=limit - drawn,
        min_tokens=max(0, min(sampling.min_new_tokens - request.sampled, limit) - drawn),
        stop_token_ids=list(sampling.stop_ids),
        ignore_eos=True,  # the model's own are among the stop ids
        logprobs=sampling.top_k if _counts_kept(sampling) else 0,
        flat_logprobs=True,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA
        if request.interruptible or sampling.stop_strings
        else RequestOutputKind.FINAL_ONLY,
    )


def _counts_kept(sampling: SamplingParams) -> bool:
    """Of the `top_k` likeliest tokens, those that top-p has dropped have no finite log-prob."""
    return sampling.top_p < 1 and 0 < sampling.top_k <= MAX_COUNTED_TOP_K


def _tokens(
    id: int, output: Any, request: GenerationRequest, drawn: list[int], finished: bool
) -> list[SampledToken]:
    """Adds them to `drawn`."""
    flat, sampling = output.logprobs, request.sampling
    tokens: list[SampledToken] = []
    # A position's entries start with the token that was drawn.
    for token, start, stop in zip(output.token_ids, flat.start_indices, flat.end_indices, strict=True):
        kept = sampling.top_k
        if _counts_kept(sampling):
            kept = len({flat.token_ids[at] for at in range(start, stop) if math.isfinite(flat.logprobs[at])})
        drawn.append(token)
        if sampling.stops(drawn, len(drawn), request.sampled):
            return [*tokens, SampledToken(id, token, flat.logprobs[start], kept, "stop")]
        tokens.append(SampledToken(id, token, flat.logprobs[start], kept, None))
    if finished:
        tokens[-1] = tokens[-1]._replace(finish="length")
    return tokens
