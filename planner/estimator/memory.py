"""Bytes on one rank of each pipeline stage: what a model keeps between calls, and what a call adds."""

from functools import lru_cache
from math import ceil, inf, prod
from typing import NamedTuple

from ..dataflow.graph import CallKind, CallWorkload
from ..dataflow.lengths import longest_lengths
from ..engines.builtin import GATHERED_TOKENS, GRAPH_ROWS, KEPT_LOGITS, WORTH_PACKING
from ..engines.drafting import MAX_DRAFT_TOKENS, MAX_DRAFTED_ROWS
from ..engines.paging import kv_bytes_per_token, worst_case_tokens
from ..engines.rollouts import concurrent_samples, vllm_sequences
from ..geometry.layout import Placement
from ..geometry.rank_sizes import LayerSizes, RankSizes, StageSizes, rank_sizes, sharded_elements
from ..geometry.schedule import held_passes
from ..shapes.model import ModelShape
from . import explicit_scores, recurrent_costs
from .call_time import micro_batches, rank_sequences
from .draft_costs import draft_logit_bytes, drafter_cache_bytes
from .layer_time import expert_rows, gathers_cache, has_graphs
from .machine import Machine
from .pass_time import adds_in_place
from .tower_costs import image_bytes

LOGIT_BYTES = 12  # per logit: float32 logits, probabilities and their gradient
STATE_COPIES = 10  # of a recurrent layer's inputs, kept for the backward pass by other software than ours
SLACK = 0.08  # of short-lived tensors, lost to the allocator's rounding and fragments
HEAP_SLACK = 0.3  # the same on a CPU, whose heap never shrinks, except under recomputation


def rank_sizes_for(machine: Machine, shape: ModelShape, at: Placement) -> RankSizes:
    return rank_sizes(shape, at.layout, machine.engine.balanced_stages)


class ResidentBytes(NamedTuple):
    """What outlasts a call. The weights belong to its replica, which other calls may share."""

    weights: float
    gradients: float
    optimizer: float


def resident_bytes(
    machine: Machine, kind: CallKind, stage: StageSizes, at: Placement, averaged: bool = False
) -> ResidentBytes:
    """A float32 copy is kept of 16-bit weights that are trained (the master) or are a moving average."""
    copy, held, trained = 0 if machine.dtype_bytes == 4 else 4, float(stage.weights), float(stage.trained)
    state = sharded_elements(stage, at.layout, True) if at.zero and at.layout.copies > 1 else trained
    if at.shards_weights:
        held, trained = sharded_elements(stage, at.layout, False), state
    weights = held * machine.dtype_bytes + averaged * copy * trained
    if machine.fp8_weights:
        weights -= sum(layer.weights * count for layer, count in stage.mix) * (machine.dtype_bytes - 1)
    if kind != "train":
        return ResidentBytes(weights, 0.0, 0.0)
    optimizer = state * (8 + copy) * machine.engine.optimizer_share
    return ResidentBytes(weights, trained * machine.engine.gradient_bytes, optimizer)


class OffloadSplit(NamedTuple):
    """Where a call's bytes are, given what is offloaded."""

    stays: ResidentBytes  # on the device between calls
    loaded: ResidentBytes  # onto the device for each call
    host_bytes: float


@lru_cache(maxsize=1 << 14)
def split_by_offload(
    held: ResidentBytes, owns_weights: bool, weights_away: bool, state_away: bool
) -> OffloadSplit:
    """Of the calls that share a replica, only the first `owns_weights`, so that they count once."""
    weights, state, no_state = held.weights, (held.gradients, held.optimizer), (0.0, 0.0)
    stays = ResidentBytes(
        weights if owns_weights and not weights_away else 0.0, *(no_state if state_away else state)
    )
    loaded = ResidentBytes(weights if weights_away else 0.0, *(state if state_away else no_state))
    return OffloadSplit(
        stays, loaded, loaded.weights * owns_weights + loaded.optimizer
    )  # gradients are dropped


def offload_seconds(machine: Machine, held: ResidentBytes, weights: bool, optimizer: bool) -> float:
    """Loading at the start of a call, and putting back at its end. Gradients are dropped, not moved."""
    return 2 * machine.host_seconds(weights * held.weights + optimizer * held.optimizer)


