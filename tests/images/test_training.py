"""Whole runs with images: against plain transformers, under other plans, and across a resume."""

import io
import json
import shutil
from collections import Counter

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import rlhf_ray as rr

from .. import harness, plain, tiny
from ..harness import GENERATION, OPTIMIZER
from . import rules, seeing
from .seeing import as_bytes, asked, picture

pytestmark = pytest.mark.slow

# A row without an image, one with two, and two that have the same.
SHOWN = [[0], [1], [], [2, 3], [0], [4]]
PICTURES = [picture(seed, (40 - 5 * seed, 24)) for seed in range(5)]
ROWS = [
    {
        "prompt": [{"role": "user", "content": "<image>" * len(own) + f"the row {number}"}],
        "images": [{"bytes": as_bytes(PICTURES[each])} for each in own] or None,
    }
    for number, own in enumerate(SHOWN)
]
SPREAD = {
    "actor_vision": {"devices": "1-3", "dp": 3, "offload": True},
    "actor_gen": {"devices": "0-3", "dp": 2, "pp": 2},
    "ref_inf": {"devices": "2-3", "cp": 2},
    "actor_train": {"devices": "0-3", "dp": 2, "tp": 2, "zero": 3, "micro_batch_tokens": 64},
}
SAMPLED = GENERATION | {"samples_per_prompt": 3}


def conversation(number):
    return [asked(*(PICTURES[each] for each in SHOWN[number]), f"the row {number}")]


def grpo(actor, generation=SAMPLED, rewards=(rules.by_brightness,), model=None, **options):
    graph = rr.algorithms.grpo(
        {"path": actor, **OPTIMIZER, **(model or {})}, list(rewards), generation, **options
    )
    return rr.Experiment(graph, {"train": ROWS, "eval": ROWS[:3]}, batch_size=3)


def pins_for(experiment):
    return {call.name: SPREAD.get(call.name, {"devices": [1]}) for call in experiment.setup.dataflow.placed}


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3"])
def test_grpo_samples_as_transformers_and_is_the_same_under_another_plan(pool, seeing_model, family):
    experiment = grpo(seeing_model(family), kl_coef=0.1)
    assert [call.name for call in experiment.setup.dataflow.placed if call.is_tower] == ["actor_vision"]
    found = harness.train(experiment, pool)
    assert found.metrics[0]["logprob_gap"] < 1e-5
    assert found.metrics[0]["kl"] == pytest.approx(0, abs=1e-6)
    for sample in found.samples:
        inputs = seeing.model_inputs(seeing.processor(family), conversation(sample["row"]))
        assert sample["prompt_ids"] == inputs["input_ids"][0].tolist()
        assert seeing.IMAGE_ID not in sample["response_ids"]
        shown = [PICTURES[each] for each in SHOWN[sample["row"]]]
        assert [Image.open(io.BytesIO(each)).size for each in sample["images"]] == [
            each.size for each in shown
        ]
        (reward,) = rules.by_brightness([[{"content": sample["response"]}]], [shown])
        assert sample["reward"] == pytest.approx(reward)
    harness.assert_same(harness.train(experiment, pool, SPREAD), found)


def test_a_frozen_tower_encodes_each_image_once_for_all_calls(pool, seeing_model):
    def count_encodings(worker):
        from rlhf_ray.models.vision.tower import VisionTower

        worker.encoded = []
        prepare = VisionTower.prepare_pixels
        worker.restore_tower = lambda: setattr(VisionTower, "prepare_pixels", prepare)
        VisionTower.prepare_pixels = lambda tower, image: (
            worker.encoded.append(image) or prepare(tower, image)
        )

    def on_workers(function):
        return pool.run("counting", lambda _, worker: worker.__ray_call__.remote(function)).values()

    graph = rr.algorithms.ppo(
        {"path": seeing_model("qwen2_5_vl"), **OPTIMIZER}, [rules.by_brightness], SAMPLED
    )
    experiment = rr.Experiment(graph, ROWS, batch_size=len(ROWS))
    with harness.start(experiment, pool, pins_for(experiment)) as run:
        on_workers(count_encodings)
        try:
            list(run.steps(1))
        finally:
            encoded = on_workers(lambda worker: worker.restore_tower() or worker.encoded)
    assert list(Counter(image for own in encoded for image in own).values()) == [1] * len(PICTURES)


