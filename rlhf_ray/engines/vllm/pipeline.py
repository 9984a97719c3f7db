"""Pipeline stages for an engine whose ranks each run their own scheduler. vLLM's own launcher for those has none.

All schedulers must see the same: every stage's cache at the start, and the last stage's tokens after each pass.
"""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from vllm.v1.executor.uniproc_executor import UniProcExecutor


class StageExecutor(UniProcExecutor):
    """Runs this process's rank. A pass returns before its tokens have come, so each stage has a batch to work on."""

    supports_pp = True

    def _init_executor(self) -> None:
        super()._init_executor()
        parallel = self.vllm_config.parallel_config
        self.driver_worker.global_rank = dist.get_rank()
        self._sampling_rank = parallel.world_size - parallel.tensor_parallel_size
        self._group = dist.new_group(backend="gloo")
        self._relay = ThreadPoolExecutor(1, initializer=self._take_device)
        self._is_starting = True

    def end_start(self, llm_engine: Any) -> None:
        """From now on a rank answers for itself, so that it can sleep alone."""
        self._is_starting = False
        assign_random_id = llm_engine.input_processor.assign_request_id
        numbers = count()

        def assign_common_id(request: Any) -> None:
            assign_random_id(request)
            request.request_id = f"{request.external_req_id}-{next(numbers)}"

        llm_engine.input_processor.assign_request_id = assign_common_id

    def collective_rpc(self, *arguments: Any, **options: Any) -> Any:
        own = super().collective_rpc(*arguments, **options)
        if not getattr(self, "_is_starting", False):
            return own
        answers: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(answers, own[0], group=self._group)
        return answers

    def sample_tokens(self, grammar_output: Any, non_block: bool = False) -> Any:
        own = super().sample_tokens(grammar_output, non_block=True)
        common = self._relay.submit(self._share_tokens, own)
        return common if non_block else common.result()

    def _distributed_args(self) -> tuple[str, int, int]:
        return "env://", dist.get_rank(), int(os.environ["LOCAL_RANK"])

    def _take_device(self) -> None:
        device = self.driver_worker.device
        if device.type == "cuda":
            torch.cuda.set_device(device)

    def _share_tokens(self, own: Future) -> Any:
        outputs = [own.result()]
        dist.broadcast_object_list(outputs, self._sampling_rank, group=self._group)
        return outputs[0]
