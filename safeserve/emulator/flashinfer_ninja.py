#!/usr/bin/env python3
"""Stands in for `ninja` on an emulated machine, where it builds FlashInfer's modules without their kernels.

FlashInfer compiles each module on first use, which takes nvcc minutes. Its Python code allocates the tensors and its
C++ launches kernels on them, so a module whose functions do nothing uses the same memory. Other builds go to the real
ninja. This file is copied and run by itself, so it imports nothing of safeserve's.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

# TVM's calling convention: 0 is success, and a result that is left alone is None. The launch counts in a graph.
_FUNCTION = "int __tvm_ffi_{name}(void) {{ return cudaLaunchKernel(); }}\n"


def build_without_kernels(recipe: str) -> int:
    sources = re.findall(r"^build .*: (?:cuda_)?compile (.*)$", recipe, re.MULTILINE)
    code = "".join(Path(source).read_text(errors="replace") for source in sources)
    names = set(re.findall(r"TVM_FFI_DLL_EXPORT_TYPED_FUNC\(\s*(\w+)", code))
    module = Path(re.findall(r"^default (.*)$", recipe, re.MULTILINE)[0])
    if module.exists():
        return 0
    stubs = "int cudaLaunchKernel(void);\n" + "".join(_FUNCTION.format(name=name) for name in sorted(names))
    compiler = shlex.split(os.environ.get("CC") or "cc")
    return subprocess.run([*compiler, "-shared", "-fPIC", "-xc", "-", "-o", module], input=stubs, text=True).returncode


def main(arguments: list[str]) -> int:
    recipe = Path(arguments[arguments.index("-f") + 1]) if "-f" in arguments else None
    if recipe and recipe.is_relative_to(Path(os.environ["FLASHINFER_WORKSPACE_BASE"]).resolve()):
        return build_without_kernels(recipe.read_text())
    others = [folder for folder in os.get_exec_path() if Path(folder) != Path(__file__).parent]
    if not (real := shutil.which("ninja", path=os.pathsep.join(others))):
        sys.exit("ninja: not found")
    return subprocess.run([real, *arguments]).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
