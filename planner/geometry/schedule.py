"""The order of a pipeline's passes: one forward, one backward, with Megatron's interleaving (Narayanan et al., 2021).

With a `vpp` above 1, a stage holds that many chunks of layers, and a micro-batch goes round the stages once for each.
Micro-batches go in waves of at least `pp`, and a wave takes one chunk after another. Any number of them will do.
"""

from collections import deque
from functools import lru_cache
from typing import NamedTuple

from .layout import Layout
from .shards import even_split

# What passes take on the timeline.
FORWARD_TICKS = 1
BACKWARD_TICKS = 2


class StagePass(NamedTuple):
    """One micro-batch through one chunk of a stage's layers, in one direction."""

    is_forward: bool
    micro_batch: int
    chunk: int

    @property
    def ticks(self) -> int:
        return FORWARD_TICKS if self.is_forward else BACKWARD_TICKS


class TimedPass(NamedTuple):
    step: StagePass
    end: int  # in ticks
    arrival: int | None  # when the pass that feeds it ends on a neighbour; None if it takes no message


def waves(count: int, pp: int) -> list[range]:
    """As many as have `pp` micro-batches, since a smaller one would leave stages idle. The largest come first."""
    number = max(1, count // pp)
    return [even_split(count, number, wave) for wave in range(number)]


def held_passes(layout: Layout, stage: int, count: int) -> int:
    """In training on `count` micro-batches: the most forward passes whose activations a stage holds at once.

    Each is that of one chunk.
    """
    later_stages = layout.pp - 1 - stage
    if layout.vpp == 1:
        return min(count, later_stages + 1)
    # Running twice as far ahead as it must, a stage computes another pass while a message travels.
    ahead = (layout.vpp - 1) * len(waves(count, layout.pp)[0]) + 2 * later_stages
    return min(count * layout.vpp, ahead + 1)


def stage_passes(layout: Layout, stage: int, count: int, trains: bool) -> list[StagePass]:
    """All that a stage runs for `count` micro-batches, in order. Each chunk takes them in their own order."""
    forward = []
    backward = []
    for wave in waves(count, layout.pp):
        for chunk in range(layout.vpp):
            for number in wave:
                forward.append(StagePass(True, number, chunk))
                backward.append(StagePass(False, number, layout.vpp - 1 - chunk))
    if not trains:
        return forward
    held = held_passes(layout, stage, count)
    order = forward[:held]
    for turn, step in enumerate(backward):
        order.append(step)
        if held + turn < len(forward):
            order.append(forward[held + turn])
    return order


def feeding_pass(layout: Layout, stage: int, step: StagePass) -> tuple[int, StagePass] | None:
    """The stage and the pass whose result this one takes. None at the end of the model where its direction starts."""
    return _neighbour(layout, stage, step, -1 if step.is_forward else 1)


def fed_pass(layout: Layout, stage: int, step: StagePass) -> tuple[int, StagePass] | None:
    """The stage and the pass that take this one's result. None at the end of the model where its direction stops."""
    return _neighbour(layout, stage, step, 1 if step.is_forward else -1)


@lru_cache(maxsize=16)
def pipeline_timeline(layout: Layout, count: int, trains: bool) -> tuple[tuple[TimedPass, ...], ...]:
    """Each stage's passes, with their times if all chunks and micro-batches were alike and messages took none."""
    waiting = [deque(stage_passes(layout, stage, count, trains)) for stage in range(layout.pp)]
    timelines: list[list[TimedPass]] = [[] for _ in waiting]
    ends: dict[tuple[int, StagePass], int] = {}
    while any(waiting):
        ended_before = len(ends)
        for stage, (steps, timeline) in enumerate(zip(waiting, timelines, strict=True)):
            while steps:
                source = feeding_pass(layout, stage, steps[0])
                if source is not None and source not in ends:
                    break
                step = steps.popleft()
                arrival = None if source is None else ends[source]
                free = timeline[-1].end if timeline else 0
                ends[stage, step] = max(free, arrival or 0) + step.ticks
                timeline.append(TimedPass(step, ends[stage, step], arrival))
        assert len(ends) > ended_before, f"The stages of {layout} wait for each other."
    return tuple(map(tuple, timelines))


def _neighbour(layout: Layout, stage: int, step: StagePass, direction: int) -> tuple[int, StagePass] | None:
    chunk, other = divmod(step.chunk * layout.pp + stage + direction, layout.pp)
    if not 0 <= chunk < layout.vpp:
        return None
    return other, StagePass(step.is_forward, step.micro_batch, chunk)
