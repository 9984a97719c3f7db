"""Seconds for one pass of one rank through a layer or the head."""

from functools import lru_cache
from typing import NamedTuple

from ..engines.builtin import GRAPH_ROWS, KEPT_LOGITS, SMALL_WEIGHT
from ..geometry.rank_sizes import RankSizes
from ..shapes.model import ModelShape
from .machine import Machine

# Reads and writes of an activation by the norms, residuals, rotary embedding and FFN gate of a layer.
HIDDEN_TOUCHES, HEAD_TOUCHES, FFN_TOUCHES = 10, 4, 3
LOGIT_TOUCHES = 4  # float32 passes over the logits, for a softmax or a draw
SCORE_TOUCHES = 8  # passes over the attention scores, where attention is not fused
ATTENTION_TOUCHES = 4  # of queries and keys, which stand for values and results too, by a GPU's kernel


class PassSeconds(NamedTuple):
    forward: float
    backward: float


def product_seconds(
    machine: Machine, tokens: float, inputs: int, outputs: int, matrices: float = 1, stock: bool = False
) -> float:
    """Tokens through weight matrices: bound by reading the weights when few, and by arithmetic when many."""
    weights = matrices * inputs * outputs / machine.bandwidth
    activations = tokens * (inputs + outputs) / machine.activation_bandwidth
    stock = stock or inputs * outputs < SMALL_WEIGHT
    flops = machine.flops * (machine.hardware.stock_matmul_share if stock else 1)
    return machine.hardware.product_seconds + machine.roofline(
        2 * tokens * inputs * outputs / flops, (weights + activations) * machine.dtype_bytes
    )


def attention_seconds(machine: Machine, share: RankSizes, tokens: float, pairs: float) -> float:
    """Over whole sequences, in which queries meet keys `pairs` times."""
    flops, seconds = 4 * pairs * share.query, machine.hardware.attention_seconds
    if machine.hardware.bare_kernels:
        touched = ATTENTION_TOUCHES * tokens * (share.query + share.key)
        seconds += touched * machine.dtype_bytes / machine.bandwidth
    if machine.engine.attention == "fused" and not _masks_attention(machine, share):
        return seconds + flops / machine.attention_flops
    scores = 2 * pairs * share.query / share.shape.head_dim * machine.dtype_bytes
    return seconds + 2 * flops / machine.flops + SCORE_TOUCHES * scores / machine.bandwidth


def decode_attention_seconds(machine: Machine, share: RankSizes, keys: float) -> float:
    """One query of each sequence against its cache, which holds `keys` tokens over all of them."""
    hardware = machine.hardware
    width = share.key + (machine.overheads.grouped_queries - 1) * (share.query - share.key)
    return hardware.attention_seconds + machine.roofline(
        4 * keys * share.query / (machine.peak_flops * hardware.decode_attention_efficiency),
        2 * keys * width * machine.cache_dtype_bytes / machine.cache_bandwidth,
    )


@lru_cache(maxsize=1 << 16)
def layer_seconds(
    machine: Machine, share: RankSizes, tokens: float, pairs: float, sequence_parallel: bool
) -> PassSeconds:
    """Whole sequences through a layer, issued kernel by kernel."""
    products, rest, traffic = _layer_parts(machine, share, tokens, sequence_parallel)
    attention = attention_seconds(machine, share, tokens, pairs)
    launch = _launch_seconds(machine, share, sequence_parallel) * machine.overheads.launch
    # Backward finds the gradients of inputs and, unless they are frozen, of weights. Fused attention
    # computes its scores again.
    backward = products * (1 if share.shape.lora_rank else 2) + 2 * rest + traffic
    backward += attention * {"fused": 2.5, "stored": 2, "recomputed": 3}[machine.engine.attention]
    forward = products + rest + traffic + attention
    return PassSeconds(machine.issued(forward, launch), machine.issued(backward, 2 * launch))


