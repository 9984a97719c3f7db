"""Seconds for one pass of one rank through a layer or the head."""

from functools import lru_cache
from typing import NamedTuple

from ..engines.builtin import GRAPH_ROWS, KEPT_LOGITS, SMALL_WEIGHT, is_graphable
from ..geometry.layout import Layout
from ..geometry.overlap import is_worth_overlapping
from ..geometry.rank_sizes import LayerSizes, RankSizes
from ..shapes.layers import Attention, DeltaNet, Experts, LatentAttention, Mlp
from ..shapes.model import ModelShape
from . import explicit_scores, recurrent_costs
from .machine import UNFUSED, Machine
from .overheads import FSDP_BACKWARD_LAUNCHES, FSDP_FORWARD_LAUNCHES

# Reads and writes of an activation by the norms, residuals, rotary embedding and FFN gate of a layer.
HIDDEN_TOUCHES, HEAD_TOUCHES, FFN_TOUCHES = 10, 4, 3
LOGIT_TOUCHES = 4  # float32 passes over the logits, for a softmax or a draw
SCORE_TOUCHES = 8  # passes over the attention scores, where attention is not fused
ATTENTION_TOUCHES = 4  # of queries and keys, which stand for values and results too, by a GPU's kernel
SCAN_TOUCHES = 16  # assumed: passes over a recurrent layer's inputs, by other software than ours
BIAS_TOUCHES = 4  # of a product's output: an expert's bias is gathered for each row, and added
FP8_SPEEDUP = 1.5  # assumed, of a product's arithmetic with scales by block, against 16 bits


class PassSeconds(NamedTuple):
    forward: float
    backward: float


class LayerSeconds(NamedTuple):
    forward: float
    backward: float
    recomputed_backward: float  # where the layer keeps only its input, and so with a second forward pass


def product_seconds(
    machine: Machine,
    tokens: float,
    inputs: int,
    outputs: int,
    matrices: float = 1,
    stock: bool = False,
    fp8: bool = False,
) -> float:
    """Tokens through weight matrices: bound by reading the weights when few, and by arithmetic when many."""
    weights = matrices * inputs * outputs / machine.bandwidth
    activations = tokens * (inputs + outputs) / machine.activation_bandwidth
    stock = stock or inputs * outputs < SMALL_WEIGHT
    flops = machine.flops * (machine.hardware.stock_matmul_share if stock else 1)
    fixed = machine.hardware.product_seconds
    if fp8:
        weights /= machine.dtype_bytes
        flops *= FP8_SPEEDUP
        # A kernel before it rounds its inputs.
        fixed += machine.hardware.product_seconds / 2 + 3 * tokens * inputs / machine.bandwidth
    return fixed + machine.roofline(
        2 * tokens * inputs * outputs / flops, (weights + activations) * machine.dtype_bytes
    )


def attention_seconds(machine: Machine, share: LayerSizes, tokens: float, pairs: float) -> float:
    """Over whole sequences, in which queries meet keys `pairs` times. A recurrent layer's scan takes its place."""
    if not share.heads:
        return 0.0
    tokens, pairs, seconds = (
        tokens * share.context_share,
        pairs * share.context_share,
        machine.hardware.attention_seconds,
    )
    if share.state:
        touched = SCAN_TOUCHES * tokens * (share.query + 2 * share.key) * machine.dtype_bytes
        return (
            seconds
            + recurrent_costs.SCAN_FLOPS * tokens * share.state / machine.attention_flops
            + touched / machine.bandwidth
        )
    if explicit_scores.has_explicit_scores(machine, share):
        return seconds + explicit_scores.forward_seconds(machine, share, tokens, pairs)
    mixer = share.spec.mixer
    if (
        machine.builtin_gpu
        and isinstance(mixer, Attention)
        and mixer.window
        and not _masks_attention(machine, share)
    ):
        pairs = min(pairs, tokens * mixer.window)
    flops = 4 * pairs * share.query
    if machine.hardware.bare_kernels:
        touched = ATTENTION_TOUCHES * tokens * (share.query + share.key)
        seconds += touched * machine.dtype_bytes / machine.bandwidth
    if machine.engine.attention == "fused" and not _masks_attention(machine, share):
        return seconds + flops / machine.attention_flops
    scores = 2 * pairs * share.heads * machine.dtype_bytes
    return seconds + 2 * flops / machine.flops + SCORE_TOUCHES * scores / machine.bandwidth


