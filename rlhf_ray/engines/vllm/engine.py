"""One rank of an engine on vLLM. It takes over its process, so give it a new one.

Every rank runs vLLM's scheduler itself, so all ranks of a DP replica must get the same requests and turns.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from planner.engines.drafting import DraftSchedule, DraftTally
from planner.geometry.shards import stage_layers

from ...util.signals import end_at_sigterm
from ..generation.protocol import GenerationRequest, SampledToken, check_request
from ..generation.session import EngineSession
from ..messages import Response
from .drafts import DraftControl
from .images import prompt_input
from .lockstep import ReplicaLockstep
from .process import RankPlace, adapt_vllm, set_environment
from .samples import VllmSample
from .settings import VllmSettings, llm_arguments, model_folder

TURN_STEPS = 16  # between two answers to the worker, each of which leaves the device idle for a moment
EPISODE_STEPS = 4  # the same for episodes, whose tools and next turns wait for it
_STEPS_PER_TOKEN = 4  # more than vLLM ever takes for its oldest sample


class VllmEngine:
    """A `GenerationEngine`. Asleep, it holds no memory for weights or cache. Its methods wake what they need."""

    def __init__(self) -> None:
        end_at_sigterm()

    def start(self, settings: VllmSettings, place: RankPlace) -> None:
        """Where the engine has several ranks, they must be torch.distributed's world already."""
        layout = settings.layout
        self.max_tokens = settings.max_tokens
        self._settings = settings
        self._gpu = bool(place.gpus)
        self._leads = place.rank == layout.rank(layout.coordinates(place.rank).dp, 0, 0)
        self._llm = _start_vllm(settings, place)
        llm_engine = self._llm.llm_engine
        core = llm_engine.engine_core.engine_core
        if layout.pp > 1:
            core.model_executor.end_start(llm_engine)
        self._llm.collective_rpc("hide_spare_rows", args=(settings.vocab, settings.placeholder_ids))
        if settings.sees_images:
            self._llm.collective_rpc("take_features")
        if settings.takes_weights:
            self._llm.init_weight_transfer_engine({"init_info": {"address": place.weights_socket}})
        self._drafts = DraftControl(core, settings.max_sequences) if settings.active_drafter else None
        self._lockstep = ReplicaLockstep(llm_engine, self._drafts) if layout.shares_experts else None
        self._running: dict[str, VllmSample] = {}  # by the id of its request
        self._silent_steps = 0
        self._adapter: Any = None  # the newest, as a LoRARequest
        self._awake: Literal["all", "weights", "none"] = "all"
        self._has_weights = not settings.replaced
        self._unused_updates = 0
        self._session = EngineSession(self)

    def sleep(self) -> None:
        """Weights that a call will still read wait in host memory. Any others are dropped.

        Each call has an update of its own, but an evaluation may come between the two.
        """
        if self._awake == "none":
            return
        drop = self._settings.replaced and not self._unused_updates
        self._llm.sleep(2 if drop else 1)
        self._awake = "none"
        self._has_weights = self._has_weights and not drop

    def prepare_update(self) -> None:
        """Wakes the weights alone: the source of the update may be using the cache's memory."""
        if self._awake == "none":
            self._llm.wake_up(["weights"])
            self._awake = "weights"

    def update_weights(self) -> None:
        """Ends once this rank has had all its buckets."""
        self._llm.start_weight_update()
        self._llm.update_weights({"update_info": {}})
        self._llm.finish_weight_update()
        self._end_update()

    def update_adapter(self, folder: str) -> None:
        """Takes an adapter in PEFT's format. vLLM may read it again, so the folder must last until the next."""
        from vllm.lora.request import LoRARequest

        number = 1
        if self._adapter:
            number += self._adapter.lora_int_id
            self._llm.llm_engine.remove_lora(self._adapter.lora_int_id)
        self._adapter = LoRARequest(f"update-{number}", number, folder)
        self._llm.llm_engine.add_lora(self._adapter)
        self._end_update()

    def begin_round(self, schedule: DraftSchedule, forget_prompts: bool = False) -> None:
        """Sleep empties a rank's prefix cache, and then the others must `forget_prompts` too."""
        if self._drafts:
            self._drafts.follow(schedule)
        if forget_prompts:
            self._forget_prompts()

    def turn(self, requests: Sequence[GenerationRequest], steps: int = TURN_STEPS) -> list[Response]:
        """The steps run here, so only whole responses cross to the worker, from a replica's first rank."""
        if self._drafts:
            self._drafts.begin_turn()
        if self._lockstep:
            steps = self._lockstep.steps_left(steps)
        responses = self._session.turn(requests, steps)
        return responses if self._leads else []

    def withdraw(self) -> list[Response]:
        responses = self._session.withdraw()
        return responses if self._leads else []

    def serve_idle_passes(self) -> None:
        """In place of a turn, while this replica waits for an episode and others need its experts."""
        assert self._lockstep
        self._wake()
        self._lockstep.serve_idle_passes(EPISODE_STEPS)

    def end_round(self) -> DraftTally | None:
        """Returns once no other replica needs this one's experts."""
        if self._lockstep:
            self._wake()
            self._lockstep.serve_until_all_finish()
        return self._drafts.take_tally() if self._drafts else None

    def end_call(self) -> None:
        self._unused_updates = max(0, self._unused_updates - 1)

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def add(self, request: GenerationRequest) -> None:
        check_request(request, self.max_tokens)
        self._wake()
        for id, key in zip(request.ids, request.keys, strict=True):
            sample = VllmSample(id, request, request.earlier(id))
            self._submit(
                str(id), sample, sample.tokens, sample.sampling_params(key, self._settings, self._gpu)
            )

    def step(self) -> list[SampledToken]:
        if self._lockstep:
            self._lockstep.begin_pass()
        elif self._drafts:
            self._drafts.begin_step()
        outputs = self._llm.llm_engine.step()
        # Every step counts as progress, so one must not follow another forever.
        self._silent_steps = 0 if outputs else self._silent_steps + 1
        if self._silent_steps > _STEPS_PER_TOKEN * self.max_tokens:
            raise RuntimeError(f"vLLM has taken {self._silent_steps:,} steps without ending a sample.")
        tokens = []
        for output in outputs:
            if output.request_id in self._running:
                tokens += self._take_output(output)
        return tokens

    def cancel(self, id: int) -> None:
        """With routes, the tokens that it has drawn come a few steps later."""
        sample = self._running.pop(str(id), None)
        if sample is None:
            return
        self._llm.llm_engine.abort_request([str(id)])
        # vLLM tells a request's routes only when it ends by itself.
        if sample.held:
            sample.wants_routes_alone = True
            self._submit(f"{id} routes", sample, sample.tokens[:-1], sample.routes_params())

    def _wake(self) -> None:
        if not self._has_weights:
            raise RuntimeError("vLLM was asked to generate with no update since it dropped its weights.")
        if self._awake != "all":
            self._llm.wake_up(["kv_cache"] if self._awake == "weights" else None)
            self._awake = "all"

    def _forget_prompts(self) -> None:
        if self._settings.sees_images:
            self._llm.llm_engine.reset_encoder_cache()
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept cached prompts that are out of date.")

    def _end_update(self) -> None:
        self._forget_prompts()
        self._has_weights = True
        self._unused_updates += 1

    def _submit(self, name: str, sample: VllmSample, tokens: list[int], parameters: Any) -> None:
        prompt = prompt_input(self._settings.spec, tokens, sample.request.images, self._settings.dtype)
        self._llm.llm_engine.add_request(name, prompt, parameters, lora_request=self._adapter)
        self._running[name] = sample

    def _take_output(self, output: Any) -> list[SampledToken]:
        sample = self._running[output.request_id]
        completion = output.outputs[0]
        tokens = []
        if not sample.wants_routes_alone:
            tokens = sample.read_tokens(completion, output.finished, self._settings)
        cut_short = tokens and tokens[-1].finish and not output.finished
        if sample.request.sampling.records_routes:
            sample.held += tokens
            tokens = []
        if cut_short:
            self.cancel(sample.id)
        if output.finished:
            del self._running[output.request_id]
            if sample.held:
                expert_layers = list(self._settings.spec.shape.expert_layers)
                tokens = sample.with_routes(completion.routed_experts, expert_layers)
        return tokens


def _start_vllm(settings: VllmSettings, place: RankPlace) -> Any:
    set_environment(place)
    stages = settings.layout.pp
    layers = [len(stage_layers(settings.spec.shape, stages, stage)) for stage in range(stages)]
    if stages > 1:
        os.environ["VLLM_PP_LAYER_PARTITION"] = ",".join(map(str, layers))
    from vllm import LLM, envs

    adapt_vllm(settings, place)
    torch.set_num_threads(place.threads)
    arguments = llm_arguments(settings, gpu=bool(place.gpus), tp_spans_nodes=place.tp_spans_nodes)
    llm = LLM(model_folder(settings, Path(envs.VLLM_CACHE_ROOT)), **arguments)
    positions = llm.llm_engine.model_config.max_model_len
    if positions < settings.max_tokens:
        raise RuntimeError(
            f"vLLM would cut samples of {settings.max_tokens} tokens at the drafter's {positions} positions."
        )
    return llm