@pytest.mark.parametrize(
    ("generation", "options", "model"),
    [
        ({"partial_rollouts": True, "weight_lag": 1, "max_new_tokens": 12}, {"max_staleness": 3}, {}),
        ({}, {"dynamic_sampling": True}, {}),
        ({}, {"max_staleness": 1}, {"train_vision": True}),
    ],
)
def test_a_resume_under_another_plan_goes_on_alike(pool, seeing_model, tmp_path, generation, options, model):
    def experiment():
        return grpo(seeing_model("qwen3_5"), SAMPLED | generation, model=model, kl_coef=0.1, **options)

    straight = harness.train(experiment(), pool, steps=4)
    with harness.start(experiment(), pool) as run:
        steps = list(run.steps(2))
        assert all(step.samples for step in steps)
        run.save(tmp_path / "checkpoint")
    resumed = experiment()
    with harness.start(resumed, pool, pins_for(resumed)) as run:
        run.restore(tmp_path / "checkpoint")
        harness.assert_same(harness.result(run, steps + list(run.steps(2))), straight)
        assert run.evaluate()["eval_reward"] > 0


@pytest.mark.parametrize(
    ("family", "train_vision"), [("gemma3", False), ("idefics3", True), ("llava", False)]
)
def test_sft_updates_as_transformers_and_its_export_loads_with_its_processor(
    pool, seeing_model, tmp_path, family, train_vision
):
    rows = [row | {"completion": "it is"} for row in ROWS]
    graph = rr.algorithms.sft({"path": seeing_model(family), "train_vision": train_vision, **OPTIMIZER})
    pins = {"actor_train": {"devices": "0-3", "dp": 4, "zero": 3}}
    with harness.start(rr.Experiment(graph, rows, batch_size=len(rows)), pool, pins) as run:
        (step,) = run.steps(1)
        run.export("actor", tmp_path / "export")

    model = seeing.load(seeing_model(family))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(train_vision or not any(part in name for part in ("vision", "projector")))
    reply = [*tiny.tokenizer().encode("it is"), tiny.EOS_ID]
    whole = transformers.AutoProcessor.from_pretrained(tmp_path / "export")
    inputs = [seeing.model_inputs(whole, conversation(number)) for number in range(len(rows))]
    loss = -torch.cat([seeing.logprobs(model, each, reply) for each in inputs]).mean()
    assert step.metrics["loss"] == pytest.approx(plain.update(model, plain.adamw(model), loss)[0], rel=1e-4)
    exported = seeing.load(tmp_path / "export").state_dict()
    torch.testing.assert_close(exported, model.state_dict(), rtol=0, atol=5e-5)


def test_dpo_scores_pairs_with_their_images(pool, seeing_model):
    actor = seeing_model("qwen2_5_vl")
    rows = [row | {"chosen": "it is", "rejected": "not so"} for row in ROWS]
    graph = rr.algorithms.dpo({"path": actor, **OPTIMIZER}, ref=seeing_model("qwen2_5_vl", seed=1))
    experiment = rr.Experiment(graph, rows, batch_size=len(rows))
    towers = [call.name for call in experiment.setup.dataflow.placed if call.is_tower]
    assert towers == ["actor_vision", "ref_vision"]
    found = harness.train(experiment, pool, pins_for(experiment), steps=1)

    @torch.no_grad()
    def margins(path):
        model = seeing.load(path)
        replies = [[*tiny.tokenizer().encode(text), tiny.EOS_ID] for text in ("it is", "not so")]
        for number in range(len(rows)):
            inputs = seeing.model_inputs(seeing.processor("qwen2_5_vl"), conversation(number))
            chosen, rejected = (seeing.logprobs(model, inputs, reply).sum() for reply in replies)
            yield chosen - rejected

    gains = torch.stack(list(margins(actor))) - torch.stack(list(margins(seeing_model("qwen2_5_vl", seed=1))))
    wanted = -torch.nn.functional.logsigmoid(0.1 * gains).mean()
    assert found.metrics[0]["loss"] == pytest.approx(wanted.item(), rel=1e-4)