def decode_attention_seconds(machine: Machine, share: LayerSizes, keys: float, queries: float = 1) -> float:
    """So many queries of each sequence against its cache, which holds `keys` tokens over all of them."""
    hardware, query = machine.hardware, share.query
    width = share.cached + 2 * (machine.overheads.grouped_queries - 1) * (share.query - share.key)
    if isinstance(share.spec.mixer, LatentAttention):  # every head reads the whole latent
        query = share.heads * share.cached
    copies = UNFUSED if gathers_cache(machine, share.shape) and not machine.lacks("paged_attention") else 1
    reads = copies * (1 if machine.engine.shares_cache_reads else queries)
    return hardware.attention_seconds + machine.roofline(
        4 * keys * queries * query / (machine.peak_flops * hardware.decode_attention_efficiency),
        reads * keys * width * machine.cache_dtype_bytes / machine.cache_bandwidth,
    )


def gathers_cache(machine: Machine, shape: ModelShape) -> bool:
    """Whether a GPU decodes this model from a copy of each layer's cache."""
    return machine.builtin_gpu and shape.splittable and not shape.takes_paged_kernel


@lru_cache(maxsize=1 << 16)
def layer_seconds(
    machine: Machine,
    share: LayerSizes,
    tokens: float,
    pairs: float,
    sequence_parallel: bool,
    rescanned: float = 0.0,
    sharded: bool = False,
) -> LayerSeconds:
    """Whole sequences through a layer, issued kernel by kernel. `sharded` weights are under FSDP.

    `tokens`, `pairs` and `rescanned` are as in `MicroBatchSizes`, and those of all CP ranks.
    """
    own = tokens / share.layout.cp
    products, rest, traffic = _layer_parts(machine, share, own, sequence_parallel)
    context = _context_seconds(machine, share, own)
    forward = products + rest + traffic + context
    # Backward finds the gradients of inputs and, unless they are frozen, of weights.
    backward = products * (1 if share.shape.lora_rank else 2) + 2 * rest + traffic + context
    launch = _launch_seconds(machine, share, sequence_parallel)
    backward_launch = 2 * launch
    # What the backward pass computes again, unless it does so with the whole layer.
    repeated = repeated_launch = 0.0
    if recurrent_costs.runs_own_recurrence(machine, share):
        mixer = recurrent_costs.device_seconds(machine, share, tokens, tokens + rescanned)
        host = recurrent_costs.host_seconds(machine, share, tokens + rescanned)
        forward += mixer.forward
        backward += mixer.backward
        launch += host.forward
        backward_launch += host.backward
        repeated = mixer.forward + context
        repeated_launch = host.forward
    else:
        attention = attention_seconds(machine, share, tokens, pairs)
        forward += attention
        backward += attention * _attention_backward_passes(machine, share)

    hooks = _fsdp_seconds(machine, share) if sharded else PassSeconds(0.0, 0.0)
    overhead = machine.overheads.launch
    backward_host = backward_launch * overhead + hooks.backward
    return LayerSeconds(
        forward=machine.issued(forward, launch * overhead + hooks.forward),
        backward=machine.issued(backward + repeated, backward_host + repeated_launch * overhead),
        recomputed_backward=machine.issued(forward, launch * overhead)
        + machine.issued(backward, backward_host),
    )


def decode_layer_seconds(
    machine: Machine,
    share: LayerSizes,
    sequences: float,
    context: float,
    graphs: bool = True,
    drafts: float = 0,
) -> float:
    """One new token of each sequence and its `drafts` through a layer, against `context` cached tokens."""
    rows = sequences * (1 + drafts)
    attention = 0.0
    if share.cached:
        attention = decode_attention_seconds(machine, share, sequences * context, 1 + drafts)
    if machine.gpu and recurrent_costs.runs_own_recurrence(machine, share):
        attention += recurrent_costs.decode_seconds(machine, share, rows)
    else:  # a recurrent state is read and written
        attention += 8 * rows * share.state * (UNFUSED if machine.builtin_gpu else 1) / machine.bandwidth
    graphed = graphs and has_graphs(machine, share.shape, share.layout) and rows <= GRAPH_ROWS
    seconds = sum(_layer_parts(machine, share, rows, False, graphed)) + attention
    if graphed:
        return seconds
    return machine.issued(seconds, _launch_seconds(machine, share, False) * machine.overheads.decode_launch)


def expert_rows(machine: Machine, share: LayerSizes) -> float:
    """The rows that a token has around a rank's experts. Grouped products under TP leave one for every choice."""
    ffn = share.spec.ffn
    if isinstance(ffn, Experts) and machine.builtin_gpu and share.layout.ep == 1 and not _ungrouped(machine):
        return ffn.active
    return share.expert_passes


def has_graphs(machine: Machine, shape: ModelShape, layout: Layout) -> bool:
    """Whether decode steps are recorded as CUDA graphs."""
    able = machine.gpu and machine.engine.cuda_graphs and not machine.lacks("paged_attention")
    return able and (is_graphable(shape, layout) or not machine.builtin_gpu)