def cache_bytes_per_token(
    machine: Machine, part: RankSizes, stage: StageSizes, work: CallWorkload, at: Placement
) -> float:
    own = kv_bytes_per_token(stage, machine.cache_dtype_bytes, sum(longest_lengths(work)))
    return own + drafter_cache_bytes(machine, part, at.draft_tokens)


def _layer_bytes(
    machine: Machine, share: LayerSizes, work: CallWorkload, at: Placement, tokens: float, repeated: float
) -> float:
    """What a layer keeps for the backward pass, given a CP rank's tokens."""
    shape, engine, halves = share.shape, machine.engine, sum(map(bool, share.spec))
    hidden = shape.hidden / (at.layout.tp if at.sequence_parallel else 1)
    lean = engine.lean_layers and shape.splittable
    widths = 2 if not shape.gated else 3 if lean else 4
    ffn = float(share.ffn * widths)
    if share.experts:
        inner, outer = share.expert_products[1]
        # Each choice keeps its input, and its activation before and after the gate.
        ffn += expert_rows(machine, share) * (inner * (widths + 1) + outer)
    # Each norm keeps its input; unless it is lean, in float32 and again when normalised.
    # The product after it keeps whole sequences.
    stored = halves * hidden * (machine.dtype_bytes + (0 if lean else 4))
    # Attention keeps queries and keys before and after their rotation, values, and its result.
    attention = 3.0 * (share.query + share.key)
    recomputes_mixer = recurrent_costs.runs_own_recurrence(machine, share)
    if recomputes_mixer:  # the results of its first projections, and the input of its last
        attention = 3 * share.query + 2 * share.key
    elif share.state:  # assumed: the convolution's inputs and sum, and the scan's inputs and gates
        attention = STATE_COPIES * (share.query + 2 * share.key)
    elif machine.builtin_gpu and shape.takes_flash(machine.dtype_bytes):
        # Fused, the rotation keeps its input only for the sake of the norms before it.
        attention = 2 * (share.query + share.key) + shape.qk_norm * (share.query + 2 * share.key)
    if at.layout.cp > 1 and share.heads and not recomputes_mixer:
        # The result in both forms, and a whole KV head on each rank.
        attention = attention * share.context_share * at.layout.cp + share.query
        attention += 2 * max(0, at.layout.cp * share.query / share.heads - share.key)
    stored += (halves * shape.hidden + attention + ffn) * machine.dtype_bytes
    copied = 2 * share.key + (3 * share.query if share.state else 0)
    layer = tokens * stored
    if not recomputes_mixer:
        layer += repeated * copied * machine.dtype_bytes
    if engine.attention == "stored":
        layer += 5 * tokens * sum(longest_lengths(work)) * share.heads
    return layer


def _mixer_peak_bytes(
    machine: Machine, share: LayerSizes, work: CallWorkload, tokens: float, scanned: float, backward: bool
) -> float:
    """What a mixer holds only while it runs, where that is much. The tokens are those of all CP ranks."""
    if recurrent_costs.runs_own_recurrence(machine, share):
        return recurrent_costs.peak_bytes(machine, share, scanned, backward)
    if explicit_scores.has_explicit_scores(machine, share):
        return explicit_scores.peak_bytes(share, tokens, sum(longest_lengths(work)), backward)
    return 0.0


