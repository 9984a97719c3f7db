"""One sample as a request of vLLM's, and vLLM's outputs as its tokens."""

import hashlib
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from planner.engines.vllm import counts_by_logprobs

from ..generation.protocol import FinishReason, GenerationRequest, SampledToken
from .settings import VllmSettings


@dataclass
class VllmSample:
    id: int
    request: GenerationRequest
    drawn: list[int]  # its response so far, with the tokens that it was resumed from
    held: list[SampledToken] = field(default_factory=list)  # not yet passed on, as they wait for their routes
    wants_routes_alone: bool = False  # it has ended, and vLLM is asked only for the routes of `held`

    @property
    def tokens(self) -> list[int]:
        return self.request.prompt.tolist() + self.drawn

    def sampling_params(self, key: int, settings: VllmSettings, gpu: bool) -> Any:
        """With `n`, vLLM would seed a prompt's samples by their place in this replica's share."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        request = self.request
        sampling = request.sampling
        limit = request.limit(self.id, settings.max_tokens)
        drawn = len(self.drawn)
        # Unless a sample may be cut short, its tokens all come when it ends, which spares vLLM an output for each.
        # But masks would pile up meanwhile, with up to the whole vocabulary for each token.
        has_stop_strings = sampling.stop_strings or request.stop_strings
        streams = request.interruptible or has_stop_strings or settings.returns_masks
        return SamplingParams(
            # On a GPU the noise follows from seed and position, so a resumed sample goes on as it would have. The CPU
            # build would begin its noise again, and so would an episode's turn in a fresh context.
            seed=_seed(key, request.sampled if gpu else request.sampled + drawn),
            max_tokens=limit - drawn,
            min_tokens=max(0, min(sampling.min_new_tokens - request.sampled, limit) - drawn),
            stop_token_ids=list(sampling.stop_ids),
            ignore_eos=True,  # the model's own are among the stop ids
            logprobs=sampling.top_k if self._counts_by_logprobs(settings) else 0,
            flat_logprobs=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA if streams else RequestOutputKind.FINAL_ONLY,
            routed_experts_prompt_start=len(request.prompt) + drawn - 1,
            **self._distribution(settings),
        )

    def routes_params(self) -> Any:
        """For all its tokens but the last. vLLM keeps routes with its prefix cache, so little is computed again."""
        from vllm.sampling_params import SamplingParams

        start = len(self.tokens) - len(self.held) - 1
        return SamplingParams(max_tokens=1, top_k=1, detokenize=False, routed_experts_prompt_start=start)

    def read_tokens(self, output: Any, finished: bool, settings: VllmSettings) -> list[SampledToken]:
        """Up to the first that ends the sample. That may complete a stop string, which vLLM cannot see."""
        sampling = self.request.sampling
        flat = output.logprobs
        tokens = []
        for place, token in enumerate(output.token_ids):
            # A position's entries start with the token that was drawn.
            entries = range(flat.start_indices[place], flat.end_indices[place])
            kept = sampling.top_k
            if settings.returns_masks:
                kept = len(output.sampling_mask.token_ids[place])
            elif self._counts_by_logprobs(settings):
                kept = len({flat.token_ids[at] for at in entries if math.isfinite(flat.logprobs[at])})
            self.drawn.append(token)
            finish: FinishReason = None
            if self.request.stops(self.drawn):
                finish = "stop"
            elif finished and place == len(output.token_ids) - 1:
                finish = "length"
            tokens.append(SampledToken(self.id, token, flat.logprobs[entries.start], kept, finish))
            if finish:
                break
        return tokens

    def with_routes(self, routed_experts: np.ndarray, expert_layers: list[int]) -> list[SampledToken]:
        """The held tokens. `routed_experts` is [positions, all layers, active], from the one that gave the first."""
        routes = routed_experts[: len(self.held), expert_layers].astype(np.int16)
        return [token._replace(route=route.ravel()) for token, route in zip(self.held, routes, strict=True)]

    def _counts_by_logprobs(self, settings: VllmSettings) -> bool:
        sampling = self.request.sampling
        return not settings.returns_masks and counts_by_logprobs(sampling.top_k, sampling.top_p)

    def _distribution(self, settings: VllmSettings) -> dict[str, Any]:
        """An engine that returns masks wants a temperature and a top-k of every request."""
        sampling = self.request.sampling
        if not settings.returns_masks:
            return {"temperature": sampling.temperature, "top_k": sampling.top_k, "top_p": sampling.top_p}
        if sampling.temperature == 0:
            return {"temperature": 1.0, "top_k": 1}
        top_k = sampling.top_k or settings.spec.shape.vocab
        return {"temperature": sampling.temperature, "top_k": top_k, "top_p": sampling.top_p}


def _seed(key: int, earlier_draws: int) -> int:
    if earlier_draws:
        digest = hashlib.blake2b(f"{key}/{earlier_draws}".encode(), digest_size=8).digest()
        key = int.from_bytes(digest, "little")
    return key >> 1
