"""Runs the scheduler's passes through this rank's stage of the model, and draws their tokens."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from planner.engines.builtin import CHUNK_LOGITS, WORTH_PACKING
from planner.geometry.shards import even_split, stage_layers

from ...models.devices import upload
from ...models.layers.block import ForwardBatch, ForwardOptions
from ...models.ops.matmul import float32_linear, set_packing
from ..messages import SamplingParams
from ..pipeline import PipelineChannel
from ..replica import Replica
from ..sampling import sample_tokens, softcapped
from .batches import DecodeBatch, MixedBatch, PrefillBatch, RecurrentStates, decode_inputs
from .cuda_graphs import StepResults, graphs_for
from .lockstep import ExpertLockstep
from .samples import SampleState
from .scheduler import ScheduledBatch


class ModelRunner:
    """Holds the KV cache's memory until it is closed. The weights may not change before then.

    If all samples have one `sampling`, the sampler is part of the decode step, and so of its CUDA graph.
    """

    def __init__(
        self, replica: Replica, blocks: int, seats: int, max_tokens: int, sampling: SamplingParams | None
    ) -> None:
        self.replica, self.mesh, self.sampling = replica, replica.mesh, sampling
        self._graphs = graphs_for(replica, max_tokens)
        self._cache = self._graphs.cache
        self._cache.allocate(blocks + 1)
        set_packing(replica.parameters.values(), sampling is None or sampling.max_new_tokens >= WORTH_PACKING)
        self._pipe = PipelineChannel(self.mesh, depth=3 * self.mesh.pp.size)
        self._states, self._lockstep = RecurrentStates(seats), ExpertLockstep(replica)
        shape, records = replica.spec.shape, sampling is not None and sampling.records_routes
        first = stage_layers(shape, self.mesh.pp.size, self.mesh.pp.rank).start
        self._route_width = records * shape.active_experts * len(shape.expert_layers)
        self._routes_before = records * shape.active_experts * sum(n < first for n in shape.expert_layers)

    @property
    def has_graphs(self) -> bool:
        return self._graphs.available

    def launch(self, work: ScheduledBatch, table: np.ndarray) -> Tensor | None:
        """Starts a pass, and waits for nothing on a GPU. The last stage gets the draws, for `collect`."""
        mesh, samples = self.mesh, work.samples
        self._lockstep.begin_pass()
        if work.prefill or work.joining:
            output, *routes = self._run_prompts(work, table)
        else:
            output, *routes = self._run_decode_step(samples, table)
        if self._routes_before:
            earlier = self._pipe.receive((len(samples), self._routes_before), torch.long, mesh.pp.rank - 1)
            routes.insert(0, earlier)
        if not mesh.last:
            self._pipe.send(output, mesh.pp.rank + 1)
            if routes:
                self._pipe.send(torch.cat(routes, 1), mesh.pp.rank + 1)
            return None
        if work.prefill or work.joining or self.sampling is None:
            output = self._in_chunks(output, lambda logits, rows: draw_tokens(logits, samples[rows]))
        if routes:
            output = torch.cat([output, *routes], 1)
        if not mesh.first:
            self._pipe.send(output, 0)
        return output

    def collect(self, work: ScheduledBatch, draws: Tensor | None) -> list[list[Any]]:
        """The one wait of a pass. Draws go from the last stage to the first, and on from there.

        Gives the arguments of each sample's `accept`.
        """
        stages = self.mesh.pp
        if draws is None:
            draws = self._pipe.receive(
                (len(work.samples), 3 + self._route_width), torch.float64, (stages.rank - 1) % stages.size
            )
            if stages.rank < stages.size - 2:
                self._pipe.send(draws, stages.rank + 1)
        if not self._route_width:
            return draws.tolist()
        values = draws.cpu().numpy()
        routes = values[:, 3:].astype(np.int16)
        return [[*draw, route] for draw, route in zip(values[:, :3].tolist(), routes, strict=True)]

    def drain(self) -> None:
        self._pipe.drain()

    def close(self) -> None:
        self._graphs.release()
        self._states.release()
        set_packing(self.replica.parameters.values(), False)

    def _run_prompts(self, work: ScheduledBatch, table: np.ndarray) -> StepResults:
        """A pass in which some samples run many tokens. No graph holds one, as its sizes are never the same."""
        batch: PrefillBatch | MixedBatch
        if work.prefill:
            batch = PrefillBatch(self._cache, work.samples, self.replica.flash, self._states)
        else:
            decoding = work.samples[: -work.joining]
            joining = work.samples[-work.joining :]
            batch = MixedBatch(self._cache, decoding, joining, table, self.replica.flash)
        return self._forward(batch, self._receive(len(batch.tokens)))

    def _run_decode_step(self, samples: list[SampleState], table: np.ndarray) -> StepResults:
        inputs = upload(decode_inputs(samples, table), self.mesh.device)
        hidden = self._receive(len(samples))
        results = self._graphs.run(partial(self._decode, static=True), self.sampling, inputs, hidden)
        return results or self._decode(inputs, hidden, static=False)

    def _decode(self, inputs: Tensor, hidden: Tensor | None, static: bool) -> StepResults:
        """As `_forward`, with the draws in place of the output if it can make them."""
        batch, sampling = DecodeBatch(self._cache, inputs, static, self._states), self.sampling
        output, *routes = self._forward(batch, hidden)
        if sampling is None or not self.mesh.last:
            return output, *routes
        draws = self._in_chunks(
            output, lambda logits, rows: sample_tokens(logits, sampling, batch.keys[rows], batch.steps[rows])
        )
        return draws, *routes

    def _forward(self, batch: ForwardBatch, hidden: Tensor | None) -> StepResults:
        """The stage's output, and then any routes that it records: [samples, its expert layers * active experts]."""
        options = ForwardOptions(recorded=[] if self._route_width else None)
        output, _ = self.replica.model(batch, hidden, _features, options)
        if not options.recorded:
            return (output,)
        return output, torch.cat(options.recorded, 1)

    def _in_chunks(self, features: Tensor, choose: Callable[[Tensor, slice], Tensor]) -> Tensor:
        """Has `choose` draw from the logits of some rows at a time, which bounds their memory."""
        size = max(1, CHUNK_LOGITS["cpu" if features.is_cpu else "gpu"] // self.replica.spec.shape.vocab)
        chunks = [slice(start, start + size) for start in range(0, len(features), size)]
        draws = [choose(self._logits(features[rows]), rows) for rows in chunks]
        return draws[0] if len(draws) == 1 else torch.cat(draws)

    def _logits(self, features: Tensor) -> Tensor:
        """Whole rows on every TP rank, so that all draw the same tokens."""
        spec, tp, model = self.replica.spec, self.mesh.tp, self.replica.model
        logits = float32_linear(features, model.head_weight).contiguous()  # type: ignore[arg-type]
        if tp.size > 1:
            widths = [len(even_split(spec.shape.vocab, tp.size, rank)) for rank in range(tp.size)]
            if padding := widths[0] - logits.shape[1]:
                logits = functional.pad(logits, (0, padding))
            parts = tp.gather(logits[None])
            logits = torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)
        return softcapped(logits, spec.numerics.logit_softcap)

    def _receive(self, rows: int) -> Tensor | None:
        if self.mesh.first:
            return None
        return self._pipe.receive(
            (rows, self.replica.spec.shape.hidden), self.replica.dtype, self.mesh.pp.rank - 1
        )


def draw_tokens(logits: Tensor, samples: Sequence[SampleState]) -> Tensor:
    """As `sample`, where each row has its own settings."""
    device = logits.device
    keys, steps = upload(np.array([(one.key, one.step) for one in samples], np.int64).T, device)
    if all(one.sampling is samples[0].sampling for one in samples):
        return sample_tokens(logits, samples[0].sampling, keys, steps)
    draws = logits.new_empty(len(samples), 3, dtype=torch.float64)
    for sampling in {one.sampling for one in samples}:
        index = upload(np.flatnonzero([one.sampling == sampling for one in samples]), device)
        draws[index] = sample_tokens(logits[index], sampling, keys[index], steps[index])
    return draws


def _features(rows: Tensor, weight: Tensor | None) -> Tensor:
    """As a head, leaves the logits to the caller."""
    return rows
