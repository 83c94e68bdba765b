"""Finding the `vllm` command and its version without importing it."""

import hashlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from safeserve import MARK_VARIABLE
from safeserve.engine.release import Release
from safeserve.engine.secrets import API_KEY_VARIABLE
from safeserve.errors import Exit, SafeserveError, UsageError
from safeserve.files import read_bounded, require_plain_file, write_atomically

_VERSION_SECONDS = 120
# A quicker answer is not cached, so that it can never be stale.
_WORTH_CACHING_SECONDS = 2
_LONGEST_VERSION = 200
_ELSEWHERE = ("docker", "podman", "ssh", "srun", "apptainer", "singularity", "kubectl")
# Puts off a stop while a process starts. Otherwise the stop could come before we know which process to end.
HoldStops = Callable[[], AbstractContextManager[None]]


@dataclass(frozen=True)
class Program:
    argv: tuple[str, ...]

    @property
    def runs_elsewhere(self) -> bool:
        """Whether it sees other files, ports and GPUs than safeserve does."""
        return Path(self.argv[0]).name in _ELSEWHERE

    @property
    def is_vllms_own_script(self) -> bool:
        """The one that pip installs, with nothing around it."""
        return len(self.argv) == 1 and b"from vllm." in _head(self.argv[0])

    @property
    def api_key(self) -> str | None:
        """One that the command itself sets, as `env VLLM_API_KEY=... vllm` does."""
        assigned = (word.removeprefix("--env=").partition("=") for word in reversed(self.argv))
        return next((value for name, _, value in assigned if name == API_KEY_VARIABLE), None)


def _head(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(2048)
    except OSError:
        return b""


def _is_shim(path: str) -> bool:
    return b"safeserve.cli" in _head(path)


def find_vllm(command: str | None) -> Program:
    if command:
        try:
            words = [command] if os.path.isfile(command) else shlex.split(command)
        except ValueError as error:
            raise UsageError(f"--safe-vllm: {error}") from None
        found = shutil.which(os.path.expanduser(words[0])) if words else None
        if not found:
            # The other words, and a variable's value, may be secret.
            name = "".join(words[0].partition("=")[:2]) if words else command
            raise SafeserveError(f"--safe-vllm {name!r} is not an executable command", Exit.NO_VLLM)
        if not _is_shim(found):
            return Program((os.path.abspath(found), *words[1:]))
    for folder in (os.path.dirname(sys.argv[0]), os.path.dirname(sys.executable), *os.get_exec_path()):
        if folder and (found := shutil.which("vllm", path=folder)) and not _is_shim(found):
            return Program((os.path.abspath(found),))
    raise SafeserveError(
        "vLLM was not found beside safeserve or on PATH.\n"
        "Activate the environment that has it, or give its command with --safe-vllm /path/to/bin/vllm.\n"
        "If it is not installed anywhere, run `pip install vllm`.",
        Exit.NO_VLLM,
    )


def _metadata_versions(program: Program) -> Iterator[str]:
    if program.is_vllms_own_script:
        for folder in (
            Path(program.argv[0]).resolve().parent.parent.glob("lib/python3*/*-packages/vllm-[0-9]*.dist-info")
        ):
            yield folder.name.removeprefix("vllm-").removesuffix(".dist-info")


def _ask_version(program: Program, hold_stops: HoldStops) -> str | None:
    process = None
    try:
        with hold_stops():
            process = subprocess.Popen(
                [*program.argv, "--version"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {MARK_VARIABLE: "version"},
                start_new_session=True,
            )
        output = process.communicate(timeout=_VERSION_SECONDS)[0].decode(errors="replace")
    except (OSError, subprocess.TimeoutExpired):
        return None
    finally:
        if process:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    versions = re.findall(r"^(?:vllm )?v?(\d+\.\d[\w.+-]*)\s*$", output, re.MULTILINE | re.IGNORECASE)
    return versions[-1] if versions else None


def _cache_file(program: Program, folder: Path) -> Path:
    stamps = [(word, os.path.getmtime(word) if os.path.exists(word) else 0) for word in program.argv]
    return folder / f"vllm-version-{hashlib.sha256(ascii(stamps).encode()).hexdigest()[:16]}"


def remember_version(program: Program, folder: Path, version: str) -> None:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(_cache_file(program, folder), version)


def find_release(program: Program, cache: Path, hold_stops: HoldStops = nullcontext) -> Release:
    if len(installed := set(_metadata_versions(program))) == 1:
        return Release.parse(installed.pop())
    with suppress(OSError, ValueError):
        require_plain_file(path := _cache_file(program, cache))
        if (cached := Release.parse(read_bounded(path, _LONGEST_VERSION).decode())).version:
            return cached
    began = time.monotonic()
    version = _ask_version(program, hold_stops)
    if version and time.monotonic() - began > _WORTH_CACHING_SECONDS:
        remember_version(program, cache, version)
    return Release.parse(version)
