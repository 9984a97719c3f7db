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
    dp, tp, pp, trains = at.layout.dp, at.layout.tp, at.layout.pp, call.kind == "train"
    groups = [(1, tp, "collectives"), (dp * tp, pp, "onwards"), (dp * tp, pp, "back")]
    if trains or at.zero == 3:
        groups.append((tp, dp, "collectives"))
    if trains and at.zero and tp > 1:  # for the gradients of what TP ranks share, such as norms
        groups.append((1, dp * tp, "collectives"))
    if trains and shape.tied and pp > 1:
        groups.append((dp * tp * (pp - 1), 2, "collectives"))
    return frozenset(
        (stride, size, at.devices.start % (stride * size), kind) for stride, size, kind in groups if size > 1
    )
