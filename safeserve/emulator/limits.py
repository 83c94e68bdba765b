"""What the emulator cannot rehearse. None of it says anything about whether a command fits a GPU."""

import re
from pathlib import Path

from safeserve.budget.setup import Setup
from safeserve.diagnosis.stages import Diagnosis, Phase, Stage
from safeserve.emulator import EmulatorError, Rejected, UnexplainedFailure
from safeserve.engine.command import Command
from safeserve.engine.fixed_flags import read_address
from safeserve.engine.release import NEWEST_KNOWN, Release
from safeserve.preflight import host
from safeserve.preflight.model_files import ModelFiles
from safeserve.preflight.program import Program
from safeserve.units import GIB, counted, size

# What each of vLLM's processes takes of the host's RAM on an emulated GPU.
_RAM_FOR_A_PROCESS = 2 * GIB
_OLDEST_TRIED = (0, 29)  # Every release from this one on has started on the emulator.
_OTHER_KERNELS = "Another --moe-backend or --attention-backend may run"
# The kernels that do not run, by a pattern for the end of their traceback.
_KERNELS = {
    r"(?i:Error: .*cudnn|/cudnn/\S+\.py)": "it is cuDNN's, which needs a real driver",
    r"Artifact not found locally": f"FlashInfer would have to download it. {_OTHER_KERNELS}",
    r"/flashinfer/\S+\.py(.*\n){1,8}.*Error: 'NoneType'": f"FlashInfer's C++ sizes its memory. {_OTHER_KERNELS}",
    r"/humming/\S+\.py(.*\n){1,8}.*Error: ": f"Humming repacks weights by values that it computes. {_OTHER_KERNELS}",
}
# vLLM's checks of its arguments, configuration and backends go by the GPU's name and compute capability alone.
_REFUSED_ARGUMENTS = re.compile(r"\bvllm( serve)?: error: |ValidationError: ")
_RAISED_BY_A_CHECK = re.compile(
    r"/vllm/(config|engine/arg_utils|platforms|v1/attention|distributed/utils|model_executor/kernels"
    r'|model_executor/layers/(quantization|fused_moe/oracle))\S*\.py", line.*\n'
    r".* (raise|assert) .*\n(.*\n){0,6}?.*\b(Value|NotImplemented|Assertion)Error\b"
)
# What may come of the dummy weights, of the stand-in tokenizer, or of being offline.
_FROM_THE_REHEARSAL = re.compile(r"be inspected|dummy|tokenizer|offline|repository|trust_remote_code", re.IGNORECASE)
_PYDANTICS_OWN = re.compile(r"^\S*ValidationError: .*? error, |\s*\[type=.*")


def environment_of(program: Program) -> Path:
    """The folder in which vLLM is installed. A wrapper such as `docker run` would not put it on the emulated GPU."""
    name = Path(program.argv[0])
    is_python = name.name.startswith("python") and program.argv[1:2] == ("-m",)
    if not (is_python or program.is_vllms_own_script):
        raise EmulatorError(
            f"`{name.name}` is not vLLM's own program, so it cannot be put on an emulated GPU. "
            "Name that with --safe-vllm /path/to/bin/vllm"
        )
    return (name if is_python else name.resolve()).parent.parent


def require_rehearsable(command: Command, setup: Setup, files: ModelFiles) -> None:
    build = (command.release.version or "").partition("+")[2]
    quantization = (files.config or {}).get("quantization_config")
    is_gptq = isinstance(quantization, dict) and quantization.get("quant_method") == "gptq"
    if build.startswith(("cpu", "rocm", "xpu")):
        raise EmulatorError(f"the emulator needs a CUDA build of vLLM, and this one is {command.release.version}")
    if files.problem and files.fix:
        raise EmulatorError(files.problem)
    if setup.fixed_flags.ray:
        raise EmulatorError("Ray might join a real cluster. To rehearse on one node, leave its backend out")
    if setup.fixed_flags.one_of_several_launchers or read_address(command).protocol != "http":
        raise EmulatorError("a rehearsal needs one node, with an HTTP server")
    if is_gptq and not files.checkpoint.tensors and Path(command.model or "").is_dir():
        raise EmulatorError("vLLM finds GPTQ's quantized layers in the checkpoint's headers, which the folder lacks")


def ram_limit_bytes(ranks: int) -> int:
    """For the guard. Raises EmulatorError if not even the usual amount is available."""
    # One rank runs inside the engine. Several have a process each, besides the engine and the API server.
    needed, available = _RAM_FOR_A_PROCESS * (2 if ranks == 1 else 2 + ranks), host.available_memory_bytes()
    if needed > available:
        needs = f"a rehearsal of {counted(ranks, 'rank')} takes about {size(needed)} of RAM"
        raise EmulatorError(f"{needs}, and this machine has {size(available)} available")
    return min(2 * needed, available)


def known_limit(found: Diagnosis, log: str) -> str | None:
    """For a failure that is the emulator's or this host's, and that no remedy should answer."""
    if found.stage in (Stage.HOST_MEMORY, Stage.SHM):
        return f"on this machine, vLLM {found.summary()}"
    if found.stage is Stage.NOT_MEMORY:
        for pattern, why in _KERNELS.items():
            if re.search(pattern, log):
                return f"the emulator cannot run a kernel that vLLM chose: {why}"
    return None


def rejection_in(found: Diagnosis, release: Release, log: str) -> Rejected | None:
    is_a_check = _REFUSED_ARGUMENTS.search(found.cause) or _RAISED_BY_A_CHECK.search(log)
    if not is_a_check or _FROM_THE_REHEARSAL.search(found.cause):
        return None
    return Rejected(f"vLLM {release} rejects this command: {_PYDANTICS_OWN.sub('', found.cause)}")


def unexplained(found: Diagnosis, release: Release) -> UnexplainedFailure:
    if found.phase is Phase.UNKNOWN:
        what = f"vLLM {release} failed before it started its engine"
    elif release.number >= _OLDEST_TRIED and not release.newer_than_known:
        what = f"vLLM {release} failed for a reason other than memory, which may be the emulator's fault"
    else:
        tried = " to ".join(".".join(map(str, number[:2])) for number in (_OLDEST_TRIED, NEWEST_KNOWN))
        what = f"the emulator was made for vLLM {tried}, and {release} failed on it"
    return UnexplainedFailure(f"{what}: {found.cause}" + (f" ({found.fix})" if found.fix else ""))
