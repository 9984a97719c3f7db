import numpy as np
import pytest
import torch

from rlhf_ray.models.devices import upload
from rlhf_ray.models.ops.elementwise import swiglu
from rlhf_ray.rehearsal.tracer import Tracer

META, KIB = torch.device("meta"), 1024


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_bytes_and_launches(mode):
    tracer = Tracer()
    with tracer.installed(), mode():
        x = torch.empty(64, 256, device=META)  # 64 KiB, and no kernel
        for _ in range(2):  # the second time, results come from the cache
            y = torch.nn.functional.linear(x, x[:32]).add_(1).T  # 8 KiB, and two kernels
        assert (tracer.live, tracer.peak, tracer.launches) == (72 * KIB, 80 * KIB, 4)
        y = swiglu(x)  # 32 KiB, and one fused kernel
        assert (tracer.live, tracer.launches, y.shape) == (96 * KIB, 5, (64, 128))
        x.untyped_storage().resize_(0)
        assert (tracer.live, tracer.peak, tracer.syncs) == (32 * KIB, 104 * KIB, 0)


def test_what_a_side_stream_frees_serves_that_stream_alone():
    tracer = Tracer()
    side = torch.cpu.Stream()
    with tracer.installed():
        for kib in (8, 6):
            with torch.cpu.stream(side):
                torch.empty(kib * KIB, dtype=torch.uint8, device=META)
        kept = torch.empty(KIB, dtype=torch.uint8, device=META)
        assert (tracer.live, tracer.peak) == (9 * KIB, 9 * KIB)
        tracer.empty_cache()
        assert tracer.live == kept.nbytes


@pytest.mark.parametrize(
    ("action", "syncs"),
    [
        (lambda x: x.sum().item(), 1),
        (lambda x: bool(x.any()), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: x.cpu(), 1),
        (lambda x: torch.ones(3).to(META), 1),
        (lambda x: x.copy_(torch.ones(3)), 1),
        (lambda x: upload(np.ones(3), META), 0),
        (lambda x: torch.ones(3).sum().item(), 0),
    ],
)
def test_host_syncs(action, syncs):
    tracer = Tracer()
    with tracer.installed():
        action(torch.ones(3, device=META))
    assert tracer.syncs == syncs
