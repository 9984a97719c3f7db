"""Which models of a job see its images, and which frozen towers get a call of their own."""

import logging
from dataclasses import replace

from planner.dataflow import graph as flow
from planner.dataflow.graph import ImageLoad

from ..data.templates.image_markup import markup_of
from ..errors import JobError
from ..graph.nodes import BATCH, Value
from ..models.spec import ModelSpec
from ..models.vision.describe import why_blind
from .resolved_graph import ResolvedGraph

log = logging.getLogger(__name__)

# Assumed, of the images that episodes or held-out sets bring where the training rows have none.
UNFORESEEN = ImageLoad(per_row=0, tokens=0, max_tokens=1024, unforeseen=True)


def tower_roles(resolved: ResolvedGraph) -> dict[str, str]:
    """By each model that reads the rows with a frozen tower: that tower's own role, which names its call."""
    by_source: dict[tuple, str] = {}
    found = {}
    for role in dict.fromkeys([resolved.lead, *resolved.models]):
        spec = resolved.outline(role)
        shape = spec.shape
        if (
            role not in resolved.graph.reward_roles
            and shape.splittable
            and shape.tower
            and not shape.trains_tower
        ):
            found[role] = by_source.setdefault((spec.path, spec.commit), f"{role}_vision")
    return found


def tower_specs(resolved: ResolvedGraph) -> dict[str, ModelSpec]:
    """By a tower's own role."""
    return {tower: resolved.outline(role).tower_alone() for role, tower in tower_roles(resolved).items()}


def add_image_work(
    step: flow.Dataflow, resolved: ResolvedGraph, rows: int, images: ImageLoad | None
) -> flow.Dataflow:
    """The step with what images add to its calls, and with the calls of its frozen towers."""
    episodes_see = bool(resolved.episodes) and not why_episodes_blind(resolved, images is not None)
    if images is None and not episodes_see:
        return step
    images = images or UNFORESEEN
    images = replace(images, unforeseen=images.unforeseen or episodes_see)
    towers = tower_roles(resolved) if images.per_row else {}
    calls = []
    for call in step.calls:
        tower = towers.get(str(call.model))
        if call.model and step.shape(call).tower:
            call = replace(call, work=replace(call.work, images=replace(images, encoded=tower is not None)))
        calls.append(replace(call, inputs=(*call.inputs, _features_key(tower))) if tower else call)
    models = dict(step.models)
    for role, tower in towers.items():
        if tower in models:
            continue
        models[tower] = flow.DataflowModel(step.models[role].shape.tower_alone())
        work = flow.CallWorkload(groups=rows, prompt_tokens=1, max_prompt_tokens=1, images=images)
        inputs = (Value(BATCH, "tokens").key,)
        calls.append(flow.Call(tower, "infer", tower, inputs, (_features_key(tower),), work, is_tower=True))
    return replace(step, models=models, calls=tuple(calls))


def why_episodes_blind(resolved: ResolvedGraph, rows_have_images: bool) -> str:
    """Why the model is not shown the images that episodes bring, or "" if it is.

    Where the rows have none, a job that could not run with images runs without.
    """
    if not all(node.generation.images for node in resolved.samplers):
        return "generation.images is false"
    others = {*resolved.graph.reward_roles, *resolved.graph.judge_roles}
    for role in dict.fromkeys([resolved.lead, *(role for role in resolved.models if role not in others)]):
        spec = resolved.outline(role)
        if spec.shape.tower is None or (resolved.has_specs and spec.processor is None):
            return why_blind(spec)
        if resolved.has_specs and not _sizes_alike(resolved, role):
            return f"models.{role} makes other tokens of an image than {resolved.lead}"
    for node in () if rows_have_images else resolved.samplers:
        drafter = resolved.drafter_outline(node)
        if drafter and drafter.model:
            return "generation.drafter is a small model, which vLLM does not take beside images"
        if node.generation.engine == "vllm" and not resolved.outline(node.role).shape.splittable:
            return "a model on its stock forward pass reads no images on vLLM"
    return ""


def check_sight(resolved: ResolvedGraph) -> None:
    """For a job whose rows have images. Raises JobError for a model that would read their tokens without them."""
    lead = resolved.specs[resolved.lead]
    assert lead.processor
    for role, spec in resolved.specs.items():
        if role in resolved.graph.reward_roles:
            if spec.processor is None:
                log.warning("%s scores samples without their images, since %s.", role, why_blind(spec))
        elif spec.processor is None:
            raise JobError(f"models.{role} must read the rows' images, but {why_blind(spec)}.")
        elif not _sizes_alike(resolved, role):
            raise JobError(
                f"models.{role} ({spec.path}) makes other tokens of an image than {resolved.lead} ({lead.path}), "
                "whose tokens it must read. Choose a model with the same processor, or set data.max_image_pixels."
            )
    least = lead.processor.least_pixels()
    asked = resolved.max_image_pixels
    if asked and not least:
        raise JobError(
            f"data.max_image_pixels cannot lower the size at which {lead.path} reads an image. Leave it out."
        )
    if asked and asked < least:
        log.warning(
            "data.max_image_pixels is %s, but %s needs %s. It counts an image's area, and not an edge.",
            f"{asked:,}",
            lead.path,
            f"{least:,}",
        )


def _sizes_alike(resolved: ResolvedGraph, role: str) -> bool:
    spec = resolved.specs[role]
    if spec.processor == resolved.specs[resolved.lead].processor:
        return True
    own = markup_of(resolved.load_tokenizer(role))
    lead = markup_of(resolved.tokenizers[resolved.lead])
    sizes = ((30, 20), (640, 480), (3000, 8000))
    return bool(own and lead and all(own.geometry(*size) == lead.geometry(*size) for size in sizes))


def _features_key(tower: str) -> str:
    return f"{tower}.features"