def working_bytes(
    machine: Machine, kind: CallKind, shape: ModelShape, work: CallWorkload, at: Placement, index: int
) -> dict[str, float]:
    """What a call holds on stage `index` only while it runs, by name."""
    if shape.is_tower:
        return image_bytes(machine, kind, shape, work.images, tokens=0)
    layout, engine = at.layout, machine.engine
    part = rank_sizes_for(machine, shape, at)
    stage = part.stages[index]
    batches = micro_batches(kind, shape, work, at)
    tokens = batches.peak_tokens
    resumes = work.slices > 1 or work.response_tokens < longest_lengths(work)[1]
    if kind == "generate" and resumes and not engine.chunked_prefill:  # a sample resumes in one pass
        tokens = max(tokens, sum(longest_lengths(work)))
    scanned = tokens * (1 + batches.rescanned / batches.tokens)
    mixers = [
        _mixer_peak_bytes(machine, share, work, tokens, scanned, kind == "train") for share, _ in stage.mix
    ]
    tokens, repeated = tokens / layout.cp, batches.repeated / layout.cp
    layers = [(_layer_bytes(machine, share, work, at, tokens, repeated), count) for share, count in stage.mix]

    items = {"activations": max(layers, default=(0.0,))[0]}
    mixer = max(mixers, default=0.0)
    if kind == "train" and machine.runs_decoder(shape) and not shape.lora_rank and not at.shards_weights:
        # A gradient of the experts is whole before it is added to its sum. No mixer runs meanwhile.
        for share, _ in stage.mix:
            for sides in share.expert_products:
                mixer = max(mixer, share.experts * prod(sides) * machine.dtype_bytes)
    if kind == "train" and at.recompute:  # the whole layer runs again before any of it is freed
        items["activations"] += mixer
    else:
        items["activations"] = max(items["activations"], mixer)
    if kind == "train":
        inputs = tokens * shape.hidden / (layout.tp if at.sequence_parallel else 1) * machine.dtype_bytes
        kept = stage.layers * inputs if at.recompute else sum(size * count for size, count in layers)
        items["activations"] += held_passes(layout, index, ceil(batches.passes)) * kept / layout.vpp
    sequences = rank_sequences(work.sequences, layout)
    if stage.last and kind == "generate":
        rows = ceil(concurrent_samples(shape, work, sequences, at.kv_cache_tokens) / layout.pp)
        items["logits"] = _draw_bytes(machine, shape, _rows_with_drafts(machine, at, rows))
        if machine.drafter:
            seats = vllm_sequences(shape, work, at)
            items["draft logits"] = draft_logit_bytes(machine, shape.vocab, seats, at.draft_tokens)
    elif stage.last and shape.splittable:
        scored = tokens * min(1.0, batches.scored / batches.tokens)
        items["logits"] = _logit_bytes(machine, kind, scored * part.outputs)
        apart = engine.chunked_head and not adds_in_place(machine, shape, at)
        if kind == "train" and apart and not shape.lora_rank:
            items["head gradient"] = part.outputs * shape.hidden * (4 + machine.dtype_bytes)
    elif stage.last:  # a stock forward pass gives logits for every token
        items["logits"] = tokens * part.outputs * LOGIT_BYTES
    if at.shards_weights:
        # The layer in use and the next are whole, as are the embedding and the head.
        ends = stage.weights - sum(share.weights * count for share, count in stage.mix)
        unit_bytes = machine.dtype_bytes + (engine.gradient_bytes if kind == "train" else 0)
        whole = [
            share.weights - share.routed * (layout.expert_copies == 1)
            for share, count in stage.mix
            for _ in range(min(2, count))
        ]
        gathered: float = (ends + sum(sorted(whole)[-2:])) * unit_bytes
        if kind == "train" and machine.builtin_gpu and shape.splittable and layout.pp == 1:
            # The gradients of the ends are reduced last, in the room that the pass has given back by then.
            gathered -= min(
                ends * engine.gradient_bytes, max(0, sum(items.values()) - ends * machine.dtype_bytes)
            )
        items["gathered weights"] = gathered
        if at.defer_reduction:
            items["whole gradients"] = stage.trained * engine.gradient_bytes
        if machine.builtin_gpu:
            # FSDP gathers on a stream of its own, whose freed memory the allocator keeps for that stream alone.
            largest = max(whole, default=0)
            items["gather buffers"] = (max(ends, largest) + largest) * machine.dtype_bytes
    if kind == "generate" and gathers_cache(machine, shape):
        rows = ceil(concurrent_samples(shape, work, sequences, at.kv_cache_tokens) / layout.pp)
        widest = max(share.cached * machine.dtype_bytes + 12 * share.heads for share in part.layers)
        items["gathered cache"] = min(rows * sum(longest_lengths(work)), GATHERED_TOKENS) * widest
    if not machine.gpu:
        counted = "head gradient" in items or adds_in_place(machine, shape, at)
        items |= _host_copies(machine, kind, part, stage, at, counted)
    if stage.first:
        items |= image_bytes(machine, kind, shape, work.images, tokens)
    heap = not machine.gpu and not at.recompute
    short_lived = sum(items.values()) - items.get("whole gradients", 0.0)
    items["allocator slack"] = (HEAP_SLACK if heap else SLACK) * short_lived
    if kind == "generate":
        packs = not machine.gpu and machine.dtype_bytes == 4 and longest_lengths(work)[1] >= WORTH_PACKING
        if packs and shape.splittable and not shape.experts:
            items["packed weights"] = 4 * (
                sum(share.weights * count for share, count in stage.mix) + stage.last * part.embedding
            )
        cache = at.kv_cache_tokens or worst_case_tokens(shape, work, sequences)
        items["KV cache"] = cache * cache_bytes_per_token(machine, part, stage, work, at)
    return items


