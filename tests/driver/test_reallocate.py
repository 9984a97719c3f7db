"""Routes and their execution, against whole tensors cut by hand."""

import itertools
import random
from dataclasses import replace

import pytest
import torch

from planner.geometry import shards, transfer
from planner.geometry.layout import Layout
from planner.geometry.shards import Sharding, parameter_count
from planner.shapes.model import ModelShape
from rlhf_ray.rehearsal.tracer import Tracer
from rlhf_ray.worker import reallocate

SHAPES = [
    ModelShape(layers=5, hidden=12, heads=9, kv_heads=3, head_dim=2, ffn=7, vocab=11, tied=True),
    ModelShape(
        layers=4, hidden=6, heads=6, kv_heads=2, head_dim=3, ffn=5, vocab=9, experts=5, active_experts=2
    ),
    ModelShape(layers=4, hidden=8, heads=4, kv_heads=4, head_dim=2, ffn=9, vocab=13, gated=False, labels=1),
]


def draw(rng, devices=4):
    degrees = [d for d in itertools.product(range(1, 5), repeat=3) if d[0] * d[1] * d[2] <= devices]
    layout = Layout(*rng.choice(degrees))
    if layout.pp == 2 and rng.random() < 0.5:
        layout = replace(layout, vpp=2)
    first = rng.randrange(devices - layout.size + 1)
    return Sharding(range(first, first + layout.size), layout, rng.random() < 0.4)


def local(shape, cut, device):
    """What a device should hold of a model whose every element is different."""
    if device not in cut.devices:
        return {}
    generator = torch.Generator().manual_seed(0)
    whole = {
        name: torch.randn(dims, generator=generator) for name, dims in shards.logical_tensors(shape).items()
    }
    pieces = shards.rank_pieces(shape, cut.layout, cut.devices.index(device), sharded=cut.sharded)
    found = {name: torch.empty(dims) for name, dims in shards.local_dims(pieces).items()}
    for name, box, at in pieces:
        here = tuple(
            slice(offset, offset + stop - start) for offset, (start, stop) in zip(at, box, strict=True)
        )
        found[name][here] = whole[name][tuple(slice(*span) for span in box)]
    return found


def reallocate_random_layouts(worker, seeds):
    wrong, me = [], worker.number
    direct = reallocate.DIRECT_BYTES
    for seed in seeds:
        rng = random.Random(seed)
        shape, source, target = rng.choice(SHAPES), draw(rng), draw(rng)
        wanted = local(shape, target, me)
        found = {name: torch.full_like(tensor, torch.nan) for name, tensor in wanted.items()}
        reallocate.DIRECT_BYTES = rng.choice([64, direct])
        reallocate.reallocate(
            transfer.find_routes(shape, source, target, 2),
            worker.ranks,
            me,
            local(shape, source, me),
            found,
            dtype=torch.float32,
            device=torch.device("cpu"),
            bucket_bytes=rng.choice([100, 2000, 2**20]),
        )
        wrong += [(seed, name) for name in wanted if not torch.equal(found[name], wanted[name])]
    reallocate.DIRECT_BYTES = direct
    return wrong


def test_reallocation_between_random_layouts_is_bit_exact(pool):
    wrong = pool.run(
        "test", lambda _, worker: worker.__ray_call__.remote(reallocate_random_layouts, range(120))
    )
    assert wrong == {0: [], 1: [], 2: [], 3: []}


def test_nothing_moves_that_is_already_in_place():
    replicated, split = Sharding(range(2), Layout(dp=2), False), Sharding(range(2), Layout(tp=2), False)
    assert set(transfer.route_traffic(SHAPES[0], replicated, split, 2)) == {(0, 0), (1, 1)}


def test_senders_are_near_and_balanced():
    shape = SHAPES[0]
    moved = transfer.route_traffic(
        shape, Sharding(range(6), Layout(dp=6), False), Sharding(range(6, 8), Layout(dp=2), False), 4
    )
    sent = [sum(count for (source, _), count in moved.items() if source == device) for device in range(6)]
    assert sent[:4] == [0] * 4 and sum(sent) == 2 * parameter_count(shape)
    assert sent[4] == pytest.approx(sent[5], rel=0.3)


@pytest.mark.parametrize("seed", range(20))
def test_every_element_has_one_owner(seed):
    rng = random.Random(seed)
    shape, cut = rng.choice(SHAPES), draw(rng)
    held = {
        rank: shards.rank_pieces(shape, cut.layout, rank, sharded=cut.sharded)
        for rank in range(cut.layout.size)
    }
    counts = {name: torch.zeros(dims) for name, dims in shards.logical_tensors(shape).items()}
    for piece in itertools.chain(*transfer.owned_pieces(held).values()):
        counts[piece.tensor][tuple(slice(*span) for span in piece.box)] += 1
    assert all((count == 1).all() for count in counts.values())


def test_launches_do_not_grow_with_the_pieces_of_a_sharded_source(monkeypatch):
    shape = ModelShape(layers=2, hidden=8192, heads=64, kv_heads=8, head_dim=128, ffn=28672, vocab=128256)
    source = Sharding(range(128), Layout(dp=64, tp=2), True)
    target = Sharding(range(128), Layout(dp=32, tp=4), False)
    messages = []
    monkeypatch.setattr(torch.distributed, "P2POp", lambda *parts: parts)
    monkeypatch.setattr(torch.distributed, "batch_isend_irecv", lambda batch: messages.extend(batch) or [])

    def held(cut):
        dims = shards.local_dims(cut.trained_pieces(shape, 0))
        return {name: torch.empty(size, dtype=torch.bfloat16, device="meta") for name, size in dims.items()}

    routes, tracer = transfer.find_routes(shape, source, target, 8), Tracer()
    tensors = held(source), held(target)
    with tracer.installed():
        ranks = {device: device for device in range(128)}
        reallocate.reallocate(routes, ranks, 0, *tensors, dtype=torch.bfloat16, device=torch.device("meta"))
    assert len(messages) > 2000
    assert tracer.launches < len(messages) / 25
