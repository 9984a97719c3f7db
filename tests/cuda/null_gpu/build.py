"""Builds the null GPU's library, and gives the environment in which a process runs on it."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).parent
PACKAGES = Path(sysconfig.get_path("purelib"))
TOOLKIT = PACKAGES / "nvidia" / "cu13"
BUILT = Path(sys.prefix, "null-gpu")
LIBRARY = BUILT / "libcuda.so.1"


def null_gpu_environment():
    """The variables to set. Kernels are cached apart from those of any real GPU."""
    sources = [Path(__file__), *HERE.glob("driver/*")]
    if not LIBRARY.exists() or LIBRARY.stat().st_mtime < max(source.stat().st_mtime for source in sources):
        build_library()
    return {
        "NULL_GPU": str(LIBRARY),
        "LD_PRELOAD": str(LIBRARY),
        "LD_LIBRARY_PATH": str(BUILT),
        "VLLM_NCCL_SO_PATH": str(LIBRARY),
        "TRITON_LIBCUDA_PATH": str(BUILT),
        "PATH": in_front("PATH", HERE / "bin"),
        "PYTHONPATH": in_front("PYTHONPATH", HERE / "site"),
        "TRITON_CACHE_DIR": str(BUILT / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(BUILT / "inductor"),
        "VLLM_CACHE_ROOT": str(BUILT / "vllm"),
        "FLASHINFER_WORKSPACE_BASE": str(BUILT / "flashinfer"),
        "CUDA_CACHE_PATH": str(BUILT / "nvrtc"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "DISABLE_PTXAS_OPT": "1",  # the code never runs
        "TRITON_DISABLE_LINE_INFO": "1",
        "HUMMING_DISABLE_PARALLEL_BUILD": "1",
        # Otherwise vLLM asks a server for kernels.
        "VLLM_HAS_FLASHINFER_CUBIN": "1",
        "FLASHINFER_NO_DOWNLOAD": "1",
    }


def in_front(variable, folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def build_library():
    BUILT.mkdir(exist_ok=True)
    compiler = ["gcc", "-O1", "-fPIC", "-shared", "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic"]
    compiler += [f"-I{TOOLKIT / 'include'}", f"-I{PACKAGES / 'triton/backends/nvidia/include'}"]
    compiler += map(str, HERE.glob("driver/*.c"))
    partial = BUILT / "partial.so"
    subprocess.run([*compiler, "-o", partial], check=True)

    written = symbols(partial, "--defined-only")
    rest = wanted_functions() - written - {f"{name}_v2" for name in written}
    (BUILT / "rest.c").write_text("".join(f"int {name}() {{ return 0; }}\n" for name in sorted(rest)))
    subprocess.run([*compiler, BUILT / "rest.c", "-o", partial], check=True)
    partial.replace(LIBRARY)
    for alias in ("libcuda.so", "libnvidia-ml.so.1"):
        (BUILT / alias).unlink(missing_ok=True)
        (BUILT / alias).symlink_to(LIBRARY.name)


def wanted_functions():
    """All of the runtime and the driver, and what torch takes from cuBLAS and NCCL."""
    names = symbols(TOOLKIT / "lib" / "libcudart.so.13", "--defined-only")
    for library in ("torch_cuda", "c10_cuda", "torch_python", "torch_cuda_linalg"):
        names |= symbols(PACKAGES / "torch" / "lib" / f"lib{library}.so", "--undefined-only")
    names = {name for name in names if re.match("cuda[A-Z]|__cuda|cublas|nccl", name)}
    driver = re.findall(r"CUDAAPI (cu\w+)", (TOOLKIT / "include" / "cuda.h").read_text())
    return names | {name + version for name in driver for version in ("", "_v2")}


def symbols(library, which):
    command = ["nm", "--dynamic", "--format=just-symbols", which, library]
    listed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return {line.partition("@")[0] for line in listed.splitlines()}
