"""Images to and from other code: tools, judges, reward models, `serve` and `check`."""

import base64
import io
import json
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import transformers
import yaml
from PIL import Image
from starlette.testclient import TestClient

import rlhf_ray as rr
from rlhf_ray.data.templates.image_markup import stored_ids
from rlhf_ray.data.templates.image_parts import as_text_alone
from rlhf_ray.episodes.mcp_content import read_result
from rlhf_ray.episodes.openenv_environment import _observation_message, _tool_result
from rlhf_ray.episodes.script import play_script
from rlhf_ray.episodes.summary import EpisodeSummary
from rlhf_ray.episodes.tools import _read_verl_result
from rlhf_ray.rewards.judge import JudgeReward
from rlhf_ray.rewards.scores import RewardSample
from rlhf_ray.settings import JudgeSettings

from .. import tiny
from ..data.makers import FOLDER
from ..episodes.scripts import call, hosted, setup_of
from ..rewards.conftest import server  # noqa: F401
from ..serve.test_models import app_of
from ..test_job import command  # noqa: F401
from . import rules, seeing
from .seeing import as_bytes, asked, picture
from .test_rows import FIRST, SECOND, data_url, png_of_zeros


def from_url(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def test_a_tools_image_stands_where_the_makers_template_puts_it(seeing_model):
    template = FOLDER / "qwen3_vl.jinja"
    rows = [{"prompt": [asked(FIRST, "what?")]}]
    path = seeing.save_model(seeing_model("qwen3_vl") + "-long", "qwen3_vl", max_position_embeddings=4096)
    setup = setup_of(path, {"tools": [rules.zoom]}, rows, chat_template=str(template))

    async def work(host, spec, examples):
        return await play_script(host, spec, examples[0], [call("zoom", side=24), "a sun"], 0)

    state = hosted(setup, work)
    tokenizer = setup.resolved.tokenizers["actor"]
    text = tokenizer.decode(stored_ids(tokenizer, state.tokens))
    closer = seeing.model_inputs(seeing.processor("qwen3_vl"), [asked(picture(7, (24, 24)))])
    pads = "<|image_pad|>" * int((closer["input_ids"] == seeing.IMAGE_ID).sum())
    assert f"<tool_response>\n<|vision_start|>{pads}<|vision_end|>closer\n</tool_response>" in text
    assert [image.file.open().tobytes() for image in state.images] == [picture(7, (24, 24)).tobytes()]
    assert not state.trained[state.tokens < 0].any()


def test_verls_tool_gets_the_rows_image_or_the_one_in_its_kwargs(tmp_path):
    own = {"tools_kwargs": {"halve": {"create_kwargs": {"image": {"bytes": as_bytes(SECOND), "path": None}}}}}
    rows = [{"prompt": "what?", "images": [FIRST], "extra_info": extra} for extra in ({}, own)]
    schema = {
        "type": "function",
        "function": {"name": "halve", "parameters": {"type": "object", "properties": {}}},
    }
    tool = {"class_name": "tests.images.rules.Halver", "config": {}, "tool_schema": schema}
    path = seeing.save_model(tmp_path, "qwen3_vl", max_position_embeddings=4096)
    setup = setup_of(path, {"tools": [tool]}, rows, chat_template=str(FOLDER / "qwen3_vl.jinja"))

    async def work(host, spec, examples):
        return [await play_script(host, spec, each, [call("halve"), "a sun"], each.row) for each in examples]

    shown = [state.images[0].file.open().tobytes() for state in hosted(setup, work)]
    assert shown == [FIRST.reduce(2).tobytes(), SECOND.reduce(2).tobytes()]


@pytest.mark.parametrize(
    ("generation", "model", "text_ref", "cause"),
    [
        ({"images": False}, {}, False, "generation.images is false"),
        ({}, {}, True, "reads only text"),
        ({"engine": "vllm"}, {"stock": True}, False, "stock forward pass"),
    ],
)
def test_episodes_stay_text_where_the_job_cannot_take_images(
    seeing_model, tmp_path, generation, model, text_ref, cause
):
    actor = seeing_model("gemma3")
    ref = tiny.save_model(tmp_path, vocab_size=seeing.VOCAB) if text_ref else actor
    if text_ref:
        transformers.AutoTokenizer.from_pretrained(actor).save_pretrained(ref)
    generation = generation | {"environment": rules.Viewer, "max_new_tokens": 8}
    graph = rr.algorithms.grpo({"path": actor, **model}, [], generation, kl_coef=0.1, ref=ref)
    setup = rr.Experiment(graph, [{"prompt": "go"}], batch_size=1).setup
    assert not any(call.work.images for call in setup.dataflow.calls)
    state = hosted(setup, lambda host, spec, examples: play_script(host, spec, examples[0], [], 0))
    assert cause in EpisodeSummary.from_json(state.summary).failure


def test_verls_tools_and_mcp_servers_return_images():
    from_verl = _read_verl_result((SimpleNamespace(image=[FIRST], text="zoomed"), 0.5, {}))
    part = {"type": "image", "data": base64.b64encode(as_bytes(FIRST)).decode(), "mimeType": "image/png"}
    from_mcp = read_result({"content": [part, {"type": "text", "text": "zoomed"}], "isError": False})
    from_openenv = _tool_result({"result": {"content": [part, {"type": "text", "text": "zoomed"}]}})
    for result in (from_verl, from_mcp, from_openenv):
        assert [image.open().tobytes() for image in result.images] == [FIRST.tobytes()]
        assert result.text.endswith("zoomed")
    assert from_verl.reward == 0.5
    assert from_mcp.text_alone == "[image/png, not shown]\nzoomed"


def test_an_openenv_observation_shows_its_screenshot():
    message = _observation_message({"screenshot": data_url(FIRST), "goal": "data: none", "metadata": {}})
    assert [image.open().tobytes() for image in message["images"]] == [FIRST.tobytes()]
    assert as_text_alone(message)["content"] == "<image>data: none"


@pytest.mark.parametrize("shown", [True, False])
def test_a_judge_behind_a_url_gets_the_images(seeing_model, server, shown):  # noqa: F811
    graph = rr.algorithms.generate(seeing_model("idefics3"), {"max_new_tokens": 4}, [rules.by_brightness])
    rows = rr.Experiment(graph, [{"prompt": [asked(FIRST, SECOND, "alike?")]}]).setup.train
    sample = RewardSample(rows.take([0])[0], np.array([1]), "no", "no")
    server.answer = lambda _: (
        200,
        {"choices": [{"message": {"content": "Score: 7"}, "finish_reason": "stop"}]},
    )
    settings = JudgeSettings(url=server.url, model="judge", images=shown)
    with closing(JudgeReward(settings, [], name="judge")) as reward:
        assert reward.score([sample], 0).values.tolist() == pytest.approx([0.7])
    ((_, request),) = server.requests
    content = request["messages"][0]["content"]
    urls = [part["image_url"]["url"] for part in content if "image_url" in part] if shown else []
    assert [from_url(url).tobytes() for url in urls] == [each.tobytes() for each in (FIRST, SECOND) if shown]
    assert "alike?" in str(content) and ("base64" in str(content)) == shown


def ask(client, url):
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "what?"}]
    body = {
        "model": "it",
        "messages": [{"role": "user", "content": content}],
        "max_tokens": 6,
        "temperature": 0,
    }
    return client.post("/v1/chat/completions", json=body)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "llava"])
