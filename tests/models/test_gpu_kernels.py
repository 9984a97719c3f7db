"""What a GPU would run, as far as a CPU can tell: Triton's interpreter and compiler, and `torch.compile`."""

import logging
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from rlhf_ray.engines.messages import SamplingParams
from rlhf_ray.models.describe import describe_model
from rlhf_ray.models.fast_paths import FAST_PATH_BY_NAME, missing_fast_paths
from rlhf_ray.models.forward_constants import AttentionConfig
from rlhf_ray.models.kernels import compiling
from rlhf_ray.models.ops import paged_attention
from tests import tiny
from tests.engines import ranks

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int64: "*i64", int: "i32", float: "fp32"}


def test_triton_kernels_equal_the_plain_paths_in_the_interpreter():
    """Triton reads the variable when a kernel is defined, hence the new process. Many rows take no splits."""
    pytest.importorskip("triton", "3.9")  # the interpreter of 3.6 fails beside NumPy 2.4
    program = (
        "import torch; from rlhf_ray.models.ops import paged_attention as p; cpu = torch.device('cpu');"
        "p._PROGRAMS = 32; p.check(cpu, torch.float32, 24, (1, 16, 17, 150));"
        "p._PROGRAMS = 1; p.check(cpu, torch.float32, 64, (2, 130));"
        "from rlhf_ray.models.ops import recurrent_step as r; r.check(cpu, torch.float32);"
        "r._STATE_TILE = 32; r.check(cpu, torch.float32, 6, 10)"
    )
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.parametrize(
    ("dtype", "width", "rows", "how"),
    [
        (torch.bfloat16, 128, 4, AttentionConfig(0.1)),
        (torch.bfloat16, 256, 256, AttentionConfig(0.1, window=512, softcap=50.0)),
        (torch.float32, 80, 256, AttentionConfig(0.1)),
    ],
)
def test_triton_attention_compiles_for_an_h100(monkeypatch, tmp_path, dtype, width, rows, how):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from rlhf_ray.models.kernels import triton_attention

    built = {}

    def build(name, grid, *arguments, **constants):
        kernel = getattr(triton_attention, name)
        types = [TYPES[getattr(argument, "dtype", type(argument))] for argument in arguments]
        signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
        source = triton.compiler.ASTSource(kernel, signature, constants)
        built[name] = triton.compile(source, target=GPUTarget("cuda", 90, 32))

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(paged_attention, "_launch", build)
    cache = paged_attention.KVCache(1, 8, width, dtype, CPU)
    q, k = (torch.zeros(rows, heads, width, dtype=dtype) for heads in (32, 8))
    zeros = torch.zeros(rows, 1, dtype=torch.long)
    paged_attention.TritonDecoding(cache, zeros, zeros[:, 0])(0, q, k, k, how)
    assert set(built) == {"store", "attend"} | ({"merge"} if rows == 4 else set())
    assert all(kernel.asm["cubin"] and kernel.metadata.shared <= 99 * 1024 for kernel in built.values())
    assert ("mma" in built["attend"].asm["ptx"]) == (dtype == torch.bfloat16)


def test_compiled_functions_give_the_same_update_and_tokens(monkeypatch, tmp_path):
    spec = describe_model(tiny.save_model(tmp_path, "qwen3"), head="lm")

    def run():
        drawn = ranks.run_generate(ranks.alone(), spec, (5, 11), 3, SamplingParams(6))
        trained = ranks.run_train(ranks.alone(), spec, ranks.sequences(), micro_batch_tokens=16)
        return [one.tokens.tolist() for one in ranks.joined([drawn])], trained["exp_avg"]

    tokens, moments = run()
    monkeypatch.setitem(compiling.COMPILE.verdicts, CPU, True)
    compiled_tokens, compiled_moments = run()
    assert compiling.COMPILE.usable(CPU), "a function did not compile"
    assert compiled_tokens == tokens
    for name, moment in moments.items():
        np.testing.assert_allclose(compiled_moments[name], moment, atol=1e-5, rtol=1e-3)


def test_a_fast_path_that_fails_its_check_says_so_once(monkeypatch, caplog):
    path = FAST_PATH_BY_NAME["flash_attention"]
    monkeypatch.delitem(path.verdicts, CPU)  # a CPU really has no such kernel
    monkeypatch.setattr(logging.getLogger("rlhf_ray"), "propagate", True)
    assert "flash_attention" in missing_fast_paths(CPU) and not path.usable(CPU)
    (message,) = [record.getMessage() for record in caplog.records if record.name.startswith("rlhf_ray")]
    assert message.startswith(
        "flash_attention does not work on cpu, so attention over whole sequences is padded"
    )
