"""What a worker does for one call: from columns to an engine's arguments, and back."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from planner.geometry.layout import Placement
from planner.shapes.model import ModelShape

from ..engines.dealing import deal_batch
from ..engines.generation.queue import GenerationRound
from ..engines.infer import infer as run_forward
from ..engines.messages import (
    DealtBatches,
    EpisodeState,
    Objective,
    Outputs,
    Response,
    SamplingParams,
    TokenBatch,
)
from ..engines.replica import Replica
from ..engines.training.trainer import Trainer
from ..graph.columns import Columns, align_samples, collate, mean_of_known
from ..graph.nodes import GenerateNode, InferNode, SampleId, TrainNode, Value
from ..models.devices import upload

# An engine on one rank: responses as they end, given prompts, samples per prompt, each sample's key, the
# sampling and a `round`.
GenerateFunction = Callable[..., Iterator[Response]]

GAP_ROWS = 2


class ReplicaPart(NamedTuple):
    """A DP replica's samples of one mini-batch, or of an infer call. `dealt` counts them in this order."""

    ids: list[SampleId]
    dealt: DealtBatches


@dataclass(frozen=True)
class CallRequest:
    """One call in one step."""

    node: GenerateNode | InferNode | TrainNode
    sampling: SamplingParams | None  # of the call itself, or of the one that drew its sequences
    stream: str = ""  # names the random stream: the seed, and training or evaluation
    position: int = 0  # of the batch's first row in that stream
    lr: float = 0.0
    chunk_shares: tuple[float, ...] = ()  # of a generate call's samples, after which it returns a chunk early
    round: GenerationRound = field(default_factory=GenerationRound)  # of a generate call, without its samples
    replicas: tuple[int, ...] | None = None  # the DP replicas that run it, if not all do
    accumulated: frozenset[int] = (
        frozenset()
    )  # rows that train ahead of their update: now if `replicas`, or earlier
    parts: tuple[ReplicaPart, ...] | None = (
        None  # for each mini-batch, where a replica is sent only its own samples
    )

    @property
    def keys(self) -> list[str]:
        """Of the columns that it reads."""
        node, values = self.node, list(self.node.inputs)
        if isinstance(node, GenerateNode):
            values += map(node.output, ("budget", *node.resumed))
        return [value.key for value in values]


def run_generate(
    draw: GenerateFunction, request: CallRequest, columns: Columns, share: float
) -> Iterator[Columns]:
    """Yields every chunk, empty or not. `share` is how much of the batch this rank returns, roughly.

    If `columns` has budgets, only those samples run, each from the tokens that it has there.
    """
    node = request.node
    assert isinstance(node, GenerateNode) and request.sampling
    ids, (prompts,) = align_samples({node.prompts.key: {}} | columns, [node.prompts])
    samples, places = node.generation.samples_per_prompt, {row: place for place, (row, _) in enumerate(ids)}
    keys = sample_keys(f"{request.stream}/{node.name}", [request.position + row for row in places], samples)

    def by_index(name: str) -> dict[int, Any]:
        column = columns.get(node.output(name).key, {})
        return {places[row] * samples + sample: entry for (row, sample), entry in column.items()}

    earlier, budgets = {name: by_index(name) for name in node.resumed}, by_index("budget") or None
    round = replace(request.round, budgets=budgets, drawn=earlier["response"])
    if round.episodes:
        rows = [row for row in places for _ in range(samples)]
        round = replace(round, episodes=round.episodes._replace(rows=rows, seen=earlier["tokens"]))
    # The driver waits for every rank's chunk, and must not wait for those of a mere helper.
    quotas = [int(each * share * len(budgets or keys)) for each in request.chunk_shares]
    yield from ({} for quota in quotas if not quota)
    quotas, results = list(filter(None, quotas)), Columns()
    for count, response in enumerate(draw(prompts, samples, keys, request.sampling, round=round), 1):
        row, sample = divmod(response.index, samples)
        fields = _sample_fields(response, prompts[row], earlier, bool(round.episodes))
        for name, entry in fields.items():
            results.setdefault(node.output(name).key, {})[ids[row][0], sample] = entry
        while quotas and count >= quotas[0]:
            yield results
            results, quotas = {}, quotas[1:]
    yield from [results, *({} for _ in quotas)]


