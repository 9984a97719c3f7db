"""What a profile measures: small calls on cut-down copies of the job's models, and bare messages.

Each probe also says what the estimator expects of it, so fitting needs no formulas of its own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from planner.dataflow.graph import CallKind, CallWorkload
from planner.estimator.call_time import call_seconds
from planner.estimator.machine import Machine
from planner.geometry.layout import Layout, Placement
from planner.geometry.rank_sizes import rank_sizes
from planner.geometry.shards import layout_problem
from planner.hardware.cluster import Cluster
from planner.shapes.model import ModelShape

SMALL_VOCAB = 512
NEW_TOKENS = 8


@dataclass(frozen=True)
class ProbeLimits:
    """Bounds on a probe, which hold its time and memory whatever the model's size."""

    layer_weights: int  # a wider layer is narrowed
    head_weights: int
    body_weights: int  # layers are stacked up to this, so that their weights do not stay in a cache
    tokens: int  # of a large micro-batch
    rows: int  # of a large decode step
    message_bytes: int


CPU_LIMITS = ProbeLimits(2**24, 2**25, 2**25, 512, 32, 2**25)


def limits_for(cluster: Cluster) -> ProbeLimits:
    if cluster.hardware.kind == "cpu":
        return CPU_LIMITS
    weights = int(cluster.hardware.memory_gib * 2**30) // 96  # training takes 18 bytes for each
    return ProbeLimits(weights, weights // 2, weights, 8192, 256, 2**28)


@dataclass(frozen=True)
class CallProbe:
    """A call that `copies` neighbouring meshes run at the same moment, so that they contend as in a plan."""

    shape: ModelShape
    kind: CallKind
    work: CallWorkload
    at: Placement
    copies: int = 1

    @property
    def devices(self) -> range:
        return range(self.copies * len(self.at.devices))

    def predict(self, machine: Machine) -> float:
        return call_seconds(machine, self.kind, self.shape, self.work, self.at)


@dataclass(frozen=True)
class MessageProbe:
    """A send goes from the first device to the last. `offload` is a trip to the host and back."""

    kind: Literal["all_reduce", "send", "offload"]
    size_bytes: int
    devices: range

    def predict(self, machine: Machine) -> float:
        size = len(self.devices)
        if self.kind == "all_reduce":
            return 2 * machine.gather_seconds(self.size_bytes, machine.spread(size, 1, size))
        if self.kind == "send":
            return machine.send_seconds(self.size_bytes, self.devices[-1] >= machine.devices_per_node)
        return 2 * machine.host_seconds(self.size_bytes)


Probe = CallProbe | MessageProbe


def message_probes(cluster: Cluster, limits: ProbeLimits) -> list[MessageProbe]:
    node, found = cluster.devices_per_node, []
    large = limits.message_bytes
    for count in sorted({min(2, node), node, cluster.size} - {1}):
        found += [MessageProbe("all_reduce", size, range(count)) for size in (2**12, large // 32, large)]
        found.append(MessageProbe("send", large, range(count)))
    return [*found, MessageProbe("offload", large, range(node))]


def call_probes(shape: ModelShape, cluster: Cluster, limits: ProbeLimits) -> Iterator[CallProbe]:
    """Those on one replica are adjacent, and the most telling come first."""
    body, head = cut_down(shape, limits)
    node, tokens, rows = cluster.devices_per_node, limits.tokens, limits.rows
    long = min(2 * tokens, shape.max_positions or 2 * tokens)
    few, many, one = _passes(2, tokens // 16), _passes(8, tokens // 8), _work(1, long // 2, long // 2)
    narrow, wide = _work(4, 8, NEW_TOKENS), _work(rows, 2, NEW_TOKENS)
    deep = _work(1, long // 4, 2 * NEW_TOKENS, samples=rows)

    def on(
        model: ModelShape, layout: Layout, copies: int, **calls: Sequence[CallWorkload]
    ) -> Iterator[CallProbe]:
        if layout_problem(model, layout):
            return
        for kind, works in calls.items():
            for work in works:
                # Several passes an update tell the cost of a pass from that of the optimizer.
                budget = tokens // 8 if work is several else 4 * tokens
                at = Placement(range(layout.size), layout, micro_batch_tokens=budget)
                yield CallProbe(model, kind, work, at, copies)  # type: ignore[arg-type]

    several, half = _passes(3, tokens // 10), _passes(4, tokens // 8)
    yield from on(
        body,
        Layout(),
        node,
        generate=[narrow, wide, deep],
        infer=[few, many, one],
        train=[few, several, many],
    )
    yield from on(head, Layout(), node, generate=[narrow, wide], infer=[half], train=[few, several, half])
    if cluster.hardware.kind == "cpu" and cluster.hardware.cores > 1:  # one worker with all the cores
        yield from on(body, Layout(), 1, generate=[narrow, wide], infer=[many], train=[few, many])
        yield from on(head, Layout(), 1, generate=[narrow, wide], train=[few, half])
    for tp in (2, 4, 8):
        if node % tp == 0:
            yield from on(body, Layout(tp=tp), node // tp, generate=[narrow, wide], train=[few, many])
    if node > 1:
        yield from on(body, Layout(dp=node), 1, train=[half])


def plain_shape(shape: ModelShape) -> ModelShape:
    """As a language model on our own decoder, with plain layers and no adapters."""
    vocab = shape.vocab or SMALL_VOCAB
    return replace(
        shape,
        vocab=vocab,
        labels=0,
        lora_rank=0,
        lora_targets=(),
        splittable=True,
        stock_tensors=(),
        stack=(),
    )


def cut_down(shape: ModelShape, limits: ProbeLimits) -> tuple[ModelShape, ModelShape]:
    """A few layers with next to no vocabulary, and one layer with the embedding and the head."""
    vocab, shape = shape.vocab, replace(shape, vocab=SMALL_VOCAB)
    while (weights := rank_sizes(shape, Layout()).layer_weights) > limits.layer_weights:
        shape = _narrower(shape)
    layers = min(shape.layers, 8, max(1, limits.body_weights // weights))
    vocab = min(vocab, limits.head_weights // shape.hidden)
    return replace(shape, layers=layers), replace(shape, layers=1, vocab=vocab)


def _narrower(shape: ModelShape) -> ModelShape:
    """Half the experts, or half of every width. Heads keep their size."""
    if shape.experts > 8:
        experts = shape.experts // 2
        return replace(shape, experts=experts, active_experts=min(shape.active_experts, experts))
    group = shape.heads // shape.kv_heads
    kv_heads, group = (shape.kv_heads // 2, group) if shape.kv_heads > 1 else (1, max(1, group // 2))
    hidden, ffn = (max(8, width // 16 * 8) for width in (shape.hidden, shape.ffn))
    return replace(shape, hidden=hidden, ffn=ffn, heads=kv_heads * group, kv_heads=kv_heads)


def _passes(sequences: int, length: int) -> CallWorkload:
    """Half of each sequence is a prompt, and those differ in length as real ones do."""
    half = length // 2
    return CallWorkload(sequences, 1, half, half, half + half // 4, half)


def _work(prompts: int, prompt_tokens: int, response_tokens: int, samples: int = 1) -> CallWorkload:
    return CallWorkload(prompts, samples, prompt_tokens, response_tokens, prompt_tokens, response_tokens)
