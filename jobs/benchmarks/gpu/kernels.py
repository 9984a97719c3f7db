"""The device's ceilings, and the engines against those and against plain transformers."""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from planner.engines.paging import BLOCK_TOKENS
from planner.geometry.layout import Layout, Placement
from planner.geometry.shards import parameter_count
from planner.shapes.model import ModelShape
from rlhf_ray.engines.generation.builtin import BuiltinEngine, Drafting
from rlhf_ray.engines.generation.protocol import GenerationRequest
from rlhf_ray.engines.mesh import MeshFactory
from rlhf_ray.engines.messages import AdamWConfig, Objective, SamplingParams, TokenBatch
from rlhf_ray.engines.replica import Replica
from rlhf_ray.engines.training.trainer import Trainer
from rlhf_ray.models.forward_constants import AttentionConfig, config_object
from rlhf_ray.models.layers.pack import PackedBatch
from rlhf_ray.models.ops import paged_attention
from rlhf_ray.models.ops.flash import FLASH_ATTENTION
from rlhf_ray.models.spec import ModelSpec

from .bench import Bench, Figures

DENSE, EXPERTS = "meta-llama/Llama-3.1-8B", "Qwen/Qwen3-30B-A3B"


def ceilings(bench: Bench) -> Figures:
    name = torch.cuda.get_device_name() if bench.gpu else "cpu"
    yield {"name": name, "torch": str(torch.__version__)}
    side = bench.size(8192, 256)
    a, b = torch.randn(2, side, side, device=bench.device, dtype=bench.dtype)
    yield {"tflops": 2 * side**3 / bench.seconds(lambda: a @ b.T, bench.size(300, 3)) / 1e12}
    source, target = torch.ones(2, bench.size(2**29, 2**20), device=bench.device)
    yield {"memory_gb_per_s": 2 * source.nbytes / bench.seconds(lambda: target.copy_(source), 20) / 1e9}


def attention(bench: Bench) -> Figures:
    """Ours on packed tokens and on the paged cache, beside the padded call that transformers makes."""
    shape, rows, length = bench.spec(DENSE).shape, 8, bench.size(2048, 32)
    how, plain = (
        AttentionConfig(shape.head_dim**-0.5),
        partial(functional.scaled_dot_product_attention, enable_gqa=True),
    )

    def normal(*sizes: int) -> list[torch.Tensor]:
        options: Any = {"device": bench.device, "dtype": bench.dtype}
        heads = (shape.heads, shape.kv_heads, shape.kv_heads)
        return [torch.randn(*sizes, count, shape.head_dim, **options) for count in heads]

    q, k, v = (x.requires_grad_() for x in normal(rows * length))
    pack = PackedBatch(
        [(0, [np.zeros(length, int)])] * rows, bench.device, FLASH_ATTENTION.usable(bench.device)
    )
    causal: Any = partial(plain, is_causal=True)
    padded = [x.unflatten(0, (rows, length)).transpose(1, 2) for x in (q, k, v)]
    ours = bench.seconds(lambda: torch.autograd.grad(pack.attend(0, q, k, v, how), (q, k, v), q), 10)
    theirs = bench.seconds(
        lambda: torch.autograd.grad(causal(*padded), padded, padded[0]),
        10,
    )
    tflops = 3.5 * 2 * rows * length**2 * shape.heads * shape.head_dim / ours / 1e12
    yield {"packed_speedup": theirs / ours, "packed_share": tflops / bench.ceilings["tflops"]}

    rows, blocks = bench.size(256, 4), length // BLOCK_TOKENS
    cache = paged_attention.KVCache(1, shape.kv_heads, shape.head_dim, bench.dtype, bench.device)
    cache.allocate(rows * blocks)
    cache.data.normal_()
    tables = torch.randperm(rows * blocks, device=bench.device).view(rows, blocks)
    decode = paged_attention.decode_attention(
        cache, tables, torch.full((rows,), length - 1, device=bench.device)
    )
    query, key, value = normal(rows)
    keys, values = (x.unflatten(1, (rows, length)).transpose(0, 1).contiguous() for x in cache.data[0])
    ours = bench.seconds(lambda: decode(0, query, key, value, how), 20)
    theirs = bench.seconds(lambda: plain(query[:, :, None], keys, values), 20)
    yield {
        "paged_speedup": theirs / ours,
        "paged_share": cache.data.nbytes / ours / 1e9 / bench.ceilings["memory_gb_per_s"],
    }


def training(bench: Bench) -> Figures:
    """An update of some layers and the whole head: all of an 8B model's state does not fit one card."""
    rows, length, passes = 4, bench.size(2048, 32), 4
    for title, name, layers in (("dense", DENSE, 8), ("experts", EXPERTS, 2)):
        spec = bench.spec(name, num_hidden_layers=layers)
        tokens = np.random.default_rng(0).integers(
            spec.shape.vocab, size=(passes * rows, length), dtype=np.int32
        )
        ours = bench.seconds(_our_update(bench, spec, tokens, rows * length))
        tflops = 3 * tokens.size * _flops_per_token(spec.shape, length) / ours / 1e12
        yield {f"{title}_seconds": ours, f"{title}_share": tflops / bench.ceilings["tflops"]}
        _free()
        yield {f"{title}_speedup": bench.seconds(_their_update(bench, spec, tokens, rows), runs=2) / ours}
        _free()


