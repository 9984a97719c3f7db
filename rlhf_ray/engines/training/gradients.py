"""Float32 gradients in storage that stays put, summed over all the ranks that hold a copy of a weight."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from planner.geometry import shards

from ...models.loading import piece_view
from ...models.parallel.collectives import reduce_scatter_into
from ..replica import Replica, local_tensor

BUCKET_ELEMENTS = 1 << 24
SCATTERING_DEVICES = (
    "cuda",
    "meta",
)  # gloo's reduce-scatter is an all-reduce on a copy, so only takes more memory


class GradientBuffers:
    """`own` is this rank's part, in the geometry of the optimizer's state: with `sharded`, cut over the copies."""

    def __init__(self, replica: Replica, sharded: bool) -> None:
        self.replica, self.sharded = replica, sharded
        mesh, shape = replica.mesh, replica.spec.shape
        self._scatter = sharded and not replica.sharded  # ZeRO 1; under ZeRO 3, FSDP reduces
        # In about the order in which the backward pass finishes them.
        trained = [name for name in shards.logical_tensors(shape) if name in replica.parameters][::-1]
        self._parameters = {
            name: replica.parameters[name] for name in trained if shards.is_trained(shape, name)
        }
        dims = {name: local_tensor(parameter).shape for name, parameter in self._parameters.items()}
        groups = {name: replica.copies_of(name) for name in dims}
        sizes = {
            name: (size[0] + -size[0] % (groups[name].size if self._scatter else 1)) * math.prod(size[1:])
            for name, size in dims.items()
        }
        self.flat = torch.empty(sum(sizes.values()), device=mesh.device)  # each update zeroes it
        self._padded = dict(zip(sizes, self.flat.split(list(sizes.values())), strict=True))
        self._sums = {name: self._padded[name][: size.numel()].view(size) for name, size in dims.items()}
        runs = groupby(sizes, groups.__getitem__)
        self._buckets = [
            bucket for _, run in runs for bucket in _buckets({name: sizes[name] for name in run})
        ]
        self._spans = self.flat.split([sum(sizes[name] for name in bucket) for bucket in self._buckets])
        own = {
            name: own_rows(replica, name, total) if self._scatter else total
            for name, total in self._sums.items()
        }
        self.own = {name: tensor for name, tensor in own.items() if tensor.numel()}
        self._pieces = shards.rank_pieces(shape, mesh.layout, mesh.rank, sharded=sharded, trained_only=True)
        self._shared = _shared_rows(replica)
        self._ready: set[str] = set()
        self._completes = False
        self._launched, self._pending = 0, list[Any]()

    @contextmanager
    def collecting(self, earlier: float = 0.0, reduce: bool = True) -> Iterator[None]:
        """Adds the backward passes inside it to `earlier` times the sums, and then sums over the copies."""
        if not earlier:
            self.flat.zero_()
        elif earlier != 1:
            self.flat.mul_(earlier)
        self._ready = set()
        self._completes = False
        self._launched = 0
        self._pending = []
        hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._add, name))
            for name, parameter in self._parameters.items()
        ]
        direct = not self.replica.sharded  # products add to the sums, unless FSDP must see each gradient
        for name, parameter in self._parameters.items():
            vars(parameter)["gradient_sum"] = self._sums[name] if direct else None
        try:
            yield
        finally:
            for parameter in self._parameters.values():
                del vars(parameter)["gradient_sum"]
            for hook in hooks:
                hook.remove()
        if not reduce:
            return
        self._ready = set(self._parameters)
        self._launch()
        for work in self._pending:
            work.wait()

    def begin_backward(self, completes: bool) -> None:
        """If the pass `completes` the gradients that it adds to, a bucket is reduced as soon as it has them all."""
        self._completes = completes

    def finish(self) -> Tensor:
        """Sum over TP and tied ends. Gives this rank's part of the squared norm, where each weight counts once."""
        mesh, shape = self.replica.mesh, self.replica.spec.shape
        tied = shape.tied and mesh.ends.size > 1 and "embedding" in self.own
        if tied:
            mesh.ends.sum_(self.own["embedding"])
        squares = []
        for piece in self._pieces:
            start, stop = piece.box[0]
            if piece.tensor in self._shared:
                stop = max(start, min(stop, self._shared[piece.tensor][0]))
            counts = self.sharded or self.replica.copies_of(piece.tensor).rank == 0
            if counts and not (tied and mesh.last and piece.tensor == "embedding"):
                squares.append(_square(piece_view(self.own, piece)[: stop - start]))
        for names in _buckets({name: math.prod(dims) for name, (_, dims) in self._shared.items()}):
            shared = self._sum_shared(names)
            squares += shared if self.sharded or mesh.copies.rank == 0 else []
        if squares:
            return torch.stack(squares).sum()
        return self.flat.new_zeros((), dtype=torch.float64)

    def _add(self, name: str, parameter: Tensor) -> None:
        if parameter.grad is not None:
            self._sums[name].add_(local_tensor(parameter.grad))
            parameter.grad = None
        if self._completes:
            self._ready.add(name)
            self._launch()

    def _launch(self) -> None:
        """Strictly in order, so that a rank without a backward pass issues the same collectives."""
        if self.replica.sharded:
            return
        while self._launched < len(self._buckets) and self._ready.issuperset(self._buckets[self._launched]):
            dp = self.replica.copies_of(self._buckets[self._launched][0])
            if dp.size > 1 and self._scatter and self.flat.device.type in SCATTERING_DEVICES:
                for name in self._buckets[self._launched]:
                    whole = self._padded[name]
                    mine = whole.view(dp.size, -1)[dp.rank]
                    self._pending.append(reduce_scatter_into(mine, whole, group=dp.handle, async_op=True))
            elif dp.size > 1:
                self._pending.append(
                    dist.all_reduce(self._spans[self._launched], group=dp.handle, async_op=True)
                )
            self._launched += 1

    def _sum_shared(self, names: list[str]) -> list[Tensor]:
        """Each rank writes its rows into the logical tensor's place, and reads their sum back."""
        mesh = self.replica.mesh
        group = mesh.stage if self.sharded else mesh.tp
        sizes = [math.prod(self._shared[name][1]) for name in names]
        flat = torch.zeros(sum(sizes), device=mesh.device)
        totals = {
            name: part.view(self._shared[name][1])
            for name, part in zip(names, flat.split(sizes), strict=True)
        }
        pairs = []
        for piece in self._pieces:
            if piece.tensor in totals:
                first, (start, stop) = self._shared[piece.tensor][0], piece.box[0]
                if (low := max(start, first)) < stop:
                    pairs.append(
                        (
                            piece_view(self.own, piece)[low - start :],
                            totals[piece.tensor][low - first : stop - first],
                        )
                    )
        for mine, total in pairs:
            total.copy_(mine)
        group.sum_(flat)
        for mine, total in pairs:
            mine.copy_(total)
        return [_square(total) for total in totals.values()] if group.rank == 0 else []