def graph_bytes(
    machine: Machine, kind: CallKind, shape: ModelShape, work: CallWorkload, at: Placement
) -> float:
    """What the built-in engine's CUDA graphs keep between calls: the tensors of their largest step."""
    if kind != "generate" or not machine.builtin_gpu or not has_graphs(machine, shape, at.layout):
        return 0.0
    rows = _rows_with_drafts(machine, at, rank_sequences(work.sequences, at.layout))
    return _draw_bytes(machine, shape, min(GRAPH_ROWS, rows))


def _rows_with_drafts(machine: Machine, at: Placement, samples: int) -> int:
    """The most rows of a decode step with up to that many samples."""
    if machine.drafter is None or at.draft_tokens == 0:
        return samples
    if at.draft_tokens:
        return samples * (1 + at.draft_tokens)
    return max(samples, min(samples * (1 + MAX_DRAFT_TOKENS), MAX_DRAFTED_ROWS))


def _draw_bytes(machine: Machine, shape: ModelShape, rows: int) -> float:
    return min(rows * shape.vocab, machine.chunk_logits if shape.splittable else inf) * LOGIT_BYTES


def _logit_bytes(machine: Machine, kind: CallKind, logits: float) -> float:
    if not machine.engine.chunked_head:
        return logits * LOGIT_BYTES
    # A chunk is made in float32, and its gradient in the weights' type. Training keeps the last chunks.
    chunk = min(logits, machine.chunk_logits)
    making = chunk * (4 + machine.dtype_bytes % 4)
    return making if kind != "train" else making + 4 * min(logits, KEPT_LOGITS)


def _host_copies(
    machine: Machine, kind: CallKind, part: RankSizes, stage: StageSizes, at: Placement, counted: bool
) -> dict[str, float]:
    """What only a CPU worker holds, or only it notices: freed blocks that the next tensor does not fit.

    `counted` says that the embedding's gradient needs no memory of its own.
    """
    items: dict[str, float] = {}
    dtype_bytes = machine.dtype_bytes
    largest = max(part.layer_weights, part.embedding * (stage.first or stage.last)) * dtype_bytes
    if kind == "train" and stage.first and not part.shape.lora_rank and not counted:
        items["embedding gradient"] = part.embedding * dtype_bytes
    if at.zero and at.layout.copies > 1:  # gloo gathers a tensor between buffers of its own
        items["collective buffers"] = 2 * largest
    if at.offload:  # smaller tensors cut up the blocks that a trainer's state left, so it returns to new ones
        held = resident_bytes(machine, kind, stage, at)
        items["offload copies"] = max(largest, held.gradients + held.optimizer)
    return items


def peak_working_bytes(
    machine: Machine, kind: CallKind, shape: ModelShape, work: CallWorkload, at: Placement
) -> float:
    """On the fullest stage. Of like stages, the first holds the most micro-batches."""
    part = rank_sizes_for(machine, shape, at)
    firsts = (part.stages.index(stage) for stage, _ in part.kinds)
    return max(sum(working_bytes(machine, kind, shape, work, at, index).values()) for index in firsts)
