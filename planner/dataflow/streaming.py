"""Streaming: which calls can work on a part of a step's samples while generation goes on, and on how much.

Each chunk takes half of the responses still unfinished, and the last takes the rest. Only the last chunk's work is
left once generation ends, so it is the smallest.
"""

from dataclasses import replace
from math import ceil, exp, inf, log

import networkx as nx

from .graph import Call, CallWorkload, Dataflow
from .workload import length_distribution, longest_lengths

CHUNKS = 4


def finished_share(chunk: int, chunks: int) -> float:
    """The share of a step's responses in this chunk and those before it."""
    return 1.0 if chunk == chunks - 1 else 1 - 0.5 ** (chunk + 1)


def streamed_calls(flow: Dataflow) -> dict[str, str]:
    """For each call that runs in chunks, the generate call that feeds it; that call is among them.

    A call streams if it treats samples one by one, and all that it needs of generation comes in the same chunks.
    """
    roots: dict[str, str] = {}
    after_generation: set[str] = set()
    for name in nx.topological_sort(flow.graph):
        call, sources = flow.call(name), after_generation.intersection(flow.graph.predecessors(name))
        feeds = {roots.get(source) for source in sources}
        if call.kind == "generate":
            roots[name] = name
        elif (call.kind == "infer" or call.per_sample) and len(feeds) == 1 and (root := feeds.pop()):
            roots[name] = root
        if sources or call.kind == "generate":
            after_generation.add(name)
    fed = {root for name, root in roots.items() if name != root}
    return {name: root for name, root in roots.items() if root in fed}


def can_gain(flow: Dataflow) -> bool:
    """Whether responses end at different times, with a call to take the early ones."""
    works = (flow.call(root).work for root in set(streamed_calls(flow).values()))
    return any(work.response_tokens < 0.9 * longest_lengths(work)[1] for work in works)


def rough_share(call: Call, chunk: int, chunks: int) -> float:
    """The share of a call's time that a chunk takes, whatever the layout: for the inside of the search."""
    work = call.work
    if call.kind == "map":
        return finished_share(chunk, chunks) - finished_share(chunk - 1, chunks)
    if call.kind == "infer":
        part = chunk_of(work, chunk, chunks)
        return _tokens(part) / _tokens(work)

    def elapsed(number: int) -> float:  # between the shares of decode steps and of tokens
        part = generated_by(work, number, chunks)
        return (
            longest_lengths(part)[1] / longest_lengths(work)[1] + part.response_tokens / work.response_tokens
        ) / 2

    return elapsed(chunk) - (elapsed(chunk - 1) if chunk else 0.0)


def generated_by(work: CallWorkload, chunk: int, chunks: int) -> CallWorkload:
    """A generate call, stopped when this chunk's last response ends."""
    if chunk == chunks - 1:
        return work
    scale, limit = length_distribution(work.response_tokens, longest_lengths(work)[1])
    cut = _length_at(finished_share(chunk, chunks), scale, limit)
    mean = cut if scale == inf else scale * (1 - exp(-cut / scale))
    return replace(work, response_tokens=min(mean, ceil(cut)), max_response_tokens=ceil(cut))


def chunk_of(work: CallWorkload, chunk: int, chunks: int) -> CallWorkload:
    """What a call that follows generation gets in one chunk. The first chunks have the shortest responses."""
    low, high = finished_share(chunk - 1, chunks), finished_share(chunk, chunks)
    sequences = max(1.0, work.sequences * (high - low))
    scale, limit = length_distribution(work.response_tokens, longest_lengths(work)[1])
    points = [low + (high - low) * (index + 0.5) / 8 for index in range(8)]
    mean = sum(_length_at(point, scale, limit) for point in points) / len(points)
    # A group's samples end at different times, so several chunks compute its prompt.
    groups = max(1, round(work.groups * (1 - (1 - (high - low)) ** work.group_size)))
    return replace(
        work,
        groups=groups,
        group_size=max(1, round(sequences / groups)),
        response_tokens=mean,
        seconds=work.seconds * (high - low),
    )


def _tokens(work: CallWorkload) -> float:
    return work.groups * work.prompt_tokens + work.sequences * work.response_tokens


def _length_at(share: float, scale: float, limit: int) -> float:
    return limit if scale == inf else max(1.0, min(limit, -scale * log(1 - share)))
