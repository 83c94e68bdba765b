"""Compiles the emulator for one installation of vLLM, once."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from filelock import FileLock

from safeserve.emulator import EmulatorError
from safeserve.emulator.stubs import cute_redirections, stub_source
from safeserve.emulator.toolkit import Toolkit, find_toolkit
from safeserve.files import reason, write_atomically

_PACKAGE = Path(__file__).parent
# The functions must have CUDA's signatures, so many have parameters that they do not need.
_WARNINGS = ["-Wall", "-Wextra", "-Werror", "-Wno-unused-parameter"]
# Programs open these by name. All are links to the one library.
_OTHER_NAMES = ("libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1")


@dataclass(frozen=True)
class Build:
    folder: Path
    library_name: str

    @property
    def library(self) -> Path:
        return self.folder / self.library_name

    @property
    def programs(self) -> Path:
        """A folder for the front of PATH."""
        return self.folder / "bin"

    @property
    def modules(self) -> Path:
        """A folder for the front of PYTHONPATH."""
        return self.folder / "python"


def default_cache() -> Path:
    return platformdirs.user_cache_path("safeserve") / "emulator"


def _run(argv: Sequence[str | Path]) -> str:
    if not shutil.which(argv[0]):
        raise EmulatorError(
            f"the emulator is compiled on first use, and `{argv[0]}` was not found.\n"
            "Install a C compiler with binutils (on Debian or Ubuntu: apt install gcc), or name one in CC."
        )
    result = subprocess.run(argv, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise EmulatorError(f"the emulator could not be built, because `{argv[0]}` failed:\n{result.stderr.strip()}")
    return result.stdout


def _exported(*libraries: Path) -> list[str]:
    # NCCL's functions are weak symbols (W).
    return re.findall(r"^\w+ [TW] (\w+)", _run(["nm", "--dynamic", "--defined-only", *libraries]), re.MULTILINE)


def _compile(toolkit: Toolkit, build: Build) -> None:
    cute_names = _exported(toolkit.cute_runtime) if toolkit.cute_runtime else []
    names = {
        *_exported(toolkit.runtime, *toolkit.other_libraries),
        *re.findall(r"\bcu[A-Z]\w+", toolkit.driver_header.read_text(errors="replace")),  # No wheel has a libcuda.
        *re.findall(r'_nvmlGetFunctionPointer\("(\w+)', toolkit.nvml_bindings.read_text(errors="replace")),
        *cute_names,
    }
    (stubs := build.folder / "stubs.c").write_text(stub_source(names))
    # The library takes the runtime's own name and symbol version, so that the loader never looks for the real one.
    (versions := build.folder / "versions.map").write_text(f"{build.library_name} {{}};\n")
    _run(
        [
            *shlex.split(os.environ.get("CC") or "cc"),
            *("-std=gnu11", "-D_GNU_SOURCE", "-O2", "-g", "-fPIC", "-shared", "-pthread", *_WARNINGS),
            *(f"-isystem{folder}" for folder in toolkit.include_folders),
            f"-DNCCL_VERSION_CODE={toolkit.nccl_version}",
            *sorted(_PACKAGE.glob("cuda/*.c")),
            stubs,
            *(f"-Wl,-soname,{build.library_name}", "-Xlinker", f"--version-script={versions}", "-Wl,-Bsymbolic"),
            *cute_redirections(cute_names, names),
            *("-ldl", "-o", build.library),
        ]
    )
    for name in _OTHER_NAMES:
        (build.folder / name).symlink_to(build.library_name)


def _add_compilers(toolkit: Toolkit, build: Build) -> None:
    """With these, the build's folder passes for a CUDA_HOME."""
    (build.folder / "include").symlink_to(toolkit.driver_header.parent)
    build.programs.mkdir()
    shutil.copyfile(_PACKAGE / "compilers.py", build.programs / "compilers.py")
    for name in ("ninja", "nvcc", "ptxas"):
        command = f'{shlex.quote(sys.executable)} -I -S "$(dirname "$0")/compilers.py" {name} "$@"'
        write_atomically(build.programs / name, f"#!/bin/sh\nexec {command}\n", 0o755)


def _digest(toolkit: Toolkit) -> str:
    digest = hashlib.sha256(ascii((toolkit, sys.executable)).encode())
    recipes = [_PACKAGE / name for name in ("build.py", "compilers.py", "python_bindings.py", "stubs.py")]
    for path in [*sorted(_PACKAGE.glob("cuda/*.[ch]")), *recipes, toolkit.driver_header]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def build_emulator(environment: Path, cache: Path) -> Build:
    """For the vLLM that is installed in `environment`. A build of the same sources for the same wheels is reused."""
    if sys.platform != "linux":
        raise EmulatorError("the emulator runs only on Linux")
    try:
        toolkit = find_toolkit(environment)
        build = Build(cache.absolute() / f"build-{_digest(toolkit)}", toolkit.runtime.name)
        if build.library.exists():
            return build
        cache.mkdir(parents=True, exist_ok=True)
        # Others see all of a build or none of it.
        with FileLock(cache / "build.lock"), tempfile.TemporaryDirectory(dir=cache) as scratch:
            if not build.library.exists():
                draft = Build(Path(scratch, "build"), build.library_name)
                draft.folder.mkdir()
                _compile(toolkit, draft)
                _add_compilers(toolkit, draft)
                draft.modules.mkdir()
                shutil.copyfile(_PACKAGE / "python_bindings.py", draft.modules / "sitecustomize.py")
                shutil.rmtree(build.folder, ignore_errors=True)
                draft.folder.rename(build.folder)
    except OSError as error:
        raise EmulatorError(f"the emulator could not be built: {error.filename}: {reason(error)}") from None
    return build