def test_an_environment_shows_images_under_any_plan_and_across_a_resume(pool, seeing_model, tmp_path):
    generation = SAMPLED | {
        "environment": rules.Viewer,
        "max_turns": 3,
        "max_new_tokens": 12,
        "max_turn_tokens": 4,
    }

    def experiment():
        sliced = generation | {"partial_rollouts": True}
        return grpo(seeing_model("qwen3_vl"), sliced, [rules.count_shown], kl_coef=0.1, max_staleness=2)

    straight = harness.train(experiment(), pool, steps=3)
    for sample in straight.samples:
        own = sum(PICTURES[each].width for each in SHOWN[sample["row"]])
        assert sample["reward/count_shown"] == pytest.approx((own + 24 + 16 * (sample["turns"] - 1)) / 100)
        assert seeing.IMAGE_ID in sample["response_ids"]
        assert "view: <image>\nnote: go on" in [each["content"] for each in json.loads(sample["messages"])]
    first = experiment()
    with harness.start(first, pool, pins_for(first)) as run:
        steps = list(run.steps(1))
        assert steps[0].samples and steps[0].metrics["logprob_gap"] < 1e-5
        run.save(tmp_path / "checkpoint")
    with harness.start(experiment(), pool) as run:
        run.restore(tmp_path / "checkpoint")
        harness.assert_same(harness.result(run, steps + list(run.steps(2))), straight)


def test_an_agent_sends_images_and_its_turns_are_those_of_transformers(pool, seeing_model):
    generation = {"agent": rules.look_twice, "temperature": 0, "max_new_tokens": 8, "samples_per_prompt": 2}
    graph = rr.algorithms.grpo({"path": seeing_model("idefics3"), **OPTIMIZER}, [], generation)
    sample = harness.train(rr.Experiment(graph, ROWS[:1], batch_size=1), pool, steps=1).samples[0]
    assert sample["turns"] == 2 and not sample["context_starts"]
    whole = seeing.processor("idefics3")
    ids = torch.tensor([sample["prompt_ids"] + sample["response_ids"]])
    pixels = whole.image_processor([[PICTURES[0], picture(9, (16, 16))]], return_tensors="pt")
    with torch.no_grad():
        logits = seeing.load(seeing_model("idefics3"))(input_ids=ids, **pixels).logits[
            0, :-1, : tiny.TOKENS + 8
        ]
    logits[:, seeing.IMAGE_ID] = -torch.inf
    sampled = torch.tensor([False] * len(sample["prompt_ids"]) + sample["loss_mask"])[1:]
    assert logits.argmax(-1)[sampled].tolist() == ids[0, 1:][sampled].tolist()


def test_a_judge_of_another_family_sees_the_images_and_a_text_reward_model_is_spared_them(
    pool, seeing_model, models, said
):
    judge = {"model": seeing_model("gemma3"), "prompt": "Rate {response}", "parameters": {"max_tokens": 6}}
    rewards = [{"judge": judge, "max_failure_rate": 1}, {"model": models.encoder}, rules.by_brightness]
    found = harness.train(grpo(seeing_model("qwen2_5_vl"), rewards=rewards), pool, steps=1)
    assert any("scores samples without their images" in text for text in said)
    model = seeing.load(seeing_model("gemma3"))
    whole = seeing.processor("gemma3")
    banned = [seeing.IMAGE_ID, *range(len(whole.tokenizer), seeing.VOCAB)]
    for sample in found.samples:
        question = [asked(*(PICTURES[each] for each in SHOWN[sample["row"]]), f"Rate {sample['response']}")]
        answer = seeing.greedy(model, seeing.model_inputs(whole, question), 6, banned)
        assert json.loads(sample["reward_extras"])["judge"]["verdict"] == whole.tokenizer.decode(answer)


