"""Seconds for one DP replica's passes through a whole model: an update, micro-batches, or a decode step."""

from ..dataflow.workload import MicroBatchSizes
from ..geometry.layout import Layout, Placement
from ..geometry.rank_sizes import RankSizes, StageSizes, sharded_elements
from ..shapes.model import ModelShape
from .layer_time import decode_layer_seconds, draw_seconds, head_seconds, layer_seconds, scheduling_seconds
from .machine import Machine

OPTIMIZER_BYTES = 40  # moved per trained element: the gradient's norm and reset, and AdamW's update
TENSORS_PER_LAYER = 8
PREFETCHED_OVERLAP = 0.9  # assumed: NCCL's kernels take the rest from the products beside them


def adds_in_place(machine: Machine, shape: ModelShape, at: Placement) -> bool:
    """Whether products add their weights' gradients to the sums themselves."""
    widens = machine.builtin_gpu and not machine.lacks("float32_products")
    return (machine.dtype_bytes == 4 or widens) and shape.splittable and not at.shards_weights


def update_seconds(machine: Machine, part: RankSizes, batches: MicroBatchSizes, at: Placement) -> float:
    """One mini-batch: a pipeline flush, the reduction of gradients and the optimizer's step."""
    layout = at.layout
    seconds = pipeline_seconds(machine, part, batches, at, backward=True)
    fullest = max((stage for stage, _ in part.kinds), key=lambda stage: stage.trained)
    trained, passes_seconds = fullest.trained, seconds
    for group, elements in (
        _by_copies(machine, layout, trained, fullest.routed_trained) if at.zero < 3 else ()
    ):
        gradient_bytes = elements * machine.engine.gradient_bytes
        reduction = 2 * machine.gather_seconds(gradient_bytes, group)
        if at.zero and machine.gpu and machine.engine.scatters_gradients:
            reduction = machine.scatter_seconds(gradient_bytes, group)
        # Only the last micro-batch's backward pass can hide it.
        hiding = 2 / 3 * passes_seconds / (batches.passes + layout.pp - 1) * elements / max(1, trained)
        seconds += machine.exposed(reduction, hiding)
        if at.zero == 1:
            seconds += machine.all_gather_seconds(elements * machine.dtype_bytes, group)
        if at.zero == 1 and not machine.gpu:
            # Each tensor is gathered by itself, with two copies, and gloo takes as long as for an all-reduce.
            tensors = TENSORS_PER_LAYER * max(stage.layers for stage, _ in part.kinds)
            seconds += tensors * machine.gather_seconds(0, group)
            seconds += machine.gather_seconds(elements * machine.dtype_bytes, group)
            seconds += 3 * elements * machine.dtype_bytes / machine.bandwidth
    shape = part.shape
    if layout.pp > 1 and shape.tied and not shape.labels and not shape.lora_rank:
        embedding = part.outputs * shape.hidden * machine.engine.gradient_bytes
        # Both ends send their gradient. A GPU's link carries the two directions at once.
        seconds += (2 - machine.gpu) * machine.send_seconds(embedding, layout.size > machine.devices_per_node)
    return (
        seconds
        + OPTIMIZER_BYTES
        * (sharded_elements(fullest, layout, True) if at.zero else trained)
        / machine.bandwidth
    )


def pipeline_seconds(
    machine: Machine, part: RankSizes, batches: MicroBatchSizes, at: Placement, backward: bool
) -> float:
    """The first micro-batch crosses every stage, and the rest follow at the pace of the slowest."""
    layout = at.layout
    split = at.sequence_parallel and layout.tp > 1
    head, per_layer = head_seconds(machine, part, batches.scored / layout.cp), {}
    for kind in part.layers:
        layer = layer_seconds(
            machine, kind, batches.tokens, batches.pairs, split, batches.rescanned, at.shards_weights
        )
        per_layer[kind] = layer.forward
        if backward:
            per_layer[kind] += layer.recomputed_backward if at.recompute else layer.backward
        if kind.experts:
            per_layer[kind] *= machine.overheads.experts
    per_head = head.forward + backward * head.backward
    activation = (
        batches.tokens / layout.cp * part.shape.hidden * machine.dtype_bytes / (layout.tp if split else 1)
    )
    hop = _hop_seconds(machine, layout, activation) * (1 + backward) * layout.vpp

    total = slowest = 0.0
    for stage, count in part.kinds:
        seconds = sum(number * per_layer[kind] for kind, number in stage.mix) + stage.last * per_head + hop
        seconds += machine.serial(machine.hardware.pass_seconds) * (1 + 2 * backward)
        dense = not (machine.gpu or part.shape.lora_rank or adds_in_place(machine, part.shape, at))
        if backward and stage.first and dense:
            # The embedding's gradient starts as a whole table of zeros, which is added to a tied head's.
            touches = 4 if stage.last and part.shape.tied else 1
            seconds += touches * part.embedding * machine.dtype_bytes / machine.bandwidth
        if at.shards_weights:
            units = stage.layers + 1
            seconds += _sharding_seconds(machine, part.shape, stage, at, seconds, batches.passes, backward)
            seconds += (1 + 2 * backward) * 2 * stage.weights * machine.dtype_bytes / machine.bandwidth
            if not machine.gpu:  # FSDP's hooks cost about as much as issuing a layer twice
                seconds += (1 + 2 * backward) * 2 * units * machine.serial(machine.hardware.launch_seconds)
        if backward and (not at.shards_weights or at.defer_reduction or not machine.gpu):
            # Each micro-batch's gradient is added to the float32 sum.
            apart = 0 if adds_in_place(machine, part.shape, at) else machine.dtype_bytes
            seconds += stage.trained * (apart + 8) / machine.bandwidth
        total, slowest = total + count * seconds, max(slowest, seconds)
    # Interleaving fills a pipeline chunk by chunk, but a micro-batch still crosses all of the model.
    filled = batches.passes * slowest + (total - slowest) / layout.vpp
    crossing = total + (batches.passes - 1) * slowest / layout.vpp
    return max(filled, crossing) * machine.overheads.passes


