"""Models that read images, on every axis, against plain transformers with its own processor, one sample at a time."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from planner.geometry.layout import Layout
from planner.shapes.towers import TOWER_PREFIX
from rlhf_ray.data import load_dataset
from rlhf_ray.engines.generation.builtin import BuiltinEngine, Drafting, generate
from rlhf_ray.engines.generation.protocol import GenerationRequest
from rlhf_ray.engines.generation.queue import GenerationRound
from rlhf_ray.engines.messages import SamplingParams, TokenBatch
from rlhf_ray.engines.replica import Replica
from rlhf_ray.experiment.tokenizers import tokenizer_of
from rlhf_ray.models.checks import check_weights
from rlhf_ray.models.describe import describe_model
from rlhf_ray.models.exporting.export import finish_export, write_shard
from rlhf_ray.models.spec import LoraSpec
from rlhf_ray.models.vision.encoding import encode_frozen
from tests.images import seeing
from tests.images.seeing import asked, picture

from . import plain, ranks

LAYOUTS = [
    (Layout(), {}),
    (Layout(dp=4), {"zero": 3}),  # some rank gets no image
    (Layout(tp=2, pp=2), {"sequence_parallel": True}),
    (Layout(pp=4), {}),
    (Layout(dp=2, pp=2, vpp=2), {"zero": 1, "recompute": True}),
    (Layout(tp=2, cp=2), {}),
    (Layout(cp=4), {}),
]
# The first two have equal ids in transformers.
CONVERSATIONS = [
    [asked(picture(0), "what is it?")],
    [asked(picture(1), "what is it?")],
    [asked("the sun and the other stars, with no image at all, in a long text")],
    [asked("a ", picture(2, (17, 45)), " or ", picture(0), picture(3, (16, 16)))],
    [asked("out")],
]
RESPONSES = [(3, 9), (2,), (4, 1), (5, 5), (12,)]
BANNED = (seeing.IMAGE_ID, seeing.IMAGE_ID + 2)
GREEDY = SamplingParams(6, temperature=0, placeholder_ids=BANNED)


@pytest.fixture(scope="module")
def seeing_spec(tmp_path_factory):
    @cache
    def folder(family):
        return seeing.save_model(tmp_path_factory.mktemp(family), family)

    def spec(family, **options):
        found = describe_model(folder(family), head="lm", **options)
        check_weights(found)
        return found

    return spec


def examples_for(spec, conversations=CONVERSATIONS):
    rows = load_dataset([{"prompt": each} for each in conversations], "prompts", tokenizer_of(spec))
    examples = rows.take(range(len(rows)))
    # The rows' spool ends with them.
    images = [
        [
            replace(image, file=replace(image.file, content=image.file.read_bytes()))
            for image in example.images
        ]
        for example in examples
    ]
    return [example.sequences[0].ids for example in examples], images


def batch_for(spec, encoded):
    prompts, images = examples_for(spec)
    random = np.random.default_rng(0)
    tokens, masks, groups = [], [], []
    for group, (prompt, lengths) in enumerate(zip(prompts, RESPONSES, strict=True)):
        for length in lengths:
            tokens.append(np.append(prompt, random.integers(3, 270, length)).astype(np.int32))
            masks.append(np.arange(len(prompt) + length) >= len(prompt))
            groups.append(group)
    images = [image for own in images for image in own]
    if encoded:
        images = encode_frozen(spec, torch.float32, torch.device("cpu"), images)
    return TokenBatch(tokens, masks, np.array(groups), images=images)


def plain_logprobs(model, family, batch):
    inputs = [seeing.model_inputs(seeing.processor(family), each) for each in CONVERSATIONS]
    samples = zip(batch.groups, batch.tokens, batch.mask, strict=True)
    return [seeing.logprobs(model, inputs[group], tokens[mask]) for group, tokens, mask in samples]


def run_generate(mesh, spec, prompts, images, samples=1, sampling=GREEDY, drafting=None, **options):
    replica = Replica(spec, mesh, dtype=torch.float32)
    keys = np.arange(len(prompts) * samples, dtype=np.uint64)
    round = GenerationRound(images=dict(enumerate(images)))
    placement = ranks.placed(mesh, **options)
    responses = generate(replica, prompts, samples, keys, sampling, placement, round, drafting)
    return {response.index: response.tokens.tolist() for response in responses}


def plain_greedy(spec, family, conversations=CONVERSATIONS):
    model = seeing.load(spec.path)
    inputs = (seeing.model_inputs(seeing.processor(family), each) for each in conversations)
    return [seeing.greedy(model, each, GREEDY.max_new_tokens, BANNED) for each in inputs]


def layouts_for(spec):
    if not spec.shape.splittable:
        return LAYOUTS[:2]
    return LAYOUTS + [(Layout(dp=4, ep=4), {})] * bool(spec.shape.experts)


@pytest.mark.slow
@pytest.mark.parametrize("family", [*seeing.FAMILIES, "llava"])
@torch.no_grad()
def test_logprobs_and_greedy_tokens(pool, seeing_spec, family):
    spec = seeing_spec(family)
    assert spec.shape.splittable == (family != "llava")
    batch = batch_for(spec, encoded=spec.shape.splittable)
    expected = plain_logprobs(seeing.load(spec.path), family, batch)
    greedy = plain_greedy(spec, family)
    assert len(set(map(tuple, greedy))) > 2
    prompts, images = examples_for(spec)
    for layout, options in layouts_for(spec):
        found = pool.run(ranks.run_infer, layout, spec, batch, "logprobs", micro_batch_tokens=160, **options)
        plain.assert_close(ranks.joined(found), expected)
        if layout.cp * layout.vpp == 1:
            found = pool.run(run_generate, layout, spec, prompts, images, samples=2)
            assert ranks.joined(found) == [each for each in greedy for _ in range(2)]


def exported_gradients(spec, layout, results, folder):
    """Adam's first moments, loaded by transformers as if they were a model's weights."""
    sharded = results[0]["sharded"]
    moments = ranks.whole(
        spec, layout, [each["exp_avg"] for each in results], sharded=sharded, trained_only=True
    )
    finish_export(
        spec, folder, write_shard(spec, {name: 2 * each for name, each in moments.items()}, folder, 0, 1)
    )
    return dict(seeing.load(folder).named_parameters())


def run_train(mesh, spec, batch, **options):
    return ranks.run_train(mesh, spec, batch, **options) | {"sharded": options.get("zero", 0) > 0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "train_vision"),
    [(family, True) for family in (*seeing.FAMILIES, "llava")] + [("qwen3_vl", False), ("gemma3", False)],
)
def test_gradients(pool, seeing_spec, tmp_path, family, train_vision):
    spec = seeing_spec(family, train_vision=train_vision)
    batch = batch_for(spec, encoded=not train_vision)
    model = seeing.load(spec.path)
    terms = [-np.sin(number + 1) * each for number, each in enumerate(plain_logprobs(model, family, batch))]
    torch.cat(terms).mean().backward()
    expected = {}
    for name, parameter in model.named_parameters():
        if train_vision or "language_model" in name or "lm_head" in name:
            expected[name] = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    for number, (layout, options) in enumerate(layouts_for(spec)):
        results = pool.run(run_train, layout, spec, batch, micro_batch_tokens=160, **options)
        found = exported_gradients(spec, layout, results, tmp_path / str(number))
        torch.testing.assert_close(
            {name: found[name].data for name in expected}, expected, atol=2e-5, rtol=1e-3
        )


@pytest.mark.slow
def test_lora_leaves_a_frozen_tower_alone_and_a_trained_one_is_in_its_adapter(pool, seeing_spec, tmp_path):
    import peft

    frozen = seeing_spec("qwen2_5_vl", lora=LoraSpec(4))
    result, *_ = pool.run(run_train, Layout(tp=2), frozen, batch_for(frozen, encoded=True))
    assert all("lora" in name and not name.startswith(TOWER_PREFIX) for name in result["weights"])

    spec = seeing_spec("qwen2_5_vl", lora=LoraSpec(4), train_vision=True)
    batch = batch_for(spec, encoded=False)
    layout = Layout(tp=2, pp=2)
    results = pool.run(run_train, layout, spec, batch, steps=2)
    weights = ranks.whole(spec, layout, [each["replica"] for each in results])
    finish_export(spec, tmp_path, write_shard(spec, weights, tmp_path, 0, 1))
    after = ranks.joined([each["after"] for each in results])
    adapted = peft.PeftModel.from_pretrained(seeing.load(spec.path), tmp_path / "adapter")
    with torch.no_grad():
        for model in (seeing.load(tmp_path), adapted):
            plain.assert_close(after, plain_logprobs(model, "qwen2_5_vl", batch))


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "gemma3", "idefics3"])
def test_the_prefix_cache_compares_images_and_may_cut_one(seeing_spec, family):
    """Each prompt joins while the others decode. The long text moves an image across the edge of a block."""
    spec = seeing_spec(family)
    conversations = [
        *CONVERSATIONS,
        [asked(picture(0), "why?")],
        [asked(picture(1), picture(0))],
        CONVERSATIONS[3],
    ]
    prompts, images = examples_for(spec, conversations)
    replica = Replica(spec, ranks.alone(), dtype=torch.float32)
    engine = BuiltinEngine(replica, max_samples=8, max_tokens=256, cache_tokens=4096, prefix_cache=True)
    found = [[] for _ in prompts]
    waiting = list(enumerate(prompts))
    while waiting or engine.busy:
        if waiting:
            id, prompt = waiting.pop(0)
            engine.add(GenerationRequest(prompt, [id], [id], GREEDY, images=images[id]))
        for token in engine.step():
            found[token.id].append(token.token)
    assert engine.scheduler.allocator.reused_tokens > len(prompts[3]) // 2
    assert found == plain_greedy(spec, family, conversations)


def test_drafts_and_preemption_keep_the_tokens_after_an_image(seeing_spec):
    spec = seeing_spec("qwen3_vl")
    prompts, images = examples_for(spec)
    sampling = replace(GREEDY, max_new_tokens=40)
    usual = run_generate(ranks.alone(), spec, prompts, images, 2, sampling)
    drafting = Drafting(((64, 3),))
    assert run_generate(ranks.alone(), spec, prompts, images, 2, sampling, drafting) == usual
    assert run_generate(ranks.alone(), spec, prompts, images, 2, sampling, kv_cache_tokens=160) == usual


def test_the_image_token_is_never_drawn_and_is_no_part_of_the_scored_distribution(seeing_spec):
    spec = seeing_spec("idefics3")
    prompts, images = examples_for(spec)
    hot = SamplingParams(60, temperature=50.0)
    drawn = run_generate(ranks.alone(), spec, prompts, images, 8, hot)
    assert any(seeing.IMAGE_ID in tokens for tokens in drawn.values())
    masked = replace(hot, placeholder_ids=BANNED)
    drawn = run_generate(ranks.alone(), spec, prompts, images, 8, masked)
    assert not any(seeing.IMAGE_ID in tokens for tokens in drawn.values())

    batch = replace(batch_for(spec, encoded=True), sampling=replace(masked, temperature=1.0))
    found = ranks.run_infer(ranks.alone(), spec, batch, "logprobs")
    inputs = seeing.model_inputs(seeing.processor("idefics3"), CONVERSATIONS[0])
    with torch.no_grad():
        expected = seeing.logprobs(seeing.load(spec.path), inputs, batch.tokens[1][batch.mask[1]], BANNED)
    plain.assert_close([found[1]], [expected])