TEXT_ROWS = [{"prompt": [{"role": "user", "content": f"the row {number}"}]} for number in range(3)]
VIEWING = SAMPLED | {"environment": rules.Viewer, "max_turns": 3, "max_new_tokens": 12, "max_turn_tokens": 4}


def on_rows(actor, rows, generation, rewards=(), dtype="auto", **options):
    graph = rr.algorithms.grpo({"path": actor, **OPTIMIZER}, list(rewards), generation, **options)
    return rr.Experiment(graph, rows, batch_size=3, dtype=dtype)


def test_an_environment_that_rewrites_the_rendered_prompt_keeps_its_images(pool, seeing_model):
    experiment = on_rows(seeing_model("idefics3"), ROWS[:3], SAMPLED | {"environment": rules.Rewriter})
    for sample in harness.train(experiment, pool, steps=1).samples:
        inputs = seeing.model_inputs(seeing.processor("idefics3"), conversation(sample["row"]))
        assert sample["prompt_ids"] == inputs["input_ids"][0].tolist() + tiny.tokenizer().encode("go")


def test_the_images_of_stored_episodes_are_encoded_again_in_another_type(pool, seeing_model, tmp_path):
    def experiment(dtype):
        return on_rows(seeing_model("qwen2_5_vl"), TEXT_ROWS, VIEWING, dtype=dtype, max_staleness=1)

    with harness.start(experiment("bfloat16"), pool) as run:
        assert list(run.steps(1))
        run.save(tmp_path / "checkpoint")
    with harness.start(experiment("float32"), pool) as run:
        run.restore(tmp_path / "checkpoint")
        assert all(step.metrics["grad_norm"] > 0 for step in run.steps(2))


@pytest.mark.parametrize("in_rows", [False, True])
def test_a_reward_model_of_another_family_sees_the_prompts_images(pool, seeing_model, tmp_path, in_rows):
    """Also those that an environment's reset has brought."""
    shutil.copytree(seeing_model("gemma3"), tmp_path, dirs_exist_ok=True)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=1).eval()
    model.save_pretrained(tmp_path)
    rows = ROWS[:3] if in_rows else TEXT_ROWS
    generation = SAMPLED if in_rows else VIEWING
    experiment = on_rows(seeing_model("qwen2_5_vl"), rows, generation, [{"model": str(tmp_path)}])
    samples = harness.train(experiment, pool, steps=1).samples
    assert len({sample["reward/reward"] for sample in samples}) > 1
    for sample in samples if in_rows else ():
        chat = [*conversation(sample["row"]), {"role": "assistant", "content": sample["response"]}]
        with torch.no_grad():
            inputs = seeing.model_inputs(seeing.processor("gemma3"), chat, generation_prompt=False)
            ends = model.model(**inputs).last_hidden_state[0, -2:]
        assert min(abs(model.score(ends) - sample["reward"])) < 1e-4


def test_a_copy_without_its_tower_trains_on_text(pool, seeing_model, tmp_path):
    shutil.copytree(seeing_model("qwen3_5"), tmp_path, dirs_exist_ok=True)
    tensors = load_file(tmp_path / "model.safetensors")
    kept = {name: tensor.clone() for name, tensor in tensors.items() if "visual" not in name}
    save_file(kept, tmp_path / "model.safetensors")
    found, whole = (
        harness.train(on_rows(path, TEXT_ROWS, SAMPLED, [rules.by_length]), pool, steps=1)
        for path in (str(tmp_path), seeing_model("qwen3_5"))
    )
    assert [sample["response_ids"] for sample in found.samples] == [
        each["response_ids"] for each in whole.samples
    ]
