"""Stands in for `nvcc`, `ptxas` and `ninja` on an emulated machine, where compiling kernels would waste minutes.

Triton, FlashInfer and DeepGEMM build their kernels on first use. Python code allocates the tensors, and the kernels
only fill them, so builds that hold no kernel use the same memory. build.py copies this file, and it is run by itself,
with the compiler's name as its first argument.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

# In TVM's calling convention, 0 is success and the last argument takes the result, which starts as None.
_DECLARATIONS = "int cudaLaunchKernelExC(void);\nenum { TVM_INTEGER = 1, TVM_TEXT = 8 };\n"
_FUNCTION = "int __tvm_ffi_%s(void *self, void *arguments, int count, int *result_type) { %s }\n"
_LAUNCH = "return cudaLaunchKernelExC();"
# FlashInfer hands a plan back to the module unread, but insists that there is one.
_PLAN = "*result_type = TVM_INTEGER; return 0;"
# Hopper's multiplication of block-scaled FP8 is an object, which `init` makes. Here that is the module itself, loaded
# again. Python allocates its workspace, which has a byte for each element of both matrices.
_FP8_RUNNER_MARK = "class Fp8BlockScaleGemmRunner"
_FP8_RUNNER = """
typedef struct { int type, padding; union { long integer; const char *text; }; } Any;
typedef struct { const char *text; unsigned long length; } Text;
int TVMFFIFunctionGetGlobal(const Text *, void **), TVMFFIFunctionCall(void *, Any *, int, Any *);
int __tvm_ffi_init(void *self, Any *arguments, int count, Any *result) {
    static const char loader[] = "ffi.ModuleLoadFromFile";
    void *load;
    return TVMFFIFunctionGetGlobal(&(Text){loader, sizeof loader - 1}, &load) ||
           TVMFFIFunctionCall(load, &(Any){TVM_TEXT, .text = OWN_PATH}, 1, result);
}
int __tvm_ffi_get_workspace_size(void *self, Any *m_n_k, int count, Any *result) {
    *result = (Any){TVM_INTEGER, .integer = (m_n_k[0].integer + m_n_k[1].integer) * m_n_k[2].integer};
    return 0;
}
int __tvm_ffi_configure_workspace(void) { return 0; }
int __tvm_ffi_run_gemm(void) { return cudaLaunchKernelExC(); }
"""


def _build_flashinfer_module(recipe: str) -> int:
    module = Path(re.findall(r"^default (.*)$", recipe, re.MULTILINE)[0])
    if module.exists() and module.stat().st_mtime > Path(__file__).stat().st_mtime:
        return 0
    sources = re.findall(r"^build .*: (?:cuda_)?compile (.*)$", recipe, re.MULTILINE)
    code = "".join(Path(source).read_text(errors="replace") for source in sources)
    names = sorted(set(re.findall(r"TVM_FFI_DLL_EXPORT_TYPED_FUNC\(\s*(\w+)", code)))
    text = _DECLARATIONS
    if _FP8_RUNNER_MARK in code:
        names.remove("init")
        escaped_path = "".join(f"\\{byte:03o}" for byte in os.fsencode(module.absolute()))
        text += _FP8_RUNNER.replace("OWN_PATH", f'"{escaped_path}"')
    text += "".join(_FUNCTION % (name, _PLAN if "plan" in name else _LAUNCH) for name in names)
    compiler = shlex.split(os.environ.get("CC") or "cc")
    return subprocess.run([*compiler, "-shared", "-fPIC", "-xc", "-", "-o", module], input=text, text=True).returncode


def ninja(arguments: list[str]) -> int:
    """Builds that are not FlashInfer's go to the real ninja."""
    recipe = Path(arguments[arguments.index("-f") + 1]) if "-f" in arguments else None
    if recipe and recipe.is_relative_to(Path(os.environ["FLASHINFER_WORKSPACE_BASE"]).resolve()):
        return _build_flashinfer_module(recipe.read_text())
    others = [folder for folder in os.get_exec_path() if not Path(folder, Path(__file__).name).exists()]
    if not (real := shutil.which("ninja", path=os.pathsep.join(others))):
        sys.exit("ninja: not found")
    return subprocess.run([real, *arguments]).returncode


def write_cubin(arguments: list[str]) -> int:
    """The emulator never looks into a cubin, so any file will do."""
    if "--version" in arguments:
        header = Path(os.environ["CUDA_HOME"], "include/cuda.h").read_text(errors="replace")
        version = int(re.findall(r"#define CUDA_VERSION (\d+)", header)[0])
        release = f"{version // 1000}.{version % 1000 // 10}"
        print(f"Cuda compilation tools, release {release}, V{release}.0")
    else:
        option = "-o" if "-o" in arguments else "--output-file"
        Path(arguments[arguments.index(option) + 1]).write_text("A kernel for an emulated GPU.\n")
    return 0


if __name__ == "__main__":
    sys.exit({"ninja": ninja, "nvcc": write_cubin, "ptxas": write_cubin}[sys.argv[1]](sys.argv[2:]))
