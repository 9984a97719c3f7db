"""Continuous batching across requests: one thread runs the engine, and the event loop gets its tokens."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from queue import SimpleQueue

import numpy as np

from ..engines.generation.protocol import GenerationEngine, GenerationRequest, SampledToken, TokenGuide
from ..engines.messages import SamplingParams, StopStrings
from ..images.tokens import ImageInput

log = logging.getLogger(__name__)

Deliver = Callable[[SampledToken | Exception], None]


class RequestBatcher:
    def __init__(self, new_engine: Callable[[], GenerationEngine]) -> None:
        self._new_engine, self._engine = new_engine, new_engine()
        self._ids = count()
        self._orders: SimpleQueue[tuple[GenerationRequest, Deliver] | int] = (
            SimpleQueue()
        )  # an int is an id to cancel
        self._listeners: dict[int, Deliver] = {}  # by sample; the thread's own, as the engine is
        self._thread = threading.Thread(target=self._run, name="decoder", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    @contextmanager
    def generating(
        self,
        prompts: Sequence[np.ndarray],
        keys: Sequence[int],
        sampling: SamplingParams,
        stop_strings: StopStrings | None = None,
        guides: Sequence[TokenGuide] = (),
        alternatives: int | None = None,
        images: Sequence[ImageInput] = (),
    ) -> Iterator["RequestSamples"]:
        """One sample for each key, of every prompt. Those unfinished when the block ends are cancelled.

        `guides` has one for each sample, or none. `alternatives` is as in a `GenerationRequest`.
        """
        ids = [[next(self._ids) for _ in keys] for _ in prompts]
        all_ids = [id for own in ids for id in own]
        guides_by_id = dict(zip(all_ids, guides, strict=False))
        samples = RequestSamples(all_ids, self._orders.put)
        try:
            for prompt, own in zip(prompts, ids, strict=True):
                request = GenerationRequest(
                    prompt,
                    own,
                    keys,
                    sampling,
                    stop_strings=stop_strings,
                    guides=guides_by_id,
                    alternatives=alternatives,
                    images=images,
                )
                self._orders.put((request, samples.deliver))
            yield samples
        finally:
            for index in list(samples.running):
                samples.end(index)

    def _run(self) -> None:
        while True:
            try:
                self._step()
                continue
            except Exception as error:
                log.exception("The decoder failed, and with it %d samples.", len(self._listeners))
                failure = RuntimeError(f"The decoder failed: {error}")  # with no traceback to hold the cache
            for deliver in self._listeners.values():
                deliver(failure)
            self._listeners.clear()
            del self._engine
            self._engine = self._new_engine()

    def _step(self) -> None:
        while not (self._engine.busy and self._orders.empty()):
            order = self._orders.get()
            if not isinstance(order, int):
                request, deliver = order
                self._listeners |= dict.fromkeys(request.ids, deliver)
                self._engine.add(request)
            elif self._listeners.pop(order, None):
                self._engine.cancel(order)
        for token in self._engine.step():
            if listener := self._listeners.get(token.id):
                listener(token)
            if token.finish:
                self._listeners.pop(token.id, None)


class RequestSamples:
    """One request's samples, as the event loop sees them. They are numbered from 0, prompt by prompt."""

    def __init__(self, ids: list[int], cancel: Callable[[int], None]) -> None:
        self._ids, self._cancel = ids, cancel
        self._indices = {id: index for index, id in enumerate(ids)}
        self._loop = asyncio.get_running_loop()
        self._arrived: asyncio.Queue[SampledToken | Exception] = asyncio.Queue()
        self.running = set(range(len(ids)))

    def deliver(self, item: SampledToken | Exception) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._arrived.put_nowait, item)

    async def next(self) -> tuple[int, SampledToken]:
        """The next token of any running sample."""
        while True:
            item = await self._arrived.get()
            if isinstance(item, Exception):
                raise item
            if (index := self._indices[item.id]) in self.running:
                return index, item

    def end(self, index: int) -> None:
        self.running.remove(index)
        self._cancel(self._ids[index])
