"""What is fixed when an engine starts, and the arguments that tell vLLM so."""

import hashlib
import importlib.util
import json
import uuid
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from planner.engines.drafting import DraftSchedule, longest_draft
from planner.engines.paging import kv_bytes_per_token, tokens_per_state
from planner.engines.vllm import ADAPTER_RANKS, MAX_COUNTED_TOP_K, deals_whole_experts
from planner.geometry.layout import Layout
from planner.geometry.rank_sizes import rank_sizes

from ...models.checkpoint.files import weight_files
from ...models.drafter import DrafterSpec
from ...models.exporting.export import adapted_modules
from ...models.spec import ModelSpec
from .draft_settings import drafter_cache_bytes, speculative_config
from .model_view import config_overrides, lacks_decoder_class, sent_config

TRANSFER_BACKEND = "rlhf_ray"
CPU_BLOCK_TOKENS = 32
# On a GPU vLLM picks the size of a block with the attention kernel. This is the largest that those ask for.
GPU_BLOCK_TOKENS = 128
# A scale for each row of a matrix and each token. Blocks of 128 would not survive every cut that TP makes.
FP8_SCHEME = "fp8_per_channel"
# Routers, where rounding would change the choice of experts, and other gates with a few outputs. Then latent
# attention's first projections, for which vLLM has a kernel that takes no FP8.
_KEPT_IN_16_BITS = [
    r"re:.*\.(gate|router|shared_expert_gate|in_proj_ba|in_proj_b|in_proj_a|conv1d)$",
    r"re:.*\.(fused_qkv_a_proj|q_a_proj|kv_a_proj_with_mqa)$",
]


@dataclass(frozen=True)
class VllmSettings:
    spec: ModelSpec
    dtype: str
    layout: Layout  # of one engine
    vocab: int  # the tokenizer's size
    max_tokens: int  # of a prompt with its response
    max_sequences: int  # that decode at once
    kv_cache_tokens: int
    micro_batch_tokens: int
    trained: bool  # an update comes before the first call
    fp8_cache: bool = False
    records_routes: bool = False
    returns_masks: bool = False  # each token comes with all those that top-k and top-p have kept
    fp8_weights: bool = False
    drafter: DrafterSpec | None = None
    draft_schedule: DraftSchedule = ()  # with none, the engine does not even load its drafter
    placeholder_ids: tuple[int, ...] = ()  # as in SamplingParams
    sees_images: bool = False

    @property
    def keeps_whole_class(self) -> bool:
        """Whether vLLM runs the class of the model with its tower, which it still does not build."""
        return self.sees_images or not self.replaced or lacks_decoder_class(self.spec)

    @property
    def keeps_images_whole(self) -> bool:
        """A prompt's chunks must not cut an image whose tokens all see each other."""
        vision = self.spec.family.vision if self.sees_images else None
        return bool(vision and vision.bidirectional)

    @property
    def longest_image(self) -> int:
        """In tokens."""
        if self.keeps_images_whole and self.spec.processor:
            return min(self.spec.processor.run_tokens, self.max_tokens)
        return self.max_tokens

    @property
    def active_drafter(self) -> DrafterSpec | None:
        return self.drafter if longest_draft(self.draft_schedule) else None

    def serves(self, wanted: "VllmSettings") -> bool:
        """Whether an engine that was started so can stay. Its drafts can become shorter, but never longer."""
        if longest_draft(wanted.draft_schedule) > longest_draft(self.draft_schedule):
            return False
        return replace(self, draft_schedule=wanted.draft_schedule) == wanted

    @property
    def takes_adapter(self) -> bool:
        """Whether an update is a LoRA adapter, beside frozen weights that vLLM reads from the model's files."""
        return self.trained and self.spec.lora is not None

    @property
    def takes_weights(self) -> bool:
        return self.trained and not self.takes_adapter

    @property
    def replaced(self) -> bool:
        """Whether an update replaces all that vLLM would load. A stock model may have stored buffers."""
        return self.takes_weights and self.spec.shape.splittable


def model_folder(settings: VllmSettings, cache: Path) -> str:
    """vLLM finds what it has compiled by this path, so a model gets the same one at each start.

    It has no links in it, since an embedded Ray reaches the caches through a new home folder each time.
    """
    spec = settings.spec
    if not settings.replaced:
        return str(weight_files(spec.path, spec.commit)[0].parent.resolve())
    config = json.dumps(sent_config(spec, settings.keeps_whole_class)).encode()
    folder = cache.resolve() / "rlhf-ray" / hashlib.sha256(config).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    # Other engines may be reading it.
    draft = folder / uuid.uuid4().hex
    draft.write_bytes(config)
    draft.replace(folder / "config.json")
    return str(folder)


