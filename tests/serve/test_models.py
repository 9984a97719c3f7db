"""Which models are served and what they answer, without Ray."""

import asyncio
import socket
from dataclasses import replace

import numpy as np
import pytest
import torch
from starlette.testclient import TestClient

from rlhf_ray.engines.messages import SamplingParams
from rlhf_ray.errors import JobError
from rlhf_ray.models.describe import describe_model
from rlhf_ray.serve.loading import load_app
from rlhf_ray.serve.options import ServeOptions
from rlhf_ray.serve.ports import check_port
from rlhf_ray.serve.target import find_target

from .. import plain, tiny
from .answers import greedy


def app_of(path, **given):
    options = ServeOptions(**given)
    return load_app(find_target(str(path), options), options, "cpu")


def test_wrong_models_and_options_are_refused(tmp_path, models):
    with pytest.raises(JobError, match=r"has no config\.json"):
        find_target(str(tmp_path), ServeOptions())
    (tmp_path / "run.json").write_text("{}")
    with pytest.raises(JobError, match="has no export"):
        find_target(str(tmp_path), ServeOptions())
    for path, options, message in [
        ("no/such/model", ServeOptions(), "is not a folder"),
        (models.actor, ServeOptions(label="1"), "is a policy"),
        (models.actor, ServeOptions(max_context=513), "at most 512 tokens"),
        (models.encoder, ServeOptions(label="happy"), "one of NEGATIVE, POSITIVE"),
    ]:
        with pytest.raises(JobError, match=message):
            find_target(path, options)


def test_a_port_that_another_serve_could_share_is_refused():
    with (
        socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken,
        pytest.raises(JobError, match="in use"),
    ):
        check_port(*taken.getsockname())


def test_a_reward_run_scores_as_transformers_does_with_one_bos(tmp_path):
    path, tokenizer = tiny.save_model(tmp_path / "export" / "reward", labels=1), tiny.tokenizer(bos=True)
    tokenizer.save_pretrained(path)
    client, model = TestClient(app_of(tmp_path, max_context=16)), plain.classifier(path)
    texts = ["the sun", f"a{tiny.EOS}", "x" * 30 + "yz"]
    sequences = [tokenizer.encode(text) for text in texts]
    sequences[2][1:-15] = []  # too long, so it loses its start
    wanted = [plain.head(model, ids)[-1].item() for ids in [*sequences, sequences[0]]]
    reply = client.post(
        "/get_reward", json={"query": [*texts, tiny.BOS + texts[0]], "labels": [1] * 4}
    ).json()
    assert reply["rewards"] == pytest.approx(wanted, abs=1e-5)
    assert client.post("/get_reward", json={"query": []}).json()["rewards"] == []
    for body in ({"query": "one"}, {"queries": ["a"]}, {"query": [3]}, ["a"]):
        assert client.post("/get_reward", json=body).status_code == 400


def test_a_label_picks_the_class(models):
    client = TestClient(app_of(models.encoder, label="negative"))
    ids = torch.tensor([[2, 4, 5, 3]])  # [CLS] a b [SEP]
    wanted = plain.classifier(models.encoder)(ids).logits.softmax(-1)[0, 0].item()
    assert client.post("/get_reward", json={"query": ["a b"]}).json()["rewards"] == pytest.approx([wanted])


def test_a_stock_model_answers_as_transformers_does(run):
    target = find_target(str(run), ServeOptions())
    stock = replace(target, spec=describe_model(target.spec.path, head="lm", stock=True))
    model, tokenizer = plain.language_model(target.spec.path), tiny.tokenizer(bos=True)
    prompts = ["x", "the sun", "y"]
    body = {"prompt": prompts, "max_tokens": 6, "temperature": 0}
    choices = (
        TestClient(load_app(stock, ServeOptions(), "cpu"))
        .post("/v1/completions", json=body)
        .json()["choices"]
    )
    wanted = [greedy(model, tokenizer, tokenizer.encode(prompt), 6)[:2] for prompt in prompts]
    assert [(choice["text"], choice["finish_reason"]) for choice in choices] == wanted


def test_a_request_joins_the_batch_of_another(run):
    batcher, prompt = app_of(run, max_batch=2).service._batcher, [np.array([5, 6], np.int32)]

    async def overtake():
        with batcher.generating(prompt, [1], SamplingParams(500)) as long:
            await long.next()
            with batcher.generating(prompt, [2], SamplingParams(2)) as short:
                assert [(await short.next())[1].finish for _ in range(2)] == [None, "length"]
            return long._arrived.qsize()

    assert asyncio.run(overtake()) < 499


def test_a_failure_of_the_model_ends_its_requests_but_not_the_server(run):
    app = app_of(run)
    client, body = TestClient(app), {"prompt": "the sun", "seed": 1}
    before = client.post("/v1/completions", json=body).json()["choices"]
    head = app.service._batcher._engine.replica.weights()["head"]
    sound = head.clone()
    head.fill_(torch.nan)
    failed = client.post("/v1/completions", json=body)
    assert (failed.status_code, failed.json()["error"]["type"]) == (500, "server_error")
    assert client.post("/v1/completions", json=body | {"stream": True}).text.startswith('data: {"error"')
    head.copy_(sound)
    assert client.post("/v1/completions", json=body).json()["choices"] == before
