"""Attention. Each function takes this rank's rows of the residual stream, and gives the input of `out`."""

import torch
from torch import Tensor
from torch.nn import functional

from planner.geometry.shards import even_split, read_heads
from planner.shapes.layers import Attention, LatentAttention

from ..forward_constants import AttentionConfig
from ..ops.elementwise import RmsNormConfig, rms_norm, rotated, split_heads
from ..parallel.collectives import reduce_over_tp
from .block import ForwardState, WeightBlock

_LATENT_NORM = RmsNormConfig(1e-6)  # whatever the config says of the others


def grouped_attention(
    spec: Attention, how: AttentionConfig, slot: int, layer: WeightBlock, x: Tensor, run: ForwardState
) -> Tensor:
    queries, group = even_split(spec.heads, run.tp.size, run.tp.rank), spec.heads // spec.kv_heads
    heads, kv_heads = len(queries), len(read_heads(queries, group))
    qkv = layer.spread_and_project(x, "qkv", run).contiguous().unflatten(1, (-1, spec.head_dim))
    gate = None
    if spec.gated:
        gate, qkv = qkv[:, 1 : 2 * heads : 2], torch.cat([qkv[:, : 2 * heads : 2], qkv[:, 2 * heads :]], 1)
    if spec.wide_norms:
        q, k, v = qkv.split([heads, kv_heads, kv_heads], 1)
        repeated = int(queries.start % group > 0)  # the rank before counts that KV head
        q, k = (
            _wide_norm(layer, run, "q_norm", q, spec.heads, 0),
            _wide_norm(layer, run, "k_norm", k, spec.kv_heads, repeated),
        )
        qkv = torch.cat([q, k, v], 1)
    if how.rotary:
        weights = (None, None) if spec.wide_norms else (layer.w.get("q_norm"), layer.w.get("k_norm"))
        q, k, v = split_heads(qkv, kv_heads, run.rotations[how.rotary], weights, layer.rms)
    else:
        q, k, v = qkv.split([heads, kv_heads, kv_heads], 1)
    output = _attend(
        run, slot, (q, k, v), how._replace(sinks=layer.w["sinks"]) if spec.sinks else how, queries, group
    )
    output = output if gate is None else output * gate.sigmoid()
    return output.flatten(1)


def latent_attention(
    spec: LatentAttention, how: AttentionConfig, slot: int, layer: WeightBlock, x: Tensor, run: ForwardState
) -> Tensor:
    """Whole sequences get each head's keys and values. Against the cache, the queries go to the latent instead."""

    def turned(part: Tensor) -> Tensor:
        if layer.numerics.interleaved_rotary:
            part = torch.cat([part[..., ::2], part[..., 1::2]], -1)
        return rotated(part, *run.rotations[how.rotary], 1)

    x = run.spread(x)
    if spec.query_rank:
        q = layer.project(
            rms_norm(layer.project(x, "q_down", run), layer.w["q_down_norm"], _LATENT_NORM), "q_up", run
        )
    else:
        q = layer.project(x, "q", run)
    queries = even_split(spec.heads, run.tp.size, run.tp.rank)
    q, q_turned = q.unflatten(1, (len(queries), -1)).split([spec.plain_dim, spec.rotary_dim], -1)
    latent, k_turned = layer.project(x, "kv_down", run).split([spec.latent, spec.rotary_dim], -1)
    latent = rms_norm(latent, layer.w["kv_down_norm"], _LATENT_NORM)
    q_turned, k_turned = turned(q_turned), turned(k_turned[:, None])
    cached, halves = torch.cat([latent[:, None], k_turned], -1), [spec.plain_dim, spec.value_dim]
    if run.batch.reads_cache:
        output = _attend_to_latents(spec, how, slot, layer, run, (q, q_turned), cached)
    else:
        run.batch.store(slot, cached, cached)
        k, v = layer.project(latent, "kv_up", run).unflatten(1, (len(queries), -1)).split(halves, -1)
        qkv = torch.cat([q, q_turned], -1), torch.cat([k, k_turned.expand(-1, len(queries), -1)], -1), v
        width = spec.sizes.query.width  # the fused kernels take one width for all three
        q, k, v = (functional.pad(each, (0, width - each.shape[-1])) for each in qkv)
        output = _attend(run, None, (q, k, v), how, queries, 1)[..., : spec.value_dim]
    return output.flatten(1)


