"""A batch of sequences as this rank's forward passes, for inference and training alike."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from planner.geometry.layout import Placement
from planner.geometry.schedule import StagePass

from ..errors import JobError
from ..images.tokens import ImageIndex
from ..models.devices import upload
from ..models.layers.block import ForwardOptions
from ..models.layers.decoder import PipelineStage
from ..models.layers.pack import PackedBatch
from ..util.progress import note_progress
from . import batching
from .batching import PrefixGroup
from .dealing import deal_batch, model_input
from .head import LogprobHead
from .messages import Outputs, SamplingParams, TokenBatch
from .pass_links import PassLinks, pass_links
from .replica import Replica

_FILLER = TokenBatch([np.zeros(2, np.int32)], [np.array([False, True])], np.zeros(1, int))


class MicroBatch:
    """One forward pass. A filler only keeps this rank in step with other replicas' collectives, and is not used."""

    def __init__(
        self,
        replica: Replica,
        sequences: TokenBatch,
        inputs: Sequence[np.ndarray],
        prefix_groups: Sequence[PrefixGroup],
        images: ImageIndex,
    ) -> None:
        self.replica = replica
        self.sequences = sequences
        self.filler = sequences is _FILLER
        self.indices = np.array([member for prefix_group in prefix_groups for member in prefix_group.members])
        # A sequence of several contexts runs as that many sequences, none of which shares a prefix.
        contexts = {index: _contexts(sequences, index, inputs[index]) for index in self.indices}
        contents = [
            (group.prefix, [context for member in group.members for context in contexts[member]])
            for group in prefix_groups
        ]
        shares = replica.backend.packs_sequences and all(len(each) == 1 for each in contexts.values())
        common_prefix = (
            batching.common_prefix_length(inputs, prefix_groups, allow_shorter=True) if shares else 0
        )
        self.pack = PackedBatch(
            contents,
            replica.mesh.device,
            flash=replica.flash,
            common_prefix=common_prefix,
            cp=replica.mesh.cp,
            images=images,
        )
        self.trained = [np.flatnonzero(sequences.mask[index]) for index in self.indices]
        self.counts = np.array([len(positions) for positions in self.trained])
        read = []
        for index, positions in zip(self.indices, self.trained, strict=True):
            starts = np.cumsum([0, *map(len, contexts[index][:-1])])
            parts = np.split(positions, np.searchsorted(positions, starts[1:]))
            read += [part - 1 - start for part, start in zip(parts, starts, strict=True)]
            if replica.spec.shape.labels:  # after each sequence's values comes its score
                read[-1] = np.append(read[-1], -1)
        self.pack.read_at(read)

    def forward(
        self, chunk: int, hidden: Tensor | None, options: ForwardOptions
    ) -> tuple[Any, Tensor | None]:
        """Runs a chunk of this stage on what the one before it gave. Gives the output and the load-balancing loss.

        At the end of the model the output is (log-probs, entropies), each [tokens], or (values [tokens] or None,
        scores [sequences, labels]).
        """
        replica = self.replica
        mesh = replica.mesh
        if hidden is not None:
            hidden.requires_grad_(torch.is_grad_enabled())
        if replica.units:
            replica.units.begin_pass(chunk)
        read = self._scalars if replica.spec.shape.labels else self._logprobs
        options = replace(options, chunk=chunk, replayed=self._replayed())
        output, balance = replica.model(self.pack, hidden, read, options)
        note_progress("micro-batches", mesh.reports and mesh.has_head(chunk) and not self.filler)
        return output, balance

    def outputs(self, output: tuple[Any, Tensor]) -> Outputs:
        """The last stage's output as a loss takes it."""
        first, second = output
        if not self.replica.spec.shape.labels:
            return Outputs(self.mask, logprobs=self._padded(first), entropy=self._padded(second))
        return Outputs(self.mask, values=None if first is None else self._padded(first), scores=second[:, 0])

    @cached_property
    def mask(self) -> Tensor:
        return upload(self._host_mask, self.replica.mesh.device)

    @cached_property
    def _host_mask(self) -> np.ndarray:
        return np.arange(self.counts.max()) < self.counts[:, None]

    def _replayed(self) -> tuple[Tensor, Tensor] | None:
        """A row that several sequences share takes the experts of the first."""
        if self.sequences.routes is None:
            return None
        shape = self.replica.spec.shape
        device = self.replica.mesh.device
        routes = np.concatenate([self.sequences.routes[index] for index in self.indices])
        routes = routes.reshape(-1, len(shape.expert_layers), shape.active_experts)
        rows, firsts = np.unique(self.pack.read_rows, return_index=True)
        return upload(rows, device), upload(routes[self.pack.reads[firsts]], device)

    def _joined(self, values: Tensor, count: int) -> Tensor:
        """Of all rows that the head reads, from those of this CP rank."""
        context = self.pack.context
        return (
            values
            if context.group.size == 1
            else context.joined(values, upload(self.pack.reads, values.device), count)
        )

    def _padded(self, values: Tensor) -> Tensor:
        """By index, because the backward pass of a masked scatter waits for the device to count."""
        cells = upload(np.flatnonzero(self._host_mask), values.device)
        return values.new_zeros(self._host_mask.size).index_copy(0, cells, values).view(self._host_mask.shape)

    def _logprobs(self, features: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor]:
        sequences = self.sequences
        replica = self.replica
        targets = [sequences.tokens[index][at] for index, at in zip(self.indices, self.trained, strict=True)]
        steps = np.concatenate([np.arange(count) for count in self.counts])
        mine = self.pack.reads
        kept = None
        if sequences.kept is not None:
            kept = np.concatenate([sequences.kept[index] for index in self.indices])[mine]
        has_logits = weight is None  # a stock model has applied its own head
        head = LogprobHead(
            np.concatenate(targets)[mine],
            steps[mine],
            kept,
            sequences.sampling or SamplingParams(),
            vocab=features.shape[1] if has_logits else replica.spec.shape.vocab,
            tp=replica.mesh.tp,
            softcap=None if has_logits else replica.spec.numerics.logit_softcap,
            entropy=torch.is_grad_enabled(),
            device=features.device,
        )
        logprobs, entropies = head(features, weight)
        return self._joined(logprobs, len(steps)), self._joined(entropies, len(steps))

    def _scalars(self, features: Tensor, weight: Tensor | None) -> tuple[Tensor | None, Tensor]:
        if weight is None:
            return None, features.float()
        scalars = features.float() @ weight.float().T
        copies = self.replica.mesh.tp.size
        if copies > 1 and scalars.requires_grad:  # every TP rank computes the loss, so each owes a part
            scalars.register_hook(lambda grad: grad / copies)
        scalars = self._joined(scalars, int((self.counts + 1).sum()))
        is_score = np.zeros(len(scalars), bool)
        is_score[(self.counts + 1).cumsum() - 1] = True
        values = upload(np.flatnonzero(~is_score), scalars.device)
        scores = upload(np.flatnonzero(is_score), scalars.device)
        return scalars[:, 0].index_select(0, values), scalars.index_select(0, scores)


