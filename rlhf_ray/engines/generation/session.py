"""Turns an engine's stream of tokens into whole responses. Loads no torch.

Each sample that is added gives exactly one response: when it ends, uses up its budget, or is withdrawn.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ..messages import Response
from .protocol import GenerationEngine, GenerationRequest, SampledToken


class EngineSession:
    """Collects the tokens of an engine's samples. A sample's id becomes its response's `index`."""

    def __init__(self, engine: GenerationEngine) -> None:
        self._engine = engine
        # By id, of the samples that the engine has.
        self._requests: dict[int, GenerationRequest] = {}
        self._tokens: dict[int, list[SampledToken]] = defaultdict(list)

    def turn(self, requests: Sequence[GenerationRequest], steps: int, eager: bool = False) -> list[Response]:
        """Adds requests, and gives the responses that end or use up their budget within that many steps.

        If it is `eager`, it returns as soon as there is one.
        """
        engine = self._engine
        ended: list[Response] = []
        for request in requests:
            self._requests |= dict.fromkeys(request.ids, request)
            if request.room(engine.max_tokens) > 0:
                engine.add(request)
            else:
                ended += [self._take_response(id) for id in request.ids]
        for _ in range(steps):
            if not engine.busy or (eager and ended):
                break
            for token in engine.step():
                self._tokens[token.id].append(token)
                if token.finish:
                    ended.append(self._take_response(token.id))
        return ended

    def withdraw(self) -> list[Response]:
        """Pauses every sample, and gives what each has drawn."""
        for id in self._requests:
            self._engine.cancel(id)
        ended = []
        while self._engine.busy:
            ended += self.turn([], steps=1)
        paused = [self._take_response(id) for id in list(self._requests)]
        return ended + paused

    def _take_response(self, id: int) -> Response:
        request = self._requests.pop(id)
        tokens = self._tokens.pop(id, [])
        has_stopped = bool(tokens) and tokens[-1].finish == "stop"
        length = len(request.drawn.get(id, ())) + len(tokens)
        is_full = length >= request.room(self._engine.max_tokens)
        kept = None
        if request.sampling.truncates:
            kept = np.array([token.kept for token in tokens], np.int32)
        routes = None
        if request.sampling.records_routes:
            routes = np.array([token.route for token in tokens], np.int16)
        return Response(
            index=id,
            tokens=np.array([token.token for token in tokens], np.int32),
            logprobs=np.array([token.logprob for token in tokens], np.float32),
            kept=kept,
            truncated=is_full and not has_stopped,
            finished=is_full or has_stopped,
            routes=routes,
        )
