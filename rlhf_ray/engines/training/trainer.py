"""Training: one AdamW update on a mini-batch, the same in every layout."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from planner.geometry import shards
from planner.geometry.layout import Placement
from planner.geometry.schedule import StagePass

from ...models.loading import load_pieces
from ..allocator import sparing_memory
from ..dealing import count_units
from ..infer import forward_outputs
from ..messages import AdamWConfig, Objective, TokenBatch
from ..microbatch import MicroBatch, MicroBatches
from ..offload import CpuOffloader
from ..replica import Replica
from .gradients import GradientBuffers, own_rows

MetricSums = dict[str, list[Any]]  # by metric: its sum, and the count that this is divided by
_Forwarded = tuple[Tensor | None, Tensor, Tensor | None]  # a pass's input, output and load-balancing loss


class Trainer:
    """Holds the float32 state of a replica's trained weights. `updates` is Adam's step count."""

    def __init__(self, replica: Replica, adamw: AdamWConfig, placement: Placement) -> None:
        mesh, spec = replica.mesh, replica.spec
        sharded = placement.zero >= 1 and mesh.copies.size > 1
        if replica.sharded != (sharded and placement.zero == 3):
            raise ValueError("A replica must be sharded exactly when its trainer has zero 3.")
        replica.onload()
        self.replica, self.adamw, self.placement, self.updates = replica, adamw, placement, 0
        self._options = replica.forward_options(placement)
        self._gathers = sharded and not replica.sharded  # ZeRO 1: each rank updates its rows for all
        self._gradients = GradientBuffers(replica, sharded)
        names = ["exp_avg", "exp_avg_sq"] + ["weights"] * (replica.dtype != torch.float32)
        self._state = {
            key: {name: torch.zeros_like(tensor) for name, tensor in self._gradients.own.items()}
            for key in names
        }
        if "weights" in self._state and replica.loaded:  # the checkpoint may be finer than the replica
            pieces = shards.rank_pieces(
                spec.shape, mesh.layout, mesh.rank, sharded=sharded, trained_only=True
            )
            load_pieces(spec, pieces, self._state["weights"])
        self._offloader = CpuOffloader(tensor for part in self._state.values() for tensor in part.values())
        self._scratch = CpuOffloader([self._gradients.flat], keep=False)
        self._accumulated: tuple[int, MetricSums] | None = (
            None  # what the gradients were divided by, and metrics
        )

    def state(self) -> dict[str, dict[str, Tensor]]:
        """ "weights", "exp_avg" and "exp_avg_sq", which may be overwritten in place before a `refresh`."""
        state = {
            key: {name: self._offloader.locate(tensor) for name, tensor in part.items()}
            for key, part in self._state.items()
        }
        return state if "weights" in state else state | {"weights": self._own_weights()}

    def offload(self) -> None:
        """Move the state to the host and free the gradients, unless some are pending. The replica offloads itself."""
        self._offloader.leave()
        if not self._accumulated:
            self._scratch.leave()

    def onload(self) -> None:
        self._offloader.come_back()
        self._scratch.come_back()

    @torch.no_grad()
    def refresh(self) -> None:
        """Collective: set the replica's weights from the master weights."""
        if "weights" in self._state:
            masters = self.state()["weights"]
            for name, tensor in self._own_weights().items():
                tensor.copy_(masters[name])
        mesh = self.replica.mesh
        if not self._gathers:
            return
        for name, tensor in self.replica.weights().items():
            copies = self.replica.copies_of(name)
            if copies.size > 1 and shards.is_trained(self.replica.spec.shape, name):
                mine = own_rows(self.replica, name, tensor)
                padded = tensor.new_empty(
                    -(-len(tensor) // copies.size), *tensor.shape[1:], device=mesh.device
                )
                padded[: len(mine)] = mine
                tensor.copy_(copies.gather(padded)[: len(tensor)])

    @torch.no_grad()
    def logprobs(self, sequences: TokenBatch, needed: np.ndarray | None) -> dict[int, np.ndarray]:
        """Collective: by index, those that an update on this mini-batch would compute now, in the same micro-batches.

        Every rank that computes the loss gets those of its own replica.
        """
        replica = self.replica
        replica.onload()
        batches = MicroBatches(replica, sequences, self.placement, needed)
        return forward_outputs(replica, batches, self._options, keeps=replica.mesh.last)

    def accumulate(self, sequences: TokenBatch, objective: Objective, replicas: Sequence[int]) -> None:
        """Computes a part of the next update's mini-batch ahead of it, on these DP replicas alone.

        That update gets the whole mini-batch, in which these sequences are not `needed`.
        """
        if self.replica.spec.has_router_loss or (
            self.placement.lockstep and len(replicas) < self.replica.mesh.layout.dp
        ):
            raise ValueError(
                "Accumulating needs all replicas under ZeRO 3 or shared experts, and takes no load-balancing loss."
            )
        self.replica.onload()
        self._scratch.come_back()
        units = self._accumulated[0] if self._accumulated else max(1, count_units(sequences, objective.unit))
        self._accumulated = units, self._collect(sequences, objective, units, replicas)

    def update(self, sequences: TokenBatch, objective: Objective, lr: float) -> dict[str, float]:
        """Every rank gets the whole mini-batch or its replica's share, and gives the same metrics.

        The objective's own metrics are over the sequences that ran, and absent if none did.
        """
        self.replica.onload()
        self.onload()
        sums_by_metric = self._collect(
            sequences, objective, max(1, count_units(sequences, objective.unit)), None
        )
        self._accumulated = None
        # The update's one wait for the device.
        square, *totals = torch.stack(
            [self._gradients.finish(), *(t for t, _ in sums_by_metric.values())]
        ).tolist()
        local = {
            name: (total, sums_by_metric[name][1]) for name, total in zip(sums_by_metric, totals, strict=True)
        }
        reports = self.replica.mesh.all.gather_objects((square, local))
        norm = math.sqrt(sum(square for square, _ in reports))
        sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2), loss=np.zeros(2))
        for _, report in reports:
            for name, pair in report.items():
                sums[name] += pair
        metrics = {name: float(total / max(count, 1)) for name, (total, count) in sums.items()}
        metrics |= {"grad_norm": norm, "nonfinite": float(not math.isfinite(norm))}
        ran = any(report for _, report in reports)
        skipped = not math.isfinite(norm) or bool(ran and objective.skip and objective.skip(metrics))
        if not skipped:
            self._step(lr, norm)
        return metrics | {"skipped": float(skipped)}

    def _collect(
        self, sequences: TokenBatch, objective: Objective, units: int, replicas: Sequence[int] | None
    ) -> MetricSums:
        """A mini-batch's count of units is known only at its end, so what came earlier is scaled to `units`."""
        zero = partial(torch.zeros, (), dtype=torch.float64, device=self.replica.mesh.device)
        before, sums_by_metric = self._accumulated or (0, defaultdict(lambda: [zero(), 0]))
        if "loss" in sums_by_metric:
            sums_by_metric["loss"][0] *= before / units
        allocator = sparing_memory() if self.placement.recompute else nullcontext()
        with (
            torch.enable_grad(),
            allocator,
            self._gradients.collecting(before / units, reduce=replicas is None),
        ):
            self._passes(sequences, objective, units, replicas, sums_by_metric)
        self.replica.reshard()
        return sums_by_metric

    def _passes(
        self,
        sequences: TokenBatch,
        objective: Objective,
        units: int,
        replicas: Sequence[int] | None,
        sums_by_metric: MetricSums,
    ) -> None:
        replica, placement = self.replica, self.placement
        mesh, spec, whole_groups = replica.mesh, replica.spec, objective.unit == "group"
        batches = MicroBatches(replica, sequences, placement, objective.needed, whole_groups, replicas)
        options = replace(
            self._options,
            recompute=placement.recompute,
            balance=bool(spec.shape.experts),
            z_loss=bool(spec.router_z_coef),
        )
        links = batches.links(options, trains=True)
        waiting: dict[tuple[int, int], _Forwarded] = {}  # by micro-batch and chunk

        def forward(step: StagePass, hidden: Tensor | None) -> _Forwarded:
            batch = batches[step.micro_batch]
            output, balance = batch.forward(step.chunk, hidden, options)
            counted, layers = mesh.tp.rank == 0 and not batch.filler, len(spec.shape.expert_layers)
            reports = mesh.reports and mesh.has_head(step.chunk) and not batch.filler
            if mesh.has_head(step.chunk):
                output = _loss(batch, output, objective, units, sums_by_metric if reports else None)
            else:
                links.send(step, output)
            z_loss: Tensor | float = 0.0
            if balance is not None and options.z_loss:
                balance, z_loss = balance.unbind()
            if options.balance and counted:
                sums_by_metric["balance_loss"][0] += 0 if balance is None else balance.detach() / layers
                sums_by_metric["balance_loss"][1] += len(batch.indices) * reports
            if balance is None or not spec.has_router_loss:
                return hidden, output, None
            # As in Megatron, the layers' z-losses add up.
            router_loss = spec.balance_coef / layers * balance + spec.router_z_coef * z_loss
            share = 1 / (batches.running_samples * mesh.tp.size)
            return hidden, output, router_loss * (0.0 if batch.filler else share)

        def backward(step: StagePass, grad: Tensor | None) -> None:
            hidden, output, balance = waiting.pop((step.micro_batch, step.chunk))
            is_last = step.micro_batch == len(batches) - 1
            self._gradients.begin_backward(completes=is_last and replicas is None)
            if replica.units:
                replica.units.begin_pass(step.chunk)
                replica.units.set_reducing(step.chunk, is_last or not placement.defer_reduction)
            # With LoRA, the first layers may have nothing to train.
            if balance is not None and balance.requires_grad:
                torch.autograd.backward([output, balance], [grad, None])
            elif output.requires_grad:
                output.backward(grad)
            if hidden is not None:
                assert hidden.grad is not None
                links.send(step, hidden.grad)
            if step.chunk == 0:
                batches.release(step.micro_batch)

        for step, received in links.passes():
            if step.is_forward:
                waiting[step.micro_batch, step.chunk] = forward(step, received)
            else:
                backward(step, received)

    @torch.no_grad()
    def _step(self, lr: float, norm: float) -> None:
        state, settings, device = self.state(), self.adamw, self.replica.mesh.device
        excess = (norm + 1e-6) / settings.max_grad_norm if settings.max_grad_norm else 1.0
        for matrices in (True, False):
            names = [name for name, grad in self._gradients.own.items() if (grad.ndim > 1) == matrices]
            adam(
                [state["weights"][name] for name in names],
                [self._gradients.own[name] for name in names],
                [state["exp_avg"][name] for name in names],
                [state["exp_avg_sq"][name] for name in names],
                [],
                list(torch.full((len(names),), float(self.updates), device=device).unbind()),
                fused=True,
                grad_scale=torch.full((), excess, device=device) if excess > 1 else None,
                decoupled_weight_decay=True,
                amsgrad=False,
                beta1=settings.betas[0],
                beta2=settings.betas[1],
                lr=float(lr),
                weight_decay=settings.weight_decay if matrices else 0.0,
                eps=settings.eps,
                maximize=False,
            )
        self.updates += 1
        self.refresh()

    def _own_weights(self) -> dict[str, Tensor]:
        weights = self.replica.weights()
        return {
            name: own_rows(self.replica, name, weights[name]) if self._gathers else weights[name]
            for name in self._gradients.own
        }


def _loss(
    batch: MicroBatch, output: Any, objective: Objective, units: int, sums_by_metric: MetricSums | None
) -> Tensor:
    """This micro-batch's part of the mini-batch's loss."""
    # Keeps every weight in the graph whatever the objective reads, so that all ranks run the same collectives.
    parts = output if batch.replica.spec.shape.labels else output[:1]  # an entropy's gradient has a cost
    loss = torch.stack([part[:0].sum() for part in parts if part is not None]).sum()
    if batch.filler:
        return loss
    terms, metrics = objective.terms(batch.indices, batch.outputs(output))
    loss = loss + (torch.where(batch.mask, terms, 0) if objective.unit == "token" else terms).sum() / units
    if sums_by_metric is not None:
        sums_by_metric["loss"][0] += loss.detach().double()
        for name, value in metrics.items():
            value, by_token = value.detach().double(), value.ndim == 2
            sums_by_metric[name][0] += (torch.where(batch.mask, value, 0) if by_token else value).sum()
            sums_by_metric[name][1] += int(batch.counts.sum()) if by_token else value.numel()
    return loss
