"""The sizes that the built-in engines work with. The estimator prices the same ones."""

from ..geometry.layout import Layout
from ..shapes.model import ModelShape

CHUNK_LOGITS = {"cpu": 2**25, "gpu": 2**27}  # that the head computes at once
KEPT_LOGITS = 2**27  # of a micro-batch, which the head keeps for the backward pass
SMALL_WEIGHT = 2**16  # elements; smaller ones, not worth a kernel for each shape, take torch's own product
WORTH_PACKING = 24  # tokens of a response, from which a CPU gains by keeping a packed copy of its weights
GATHERED_TOKENS = 2**19  # of one layer's cache, that decoding without its kernel copies at once
SCAN_CHUNK_TOKENS = 64  # that a recurrent layer scans with one set of products
QUERY_BLOCK = 512  # attention without its kernel builds masks and scores for this many queries at a time
TILE_SCORES = 2**21  # for each head, of the sequences that it runs as one batch; longer ones run alone
GRAPH_ROWS = 512  # a larger decode step hides its launches, and is not recorded as a CUDA graph
# A pass in which turns of episodes join is no graph, and takes some four times as long as one. So after it, this many
# decode steps follow before more turns may join.
STEPS_BETWEEN_JOINS = 16


def can_roll_back(shape: ModelShape) -> bool:
    """Whether it can forget a token of this model, as drafts need of the model that checks them or makes them."""
    return shape.splittable and not shape.recurrent


def is_graphable(shape: ModelShape, layout: Layout) -> bool:
    """Whether a decode step has the fixed sizes that a CUDA graph needs."""
    return shape.splittable and layout.ep == 1