def _sharding_seconds(
    machine: Machine,
    shape: ModelShape,
    stage: StageSizes,
    at: Placement,
    compute_seconds: float,
    passes: float,
    backward: bool,
) -> float:
    """What ZeRO 3's traffic adds to one of that many passes of a stage.

    Every pass gathers each layer's weights. Every backward pass scatters its gradients, or else the last one does.
    """
    layout = at.layout
    units = stage.layers + 1
    gathering = 0.0
    for group, elements in _by_copies(machine, layout, stage.weights, stage.routed):
        gathering += units * machine.all_gather_seconds(elements * machine.dtype_bytes / units, group)
    scattering = 0.0
    for group, elements in _by_copies(machine, layout, stage.trained, stage.routed_trained):
        scattering += units * machine.scatter_seconds(elements * machine.engine.gradient_bytes / units, group)
    overlap = machine.engine.overlap
    if machine.engine.prefetches and shape.splittable:
        # Nothing hides the gather of the embedding and the head, nor that of each chunk's first layer.
        overlap = PREFETCHED_OVERLAP * max(0.0, 1 - (1 + layout.vpp) / units)
    if not backward:
        return machine.exposed(gathering, compute_seconds, overlap)
    reducing = machine.exposed(2 * gathering + scattering, compute_seconds, overlap)
    if not at.defer_reduction:
        return reducing
    others = machine.exposed(2 * gathering, compute_seconds, overlap)
    return others + (reducing - others) / max(1.0, passes)


def token_seconds(
    machine: Machine,
    part: RankSizes,
    layout: Layout,
    sequences: float,
    context: float,
    graphs: bool = True,
    drafts: float = 0,
) -> float:
    """A decode step of every live sequence, with its `drafts`. A pipeline keeps a group in flight per stage."""
    groups = min(layout.pp, sequences)
    batch = sequences / groups
    rows = batch * (1 + drafts)
    layers = {
        kind: decode_layer_seconds(machine, kind, batch, context, graphs, drafts) for kind in part.layers
    }
    head = draw_seconds(machine, part, rows) + scheduling_seconds(machine, batch)
    hop = _hop_seconds(machine, layout, rows * part.shape.hidden * machine.dtype_bytes)
    stages = [
        (sum(number * layers[kind] for kind, number in stage.mix) + stage.last * head + hop, count)
        for stage, count in part.kinds
    ]
    return max(sum(seconds * count for seconds, count in stages), groups * max(stages)[0])


def _by_copies(
    machine: Machine, layout: Layout, elements: int, routed: int
) -> list[tuple[tuple[int, int], int]]:
    """Each group of ranks that hold the same weights, and how many of the elements those are."""
    dense = machine.spread(layout.copies, layout.tp, layout.size)
    if layout.ep == 1:
        return [(dense, elements)]
    return [
        (dense, elements - routed),
        (machine.spread(layout.expert_copies, layout.ep, layout.size), routed),
    ]


def _hop_seconds(machine: Machine, layout: Layout, size_bytes: float) -> float:
    """Handing activations to the next stage, which the host issues even between CUDA graphs."""
    if layout.pp == 1:
        return 0.0
    send = machine.send_seconds(size_bytes, layout.size > machine.devices_per_node)
    return send + machine.hardware.launch_seconds / 4
