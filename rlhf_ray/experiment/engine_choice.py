"""Which engine each generate call runs on. Nothing here imports vLLM, which takes many seconds."""

import logging
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from planner.dataflow.graph import Call, Dataflow, EngineName
from planner.dataflow.lengths import longest_lengths
from planner.engines import vllm
from planner.engines.builtin import can_roll_back
from planner.errors import NoFitError, PlanError
from planner.geometry.layout import Placement
from planner.hardware.cluster import Cluster
from planner.hardware.profiles import Hardware
from planner.pins import PinnedCall
from planner.plan import Plan
from planner.shapes.layers import Attention, DeltaNet, LatentAttention
from planner.shapes.model import ModelShape

from ..errors import JobError
from ..graph.nodes import GenerateNode
from ..models.spec import ModelSpec
from .resolved_graph import ResolvedGraph
from .vllm_release import install_problem, unchecked_release

log = logging.getLogger(__name__)

INSTALL = "pip install '.[vllm]'"
CPU_HEAD_SIZES = (32, 64, 80, 96, 112, 128, 160, 192, 224, 256, 512)
GPU_HEAD_SIZES = range(32, 257, 8)
# vLLM has no LoRA for the first. Its CPU build cannot load the second with its vision tower, and it cannot read the
# experts of the third from the files that transformers saves.
WITHOUT_ADAPTERS = ("gpt2", "gemma3", "qwen3_vl_moe")
LOWEST_TEMPERATURE = 0.01  # vLLM raises any lower one to this
WITHOUT_FP8 = re.compile(r"(?<![a-z0-9])(a\d+g?|rtx ?3090)(?![a-z0-9])")  # the names of Ampere's cards


class EngineChoice(NamedTuple):
    """The engine of a generate call, and why."""

    engine: EngineName
    reason: str


EngineChoices = Mapping[str, EngineChoice]  # by generate call


def choose_engines(
    resolved: ResolvedGraph, flow: Dataflow, cluster: Cluster, placed: Mapping[str, PinnedCall | Placement]
) -> EngineChoices:
    """Chooses each generate call's engine. `placed` has the layouts that are fixed already, which `auto` respects."""
    found = {}
    for node, evaluated in zip(resolved.generators, resolved.eval_generators, strict=True):
        asked = node.generation.engine
        shape = flow.models[node.role].shape
        call = replace(flow.call(node.name), engine="vllm")
        problem = (
            _sampling_problem(node, resolved.is_scored(node.name))
            or _sampling_problem(evaluated, scored=False)
            or _mask_problem(resolved, node.role, cluster.hardware.kind)
            or _model_problem(node, flow, cluster.hardware.kind)
            or _image_problem(resolved, node, call, cluster.hardware.kind)
            or _adapter_problem(resolved, node.role)
            or _small_model_problem(call, shape)
        )
        if call.fp8_weights:
            _refuse_fp8_weights(resolved, node.role, cluster.hardware)
        if asked == "vllm" and problem:
            raise JobError(f"generation.engine is vllm, but {problem}. Change that, or use engine: builtin.")
        needing = _setting_that_needs_vllm(resolved, node)
        if needing:
            problem = "generation.engine is builtin" if asked == "builtin" else problem
            if problem:
                raise JobError(f"generation.{needing}, which needs vLLM, but {problem}.")
            asked = "vllm"
        if asked != "auto":
            found[node.name] = EngineChoice(asked, "the job asks for it")
            continue
        problem = install_problem(cluster.hardware.kind) or unchecked_release() or problem or _untested(shape)
        placement = placed.get(node.name)
        if placement and not problem:
            problem = vllm.layout_problem(shape, placement.layout, vllm.CallNeeds.of(call))
        if problem:
            found[node.name] = EngineChoice("builtin", problem)
        else:
            found[node.name] = EngineChoice("vllm", "it is installed")
    for node in resolved.generators:
        choice = found[node.name]
        problem = _builtin_draft_problem(resolved, node)
        if problem and choice.engine == "builtin":
            raise JobError(
                f"generation.drafter: {node.name} runs on the built-in engine, since {choice.reason}. But {problem}. "
                "Leave that key out."
            )
    return found


def plan_within_memory(
    resolved: ResolvedGraph, choices: EngineChoices, plan_with: Callable[[EngineChoices], Plan]
) -> tuple[Plan, EngineChoices]:
    """vLLM keeps a process and a copy of the weights of its own. Where those crowd a GPU, `auto` goes without it."""
    try:
        plan = plan_with(choices)
    except NoFitError:
        leaner = _without_vllm(resolved, choices, "no plan with vLLM fits")
        if leaner == choices:
            raise
        return plan_with(leaner), leaner
    leaner = _without_vllm(resolved, choices, "no plan with vLLM leaves cluster.headroom free")
    if not plan.keeps_headroom and leaner != choices:
        with suppress(PlanError):
            roomier = plan_with(leaner)
            if roomier.keeps_headroom:
                return roomier, leaner
    return plan, choices


