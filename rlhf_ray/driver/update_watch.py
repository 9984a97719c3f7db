"""Stops a run whose updates cannot be right: its sampler has other weights, or its gradients stay infinite."""

import logging
from collections.abc import Mapping

from ..errors import RunError
from ..experiment.resolved_graph import ResolvedGraph
from ..graph.nodes import TrainNode
from .deployed import DeployedModels
from .record import EndedStep

log = logging.getLogger(__name__)

MAX_NONFINITE_STEPS = 3  # in a row
MAX_LOGPROB_GAP = 0.1  # that rounding explains
WRONG_WEIGHTS_GAP = 1.0  # that only other weights, or another architecture, explain


class UpdateWatch:
    def __init__(self, resolved: ResolvedGraph, deployed: DeployedModels) -> None:
        self._resolved = resolved
        self._deployed = deployed
        self._nonfinite_steps = 0
        self._gap_checked = False

    def check_step(self, ended: EndedStep, metrics: Mapping[str, float]) -> None:
        """Raises RunError."""
        self._stop_if_diverged(ended.batch.step, metrics)
        if not self._gap_checked:
            self._check_gap(ended)

    def _stop_if_diverged(self, step: int, metrics: Mapping[str, float]) -> None:
        failing = [name for name, count in metrics.items() if name.endswith("nonfinite_updates") and count]
        self._nonfinite_steps = self._nonfinite_steps + 1 if failing else 0
        if self._nonfinite_steps >= MAX_NONFINITE_STEPS:
            role = failing[0].removesuffix("nonfinite_updates").rstrip("_") or self._resolved.lead
            raise RunError(
                f"The gradient of {role} was not finite in {self._nonfinite_steps} steps running, up to step "
                f"{step}. Those updates were skipped. Lower its lr, or check the loss and the rewards."
            )

    def _check_gap(self, ended: EndedStep) -> None:
        """At a run's first step that trains on samples of the very weights that it has."""
        for name, node in self._resolved.nodes.items():
            if not isinstance(node, TrainNode) or not node.sampled_logprobs:
                continue
            sampler = node.sampled_logprobs.node
            oldest = min(group.weight_versions[sampler] for group in ended.batch.groups.values())
            if oldest != ended.batch.step - 1:
                continue
            self._gap_checked = True
            gap = ended.metrics_of(name).get("logprob_gap", 0)
            call = self._deployed.flow.call(sampler)
            if gap > WRONG_WEIGHTS_GAP and call.engine == "vllm":
                raise RunError(
                    f"The log-probs of {sampler} differ from the trainer's by {gap:.2g} a token, so the weights "
                    "did not arrive in vLLM, or it builds this model differently. Use generation.engine=builtin."
                )
            if gap > MAX_LOGPROB_GAP and not (call.fp8_cache or call.fp8_weights):
                log.warning(
                    "The sampler's log-probs differ from the trainer's by %.2g, which is more than rounding. "
                    "If the engine is vLLM, try generation.engine=builtin.",
                    gap,
                )