def head_seconds(machine: Machine, share: RankSizes, tokens: float) -> PassSeconds:
    """Scored tokens through the head and its softmax, which stay cut over TP."""
    logits = tokens * share.outputs
    chunks, stock = max(1.0, logits / machine.chunk_logits), not share.shape.splittable
    product = product_seconds(machine, tokens, share.shape.hidden, share.outputs, chunks, stock)
    touches = LOGIT_TOUCHES * machine.logit_passes
    softmax = touches * 4 * logits / machine.bandwidth + _end_seconds(machine)
    forward = product + softmax + machine.gather_seconds(16 * tokens * share.tp, _tp_group(machine, share))
    backward = product * (1 if share.shape.lora_rank else 2) + softmax
    if machine.engine.chunked_head and logits > KEPT_LOGITS:  # it makes again those that it did not keep
        backward += (product + softmax) * (1 - KEPT_LOGITS / logits)
    return PassSeconds(forward, backward)


def draw_seconds(machine: Machine, share: RankSizes, sequences: float) -> float:
    """A token for each sequence. Every TP rank gathers the whole vocabulary, and draws from it."""
    logits = sequences * share.shape.vocab
    stock = not share.shape.splittable
    seconds = product_seconds(machine, sequences, share.shape.hidden, share.outputs, stock=stock)
    seconds += machine.all_gather_seconds(
        logits * (4 if machine.builtin_gpu or not machine.gpu else machine.dtype_bytes),
        _tp_group(machine, share),
    )
    return seconds + LOGIT_TOUCHES * 4 * logits / machine.bandwidth + _end_seconds(machine)


def scheduling_seconds(machine: Machine, sequences: float) -> float:
    """The host's work between two decode steps."""
    hardware = machine.hardware
    overheads = machine.overheads
    bookkeeping = sequences * hardware.sample_seconds * overheads.sampling
    return machine.serial(bookkeeping + hardware.launch_seconds * overheads.scheduling)


def _attention_backward_passes(machine: Machine, share: LayerSizes) -> float:
    """Against its forward pass. Fused attention computes its scores again."""
    if explicit_scores.has_explicit_scores(machine, share):
        return explicit_scores.BACKWARD_PASSES
    return {"fused": 2.5, "stored": 2, "recomputed": 3}[machine.engine.attention]


def _fsdp_seconds(machine: Machine, share: LayerSizes) -> PassSeconds:
    """The time of FSDP's hooks on a GPU's host. Experts that EP spreads are a unit of their own."""
    if not machine.builtin_gpu:
        return PassSeconds(0.0, 0.0)
    layout = share.layout
    units = 2 if share.experts and layout.ep > 1 else 1
    seconds = units * machine.hardware.launch_seconds
    return PassSeconds(FSDP_FORWARD_LAUNCHES * seconds, FSDP_BACKWARD_LAUNCHES * seconds)


def _masks_attention(machine: Machine, share: LayerSizes) -> bool:
    """Whether a GPU runs attention over whole sequences without its flash kernel."""
    shape = share.shape
    unfit = machine.builtin_gpu and not shape.takes_flash(machine.dtype_bytes)
    return shape.splittable and (unfit or machine.lacks("flash_attention"))


def _ungrouped(machine: Machine) -> bool:
    """Whether a GPU's experts run without grouped products."""
    return machine.lacks("grouped_experts") or (machine.builtin_gpu and machine.dtype_bytes == 4)


def _end_seconds(machine: Machine) -> float:
    """The fixed cost of the embedding and the head, which is about that of a layer."""
    return machine.kernel_seconds + (0 if machine.gpu else machine.serial(machine.hardware.launch_seconds))


