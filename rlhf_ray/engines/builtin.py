"""The built-in generation engine."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from planner.layout import Placement

from .batching import generation_share
from .decoding import Decoder, Request, Token
from .messages import Response, Sampling
from .replica import Replica
from .sampling import truncates
from .stock_decoding import decode_stock

_CAPACITY_STEP = 32  # slots of one size from call to call let CUDA graphs be used again


def generate(
    replica: Replica,
    prompts: Sequence[np.ndarray],
    samples: int,
    keys: np.ndarray,
    sampling: Sampling,
    placement: Placement,
) -> Iterator[Response]:
    """Yields responses as they end. A sample's tokens depend on its key, its prompt and the weights alone.

    Every rank of the mesh gets all prompts and must exhaust the iterator. One rank of each DP replica yields
    that replica's share. A response also ends, as truncated, at the model's last position.
    """
    mesh, shape = replica.mesh, replica.spec.shape
    if len(keys) != len(prompts) * samples or not all(map(len, prompts)):
        raise ValueError("Generation needs a key for each sample, and a token or more in each prompt.")

    for prompt in prompts:
        replica.check_tokens(prompt)

    def room(prompt: np.ndarray) -> int:
        return min(
            sampling.max_new_tokens, shape.max_positions - len(prompt) if shape.max_positions else 1 << 62
        )

    requests = []
    for prompt, members in generation_share(prompts, samples, room, mesh.dp.size, mesh.dp.rank):
        if room(prompt) > 0:
            requests.append(Request(prompt, members, [int(keys[member]) for member in members], sampling))
        elif mesh.reports:
            yield from (_response(member, [], sampling) for member in members)
    if not requests:
        return
    capacity = max(len(request.prompt) + room(request.prompt) for request in requests)
    slots = sum(len(request.ids) for request in requests)
    if placement.kv_cache_tokens is not None:
        slots = max(1, min(slots, placement.kv_cache_tokens // capacity))
    if shape.splittable:
        capacity += -capacity % _CAPACITY_STEP if mesh.device.type == "cuda" else 0
        tokens = _decode(Decoder(replica, slots, capacity, placement.micro_batch_tokens), requests)
    else:
        tokens = decode_stock(replica, requests, slots, capacity)
    drawn: dict[int, list[Token]] = defaultdict(list)
    for token in tokens:
        if mesh.reports:
            drawn[token.id].append(token)
            if token.finish:
                yield _response(token.id, drawn.pop(token.id), sampling)


def _decode(decoder: Decoder, requests: Sequence[Request]) -> Iterator[Token]:
    for request in requests:
        decoder.add(request)
    while decoder.busy:
        yield from decoder.step()


def _response(index: int, tokens: Sequence[Token], sampling: Sampling) -> Response:
    return Response(
        index,
        np.array([token.token for token in tokens], np.int32),
        np.array([token.logprob for token in tokens], np.float32),
        np.array([token.kept for token in tokens], np.int32) if truncates(sampling) else None,
        truncated=not tokens or tokens[-1].finish == "length",
    )
