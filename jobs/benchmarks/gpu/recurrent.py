"""flash-linear-attention's kernels against the plain scan, at the widths of published models."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from planner.shapes.layers import DeltaNet, Recurrence
from rlhf_ray.cluster.discovery import local_cluster
from rlhf_ray.models.fast_paths import takes_recurrent_kernels
from rlhf_ray.models.ops.scan import ScanInputs, SequenceScan

from .bench import Bench, Figures

MODELS = {"delta": "Qwen/Qwen3.5-9B", "mamba": "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B"}
SEQUENCES, LENGTH = 4, 2048
MOST_ERROR = 0.03  # relative, of bfloat16 kernels


def recurrent(bench: Bench) -> Figures:
    """Each rule has a process, since its kernels take minutes to compile."""
    installed = find_spec("fla") is not None
    yield {"installed": installed}
    if not (installed and bench.gpu):
        return
    expected = local_cluster().hardware.recurrent_kernels
    with ProcessPoolExecutor(len(MODELS), multiprocessing.get_context("spawn")) as pool:
        results = dict(zip(MODELS, pool.map(partial(compare, bench), MODELS.values()), strict=True))
    for rule, figures in results.items():
        yield {f"{rule}_{key}": value for key, value in figures.items()}
    for rule, figures in results.items():
        if expected and not figures["works"]:
            raise SystemExit(f"The {rule} kernels fell back, though plans are priced with them.")
        if not figures.get("error", 0.0) <= MOST_ERROR:
            raise SystemExit(f"The {rule} kernels do not give the plain scan's results.")


def compare(bench: Bench, model: str) -> dict[str, Any]:
    """The largest relative error of the output and the gradients, and the speedup of both passes."""
    shape = bench.spec(model).shape
    if not takes_recurrent_kernels(shape, bench.device):
        return {"works": False}
    mixer = shape.layer_specs[0].mixer
    assert isinstance(mixer, Recurrence)
    inputs = _random_inputs(mixer, bench.device)
    leaves = [x.requires_grad_() for x in inputs if x is not None]
    places = np.arange(SEQUENCES * LENGTH).reshape(SEQUENCES, LENGTH)
    scan = SequenceScan(list(places), places.size, bench.device)

    def both_passes(way: Callable[[ScanInputs], tuple[Tensor, Tensor]]) -> list[Tensor]:
        output, _ = way(inputs)
        return [output.detach(), *torch.autograd.grad(output, leaves, inputs.v.detach())]

    errors = []
    for found, wanted in zip(both_passes(scan.fused), both_passes(scan.chunked), strict=True):
        errors.append((found.float() - wanted.float()).norm() / wanted.float().norm())
    fused = bench.seconds(partial(both_passes, scan.fused))
    plain = bench.seconds(partial(both_passes, scan.chunked))
    return {"works": True, "error": torch.stack(errors).max().item(), "speedup": plain / fused}


def _random_inputs(mixer: Recurrence, device: torch.device) -> ScanInputs:
    def unit_vectors(width: int) -> Tensor:
        vectors = torch.randn(SEQUENCES * LENGTH, mixer.heads, width, device=device)
        return functional.normalize(vectors, dim=-1).bfloat16()

    def gates() -> Tensor:
        return torch.rand(SEQUENCES * LENGTH, mixer.heads, device=device)

    return ScanInputs(
        q=unit_vectors(mixer.key_dim),
        k=unit_vectors(mixer.key_dim),
        v=unit_vectors(mixer.value_dim),
        decay=-gates() / 4,
        beta=gates() if isinstance(mixer, DeltaNet) else None,
    )