@lru_cache(maxsize=1 << 16)
def _layer_parts(
    machine: Machine, share: LayerSizes, tokens: float, sequence_parallel: bool, graphed: bool = False
) -> tuple[float, float, float]:
    """Seconds in matrix products, in the kernels between them, and in the traffic of TP and EP."""
    shape, layout, ffn = share.shape, share.layout, share.spec.ffn
    routed, matrices, halves = tokens * share.expert_passes, 1.0, sum(map(bool, share.spec)) / 2
    if share.experts and graphed and _ungrouped(machine):  # fixed shapes: every token meets every expert
        routed, matrices = tokens * share.experts, share.experts
    elif isinstance(ffn, Experts):
        matrices = share.experts * (
            1 - (1 - ffn.active / ffn.count) ** (tokens * layout.expert_ranks / layout.tp)
        )
    fp8 = machine.fp8_weights
    products = sum(
        product_seconds(machine, tokens, *sides, 1, not shape.splittable, fp8) for sides in share.products
    )
    products += sum(
        product_seconds(machine, routed, *sides, matrices, True, fp8) for sides in share.expert_products
    )

    touched = tokens * halves * HIDDEN_TOUCHES * shape.hidden / (layout.tp if sequence_parallel else 1)
    touched += tokens * (
        HEAD_TOUCHES * (share.query + share.key) + FFN_TOUCHES * (1 + shape.gated) * share.ffn
    )
    traffic = 0.0
    if share.experts:  # tokens are gathered for their experts, and scattered back
        outer, inner = share.expert_products[0]
        rows = max(routed, tokens * expert_rows(machine, share))
        touched += rows * (FFN_TOUCHES * inner + (8 if layout.ep > 1 else 4) * outer)
        if "up" in shape.biases and machine.runs_decoder(shape):
            touched += BIAS_TOUCHES * (rows * inner + tokens * outer)
        group = machine.spread(layout.ep, 1, layout.ep)
        if layout.ep > 1 and machine.engine.gathers_for_experts:
            gathered = tokens * layout.ep / layout.tp * outer * machine.dtype_bytes
            traffic = 2 * machine.gather_seconds(gathered, group)
        elif layout.ep > 1:
            traffic = 2 * machine.all_to_all_seconds(routed * outer * machine.dtype_bytes, group)
            # The gates and the counts go too. The device idles until the host has read those and issued more kernels.
            traffic += 2 * machine.all_to_all_seconds(0, group) + machine.hardware.launch_seconds / 4
    if shape.lora_rank:  # an adapter reads a product's input, and adds to its output
        touched += tokens * sum(inputs + 4 * outputs for inputs, outputs in share.products)
    rest = touched * machine.dtype_bytes / machine.activation_bandwidth * machine.elementwise_passes
    rest += machine.kernel_seconds * _kernels(share)

    sent = tokens * shape.hidden * machine.dtype_bytes, machine.spread(layout.tp, 1, layout.tp)
    if sequence_parallel:
        each = (machine.scatter_seconds(*sent) + machine.all_gather_seconds(*sent)) / 2
        overlapped = _overlapped_collectives(machine, share, tokens)
        traffic += (4 * halves - overlapped) * each + machine.exposed(overlapped * each, products)
        return products, rest, traffic
    return products, rest, traffic + 4 * halves * machine.gather_seconds(*sent)


def _overlapped_collectives(machine: Machine, share: LayerSizes, tokens: float) -> int:
    """Of the gather and the reduction around each half of a layer, those that run beside their products."""
    shape = share.shape
    tp = share.layout.tp
    is_able = machine.overlaps_tp and tp <= machine.devices_per_node and not shape.lora_rank
    if not is_able or not is_worth_overlapping(tokens, tp, shape.hidden * machine.dtype_bytes):
        return 0
    mixer, ffn = share.spec
    count = 2 if isinstance(ffn, Mlp) else 0
    if mixer:
        count += 1 if isinstance(mixer, LatentAttention | DeltaNet) else 2
    return count


def _context_seconds(machine: Machine, share: LayerSizes, tokens: float) -> float:
    """CP trades a rank's tokens for some heads of all tokens, and back."""
    tp, cp = share.layout.tp, share.layout.cp
    if cp == 1 or not share.heads:
        return 0.0
    key = max(share.key, cp * share.query // share.heads)  # each rank needs a whole KV head
    sizes = [tokens * width * machine.dtype_bytes for width in (share.query, key, key, share.query)]
    group = machine.spread(cp, tp, cp * tp)
    return sum(machine.all_to_all_seconds(size, group) + 2 * size / machine.bandwidth for size in sizes)


def _kernels(share: LayerSizes) -> float:
    """Kernels in a layer, against a dense one without adapters."""
    unusual = bool(share.state) or isinstance(share.spec.mixer, LatentAttention)
    return sum(map(bool, share.spec)) / 2 + bool(share.experts) + unusual + 0.5 * bool(share.shape.lora_rank)


def _launch_seconds(machine: Machine, share: LayerSizes, sequence_parallel: bool) -> float:
    """A collective, or an expert that runs by itself, costs the host about a quarter of a plain layer."""
    layout = share.layout
    collectives = 0 if layout.tp == 1 else 4 if sequence_parallel else 2
    collectives += 4 * (layout.cp > 1 and share.heads > 0) + 4 * (layout.ep > 1 and share.experts > 0)
    experts = share.experts * _ungrouped(machine)
    return machine.hardware.launch_seconds * (_kernels(share) + (collectives + experts) / 4)


def _tp_group(machine: Machine, share: RankSizes) -> tuple[int, int]:
    return machine.spread(share.tp, 1, share.tp)