def _attend_to_latents(
    spec: LatentAttention,
    how: AttentionConfig,
    slot: int,
    layer: WeightBlock,
    run: ForwardState,
    queries: tuple[Tensor, Tensor],
    cached: Tensor,
) -> Tensor:
    """`kv_up` acts on the queries and on the result. Its adapter stays apart, as merging would round it away."""
    q, q_turned = queries

    def by_head(matrix: Tensor) -> tuple[Tensor, ...]:
        """Its rows for keys, and for values, each [heads, width, columns]."""
        return matrix.unflatten(0, (q.shape[1], -1)).split([spec.plain_dim, spec.value_dim], 1)

    to_keys, to_values = by_head(layer.w["kv_up"])
    latent_q = torch.einsum("thd,hdl->thl", q, to_keys)
    if adapter := layer.adapter("kv_up", run):
        a, b = adapter
        b_keys, b_values = by_head(b)
        latent_q = latent_q.add(torch.einsum("thd,hdr->thr", q, b_keys) @ a, alpha=layer.lora_scale)
    mixed = run.batch.attend(slot, torch.cat([latent_q, q_turned], -1), cached, cached, how)[
        ..., : spec.latent
    ]
    output = torch.einsum("thl,hdl->thd", mixed, to_values)
    if adapter:
        output = output.add(torch.einsum("thr,hdr->thd", mixed @ a.T, b_values), alpha=layer.lora_scale)
    return output


def _wide_norm(layer: WeightBlock, run: ForwardState, name: str, x: Tensor, heads: int, first: int) -> Tensor:
    """Over all `heads`, of which this rank counts its own from `first` on."""
    squares = reduce_over_tp(x[:, first:].float().square().sum((1, 2), keepdim=True), run.tp, False)
    scale = (squares / (heads * x.shape[2]) + layer.rms.eps).rsqrt()
    return (x * scale * layer.w[name].view(x.shape[1:])).to(x.dtype)


def _attend(
    run: ForwardState,
    slot: int | None,
    qkv: tuple[Tensor, Tensor, Tensor],
    how: AttentionConfig,
    queries: range,
    group: int,
) -> Tensor:
    """`queries` are this TP rank's heads, and `group` of the model's read each KV head. No `slot` stores nothing."""
    (q, k, v), context, heads, sinks = qkv, run.batch.context, len(queries), how.sinks
    if context.group.size > 1:
        shares, first = context.shares(heads), queries.start // group
        read = (read_heads(queries[share.start : share.stop], group) for share in shares)
        keys = [range(each.start - first, each.stop - first) for each in read]
        q, k, v = context.to_heads(q, shares), context.to_heads(k, keys), context.to_heads(v, keys)
        mine = slice(shares[context.group.rank].start, shares[context.group.rank].stop)
        queries, sinks = queries[mine], None if sinks is None else sinks[mine]
    # Where a cut falls among the query heads of a KV head, zero queries make the groups equal again.
    padding = (queries.start % group, -queries.stop % group) if k.shape[1] > 1 else (0, 0)
    if sinks is not None:
        how = how._replace(sinks=functional.pad(sinks, padding))
    if any(padding):
        output = run.batch.attend(slot, functional.pad(q, (0, 0, *padding)), k, v, how).narrow(
            1, padding[0], len(queries)
        )
    else:
        output = run.batch.attend(slot, q, k, v, how)
    return context.to_rows(output, heads)