def decode_layer_seconds(machine: Machine, share: RankSizes, sequences: float, context: float) -> float:
    """One new token of each sequence through a layer, against `context` cached tokens."""
    attention = decode_attention_seconds(machine, share, sequences * context)
    graphed = has_graphs(machine, share.shape) and sequences <= GRAPH_ROWS
    seconds = sum(_layer_parts(machine, share, sequences, False, graphed)) + attention
    if graphed:
        return seconds
    return machine.issued(seconds, _launch_seconds(machine, share, False) * machine.overheads.decode_launch)


def has_graphs(machine: Machine, shape: ModelShape) -> bool:
    """Whether decode steps are recorded as CUDA graphs."""
    able = machine.gpu and machine.engine.cuda_graphs and not machine.lacks("paged_attention")
    return able and (shape.splittable or not machine.builtin_gpu)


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
    seconds += LOGIT_TOUCHES * 4 * logits / machine.bandwidth + _end_seconds(machine)
    hardware, overheads = machine.hardware, machine.overheads
    host = sequences * hardware.sample_seconds * overheads.sampling
    return seconds + machine.serial(host + hardware.launch_seconds * overheads.scheduling)


def _masks_attention(machine: Machine, share: RankSizes) -> bool:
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
    machine: Machine, share: RankSizes, tokens: float, sequence_parallel: bool, graphed: bool = False
) -> tuple[float, float, float]:
    """Seconds in matrix products, in the kernels between them, and in tensor-parallel traffic."""
    shape = share.shape
    routed, matrices = tokens * share.ffn_passes, 1.0
    if share.experts and graphed and _ungrouped(machine):  # fixed shapes: every token meets every expert
        routed, matrices = tokens * share.experts, share.experts
    elif share.experts:
        matrices = share.experts * (1 - (1 - shape.active_experts / shape.experts) ** tokens)
    stock = not shape.splittable
    products = sum(product_seconds(machine, tokens, *sides, 1, stock) for sides in share.products[:2])
    stock = stock or bool(share.experts)
    products += sum(product_seconds(machine, routed, *sides, matrices, stock) for sides in share.products[2:])

    touched = tokens * HIDDEN_TOUCHES * shape.hidden / (share.tp if sequence_parallel else 1)
    touched += tokens * HEAD_TOUCHES * (share.query + share.key) + routed * FFN_TOUCHES * share.products[2][1]
    if share.experts:  # tokens are gathered for their experts, and scattered back
        touched += 4 * routed * shape.hidden
    if shape.lora_rank:  # an adapter reads a product's input, and adds to its output
        touched += tokens * sum(inputs + 4 * outputs for inputs, outputs in share.products)
    rest = touched * machine.dtype_bytes / machine.activation_bandwidth * machine.elementwise_passes
    rest += machine.kernel_seconds * _kernels(share)

    sent = tokens * shape.hidden * machine.dtype_bytes, _tp_group(machine, share)
    if sequence_parallel:
        return products, rest, 2 * (machine.scatter_seconds(*sent) + machine.all_gather_seconds(*sent))
    return products, rest, 4 * machine.gather_seconds(*sent)


def _kernels(share: RankSizes) -> float:
    """Kernels in a layer, against a dense one without adapters."""
    return 1 + bool(share.experts) + 0.5 * bool(share.shape.lora_rank)


def _launch_seconds(machine: Machine, share: RankSizes, sequence_parallel: bool) -> float:
    """A collective, or an expert that runs by itself, costs the host about a quarter of a plain layer."""
    collectives = 0 if share.tp == 1 else 4 if sequence_parallel else 2
    experts = share.experts * _ungrouped(machine)
    return machine.hardware.launch_seconds * (_kernels(share) + (collectives + experts) / 4)


def _tp_group(machine: Machine, share: RankSizes) -> tuple[int, int]:
    return machine.spread(share.tp, 1, share.tp)
