"""What the recurrent layers scan, and the check of their fused kernels."""

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from rlhf_ray.models.ops import scan
from rlhf_ray.models.ops.scan import DELTA_KERNELS, ScanInputs, SequenceScan, scan_step

CPU = torch.device("cpu")


def random_inputs(tokens, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(3, tokens, 2, 8, generator=generator) / 3).to(dtype)
    decay, beta = torch.rand(2, tokens, 2, generator=generator)
    return ScanInputs(q, k, v, -decay, beta)


def test_the_samples_of_one_prompt_are_scanned_once():
    places, inputs = [np.arange(5, 12), np.arange(5), np.arange(5, 12), np.arange(5)], random_inputs(12)
    scanner = SequenceScan(places, 12, CPU)
    _, states = scanner(inputs)
    assert len(states) == 2
    for rows, found in zip(places, scanner.for_each_sequence(states), strict=True):
        state = torch.zeros(1, 2, 8, 8)
        for row in rows:
            scan_step(state, ScanInputs(*(x[row : row + 1] for x in inputs)))
        torch.testing.assert_close(found, state[0])


@pytest.mark.parametrize("backward_works", [True, False])
def test_the_check_covers_the_backward_pass_even_inside_a_checkpoint(monkeypatch, caplog, backward_works):
    """flash-linear-attention refuses only its backward pass, on Hopper with a Triton below 3.7.1."""

    def refuse(grad):
        raise RuntimeError("Please upgrade Triton")

    def kernels(scanner, inputs):
        output, states = scanner.chunked(inputs)
        if not backward_works:
            output.register_hook(refuse)
        return output, states

    monkeypatch.setattr(scan.SequenceScan, "fused", kernels)
    monkeypatch.delitem(DELTA_KERNELS.verdicts, CPU)
    inputs, scanner = random_inputs(9, torch.bfloat16), SequenceScan([np.arange(9)], 9, CPU)
    inputs.v.requires_grad_()
    output, _ = checkpoint(scanner, inputs, use_reentrant=False)
    (found,) = torch.autograd.grad(output.sum(), inputs.v)

    assert DELTA_KERNELS.verdicts[CPU] == backward_works
    assert ("Please upgrade Triton" in caplog.text) != backward_works
    (expected,) = torch.autograd.grad(scanner.chunked(inputs)[0].sum(), inputs.v)
    torch.testing.assert_close(found, expected)