def own_rows(replica: Replica, name: str, tensor: Tensor) -> Tensor:
    """This copy's rows of a local tensor."""
    copies = replica.copies_of(name)
    rows = shards.fsdp_chunk(len(tensor), copies.size, copies.rank)
    return tensor[rows.start : rows.stop]


def _shared_rows(replica: Replica) -> dict[str, tuple[int, tuple[int, ...]]]:
    """For each tensor that TP ranks overlap in: the first such row, and the dimensions from there on."""
    shape, layout, stage = replica.spec.shape, replica.mesh.layout, replica.mesh.pp.rank
    boxes: dict[str, list[shards.Box]] = {}
    for tp in range(layout.tp):
        for piece in shards.rank_pieces(shape, layout, layout.rank(0, tp, stage), trained_only=True):
            boxes.setdefault(piece.tensor, []).append(piece.box)
    logical, found = shards.logical_tensors(shape), {}
    for name, held in boxes.items():
        starts = [b[0][0] for a, b in pairwise(sorted(held)) if a[1:] == b[1:] and b[0][0] < a[0][1]]
        if starts and not replica.spreads(name):
            found[name] = (min(starts), (logical[name][0] - min(starts), *logical[name][1:]))
    return found


def _buckets(sizes: Mapping[str, int]) -> list[list[str]]:
    buckets: list[list[str]] = []
    filled = 0
    for name, size in sizes.items():
        if not buckets or filled + size > BUCKET_ELEMENTS:
            buckets.append([])
            filled = 0
        buckets[-1].append(name)
        filled += size
    return buckets


def _square(tensor: Tensor) -> Tensor:
    """Row by row and then in float64: one float32 sum over a large matrix would depend on how it is cut."""
    return torch.linalg.vector_norm(tensor, dim=-1).double().square().sum()