def decoding(bench: Bench) -> Figures:
    """A token's time, and the share of the bandwidth with which it reads the weights and the cache."""
    spec, prompt, new = bench.spec(DENSE), bench.size(512, 16), bench.size(20, 3)
    replica, shape, ours = _replica(bench, spec), spec.shape, {}
    weights = (parameter_count(shape) - shape.vocab * shape.hidden) * bench.dtype.itemsize
    per_token = 2 * shape.layers * shape.kv_heads * shape.head_dim * bench.dtype.itemsize
    for rows in (1, 8, bench.size(256, 16)):
        sampling, total = SamplingParams(4 * new), prompt + 4 * new
        engine = BuiltinEngine(
            replica, max_samples=rows, max_tokens=total, cache_tokens=rows * (total + 32), sampling=sampling
        )
        for row, tokens in enumerate(np.random.default_rng(0).integers(shape.vocab, size=(rows, prompt))):
            engine.add(GenerationRequest(tokens, [row], [row], sampling))
        while engine.scheduler.waiting:
            engine.step()
        ours[rows] = seconds = bench.seconds(engine.step, new)
        engine.close()
        read = weights + rows * (prompt + 2 * new) * per_token
        yield {
            f"token_ms_{rows}": seconds * 1e3,
            f"share_{rows}": read / seconds / 1e9 / bench.ceilings["memory_gb_per_s"],
        }
    model, ids = _their_model(bench, spec), torch.ones(8, prompt, dtype=torch.long, device=bench.device)

    def theirs(count: int) -> float:
        options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": True, "top_k": 0}
        return bench.seconds(
            lambda: model.generate(ids, attention_mask=ids, pad_token_id=0, **options), runs=1
        )

    yield {"speedup_8": (theirs(1 + new) - theirs(1)) / new / ours[8]}


def drafting(bench: Bench) -> Figures:
    """A round of three drafts against a plain step. With two tokens to draw from, suffixes always have drafts."""
    spec = bench.spec(DENSE)
    replica = _replica(bench, spec)
    prompt_tokens = bench.size(2048, 32)
    passes = bench.size(20, 3)
    sampling = SamplingParams(16 * passes, vocab=2)
    longest = prompt_tokens + sampling.max_new_tokens
    for rows in (1, 8):
        seconds = []
        for drafts in (None, Drafting(((rows, 3),))):
            engine = BuiltinEngine(
                replica,
                max_samples=rows,
                max_tokens=longest,
                cache_tokens=rows * (longest + 32),
                sampling=sampling,
                drafting=drafts,
            )
            for row, tokens in enumerate(np.random.default_rng(0).integers(2, size=(rows, prompt_tokens))):
                engine.add(GenerationRequest(tokens, [row], [row], sampling))
            while engine.scheduler.waiting:
                engine.step()
            seconds.append(bench.seconds(engine.step, passes))
            engine.close()
        yield {f"round_in_steps_{rows}": seconds[1] / seconds[0]}


def _replica(bench: Bench, spec: ModelSpec) -> Replica:
    mesh = MeshFactory(bench.device).get([0], Layout())
    assert mesh
    return Replica(spec, mesh, dtype=bench.dtype)


def _our_update(bench: Bench, spec: ModelSpec, tokens: np.ndarray, budget: int) -> Callable[[], object]:
    trainer = Trainer(_replica(bench, spec), AdamWConfig(), Placement(range(1), micro_batch_tokens=budget))
    batch = TokenBatch(list(tokens), [np.arange(tokens.shape[1]) > 0] * len(tokens), np.arange(len(tokens)))
    likelihood = Objective(lambda _, outputs: (-outputs.logprobs, {}))  # type: ignore[operator]
    return lambda: trainer.update(batch, likelihood, 1e-6)


def _their_update(bench: Bench, spec: ModelSpec, tokens: np.ndarray, rows: int) -> Callable[[], object]:
    """With gradients and Adam's state in the weights' own type, which is less work than ours in float32."""
    model = _their_model(bench, spec)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)

    def update() -> None:
        for ids in torch.as_tensor(tokens, dtype=torch.long, device=bench.device).split(rows):
            model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return update


def _their_model(bench: Bench, spec: ModelSpec) -> Any:
    from transformers import AutoModelForCausalLM

    with bench.device:
        return AutoModelForCausalLM.from_config(config_object(spec.config), dtype=bench.dtype)


def _flops_per_token(shape: ModelShape, length: int) -> float:
    """Of a forward pass: its matrix products, and causal attention."""
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    layer = shape.hidden * (2 * (queries + keys) + 3 * shape.ffn * (shape.active_experts or 1))
    return 2 * (shape.layers * (layer + queries * length) + shape.hidden * shape.vocab)


def _free() -> None:
    gc.collect()
    torch.cuda.empty_cache()
