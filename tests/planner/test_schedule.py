from itertools import accumulate, product

import pytest

from planner.geometry import schedule, shards
from planner.geometry.layout import Layout
from planner.geometry.rank_sizes import rank_sizes
from planner.shapes.catalog import known_config
from planner.shapes.model import ModelShape


def test_the_order_is_megatrons():
    """Figure 4 of Narayanan et al. (2021), for its last device. Capitals are the second chunk."""
    names = []
    for is_forward, number, chunk in schedule.stage_passes(Layout(pp=4, vpp=2), 3, 8, trains=True):
        letter = "f" if is_forward else "b"
        names.append(f"{letter.upper() if chunk else letter}{number + 1}")
    wanted = "f1 f2 f3 f4 F1 B1 F2 B2 F3 B3 F4 B4 f5 b1 f6 b2 f7 b3 f8 b4 F5 B5 F6 B6 F7 B7 F8 B8 b5 b6 b7 b8"
    assert names == wanted.split()


@pytest.mark.parametrize(("pp", "vpp"), list(product([2, 3, 4, 8], [1, 2, 3])))
def test_any_number_of_micro_batches_has_the_bubble_and_the_activations_that_are_stated(pp, vpp):
    layout = Layout(pp=pp, vpp=vpp)
    for count, trains in product(range(1, 3 * pp + 2), (True, False)):
        timelines = schedule.pipeline_timeline(layout, count, trains)
        # With fewer micro-batches than stages, the last follows the first through every chunk.
        passes = count * vpp + pp - 1 if count >= pp else pp * vpp + count - 1
        assert max(timeline[-1].end for timeline in timelines) == passes * (3 if trains else 1)
        for stage, timeline in enumerate(timelines):
            steps = [timed.step for timed in timeline]
            assert sorted(steps) == sorted(product({True, not trains}, range(count), range(vpp)))
            if trains:
                held = accumulate(1 if step.is_forward else -1 for step in steps)
                assert max(held) == schedule.held_passes(layout, stage, count)


def test_chunks_are_dealt_to_the_stages_in_turn():
    shape = ModelShape.from_config(known_config("deepseek-ai/DeepSeek-V3") | {"num_hidden_layers": 7})
    layout = Layout(pp=2, vpp=2)
    assert [shards.held_layers(shape, layout, stage) for stage in (0, 1)] == [[0, 1, 4, 5], [2, 3, 6]]
    # The first three layers are dense.
    counts = [[count for _, count in stage.mix] for stage in rank_sizes(shape, layout).stages]
    assert counts == [[2, 2], [1, 2]]