def llm_arguments(settings: VllmSettings, gpu: bool, tp_spans_nodes: bool) -> dict[str, Any]:
    spec = settings.spec
    cache = _cache_arguments(settings, gpu)
    # A pass takes each sample's last token and its drafts, and a small model wants room for one more.
    drafts = longest_draft(settings.draft_schedule) + 1 if settings.active_drafter else 0
    budget = max(settings.micro_batch_tokens, settings.max_sequences * (1 + drafts))
    budget = min(budget, cache["max_num_seqs"] * settings.max_tokens)
    if settings.keeps_images_whole:
        budget = max(budget, settings.longest_image + settings.max_sequences * drafts)
    if not gpu:
        # The CPU build fails on a seeded request whose prompt it has cut into chunks.
        budget = max(budget, settings.max_tokens + settings.max_sequences * drafts)
    arguments = {
        "hf_overrides": config_overrides(spec, settings.keeps_whole_class),
        "language_model_only": "vision_config" in spec.config and settings.keeps_whole_class,
        "enable_mm_embeds": settings.sees_images,
        "disable_chunked_mm_input": settings.keeps_images_whole,
        "trust_remote_code": spec.trust_remote_code,
        "load_format": "dummy" if settings.replaced else "auto",
        "dtype": settings.dtype,
        "worker_extension_cls": f"{__package__}.extension.WorkerExtension",
        "skip_tokenizer_init": True,
        "generation_config": "vllm",  # the job alone sets the sampling
        "logprobs_mode": "processed_logprobs",  # after temperature and masks
        "max_logprobs": MAX_COUNTED_TOP_K,
        "return_sampling_mask": settings.returns_masks,
        "enable_return_routed_experts": settings.records_routes,
        "max_model_len": settings.max_tokens,
        "max_num_batched_tokens": budget,
        "enable_chunked_prefill": gpu,
        "enable_prefix_caching": not spec.shape.recurrent,
        # With the cache's size given, this is only what must be free at the start.
        "gpu_memory_utilization": 0.01,
        "enable_sleep_mode": gpu,
        "enforce_eager": not gpu,
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
        **cache,
        **_parallel_arguments(settings, tp_spans_nodes),
    }
    if gpu and not importlib.util.find_spec("flashinfer_cubin"):
        # Without `vllm download-kernels`, its first choice would download these kernels, and fail where it cannot.
        arguments["gdn_prefill_backend"] = "triton"
        if settings.replaced or "quantization_config" not in spec.config:
            arguments["moe_backend"] = "triton"
    if settings.fp8_weights:
        arguments["quantization"] = FP8_SCHEME
        arguments["quantization_config"] = {"ignore": _KEPT_IN_16_BITS}
    if settings.active_drafter:
        arguments["speculative_config"] = speculative_config(
            settings.active_drafter,
            settings.draft_schedule,
            gpu=gpu,
            replaced=settings.replaced,
        )
        # No update brings a drafter's weights, so they wait in host memory while the rest are dropped.
        arguments["sleep_preserve_parameter_names"] = ["draft.*"]
    if settings.takes_weights:
        arguments["weight_transfer_config"] = {"backend": TRANSFER_BACKEND}
    if settings.takes_adapter:
        arguments["enable_lora"] = True
        arguments["max_lora_rank"] = min(rank for rank in ADAPTER_RANKS if rank >= spec.shape.lora_rank)
        # Otherwise it would keep adapters for every expert too.
        arguments["lora_target_modules"] = sorted({name.rpartition(".")[2] for name in adapted_modules(spec)})
    return arguments


def _parallel_arguments(settings: VllmSettings, tp_spans_nodes: bool) -> dict[str, Any]:
    layout = settings.layout
    executor: Any = "uni" if layout.size == 1 else "external_launcher"
    if layout.pp > 1:
        from .pipeline import StageExecutor

        executor = StageExecutor
    arguments = {
        "distributed_executor_backend": executor,
        "tensor_parallel_size": layout.tp,
        "pipeline_parallel_size": layout.pp,
        "data_parallel_size": layout.dp,
        "enable_expert_parallel": deals_whole_experts(settings.spec.shape, layout),
    }
    if layout.shares_experts:
        # It needs nothing but NCCL.
        arguments["all2all_backend"] = "allgather_reducescatter"
    if tp_spans_nodes:
        # Both go through memory that the ranks share. vLLM is not told of the nodes, as it starts no process.
        arguments["disable_custom_all_reduce"] = True
        arguments["compilation_config"] = {"pass_config": {"fuse_allreduce_rms": False}}
    return arguments


def _cache_arguments(settings: VllmSettings, gpu: bool) -> dict[str, Any]:
    shape = settings.spec.shape
    block = GPU_BLOCK_TOKENS if gpu else CPU_BLOCK_TOKENS
    # vLLM keeps a block for itself, and pads its groups of layers where their windows differ.
    tokens = max(settings.kv_cache_tokens, 2 * settings.max_tokens) + 3 * block
    sequences = settings.max_sequences
    if shape.recurrent:
        sequences = min(sequences, tokens // tokens_per_state(settings.max_tokens))
        # vLLM grows its blocks until one holds a state, and each sample then fills a part of one.
        tokens += 2 * (settings.max_tokens + block)
    element_bytes = 1 if settings.fp8_cache else 4 if settings.dtype == "float32" else 2
    layout = settings.layout
    stages = rank_sizes(shape, layout).stages
    token_bytes = max(kv_bytes_per_token(stage, element_bytes, settings.max_tokens) for stage in stages)
    if settings.active_drafter:
        token_bytes += drafter_cache_bytes(
            settings.active_drafter, shape, layout.tp, element_bytes, settings.max_tokens
        )
    arguments = {
        "max_num_seqs": sequences,
        "kv_cache_memory_bytes": int(tokens * token_bytes),
        "kv_cache_dtype": "fp8" if settings.fp8_cache else "auto",
    }
    if not gpu:
        arguments["block_size"] = block
    return arguments
