"""One round of a generate call on one rank: from a request to an engine's arguments, and on to trajectories.

A sample's randomness comes from its identity alone, so it has the same tokens in any round and on any replica.
"""

import hashlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from ..engines.generation.episodes import EncodeImages
from ..engines.generation.queue import GenerationRound
from ..engines.messages import Response, SamplingParams
from ..graph.columns import Columns
from ..graph.nodes import SampleId
from ..graph.trajectory import RESUMED_FIELDS, Trajectory
from ..images.tokens import pack_images, unpack_images
from .requests import PACKED_IMAGES, RoundRequest

Trajectories = dict[SampleId, Trajectory]


class DrawResponses(Protocol):
    """An engine on one rank. It gives responses as they end."""

    def __call__(
        self,
        prompts: Sequence[np.ndarray],
        samples: int,
        keys: np.ndarray,
        sampling: SamplingParams,
        *,
        round: GenerationRound,
    ) -> Iterator[Response]: ...


def sample_keys(stream: str, rows: Sequence[int], samples: int) -> np.ndarray:
    """uint64 [rows x samples]. Stored runs depend on these very bytes."""
    digests = []
    for row in rows:
        for number in range(samples):
            digests.append(hashlib.blake2b(f"{stream}/{row}/{number}".encode(), digest_size=8).digest())
    return np.frombuffer(b"".join(digests), "<u8").copy()


def run_round(
    draw: DrawResponses, request: RoundRequest, columns: Columns, own_share: float
) -> Iterator[Trajectories]:
    """Yields every chunk, empty or not. `own_share` is roughly how much of the round this rank returns."""
    node = request.node
    size = node.generation.samples_per_prompt
    rows = sorted(row for row, _ in columns[node.prompts.key])
    prompts = [columns[node.prompts.key][row, 0] for row in rows]
    keys = sample_keys(f"{request.stream}/{node.name}", rows, size)
    # An engine numbers the samples from 0.
    ids = [(row, number) for row in rows for number in range(size)]
    earlier = {name: _by_index(ids, columns.get(node.output(name).key, {})) for name in RESUMED_FIELDS}
    budgets = None if request.budgets is None else _by_index(ids, request.budgets)
    samplings = _by_index(rows, request.row_samplings)
    images = {row: unpack_images(packed) for (row, _), packed in columns.get(PACKED_IMAGES, {}).items()}
    round = replace(
        request.round,
        budgets=budgets,
        drawn=earlier["response"],
        samplings=samplings,
        images=_by_index(rows, {**images, **request.images}),
    )
    if round.episodes:
        access = round.episodes._replace(rows=[row for row, _ in ids], seen=earlier["tokens"])
        round = replace(round, episodes=access)

    quotas = [int(share * own_share * len(budgets or keys)) for share in request.chunk_shares]
    # The driver waits for every rank's chunk, and must not wait for a rank that returns no samples.
    while quotas and not quotas[0]:
        quotas.pop(0)
        yield {}
    chunk: Trajectories = {}
    for count, response in enumerate(draw(prompts, size, keys, request.sampling, round=round), 1):
        before = {
            name: column[response.index] for name, column in earlier.items() if response.index in column
        }
        prompt = prompts[response.index // size]
        chunk[ids[response.index]] = _build_trajectory(response, prompt, before, node.generation.has_episodes)
        while quotas and count >= quotas[0]:
            quotas.pop(0)
            yield chunk
            chunk = {}
    yield chunk
    for _ in quotas:
        yield {}


def with_encoder(request: RoundRequest, encode_images: EncodeImages) -> RoundRequest:
    """The images that its episodes bring are then encoded as they come, once for all later calls."""
    episodes = request.round.episodes
    if episodes is None:
        return request
    return replace(
        request, round=replace(request.round, episodes=episodes._replace(encode_images=encode_images))
    )


def _by_index(ids: Sequence[Hashable], column: Mapping) -> dict:
    return {index: column[id] for index, id in enumerate(ids) if id in column}


def _build_trajectory(
    response: Response, prompt: np.ndarray, before: Mapping[str, np.ndarray], is_episode: bool
) -> Trajectory:
    """`before` has the sample's fields from earlier rounds.

    An unfinished episode keeps all that was drawn for it, so that it can be played again. An ended one leaves out
    what a replay has given up.
    """
    episode = response.episode

    def joined(name: str, new: np.ndarray) -> np.ndarray:
        drawn = np.concatenate([before[name], new.ravel()]) if name in before else new.ravel()
        if episode and response.finished and len(drawn):
            return drawn.reshape(len(episode.standing), -1)[episode.standing].ravel()
        return drawn

    sampled = joined("response", response.tokens)
    tokens = episode.tokens if episode else np.concatenate([prompt, sampled])
    trajectory = Trajectory(
        tokens=tokens,
        trained=episode.trained if episode else np.arange(len(tokens)) >= len(prompt),
        response=sampled,
        logprobs=joined("logprobs", response.logprobs),
        truncated=response.truncated,
        finished=response.finished,
        kept=None if response.kept is None else joined("kept", response.kept),
        routes=None if response.routes is None else joined("routes", response.routes),
    )
    if episode:
        return replace(
            trajectory,
            starts=episode.starts,
            episode=episode.summary,
            environment=episode.environment,
            images=pack_images(episode.images if response.finished else ()),
        )
    if is_episode:  # it was withdrawn in the middle of a turn, or its domain has no episodes
        return replace(
            trajectory, starts=np.zeros(0, np.int32), episode="", environment=b"", images=pack_images(())
        )
    return trajectory
