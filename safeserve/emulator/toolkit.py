"""The CUDA headers and libraries that came with vLLM's wheels."""

import re
from dataclasses import dataclass
from pathlib import Path

from safeserve.emulator import EmulatorError


@dataclass(frozen=True)
class Toolkit:
    include_folders: tuple[Path, ...]
    driver_header: Path
    runtime: Path  # libcudart.so.N
    other_libraries: tuple[Path, ...]  # cuBLAS and NCCL
    nccl_version: int
    nvml_bindings: Path
    cute_runtime: Path | None  # CuTe DSL's, in the releases that have it
    flashinfer: Path | None  # its package


def find_toolkit(environment: Path) -> Toolkit:
    """`environment` is the folder whose `bin` has the `vllm` command."""

    def matches(pattern: str) -> list[Path]:
        return sorted(environment.glob(f"lib/python3*/*-packages/{pattern}"))

    def require(pattern: str) -> Path:
        if not (found := matches(pattern)):
            raise EmulatorError(f"the emulator needs a CUDA build of vLLM, and {environment} has no {pattern}")
        return found[0]

    # Wheels of CUDA 12 and 13 can lie side by side. The one that counts is the one that PyTorch was built for.
    built_for = re.search(r"^cuda\b.*= '(\d+)\.", require("torch/version.py").read_text(), re.MULTILINE)
    if not built_for:
        raise EmulatorError(f"the emulator needs a CUDA build of vLLM, and the PyTorch in {environment} is not one")
    major = built_for[1]
    runtime = require(f"nvidia/*/lib/libcudart.so.{major}")
    headers = runtime.parent.with_name("include")
    nccl_version = re.findall(r"#define NCCL_VERSION_CODE (\d+)", require("nvidia/nccl/include/nccl.h").read_text())
    return Toolkit(
        # CUDA 12's wheels lack the headers in crt/, which Triton has.
        include_folders=(headers, *matches("triton/backends/nvidia/include")),
        driver_header=headers / "cuda.h",
        runtime=runtime,
        other_libraries=(
            require(f"nvidia/*/lib/libcublas.so.{major}"),
            require(f"nvidia/*/lib/libcublasLt.so.{major}"),
            require("nvidia/nccl/lib/libnccl.so.2"),
        ),
        nccl_version=int(nccl_version[0]),
        nvml_bindings=require("pynvml.py") if matches("pynvml.py") else require("vllm/third_party/pynvml.py"),
        cute_runtime=next(iter(matches(f"nvidia_cutlass_dsl/cu{major}/lib/libcute_dsl_runtime.so")), None),
        flashinfer=next((path.parent for path in matches("flashinfer/artifacts.py")), None),
    )
