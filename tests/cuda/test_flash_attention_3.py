"""torch's own switch to FlashAttention-3 and back.

No package index here has that library, so functions that give only shapes stand for its two kernels.
"""

import sys
import types
from importlib.machinery import ModuleSpec

import pytest
import torch

from rlhf_ray.models.ops import flash

from .conftest import ON_NULL_GPU
from .processes import in_new_process

pytestmark = pytest.mark.skipif(not ON_NULL_GPU, reason="a real GPU would show that they compute nothing")

DEVICE = torch.device("cuda", 0)


def kernels_that_run(has_backward):
    """The verdict, and the library's kernels that attention then takes: at first, and once it is switched off."""
    calls = []

    def forward(q, *_):
        calls.append("forward")
        return torch.empty_like(q), q.new_empty(q.shape[1], len(q), dtype=torch.float32), None, None

    def backward(*_):
        if not has_backward:
            raise RuntimeError("This build has no backward pass.")
        calls.append("backward")

    module = sys.modules["flash_attn_interface"] = types.ModuleType("flash_attn_interface")
    module.__spec__ = ModuleSpec(module.__name__, None)
    torch.ops.flash_attn_3.fwd = forward
    torch.ops.flash_attn_3.bwd = backward

    def taken():
        calls.clear()
        flash.check(DEVICE, with_sinks=True)
        return list(calls)

    verdict = flash.FLASH_ATTENTION_3.usable(DEVICE)
    at_first = taken()
    flash.FLASH_ATTENTION_3.verdicts[DEVICE] = False
    return verdict, at_first, taken()


def test_it_runs_where_it_is_installed_until_it_is_switched_off():
    assert in_new_process(kernels_that_run, True) == (True, ["forward", "backward"] * 2, [])


def test_a_build_that_fails_its_check_leaves_torchs_own_kernels(capfd):
    assert in_new_process(kernels_that_run, False) == (False, [], [])
    assert "flash_attention_3 does not work on cuda:0" in capfd.readouterr().out
