"""The NCCL communicators that a call uses. Each keeps buffers on its GPUs from its first collective on."""

from ..dataflow.graph import Call
from ..geometry.layout import Placement
from ..shapes.model import ModelShape

# Assumed: NCCL takes 0.5 to 0.7 GB where it uses all of NVLink's channels. The world's is part of `reserved_gib`.
COMMUNICATOR_BYTES = 0.6e9

# On any one device, equal keys are the same group: its stride, its size, where its pattern starts, its traffic.
CommunicatorKey = tuple[int, int, int, str]


def communicator_keys(call: Call, shape: ModelShape, at: Placement) -> frozenset[CommunicatorKey]:
    """Those of a call on the built-in engines."""
    layout, trains = at.layout, call.kind == "train"
    tp, pp, stage = layout.tp, layout.pp, layout.stage_size
    groups = [(1, tp, "collectives"), (tp, layout.cp, "collectives"), (1, layout.ep, "collectives")]
    groups += [(stage, pp, "onwards"), (stage, pp, "back")]
    if trains or at.zero == 3:
        groups += [
            (tp, layout.copies, "collectives"),
            (layout.expert_ranks, layout.expert_copies, "collectives"),
        ]
    # For the gradients of what TP ranks share, such as norms; or to keep generating replicas in step.
    if (trains and at.zero and tp > 1) or (call.kind == "generate" and layout.shares_experts):
        groups.append((1, stage, "collectives"))
    if trains and shape.tied and pp > 1:
        groups.append((stage * (pp - 1), 2, "collectives"))
    return frozenset(
        (stride, size, at.devices.start % (stride * size), kind) for stride, size, kind in groups if size > 1
    )
