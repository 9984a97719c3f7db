"""Rows with images, in the forms that users have, against the model's own processor."""

import base64
import csv
import io
import json
import pickle
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from transformers.image_utils import load_image

import rlhf_ray as rr
from rlhf_ray.data import DataOptions, load_dataset
from rlhf_ray.data.templates.image_markup import markup_of, stored_ids
from rlhf_ray.errors import JobError
from rlhf_ray.experiment.tokenizers import tokenizer_of
from rlhf_ray.images.files import MAX_ROW_IMAGES, check_image
from rlhf_ray.models.describe import describe_model

from ..data.makers import FOLDER
from . import rules, seeing
from .seeing import as_bytes, asked, picture

FIRST = picture(0)
SECOND = picture(1, (17, 45))
BOTH = [asked("is ", FIRST, " like ", SECOND, "?")]
TEXT = "is <image> like <image>?"
OWN_PROCESSORS = ("qwen2_5_vl", "gemma3", "idefics3")


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(as_bytes(image)).decode()


def user(content):
    return [{"role": "user", "content": content}]


def in_parts(first, second, text="text"):
    return user(
        [
            {"type": text, "text": "is "},
            first,
            {"type": text, "text": " like "},
            second,
            {"type": text, "text": "?"},
        ]
    )


def png_of_zeros(width, height):
    """It states that size, and is tiny."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(1000))) + chunk(b"IEND", b"")


class Reader:
    def __init__(self, path, **options):
        self.spec = describe_model(path, head="lm", **options)
        self.tokenizer = tokenizer_of(self.spec)

    def read(self, source, kind="prompts", **options):
        self.rows = load_dataset(source, kind, self.tokenizer, DataOptions(**options))  # it owns the spool
        return self.rows.take(range(len(self.rows)))

    def assert_as_processor(self, example, whole, conversation):
        wanted = seeing.model_inputs(whole, conversation)
        assert (
            stored_ids(self.tokenizer, example.sequences[0].ids).tolist() == wanted["input_ids"][0].tolist()
        )
        pixels = [self.spec.processor.pixel_inputs([image.file])["pixel_values"] for image in example.images]
        found = torch.cat([each.flatten() for each in pixels]) if pixels else torch.zeros(0)
        assert torch.equal(found, wanted.get("pixel_values", torch.zeros(0)).flatten())


@pytest.fixture
def qwen(seeing_model):
    return Reader(seeing_model("qwen2_5_vl"))


FORMS = {
    "verl, paths": {"prompt": user(TEXT), "images": ["a.png", "b.png"]},
    "verl, dicts of paths": {
        "prompt": user(TEXT),
        "images": [{"image": "a.png"}, {"path": "b.png", "bytes": None}],
    },
    "a plain prompt": {"prompt": TEXT, "images": ["a.png", "b.png"]},
    "TRL": {
        "prompt": in_parts({"type": "image"}, {"type": "image", "text": None}),
        "images": ["a.png", "b.png"],
    },
    "transformers": {
        "prompt": in_parts({"type": "image", "path": "a.png"}, {"type": "image", "image": "b.png"})
    },
    "OpenAI's chat": {
        "messages": in_parts(
            *({"type": "image_url", "image_url": {"url": data_url(each)}} for each in (FIRST, SECOND))
        )
    },
    "OpenAI's responses": {
        "prompt": in_parts(
            *({"type": "input_image", "image_url": data_url(each)} for each in (FIRST, SECOND)),
            text="input_text",
        )
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_ids_and_pixels_of_the_processor(qwen, tmp_path, form):
    FIRST.save(tmp_path / "a.png")
    SECOND.save(tmp_path / "b.png")
    (tmp_path / "rows.jsonl").write_text(json.dumps(FORMS[form]))
    (example,) = qwen.read(tmp_path / "rows.jsonl")
    qwen.assert_as_processor(example, seeing.processor("qwen2_5_vl"), BOTH)


def test_verls_parquet_has_bytes_and_text_rows_and_a_csv_has_lists(qwen, tmp_path):
    whole = seeing.processor("qwen2_5_vl")
    images = [{"bytes": as_bytes(each), "path": "gone.png"} for each in (FIRST, SECOND)]
    rows = [
        {"prompt": user(TEXT), "images": images},
        {"prompt": user("no picture"), "images": None},
        {"prompt": user("no picture"), "images": []},
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    conversations = [BOTH, user("no picture"), user("no picture")]
    for example, conversation in zip(qwen.read(tmp_path / "rows.parquet"), conversations, strict=True):
        qwen.assert_as_processor(example, whole, conversation)

    FIRST.save(tmp_path / "a b.png")
    with (tmp_path / "rows.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows(
            [("prompt", "Image"), ("what?", "a b.png"), ("what?", '["a b.png"]'), ("and?", "")]
        )
    conversations = [[asked(FIRST, "what?")], [asked(FIRST, "what?")], user("and?")]
    for example, conversation in zip(qwen.read(tmp_path / "rows.csv"), conversations, strict=True):
        qwen.assert_as_processor(example, whole, conversation)


@pytest.mark.parametrize(
    ("family", "template"),
    [
        ("qwen2_5_vl", "qwen2_5_vl"),
        ("qwen3_vl", "qwen3_vl"),
        ("qwen3_5", "qwen3_5_think"),
        ("gemma3", "gemma3"),
        ("idefics3", "idefics3"),
        ("idefics3", "smolvlm"),
    ],
)
def test_the_makers_templates_place_images_and_keep_text_rows(seeing_model, monkeypatch, family, template):
    text = (FOLDER / f"{template}.jinja").read_text()
    reader = Reader(seeing_model(family))
    reader.tokenizer = tokenizer_of(reader.spec, str(FOLDER / f"{template}.jinja"))
    whole = seeing.processor(family)
    monkeypatch.setattr(whole, "chat_template", text)
    reply = {"role": "assistant", "content": [{"type": "text", "text": "a sun"}]}
    conversations = [
        [asked(FIRST, "what?"), reply, asked("and ", FIRST.rotate(180), "?")],
        [asked("no picture")],
    ]
    examples = reader.read([{"prompt": each} for each in conversations])
    for example, conversation in zip(examples, conversations, strict=True):
        reader.assert_as_processor(example, whole, conversation)


@pytest.mark.parametrize("family", OWN_PROCESSORS)
def test_an_images_tokens_follow_from_its_size_as_the_processors_do(seeing_model, family):
    reader = Reader(seeing_model(family))
    sizes = [
        (1, 1),
        (16, 16),
        (17, 16),
        (100, 7),
        *np.random.default_rng(0).integers(4, 90, (30, 2)).tolist(),
    ]
    conversations = [[asked(picture(0, size), "what?")] for size in sizes]
    examples = reader.read([{"prompt": each} for each in conversations])
    for example, conversation in zip(examples, conversations, strict=True):
        reader.assert_as_processor(example, seeing.processor(family), conversation)


@pytest.mark.parametrize("family", OWN_PROCESSORS)
def test_turned_grey_palette_and_transparent_files_give_what_the_processor_gives(
    seeing_model, tmp_path, family
):
    reader = Reader(seeing_model(family))
    turned = Image.Exif()
    turned[0x0112] = 6
    FIRST.save(tmp_path / "turned.jpg", exif=turned)
    FIRST.save(tmp_path / "turned.png", exif=turned)
    for mode, suffix in [
        ("L", "png"),
        ("1", "png"),
        ("P", "gif"),
        ("RGBA", "png"),
        ("LA", "png"),
        ("CMYK", "jpg"),
    ]:
        picture(3, mode=mode).save(tmp_path / f"{mode}.{suffix}")
    picture(3).convert("P").save(tmp_path / "clear.png", transparency=0)
    for file in sorted(tmp_path.iterdir()):
        (example,) = reader.read([{"prompt": "what?", "image": str(file)}])
        given = load_image(str(file)) if file.stem == "turned" else Image.open(file)
        reader.assert_as_processor(example, seeing.processor(family), [asked(given, "what?")])


def test_plain_prompts_go_through_the_chat_template_all_or_none(qwen):
    rows = [{"prompt": "what?", "image": FIRST}, {"prompt": "and?"}]
    with pytest.raises(JobError, match=r"Set data\.chat: true"):
        qwen.read(rows)
    qwen.assert_as_processor(qwen.read(rows, chat=True)[1], seeing.processor("qwen2_5_vl"), user("and?"))


def test_the_pixel_limit_makes_one_resize(seeing_model, monkeypatch):
    reader = Reader(seeing_model("qwen2_5_vl"), max_image_pixels=640)
    large = picture(0, (90, 70))
    (example,) = reader.read([{"prompt": [asked(large, "what?")]}])
    whole = seeing.processor("qwen2_5_vl")
    lowered = type(whole.image_processor)(patch_size=4, min_pixels=256, max_pixels=640)
    monkeypatch.setattr(whole, "image_processor", lowered)
    reader.assert_as_processor(example, whole, [asked(large, "what?")])
    assert example.images[0].tokens * 8 * 8 <= 640


def test_a_typed_image_token_stays_text(qwen):
    typed = "what does <|image_pad|> mean?"
    for example in qwen.read([{"prompt": [asked(FIRST, typed)]}, {"prompt": user(typed)}]):
        tokens = example.sequences[0].ids
        assert markup_of(qwen.tokenizer).token_id not in tokens
        assert np.count_nonzero(tokens < 0) == sum(image.tokens for image in example.images)
        assert typed in qwen.tokenizer.decode(tokens[tokens >= 0])
    assert "which stays text" in qwen.rows.notices[0]


@pytest.mark.parametrize("family", OWN_PROCESSORS)
def test_truncation_cuts_text_and_drops_a_row_whose_images_do_not_fit(seeing_model, family):
    reader = Reader(seeing_model(family))
    rows = [
        {"prompt": [asked("a long start " * 4, FIRST, " and then " * 4, SECOND, "alike?")]},
        {"prompt": user("hi")},
    ]
    whole = reader.read(rows)[0].sequences[0].ids
    kept = []
    for limit in range(20, len(whole), 3):
        *examples, _ = reader.read(rows, max_prompt_tokens=limit, overlong="truncate")
        kept.append(bool(examples))
        for example in examples:
            tokens = example.sequences[0].ids
            assert len(tokens) == limit and len(example.images) == 2
            assert tokens[tokens < 0].tolist() == whole[whole < 0].tolist()
            assert tokens[-8:].tolist() == whole[-8:].tolist()
            beside = [np.convolve(each < 0, [1, 1, 1], "same") > 0 for each in (tokens, whole)]
            assert tokens[beside[0]].tolist() == whole[beside[1]].tolist()
    assert kept == sorted(kept) and set(kept) == {False, True}
    with pytest.raises(
        JobError, match=r"Images have \d+ of those tokens, which data\.max_image_pixels lowers"
    ):
        reader.read(rows, max_prompt_tokens=20)


def test_no_image_is_passed_over_in_silence(qwen, tmp_path):
    def read(*rows, **options):
        (tmp_path / "rows.jsonl").write_text(
            "".join(json.dumps({"prompt": user("what?")} | row) + "\n" for row in rows)
        )
        return qwen.read(tmp_path / "rows.jsonl", **options)

    FIRST.save(tmp_path / "scraped", "JPEG")
    FIRST.save(tmp_path / "a.png")
    assert len(read({"image": "scraped"})[0].images) == 1
    assert read({"image": "python:3.11"})[0].columns == {"image": "python:3.11"}
    with pytest.raises(JobError, match="also has 'gone', and there is no such file"):
        read({"image": "gone"}, {"image": "a.png"})
    for column, value in [("file_name", "a.png"), ("figure", {"bytes": None, "path": "a.png"})]:
        with pytest.raises(JobError, match=f"rows.jsonl:1.*images: {column}"):
            read({column: value})
        assert not read({column: value}, columns={"images": None})[0].images
        assert len(read({column: value, "image": "stale.png"}, columns={"images": column})[0].images) == 1


def test_the_driver_holds_no_pixels(qwen):
    large = picture(0, (400, 400))
    (example,) = qwen.read([{"prompt": TEXT, "images": [{"bytes": as_bytes(large)}] * 2}])
    assert len(example.images) == 1
    assert len(pickle.dumps(example)) < 5000 < len(as_bytes(large))


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
@pytest.mark.parametrize(
    ("size", "small"),
    [
        ((40, 24), (40, 24)),
        ((1024, 768), (256, 192)),
        ((300, 1), (256, 1)),
        ((3000, 4), (256, 1)),
        ((4, 3000), (1, 256)),
    ],
)
def test_an_image_of_any_shape_is_whole_and_has_a_thumbnail(size, small, mode):
    image = check_image(as_bytes(picture(0, size, mode)))
    assert (image.width, image.height) == size
    assert Image.open(io.BytesIO(image.read_thumbnail())).size == small


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"images": ["gone.png"]}, "gone.png.*no such file"),
        ({"images": ["cut.png"]}, "cut.png.*damaged"),
        ({"images": ["rows.jsonl"], "prompt": "<image>"}, "not (an image|the path)"),
        ({"images": ["a.png", "a.png"]}, "1 placeholder for 2 images"),
        ({"images": [], "prompt": user("<image>")}, "1 placeholder for 0 images"),
        ({"images": ["bomb.png"]}, "over the limit of 80,000,000 pixels"),
        ({"images": ["a.png"] * (MAX_ROW_IMAGES + 1)}, "limit of 256"),
        ({"images": ["http://127.0.0.1:9/a.png"]}, "no address is fetched"),
        ({"images": ["data:image/png;base64,AAAA"]}, "not an image"),
        ({"images": [{"image": "a.png", "max_pixels": 64}]}, "data.max_image_pixels"),
        ({"images": ["thin.png"]}, "processor refuses"),
    ],
)
def test_a_bad_image_names_its_row(qwen, tmp_path, row, message):
    FIRST.save(tmp_path / "a.png")
    picture(0, (300, 1)).save(tmp_path / "thin.png")
    (tmp_path / "cut.png").write_bytes(as_bytes(FIRST)[:900])
    (tmp_path / "bomb.png").write_bytes(png_of_zeros(10_000, 9_000))
    good = {"prompt": user("<image>what?"), "images": ["a.png"]}
    (tmp_path / "rows.jsonl").write_text(f"{json.dumps(good)}\n{json.dumps(good | row)}\n")
    with pytest.raises(JobError, match=rf"(?s)rows.jsonl:2.*{message}"):
        qwen.read(tmp_path / "rows.jsonl")
    assert len(qwen.read(tmp_path / "rows.jsonl", invalid="drop")) == 1


def test_images_for_a_text_model_are_refused(models, seeing_model):
    rows = [{"prompt": [asked(FIRST, "what?")]}]
    for row in (*rows, {"prompt": "what?", "images": [{"bytes": as_bytes(FIRST)}]}):
        graph = rr.algorithms.grpo(models.actor, [rules.by_brightness], {"max_new_tokens": 4})
        with pytest.raises(JobError, match="reads only text"):
            rr.Experiment(graph, [row]).setup.check()


def test_a_file_that_changes_during_a_run_is_noticed(qwen, tmp_path):
    FIRST.save(tmp_path / "a.png")
    (example,) = qwen.read([{"prompt": "what?", "image": tmp_path / "a.png"}])
    assert example.images[0].file.open().tobytes() == Image.open(io.BytesIO(as_bytes(FIRST))).tobytes()
    SECOND.save(tmp_path / "a.png")
    with pytest.raises(Exception, match="has changed since the data was read"):
        example.images[0].file.open()
