"""Seconds for one DP replica's passes through a whole model: an update, micro-batches, or a decode step."""

from ..dataflow.workload import MicroBatchSizes
from ..geometry.layout import Layout, Placement
from ..geometry.rank_sizes import RankSizes
from ..shapes.model import ModelShape
from .layer_time import decode_layer_seconds, draw_seconds, head_seconds, layer_seconds
from .machine import Machine

OPTIMIZER_BYTES = 40  # moved per trained element: the gradient's norm and reset, and AdamW's update
TENSORS_PER_LAYER = 8


def adds_in_place(machine: Machine, shape: ModelShape, at: Placement) -> bool:
    """Whether products add their weights' gradients to the sums themselves."""
    widens = machine.builtin_gpu and not machine.lacks("float32_products")
    return (machine.dtype_bytes == 4 or widens) and shape.splittable and not at.shards_weights


def update_seconds(machine: Machine, part: RankSizes, batches: MicroBatchSizes, at: Placement) -> float:
    """One mini-batch: a pipeline flush, the reduction of gradients and the optimizer's step."""
    layout = at.layout
    seconds = pipeline_seconds(machine, part, batches, at, backward=True)
    trained = max(stage.trained for stage, _ in part.kinds)
    gradient_bytes = trained * machine.engine.gradient_bytes
    if at.zero < 3:
        group = machine.spread(layout.dp, layout.tp, layout.size)
        reduction = 2 * machine.gather_seconds(gradient_bytes, group)
        if at.zero and machine.gpu and machine.engine.scatters_gradients:
            reduction = machine.scatter_seconds(gradient_bytes, group)
        # Only the last micro-batch's backward pass can hide it.
        seconds += machine.exposed(reduction, 2 / 3 * seconds / (batches.passes + layout.pp - 1))
        if at.zero == 1:
            seconds += machine.all_gather_seconds(trained * machine.dtype_bytes, group)
        if at.zero == 1 and not machine.gpu:
            # Each tensor is gathered by itself, with two copies, and gloo takes as long as for an all-reduce.
            tensors = TENSORS_PER_LAYER * max(stage.layers for stage, _ in part.kinds)
            seconds += tensors * machine.gather_seconds(0, group)
            seconds += machine.gather_seconds(trained * machine.dtype_bytes, group)
            seconds += 3 * trained * machine.dtype_bytes / machine.bandwidth
    shape = part.shape
    if layout.pp > 1 and shape.tied and not shape.labels and not shape.lora_rank:
        embedding = part.outputs * shape.hidden * machine.engine.gradient_bytes
        # Both ends send their gradient. A GPU's link carries the two directions at once.
        seconds += (2 - machine.gpu) * machine.send_seconds(embedding, layout.size > machine.devices_per_node)
    return seconds + OPTIMIZER_BYTES * trained / (layout.dp if at.zero else 1) / machine.bandwidth


def pipeline_seconds(
    machine: Machine, part: RankSizes, batches: MicroBatchSizes, at: Placement, backward: bool
) -> float:
    """The first micro-batch crosses every stage, and the rest follow at the pace of the slowest."""
    layout = at.layout
    split = at.sequence_parallel and layout.tp > 1
    layer = layer_seconds(machine, part, batches.tokens, batches.pairs, split)
    head = head_seconds(machine, part, batches.scored)
    per_layer, per_head = layer.forward, head.forward
    if backward:
        per_layer += layer.backward + at.recompute * layer.forward
        per_head += head.backward
    activation = batches.tokens * part.shape.hidden * machine.dtype_bytes / (layout.tp if split else 1)
    hop = _hop_seconds(machine, layout, activation) * (1 + backward) * machine.engine.virtual_stages
    group = machine.spread(layout.dp, layout.tp, layout.size)

    total = slowest = 0.0
    for stage, count in part.kinds:
        seconds = stage.layers * per_layer + stage.last * per_head + hop
        seconds += machine.serial(machine.hardware.pass_seconds) * (1 + 2 * backward)
        dense = not (machine.gpu or part.shape.lora_rank or adds_in_place(machine, part.shape, at))
        if backward and stage.first and dense:
            # The embedding's gradient starts as a whole table of zeros, which is added to a tied head's.
            touches = 4 if stage.last and part.shape.tied else 1
            seconds += touches * part.embedding * machine.dtype_bytes / machine.bandwidth
        if at.shards_weights:
            # Every pass gathers each layer's weights, and every backward pass scatters its gradients.
            units = stage.layers + 1
            traffic = machine.all_gather_seconds(stage.weights * machine.dtype_bytes / units, group)
            if backward:
                gradients = stage.trained * machine.engine.gradient_bytes / units
                traffic = 2 * traffic + machine.scatter_seconds(gradients, group)
            seconds += machine.exposed(units * traffic, seconds)
            seconds += (1 + 2 * backward) * 2 * stage.weights * machine.dtype_bytes / machine.bandwidth
            if not machine.gpu:  # FSDP's hooks cost about as much as issuing a layer twice
                seconds += (1 + 2 * backward) * 2 * units * machine.serial(machine.hardware.launch_seconds)
        if backward and (not at.shards_weights or not machine.gpu):
            # Each micro-batch's gradient is added to the float32 sum.
            apart = 0 if adds_in_place(machine, part.shape, at) else machine.dtype_bytes
            seconds += stage.trained * (apart + 8) / machine.bandwidth
        total, slowest = total + count * seconds, max(slowest, seconds)
    return batches.passes * slowest + (total - slowest) / machine.engine.virtual_stages


def token_seconds(
    machine: Machine, part: RankSizes, layout: Layout, sequences: float, context: float
) -> float:
    """One more token for every live sequence. A pipeline keeps a group of them in flight per stage."""
    groups = min(layout.pp, sequences)
    batch = sequences / groups
    layer = decode_layer_seconds(machine, part, batch, context)
    head = draw_seconds(machine, part, batch)
    hop = _hop_seconds(machine, layout, batch * part.shape.hidden * machine.dtype_bytes)
    stages = [(stage.layers * layer + stage.last * head + hop, count) for stage, count in part.kinds]
    return max(sum(seconds * count for seconds, count in stages), groups * max(stages)[0])


def _hop_seconds(machine: Machine, layout: Layout, size_bytes: float) -> float:
    """Handing activations to the next stage, which the host issues even between CUDA graphs."""
    if layout.pp == 1:
        return 0.0
    send = machine.send_seconds(size_bytes, layout.size > machine.devices_per_node)
    return send + machine.hardware.launch_seconds / 4
