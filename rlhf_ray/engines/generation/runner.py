"""Runs the scheduler's passes through this rank's stage of the model, and draws their tokens.

Invariants:

- `launch` waits for nothing on a GPU, so a pass has one wait, in `collect`. Only a request's `alternatives` add one.
- Every TP rank draws from whole rows of logits, and every stage is sent the draws. So all ranks get the same tokens.
"""

from collections.abc import Callable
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
from ...models.layers.decoder import PipelineStage
from ...models.ops.matmul import float32_linear, set_packing
from ..messages import SamplingParams
from ..pipeline import PipelineChannel
from ..replica import Replica
from ..sampling import sample_tokens, softcapped
from .batches import DecodeBatch, MixedBatch, PrefillBatch, decode_inputs
from .cuda_graphs import StepResults, graphs_for
from .draws import DRAW_FIELDS, draw_tokens
from .lockstep import ExpertLockstep
from .recurrent_states import RecurrentStates
from .scheduler import ScheduledBatch


class ModelRunner:
    """Holds the KV cache's memory until it is closed. The weights may not change before then.

    If all samples have one `sampling`, the sampler is part of the decode step, and so of its CUDA graph.
    """

    def __init__(
        self, replica: Replica, blocks: int, seats: int, max_tokens: int, sampling: SamplingParams | None
    ) -> None:
        self.replica = replica
        self.mesh = replica.mesh
        self.sampling = sampling
        self._graphs = graphs_for(replica, max_tokens)
        self._cache = self._graphs.cache
        self._cache.allocate(blocks + 1)
        is_worth_packing = sampling is None or sampling.max_new_tokens >= WORTH_PACKING
        set_packing(replica.parameters.values(), is_worth_packing)
        self._pipe = PipelineChannel(self.mesh, depth=3 * self.mesh.pp.size)
        self._states = RecurrentStates(seats)
        self._lockstep = ExpertLockstep(replica)
        # The columns of a sample's routes: in all, and those that earlier stages record.
        self._route_width = 0
        self._routes_before = 0
        if sampling is not None and sampling.records_routes:
            shape = replica.spec.shape
            first_layer = stage_layers(shape, self.mesh.pp.size, self.mesh.pp.rank).start
            layers_before = sum(layer < first_layer for layer in shape.expert_layers)
            self._route_width = shape.active_experts * len(shape.expert_layers)
            self._routes_before = shape.active_experts * layers_before

    @property
    def has_graphs(self) -> bool:
        return self._graphs.available

    @property
    def graph_count(self) -> int:
        return len(self._graphs.recorded)

    def launch(self, work: ScheduledBatch, table: np.ndarray) -> Tensor | None:
        """Starts a pass. The last stage gets the draws, for `collect`."""
        mesh = self.mesh
        samples = work.samples
        has_prompts = not work.only_decodes
        self._lockstep.begin_pass()
        if has_prompts:
            output, *routes = self._run_prompts(work, table)
        else:
            output, *routes = self._run_decode_step(work, table)
        if self._routes_before:
            earlier = self._pipe.receive((work.row_count, self._routes_before), torch.long, mesh.pp.rank - 1)
            routes.insert(0, earlier)
        if not mesh.last:
            self._pipe.send(output, mesh.pp.rank + 1)
            if routes:
                self._pipe.send(torch.cat(routes, 1), mesh.pp.rank + 1)
            return None
        if has_prompts or self.sampling is None:
            output = self._draw_in_chunks(output, lambda logits, rows: draw_tokens(logits, samples[rows]))
        if routes:
            output = torch.cat([output, *routes], 1)
        if not mesh.first:
            self._pipe.send(output, 0)
        return output

    def collect(self, work: ScheduledBatch, draws: Tensor | None) -> list[list[Any]]:
        """Waits for a pass, and gives for each row the arguments of its sample's `accept_draw`.

        Draws go from the last stage to the first, and on from there.
        """
        stages = self.mesh.pp
        if draws is None:
            shape = (work.row_count, DRAW_FIELDS + self._route_width)
            draws = self._pipe.receive(shape, torch.float64, (stages.rank - 1) % stages.size)
            if stages.rank < stages.size - 2:
                self._pipe.send(draws, stages.rank + 1)
        if not self._route_width:
            return draws.tolist()
        values = draws.cpu().numpy()
        fields = values[:, :DRAW_FIELDS].tolist()
        routes = values[:, DRAW_FIELDS:].astype(np.int16)
        return [[*draw, route] for draw, route in zip(fields, routes, strict=True)]

    def wait_for_sends(self) -> None:
        self._pipe.drain()

    def close(self) -> None:
        self._graphs.release_cache()
        self._states.release_tables()
        set_packing(self.replica.parameters.values(), False)

    def _run_prompts(self, work: ScheduledBatch, table: np.ndarray) -> StepResults:
        """A pass in which some samples run many tokens. No graph holds one, as its sizes are never the same."""
        model = self.replica.model
        assert isinstance(model, PipelineStage)
        batch: PrefillBatch | MixedBatch
        if work.prefill:
            batch = PrefillBatch(self._cache, work.samples, self.replica.flash, self._states)
        else:
            decoding = work.samples[: -work.joining]
            joining = work.samples[-work.joining :]
            batch = MixedBatch(self._cache, decoding, joining, table, self.replica.flash)
        return self._run_stage(
            batch, self._receive_hidden(len(batch.tokens), model.carried_width(batch, chunk=0))
        )

    def _run_decode_step(self, work: ScheduledBatch, table: np.ndarray) -> StepResults:
        inputs = upload(decode_inputs(work.samples, table, work.drafts), self.mesh.device)
        hidden = self._receive_hidden(work.row_count, self.replica.spec.shape.hidden)
        results = self._graphs.run_step(
            partial(self._decode_rows, static=True), self.sampling, inputs, hidden
        )
        return results or self._decode_rows(inputs, hidden, static=False)

    def _decode_rows(self, inputs: Tensor, hidden: Tensor | None, static: bool) -> StepResults:
        """As `_run_stage`, with the draws in place of the output if it can make them."""
        sampling = self.sampling
        batch = DecodeBatch(self._cache, inputs, static, self._states)
        output, *routes = self._run_stage(batch, hidden)
        if sampling is None or not self.mesh.last:
            return output, *routes

        def draw_rows(logits: Tensor, rows: slice) -> Tensor:
            return sample_tokens(logits, sampling, batch.keys[rows], batch.steps[rows])

        return self._draw_in_chunks(output, draw_rows), *routes

    def _run_stage(self, batch: ForwardBatch, hidden: Tensor | None) -> StepResults:
        """The stage's output, and then any routes that it records: [samples, its expert layers * active experts]."""
        options = ForwardOptions(recorded=[] if self._route_width else None)
        output, _ = self.replica.model(batch, hidden, _keep_features, options)
        if not options.recorded:
            return (output,)
        return output, torch.cat(options.recorded, 1)

    def _draw_in_chunks(self, features: Tensor, draw_rows: Callable[[Tensor, slice], Tensor]) -> Tensor:
        """Draws from the logits of some rows at a time, which bounds their memory."""
        chunk_logits = CHUNK_LOGITS["cpu" if features.is_cpu else "gpu"]
        chunk_rows = max(1, chunk_logits // self.replica.spec.shape.vocab)
        draws = []
        for start in range(0, len(features), chunk_rows):
            rows = slice(start, start + chunk_rows)
            draws.append(draw_rows(self._compute_logits(features[rows]), rows))
        return draws[0] if len(draws) == 1 else torch.cat(draws)

    def _compute_logits(self, features: Tensor) -> Tensor:
        """float32 [rows, vocab], on every TP rank."""
        spec = self.replica.spec
        tp = self.mesh.tp
        logits = float32_linear(features, self.replica.model.head_weight).contiguous()  # type: ignore[arg-type]
        if tp.size > 1:
            widths = [len(even_split(spec.shape.vocab, tp.size, rank)) for rank in range(tp.size)]
            padding = widths[0] - logits.shape[1]
            if padding:
                logits = functional.pad(logits, (0, padding))
            padded_parts = tp.gather(logits[None])
            parts = [part[:, :width] for part, width in zip(padded_parts, widths, strict=True)]
            logits = torch.cat(parts, 1)
        return softcapped(logits, spec.numerics.logit_softcap)

    def _receive_hidden(self, rows: int, width: int) -> Tensor | None:
        """The output of the stage before, if there is one."""
        if self.mesh.first:
            return None
        return self._pipe.receive((rows, width), self.replica.dtype, self.mesh.pp.rank - 1)


def _keep_features(rows: Tensor, weight: Tensor | None) -> Tensor:
    """A head that leaves the logits to the caller."""
    return rows