def _without_vllm(resolved: ResolvedGraph, choices: EngineChoices, reason: str) -> EngineChoices:
    leaner = dict(choices)
    for node in resolved.generators:
        is_free = node.generation.engine == "auto" and not _setting_that_needs_vllm(resolved, node)
        if is_free and choices[node.name].engine == "vllm" and not _builtin_draft_problem(resolved, node):
            leaner[node.name] = EngineChoice("builtin", reason)
    return leaner


def with_engines(flow: Dataflow, choices: Mapping[str, EngineChoice]) -> Dataflow:
    return flow.on_engines({name: choice.engine for name, choice in choices.items()})


def require_installed(resolved: ResolvedGraph, kind: str | None = None) -> None:
    """A job can be planned for vLLM anywhere, but it runs only where vLLM does."""
    for node in resolved.generators:
        needing = _setting_that_needs_vllm(resolved, node)
        if not needing and node.generation.engine != "vllm":
            continue
        problem = install_problem(kind)
        if problem:
            asked = needing or "engine is vllm"
            remedy = "leave that key out" if needing else "use engine: builtin"
            raise JobError(
                f"generation.{asked}, but {problem}. For GPUs, run `{INSTALL}` in a clone of rlhf-ray, on every "
                f"node. Or {remedy}."
            )
        unchecked = unchecked_release()
        if kind and unchecked:
            log.warning("%s. `%s` installs that.", unchecked, INSTALL)


def needs_masks(resolved: ResolvedGraph, sampler: str) -> bool:
    """Whether scoring must know how many tokens top-p has kept, and only vLLM's sampling mask can tell."""
    given = next(node.generation for node in resolved.generators if node.name == sampler)
    counted = vllm.counts_by_logprobs(given.top_k, given.top_p)
    return resolved.is_scored(sampler) and given.top_p < 1 and not counted


def takes_adapters(spec: ModelSpec) -> bool:
    """Whether the tests show, for its family, that vLLM applies every adapter. It passes over some in silence."""
    plain = all(isinstance(layer.mixer, Attention | None) for layer in spec.shape.layer_kinds)
    return plain and spec.config["model_type"] not in WITHOUT_ADAPTERS


def _setting_that_needs_vllm(resolved: ResolvedGraph, node: GenerateNode) -> str | None:
    for key in node.generation.fp8_keys:
        return f"{key} is fp8"
    drafter = resolved.drafter_outline(node)
    if drafter and drafter.is_head:
        return "drafter is mtp" if drafter.kind == "mtp" else "drafter is a head"
    return None


def _refuse_fp8_weights(resolved: ResolvedGraph, role: str, hardware: Hardware) -> None:
    spec = resolved.outline(role)
    if hardware.kind == "cpu" or WITHOUT_FP8.search(hardware.name):
        problem = f"{hardware.name} has no FP8 products. They need a GPU from Ada or Hopper on"
    elif spec.lora:
        problem = "LoRA's adapters would be added to other weights than those that they are trained on"
    elif not spec.shape.splittable or spec.shape.has_sinks:
        problem = f"rounding a {spec.config['model_type']} model on vLLM is not known to work"
    elif "quantization_config" in spec.config and role not in resolved.trained:
        problem = f"vLLM reads {role} from its files, which are quantised already"
    else:
        return
    raise JobError(f"generation.weight_dtype is fp8, but {problem}. Leave that key out.")


def _builtin_draft_problem(resolved: ResolvedGraph, node: GenerateNode) -> str | None:
    drafter = resolved.drafter_outline(node)
    if drafter is None:
        return None
    for whose, spec in ((node.role, resolved.outline(node.role)), ("the drafter", drafter.model)):
        if spec and not can_roll_back(spec.shape):
            cause = "has recurrent layers" if spec.shape.recurrent else "is on its stock forward pass"
            return f"{whose} {cause}, and so cannot forget a wrong draft there"
    return None


def _small_model_problem(call: Call, target: ModelShape) -> str | None:
    small = call.active_drafter.shape if call.active_drafter else None
    if small is None:
        return None
    if call.records_routes:
        return "vLLM records no experts for generation.routing_replay while a small model drafts"
    if small.vocab != target.vocab:
        return f"vLLM needs a drafter with the model's {target.vocab} embedding rows, and not {small.vocab}"
    longest = min(sum(longest_lengths(call.work)), target.max_positions or small.max_positions)
    if 0 < small.max_positions < longest:
        return f"vLLM would cut samples of {longest} tokens at the drafter's {small.max_positions} positions"
    return None


