"""What a node says of its GPUs and their kernels."""

import sys

import pytest

from planner.hardware.cluster import Cluster
from rlhf_ray.cluster import discovery
from rlhf_ray.errors import JobError


@pytest.mark.parametrize(
    ("installed", "expected"),
    [
        ({"fla_core": "0.6.2", "triton": "3.10.0+git1a2b"}, True),
        ({"fla_core": "0.6.2", "triton": "3.7.0"}, False),
        ({"triton": "3.8.0"}, False),
    ],
)
def test_the_planner_learns_whether_the_recurrent_kernels_can_run(tmp_path, monkeypatch, installed, expected):
    for name, version in installed.items():
        folder = tmp_path / f"{name}-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA H20-3e, 143771, 615'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        patch.setattr(sys, "path", [str(tmp_path)])
        name, memory_gib, *kernels = discovery._smallest_gpu()
    hardware = discovery._profile(discovery._Gpus(8, name, memory_gib, 1000.0, *kernels))
    assert (hardware.name, hardware.recurrent_kernels) == ("h20-3e", expected)


@pytest.mark.parametrize(
    ("gpu", "installed", "lacks"),
    [("H100 80GB HBM3", True, False), ("H100 80GB HBM3", False, True), ("B200", True, True)],
)
def test_flash_attention_3_is_planned_on_hopper_where_it_is_installed(
    tmp_path, monkeypatch, gpu, installed, lacks
):
    if installed:
        (tmp_path / "flash_attn_interface.py").touch()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path)])
        found = discovery._has_flash_attention_3()
    hardware = discovery._profile(discovery._Gpus(8, f"NVIDIA {gpu}", 80.0, 1000.0, False, found))
    assert hardware.flash_attention_3 != lacks


def test_a_plan_keeps_off_the_nodes_with_another_kind_of_gpu(monkeypatch):
    names = {"a": "NVIDIA H100 80GB HBM3", "b": "NVIDIA A100-SXM4-80GB", "c": "H100"}
    nodes = [{"NodeID": id, "Alive": True, "Resources": {"GPU": 8}} for id in names]
    monkeypatch.setattr(
        discovery, "_ask", lambda asked: [discovery._Gpus(8, names[each["NodeID"]]) for each in asked]
    )
    assert discovery.nodes_of_other_kinds(Cluster(2, 8, "h100"), nodes).keys() == {"b"}
    assert discovery.nodes_of_other_kinds(Cluster(1, 8, "a100"), nodes).keys() == {"a", "c"}
    assert not discovery.nodes_of_other_kinds(Cluster(2, 8, "h200"), nodes[::2])
    with pytest.raises(JobError, match=r"plan is for h200.*one kind of GPU"):
        discovery.nodes_of_other_kinds(Cluster(2, 8, "h200"), nodes)
