import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from planner.geometry import shards
from planner.geometry.layout import Layout
from planner.geometry.shards import parameter_count
from planner.shapes.model import ModelShape

SMOL = ModelShape(layers=30, hidden=576, heads=9, kv_heads=3, head_dim=64, ffn=1536, vocab=49152, tied=True)
SHAPES = st.builds(
    ModelShape,
    layers=st.integers(1, 4),
    hidden=st.just(5),
    heads=st.just(6),
    kv_heads=st.sampled_from([1, 2, 3, 6]),
    head_dim=st.just(2),
    ffn=st.integers(4, 7),
    vocab=st.integers(4, 9),
    gated=st.booleans(),
    tied=st.booleans(),
    labels=st.integers(0, 2),
    experts=st.sampled_from([0, 5]),
    lora_rank=st.integers(0, 2),
    joint_qkv=st.booleans(),
    biases=st.sampled_from([(), ("qkv", "out", "norm")]),
)
LAYOUTS = st.builds(Layout, st.integers(1, 4), st.integers(1, 4), st.integers(1, 3))


def local_tensors(logical, pieces):
    found = {name: np.full(dims, -1) for name, dims in shards.local_dims(pieces).items()}
    for name, box, at in pieces:
        target = found[name][
            tuple(slice(a, a + stop - start) for a, (start, stop) in zip(at, box, strict=True))
        ]
        assert (target == -1).all()
        target[...] = logical[name][tuple(slice(*span) for span in box)]
    assert all((tensor >= 0).all() for tensor in found.values())
    return found


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(SHAPES, LAYOUTS)
def test_pieces_cover_the_model_and_shard_as_torch_chunks(shape, layout):
    assume(shards.layout_problem(shape, layout) is None)
    logical = {
        name: np.arange(np.prod(dims)).reshape(dims) for name, dims in shards.logical_tensors(shape).items()
    }
    seen = {name: set() for name in logical}
    for rank in range(layout.size):
        whole = local_tensors(logical, shards.rank_pieces(shape, layout, rank))
        sharded = local_tensors(logical, shards.rank_pieces(shape, layout, rank, sharded=True))
        for name, tensor in whole.items():
            chunks, dp = torch.tensor(tensor).chunk(layout.dp), layout.coordinates(rank).dp
            assert np.array_equal(sharded[name], chunks[dp]) if dp < len(chunks) else name not in sharded
            seen[name].update(tensor.ravel().tolist())
    assert sum(map(len, seen.values())) == parameter_count(shape)


def test_uneven_heads_share_a_kv_head():
    assert parameter_count(SMOL) == 134_515_008
    rows = [
        [
            piece.box[0]
            for piece in shards.layer_pieces(SMOL, SMOL.layer_specs[0], Layout(tp=2), rank)
            if piece.tensor == "qkv"
        ]
        for rank in (0, 1)
    ]
    assert rows == [[(0, 320), (576, 704), (768, 896)], [(320, 576), (640, 768), (832, 960)]]


def test_both_end_stages_hold_tied_embeddings():
    names = [[piece.tensor for piece in shards.end_pieces(SMOL, Layout(pp=3), rank)] for rank in range(3)]
    assert names == [["embedding"], [], ["embedding", "norm"]]


def test_lora_trains_adapters_and_a_scalar_head():
    shape = ModelShape.from_config({"model_type": "llama", "num_hidden_layers": 1}, 1, 8, ["v_proj"])
    trained = {piece.tensor for piece in shards.rank_pieces(shape, Layout(), 0, trained_only=True)}
    assert trained == {"head", "layers.0.v_lora_a", "layers.0.v_lora_b"}


@pytest.mark.parametrize(
    ("shape", "layout", "reason"),
    [
        (SMOL, Layout(tp=10), "9 attention heads"),
        (SMOL, Layout(pp=31), "30 layers"),
        (ModelShape.from_config({"model_type": "mixtral"}), Layout(tp=16), "8 experts"),
        (ModelShape.from_config({"model_type": "other", "dim": 8, "n_layers": 2}), Layout(pp=2), "stock"),
    ],
)
def test_layouts_that_cannot_run(shape, layout, reason):
    assert reason in shards.layout_problem(shape, layout)
