"""Checkpoints as their makers store them: quantised, with fused experts, or under another type."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from planner.geometry import shards
from planner.geometry.layout import Layout
from rlhf_ray.errors import JobError
from rlhf_ray.models.checks import check_weights
from rlhf_ray.models.describe import describe_model
from rlhf_ray.models.exporting.export import finish_export, write_shard
from rlhf_ray.models.loading import load_pieces
from tests import tiny

from ..engines import plain


def rewrite(folder, change, **config):
    file = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file({key: new.contiguous() for item in tensors.items() for key, new in change(*item).items()}, file)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))


def loaded(folder, layout, rank=0):
    spec = describe_model(folder, head="lm")
    pieces = shards.rank_pieces(spec.shape, layout, rank, sharded=True)
    tensors = {name: torch.empty(dims) for name, dims in shards.local_dims(pieces).items()}
    load_pieces(spec, pieces, tensors)
    return tensors


def assert_same_model(stored, floats, export):
    spec = describe_model(stored, head="lm", trust_remote_code=True)
    check_weights(spec)
    assert spec.notice is None
    for rank in (0, 5):
        layout = Layout(dp=2, tp=3)
        torch.testing.assert_close(loaded(stored, layout, rank), loaded(floats, layout, rank), rtol=0, atol=0)
    finish_export(spec, export, write_shard(spec, loaded(stored, Layout()), export, 0, 1), tiny.tokenizer())
    torch.testing.assert_close(plain.load(export).state_dict(), plain.load(floats).state_dict())


@pytest.mark.parametrize(
    ("block", "method"), [((16, 16), "fp8"), (None, "fp8"), ((16, 16), "compressed-tensors")]
)
def test_fp8_in_blocks_that_do_not_divide_or_by_row(tmp_path, block, method):
    def quantised(name, tensor, floats):
        if not name.endswith("proj.weight"):
            return {name: tensor}
        (rows, columns), values = block or (1, tensor.shape[1]), (tensor * 64).to(torch.float8_e4m3fn)
        counts = -(-tensor.shape[0] // rows), -(-tensor.shape[1] // columns)
        scales = (1 + torch.arange(counts[0] * counts[1]).view(counts) % 7) / 256
        if floats:
            whole = torch.kron(scales, torch.ones(rows, columns))
            return {name: values.float() * whole[: tensor.shape[0], : tensor.shape[1]]}
        return {name: values, name + ("_scale_inv" if block and method == "fp8" else "_scale"): scales}

    stored, floats = tmp_path / "stored", tmp_path / "floats"
    for folder in (stored, floats):
        tiny.save_model(folder, "deepseek_v3")
    rewrite(floats, lambda *item: quantised(*item, True))
    kimi = {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}}
    stated = {"quant_method": "fp8", "weight_block_size": block}
    if method != "fp8":
        weights = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": block}
        stated = {
            "quant_method": method,
            "format": "float-quantized",
            "config_groups": {"all": {"weights": weights}},
        }
    rewrite(stored, lambda *item: quantised(*item, False), quantization_config=stated, **kimi)
    assert_same_model(stored, floats, tmp_path / "export")

    rewrite(stored, lambda name, tensor: {} if "_scale" in name else {name: tensor})
    with pytest.raises(JobError, match="lacks its scale"):
        loaded(stored, Layout())


def test_mxfp4_equals_the_dequantiser_of_transformers(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def quantised(name, tensor, floats):
        if not name.endswith("_proj"):
            return {name: tensor}
        generator, size = (
            torch.Generator().manual_seed(len(name)),
            (5, tensor.shape[2], tensor.shape[1] // 32),
        )
        blocks = torch.randint(256, (*size, 16), generator=generator).byte()
        scales = torch.randint(118, 124, size, generator=generator).byte()
        if floats:
            return {name: convert_moe_packed_tensors(blocks, scales).float()}
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}

    stored, floats = tmp_path / "stored", tmp_path / "floats"
    for folder in (stored, floats):
        tiny.save_model(folder, "gpt_oss", hidden_size=64, intermediate_size=96)
    rewrite(floats, lambda *item: quantised(*item, True))
    rewrite(stored, lambda *item: quantised(*item, False), quantization_config={"quant_method": "mxfp4"})
    assert_same_model(stored, floats, tmp_path / "export")


def test_experts_stored_together_or_apart(tmp_path):
    model = plain.load(tiny.save_model(tmp_path / "apart", "qwen3_moe"))
    model.config.save_pretrained(tmp_path / "together")
    assert "model.layers.0.mlp.experts.gate_up_proj" in model.state_dict()
    save_file(model.state_dict(), tmp_path / "together" / "model.safetensors")
    assert_same_model(tmp_path / "together", tmp_path / "apart", tmp_path / "export")