class MicroBatches:
    """This DP replica's micro-batches, each built when it is first asked for, and kept until it is released."""

    def __init__(
        self,
        replica: Replica,
        sequences: TokenBatch,
        placement: Placement,
        needed: np.ndarray | None = None,
        whole_groups: bool = False,
        replicas: Sequence[int] | None = None,
    ) -> None:
        """`replicas` are the DP replicas that share the work, if not all do."""
        self.replica = replica
        self.sequences = sequences
        self.inputs = [_input(replica, sequences, index) for index in range(len(sequences))]
        dealt = sequences.dealt
        if dealt is None:
            placement = replace(placement, layout=replica.mesh.layout, zero=3 if replica.sharded else 0)
            shares = deal_batch(
                replica.spec.shape,
                sequences,
                placement,
                needed=needed,
                whole_groups=whole_groups,
                replicas=replicas,
            )
            dealt = shares[replica.mesh.replica]
        self.mine = dealt.micro_batches
        self.count = dealt.passes
        self.running_samples = dealt.running_samples
        self._images = ImageIndex(sequences.images)
        self._built: dict[int, MicroBatch] = {}

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, number: int) -> MicroBatch:
        if number not in self._built:
            self._built[number] = self._build(number)
        return self._built[number]

    def release(self, number: int) -> None:
        del self._built[number]

    def links(self, options: ForwardOptions, trains: bool) -> PassLinks:
        """The passes of this stage over them, with their messages."""
        replica = self.replica
        parts = replica.mesh.tp.size if options.sequence_parallel else 1

        def message_size(step: StagePass) -> tuple[int, int]:
            assert isinstance(replica.model, PipelineStage)
            pack = self[step.micro_batch].pack
            width = replica.model.carried_width(pack, step.chunk, leaving=not step.is_forward)
            return -(-len(pack.tokens) // parts), width

        return pass_links(replica.mesh, self.count, trains, message_size, replica.dtype)

    def _build(self, number: int) -> MicroBatch:
        if number < len(self.mine):
            return MicroBatch(self.replica, self.sequences, self.inputs, self.mine[number], self._images)
        return MicroBatch(self.replica, _FILLER, _FILLER.tokens, [PrefixGroup((0,))], self._images)


def _contexts(sequences: TokenBatch, index: int, tokens: np.ndarray) -> list[np.ndarray]:
    if sequences.starts is None:
        return [tokens]
    return [context for context in np.split(tokens, sequences.starts[index]) if len(context)]


def _input(replica: Replica, sequences: TokenBatch, index: int) -> np.ndarray:
    shape = replica.spec.shape
    path = replica.spec.path
    tokens = model_input(shape, sequences, index)
    replica.check_tokens(sequences.tokens[index])
    longest = max(map(len, _contexts(sequences, index, tokens)))
    if shape.learned_positions and longest > shape.max_positions:
        raise JobError(
            f"A sequence has {longest} tokens, but {path} takes {shape.max_positions}. Shorten it."
        )
    return tokens