def test_serve_answers_a_data_url_as_transformers_does(seeing_model, family):
    client = TestClient(app_of(seeing_model(family), name="it"))
    whole = seeing.processor(family)
    banned = [seeing.IMAGE_ID, *range(len(whole.tokenizer), seeing.VOCAB)]
    banned += [seeing.IMAGE_ID + 2] if family != "llava" else []
    for image in (FIRST, SECOND):
        inputs = seeing.model_inputs(whole, [asked(image, "what?")])
        wanted = seeing.greedy(seeing.load(seeing_model(family)), inputs, 6, banned)
        answer = ask(client, data_url(image)).json()
        assert answer["choices"][0]["message"]["content"] == whole.tokenizer.decode(wanted, True).strip()
        assert answer["usage"]["prompt_tokens"] == inputs["input_ids"].shape[1]


def test_serve_reads_no_path_and_fetches_no_address(seeing_model, models, server, tmp_path):  # noqa: F811
    FIRST.save(tmp_path / "a.png")
    client = TestClient(app_of(seeing_model("idefics3"), name="it"))
    bomb = "data:image/png;base64," + base64.b64encode(png_of_zeros(20_000, 20_000)).decode()
    for url, message in [
        (f"{tmp_path}/a.png", "Give a data URL"),
        (f"file://{tmp_path}/a.png", "Give a data URL"),
        (f"{server.url}/a.png", "Give a data URL"),
        ("data:image/png;base64,AAAA", "not an image"),
        (bomb, "over the limit"),
    ]:
        answer = ask(client, url)
        assert (answer.status_code, message in answer.text) == (400, True), answer.text
    assert not hasattr(server, "redirected_authorization")
    answer = ask(TestClient(app_of(models.actor, name="it")), data_url(FIRST))
    assert (answer.status_code, "reads only text" in answer.text) == (400, True), answer.text


def write_job(folder, actor, **keys):
    FIRST.save(folder / "a.png")
    rows = [{"prompt": f"<image>the row {number}", "images": ["a.png"]} for number in range(2)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    job = {
        "algorithm": "grpo",
        "models": {"actor": {"path": actor}},
        "rewards": [{"function": "tests.images.rules:by_brightness"}],
        "data": {"train": "rows.jsonl"},
        "generation": {"samples_per_prompt": 2, "max_new_tokens": 4},
        "batch_size": 2,
        "steps": 1,
        "output": str(folder / "run"),
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job | keys))
    return folder / "job.yaml"


def test_check_shows_the_images_and_tries_the_reward_with_them(seeing_model, tmp_path, command):  # noqa: F811
    status, said, _ = command("check", write_job(tmp_path, seeing_model("qwen2_5_vl")))
    assert status == 0
    assert "images: 1.00 a row, each of 15.0 tokens" in said
    assert "image 1: 40 x 24 pixels, 15 tokens" in said


@pytest.mark.slow
def test_the_report_shows_images_and_the_export_keeps_the_lowered_size(tmp_path):
    data = {"train": "rows.jsonl", "max_image_pixels": 256}
    actor = seeing.save_model(tmp_path / "model", "idefics3")
    # transformers leaves a processor's arguments in the tokenizer's file too.
    transformers.AutoProcessor.from_pretrained(actor, size={"longest_edge": 32}).save_pretrained(actor)
    job = write_job(tmp_path, actor, data=data)
    subprocess.run([sys.executable, "-m", "rlhf_ray", "train", job], check=True, timeout=300)
    thumbnail = pq.read_table(tmp_path / "run/samples/step-000001.parquet")["images"][0][0].as_py()
    assert base64.b64encode(thumbnail).decode() in (tmp_path / "run/report.html").read_text()
    whole = transformers.AutoProcessor.from_pretrained(tmp_path / "run/export/actor")
    inputs = seeing.model_inputs(whole, [asked(FIRST, "the row 0")])
    assert inputs["pixel_values"].shape[1] == 1
    with torch.no_grad():
        assert seeing.load(tmp_path / "run/export/actor")(**inputs).logits.isfinite().all()