def _sample_fields(
    response: Response, prompt: np.ndarray, earlier: Mapping[str, Mapping[int, np.ndarray]], is_episode: bool
) -> dict[str, Any]:
    """An unfinished episode keeps all that was drawn for it, so that it can be played again."""
    fields: dict[str, Any] = {"truncated": response.truncated, "finished": response.finished}
    episode = response.episode
    for name, new in {
        "response": response.tokens,
        "logprobs": response.logprobs,
        "kept": response.kept,
    }.items():
        if new is not None:
            drawn = np.concatenate([earlier[name].get(response.index, new[:0]), new])
            fields[name] = drawn[episode.standing] if episode and response.finished else drawn
    if response.routes is not None:  # a column holds them flat
        routes = np.append(earlier["routes"].get(response.index, np.zeros(0, np.int16)), response.routes)
        if episode and response.finished and len(routes):
            routes = routes.reshape(len(episode.standing), -1)[episode.standing].ravel()
        fields["routes"] = routes
    if episode is None:
        tokens = np.concatenate([prompt, fields["response"]])
        episode = EpisodeState(
            tokens, np.arange(len(tokens)) >= len(prompt), tokens[:0], np.zeros(0, bool), 0
        )
    fields |= {"tokens": episode.tokens, "trained": episode.trained}
    if is_episode:
        fields |= {"starts": episode.starts, "episode": episode.summary, "environment": episode.environment}
    return fields


def sampler_gap(
    replica: Replica, placement: Placement, request: CallRequest, drawn: Columns
) -> dict[str, float]:
    """`logprob_gap` for lagging generation, whose weights the trainer no longer has.

    The trainer's forward pass runs here instead, on the first rows' first samples.
    """
    node = request.node
    assert isinstance(node, GenerateNode)
    names = ("tokens", "trained", "logprobs", "kept", "starts", "routes")
    fields = [drawn.get(node.output(name).key, {}) for name in names]
    mine = {id: [each.get(id) for each in fields] for id in fields[0] if id < (GAP_ROWS, 0) and id[1] == 0}
    probes = sorted(item for part in replica.mesh.all.gather_objects(mine) for item in part.items())
    tokens, trained, logprobs, *optional = zip(*(entries for _, entries in probes), strict=True)
    kept, starts, routes = (None if column[0] is None else column for column in optional)
    sequences = TokenBatch(tokens, trained, np.arange(len(tokens)), request.sampling, kept, starts, routes)
    gaps = [
        abs(ours - logprobs[index])
        for index, ours in run_forward(replica, sequences, "logprobs", placement).items()
    ]
    return {
        "logprob_gap": mean_of_known(gap for part in replica.mesh.all.gather_objects(gaps) for gap in part)
    }


def run_infer(replica: Replica, placement: Placement, request: CallRequest, columns: Columns) -> Columns:
    node = request.node
    assert isinstance(node, InferNode)
    ((ids, _, sequences, _),) = _minibatches(request, columns)
    outputs = run_forward(
        replica, sequences, node.output, placement, base_only=node.base_only, replicas=request.replicas
    )
    return {node.outputs[0].key: {ids[index]: output for index, output in outputs.items()}} if outputs else {}


def run_train(trainer: Trainer, request: CallRequest, columns: Columns) -> dict[str, float]:
    """Returns metrics averaged over the updates, but for counts, and the gap at the weights that sampled."""
    node = request.node
    assert isinstance(node, TrainNode)
    updates: list[dict[str, float]] = []
    old_argument = None
    if node.rounded and trainer.replica.dtype != torch.float32:
        old_argument = node.rounded.old_argument
        node = replace(node, loss=node.rounded.loss)
    old_logprobs = _logprobs_before_updates(trainer, request, columns) if old_argument else []
    for number, (_, inputs, sequences, needed) in enumerate(_minibatches(request, columns)):
        replaced = {old_argument: old_logprobs[number]} if old_argument else {}
        objective = _objective(node, inputs, needed, replaced)
        if request.replicas:
            trainer.accumulate(sequences, objective, request.replicas)
            return {}
        updates.append(trainer.update(sequences, objective, request.lr))
    metrics = {name: float(np.mean([update[name] for update in updates])) for name in updates[0]}
    for name in ("skipped", "nonfinite"):
        metrics[f"{name}_updates"] = round(metrics.pop(name) * len(updates))
    if "logprob_gap" in metrics:
        metrics["logprob_gap"] = updates[0]["logprob_gap"]
    return metrics | {"lr": request.lr}