def _mask_problem(resolved: ResolvedGraph, role: str, kind: str) -> str | None:
    """An engine returns masks for all its requests or for none, and the calls of one model may share an engine."""
    nodes = [node for node in resolved.generators if node.role == role]
    if not any(needs_masks(resolved, node.name) for node in nodes):
        return None
    reason = "training must know how many tokens generation.top_p kept"
    counting = f"a top_k of at most {vllm.MAX_COUNTED_TOP_K}"
    if kind == "cpu":
        return f"{reason}, which vLLM's CPU build tells only beside {counting}"
    if any(node.generation.temperature == 0 and resolved.is_scored(node.name) for node in nodes):
        return f"{reason}, which vLLM does not tell at temperature 0"
    for node in nodes + [node for node in resolved.eval_generators if node.role == role]:
        given = node.generation
        if given.temperature and given.top_p == 1 and not given.top_k:
            return (
                f"{reason}, and without {counting} vLLM would then list the whole vocabulary for each token of "
                "an evaluation with top_p 1. Give that a top_p below 1, or a temperature of 0"
            )
    return None


def _sampling_problem(node: GenerateNode, scored: bool) -> str | None:
    """What would make vLLM draw from another distribution than the one that is asked for, or that training scores."""
    given = node.generation
    if scored and given.top_k and given.temperature == 0:
        return "vLLM ignores generation.top_k at temperature 0"
    if 0 < given.temperature < LOWEST_TEMPERATURE:
        return f"vLLM takes no generation.temperature between 0 and {LOWEST_TEMPERATURE}"
    return None


def _model_problem(node: GenerateNode, flow: Dataflow, kind: str) -> str | None:
    model = flow.models[node.role]
    if model.follows:
        return f"vLLM cannot hold {node.role}, which is a moving average"
    if node.generation.routing_replay and (kind == "cpu" or model.shape.recurrent):
        return (
            "vLLM records experts for generation.routing_replay only on a GPU, and without recurrent layers"
        )
    mixers = [layer.mixer for layer in model.shape.layer_kinds]
    if kind == "cpu" and any(isinstance(mixer, LatentAttention | DeltaNet) for mixer in mixers):
        return "latent attention and delta-net layers run on vLLM only on a GPU"
    sizes = CPU_HEAD_SIZES if kind == "cpu" else GPU_HEAD_SIZES
    plain = any(isinstance(mixer, Attention) for mixer in mixers)
    if model.shape.splittable and plain and model.shape.head_dim not in sizes:
        return f"vLLM has no {kind.upper()} kernel for attention heads of size {model.shape.head_dim}"
    return None


def _image_problem(resolved: ResolvedGraph, node: GenerateNode, call: Call, kind: str) -> str | None:
    spec = resolved.outline(node.role)
    vision = spec.family.vision if spec.shape.splittable else None
    if kind == "cpu" and vision and vision.kind != "idefics" and (call.work.images or vision.kind == "qwen"):
        unless = " or generation.images: false" if vision.kind == "gemma" and resolved.episodes else ""
        return f"vLLM's CPU build cannot load a {spec.config['model_type']} model without torchvision{unless}"
    if call.work.images is None:
        return None
    if not spec.shape.splittable:
        return "a model on its stock forward pass reads images only there"
    if call.active_drafter and call.active_drafter.shape:
        return "vLLM takes no small model as the drafter of one that reads images"
    return None


def _adapter_problem(resolved: ResolvedGraph, role: str) -> str | None:
    """vLLM takes LoRA's adapters beside the frozen weights, since merging would round most of an update away."""
    spec = resolved.outline(role)
    shape = spec.shape
    if not (spec.lora and role in resolved.trained):
        return None
    if shape.lora_rank > max(vllm.ADAPTER_RANKS):
        return f"vLLM takes LoRA adapters only up to the rank {max(vllm.ADAPTER_RANKS)}"
    if "quantization_config" in spec.config:
        return "with LoRA vLLM would compute with the quantised weights, which the trainer does not"
    if shape.splittable and not takes_adapters(spec):
        return f"LoRA on vLLM is not known to be right for a {spec.config['model_type']} model"
    return None


def _untested(shape: ModelShape) -> str | None:
    return None if shape.splittable else "a model on its stock forward pass runs on vLLM only if the job asks"