def _logprobs_before_updates(
    trainer: Trainer, request: CallRequest, columns: Columns
) -> list[dict[int, np.ndarray] | None]:
    """For each update, by its samples' places. The first has no need of them: it computes the very same."""
    assert isinstance(request.node, TrainNode)
    minibatches = list(_minibatches(request, columns))
    in_epoch = max(1, len(minibatches) // request.node.epochs)
    by_place: dict[int, dict[int, np.ndarray]] = {}
    found: list[dict[int, np.ndarray] | None] = [None]
    for number, (_, _, sequences, needed) in enumerate(minibatches[1:], 1):
        if number % in_epoch not in by_place:
            by_place[number % in_epoch] = trainer.logprobs(sequences, needed)
        found.append(by_place[number % in_epoch])
    return found


def deal_call(
    request: CallRequest, columns: Columns, shape: ModelShape, placement: Placement
) -> dict[int, tuple[CallRequest, Columns]]:
    """An infer or train call for each DP replica, with only the samples that it runs."""
    node, parts = request.node, dict[int, list[ReplicaPart]]()
    whole_groups = isinstance(node, TrainNode) and node.unit == "group"
    for ids, _, sequences, needed in _minibatches(request, columns):
        for replica, dealt in deal_batch(
            shape, sequences, placement, needed, whole_groups, request.replicas
        ).items():
            members = sorted(
                member for batch in dealt.micro_batches for group in batch for member in group.members
            )
            places = {member: place for place, member in enumerate(members)}
            batches = [
                [group._replace(members=tuple(map(places.__getitem__, group.members))) for group in batch]
                for batch in dealt.micro_batches
            ]
            part = ReplicaPart([ids[member] for member in members], dealt._replace(micro_batches=batches))
            parts.setdefault(replica, []).append(part)
    found = {}
    for replica, own in parts.items():
        ids = sorted({id for part in own for id in part.ids})
        entries = {
            value.key: {id: columns[value.key][id if value.per_row > 1 else (id[0], 0)] for id in ids}
            for value in node.inputs
        }
        found[replica] = replace(request, parts=tuple(own)), entries if ids else {}
    return found


def _minibatches(
    request: CallRequest, columns: Columns
) -> Iterator[tuple[list[SampleId], dict[Value, list], TokenBatch, np.ndarray | None]]:
    """For each update, or for all of an infer call: its samples, their inputs and tokens, and which of them run."""
    node = request.node
    assert not isinstance(node, GenerateNode)

    def select(
        ids: list[SampleId], dealt: DealtBatches | None = None
    ) -> tuple[list[SampleId], dict[Value, list], TokenBatch]:
        inputs = {
            value: [columns[value.key][id if dealt or value.per_row > 1 else (id[0], 0)] for id in ids]
            for value in node.inputs
        }
        if isinstance(node, TrainNode) and node.masked:
            masked = np.array(inputs[node.masked], bool)
            inputs = {value: _without(node, value, column, masked) for value, column in inputs.items()}
        return ids, inputs, replace(_sequences(request, ids, inputs), dealt=dealt)

    if request.parts is not None:
        yield from ((*select(*part), None) for part in request.parts)
        return
    everyone = align_samples(columns, node.inputs)[0]
    if not isinstance(node, TrainNode):
        yield *select(everyone), None
        return
    early = np.array([row in request.accumulated for row, _ in everyone])
    splits = split_minibatches(everyone, node.minibatches, split_groups=node.unit != "group") * node.epochs
    for number, members in enumerate([np.flatnonzero(early)] if request.replicas else splits):
        ids, inputs, sequences = select([everyone[member] for member in members])
        needed = np.array(
            [np.any(entry) for entry in inputs[node.needed]] if node.needed else [True] * len(ids), bool
        )
        if not request.replicas and not needed.any():
            needed = np.arange(len(members)) == 0  # so that there are metrics
        elif not request.replicas and not number:
            needed = needed & ~early[members]
        yield ids, inputs, sequences, needed


def _without(node: TrainNode, value: Value, column: list, masked: np.ndarray) -> list:
    """A masked sample keeps its tokens, but has no trained one, and so no per-token values."""
    if value in (node.sequences.tokens, node.sequences.starts):
        return column
    blank = np.zeros_like if value == node.sequences.trained else lambda entry: entry[:0]
    return [
        blank(entry) if drop and isinstance(entry, np.ndarray) else entry
        for entry, drop in zip(column, masked, strict=True)
    ]


def sample_keys(stream: str, positions: list[int], samples: int) -> np.ndarray:
    """A sample's randomness comes from who it is, never from where it runs."""
    names = (f"{stream}/{position}/{sample}".encode() for position in positions for sample in range(samples))
    return np.frombuffer(
        b"".join(hashlib.blake2b(name, digest_size=8).digest() for name in names), "<u8"
    ).copy()


def split_minibatches(ids: list[SampleId], count: int, split_groups: bool) -> list[np.ndarray]:
    """Consecutive runs of rows, as even as can be; of samples, where there are fewer rows than mini-batches."""
    rows = np.array([row for row, _ in ids])
    distinct = np.unique(rows)
    if split_groups and len(distinct) < count:
        return np.array_split(np.arange(len(ids)), min(count, len(ids)))
    return [np.flatnonzero(np.isin(rows, run)) for run in np.array_split(distinct, min(count, len(distinct)))]


def loss_terms(
    node: TrainNode, outputs: Outputs, arguments: Mapping[str, list]
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """Calls the algorithm's loss, and checks that it gives one term per unit."""
    tensors = {name: _to(collate(entries), outputs.mask.device) for name, entries in arguments.items()}
    returned = node.loss(outputs, **tensors)
    loss, metrics = returned if isinstance(returned, tuple) else (returned, {})
    samples, tokens = outputs.mask.shape
    groups = samples // node.sequences.tokens.per_row
    wanted = {"token": (samples, tokens), "sample": (samples,), "group": (groups,)}[node.unit]
    if tuple(loss.shape) != wanted:
        raise ValueError(
            f"the loss returned the shape {list(loss.shape)}, but with unit={node.unit!r} it must return one "
            f"term per {node.unit}, here {list(wanted)}. The mean is taken for it, over the whole mini-batch."
        )
    return loss, dict(metrics)


def _sequences(request: CallRequest, ids: list[SampleId], inputs: Mapping[Value, list]) -> TokenBatch:
    assert not isinstance(request.node, GenerateNode)
    handle = request.node.sequences
    optional = (inputs[value] if value else None for value in (handle.kept, handle.starts, handle.routes))
    kept, starts, routes = optional
    groups = np.array([row for row, _ in ids])
    return TokenBatch(
        inputs[handle.tokens], inputs[handle.trained], groups, request.sampling, kept, starts, routes
    )


def _objective(
    node: TrainNode,
    inputs: Mapping[Value, list],
    needed: np.ndarray | None,
    replaced: Mapping[str, Mapping[int, np.ndarray] | None],
) -> Objective:
    """`replaced` has arguments that differ from the node's, by the samples' places. One that is None is left out."""

    def terms(indices: np.ndarray, outputs: Outputs) -> tuple[torch.Tensor, dict]:
        def pick(value: Value) -> list:
            return [inputs[value][index] for index in indices]

        arguments = {}
        for name, value in node.arguments.items():
            entries = replaced.get(name, inputs[value])
            if entries is not None:
                arguments[name] = [entries[index] for index in indices]
        loss, metrics = loss_terms(node, outputs, arguments)
        if node.sampled_logprobs and outputs.logprobs is not None:
            sampled = _to(collate(pick(node.sampled_logprobs)), outputs.mask.device)
            metrics["logprob_gap"] = (outputs.logprobs.detach() - sampled).abs()
        return loss, metrics

    return Objective(terms, node.unit, needed, node.skip)


def _to(collated: torch.Tensor | list, device: torch.device) -> Any:
    return upload(collated, device) if isinstance(collated, torch.Tensor) else collated
