"""Wordings that depend on the machine: host RAM, /dev/shm, Ray, kernel builds, WSL2, MIG and unified memory."""

from collections.abc import Iterable
from dataclasses import replace

from safeserve.diagnosis.fixes import BY_PART, MORE_RAM, MORE_SHM
from safeserve.diagnosis.stages import OVERRUNS, Diagnosis, FailureDetail, LogFact, Phase, Stage
from safeserve.diagnosis.templates import Marker, Signature
from safeserve.units import GIB


def _host(part: FailureDetail, *templates: str) -> list[Signature]:
    return [Signature(template, Stage.HOST_MEMORY, part, MORE_RAM) for template in templates]


SHM_SIGNATURES = [
    Signature(
        "Pre-faulting the mapping failed with EFAULT", Stage.SHM, FailureDetail.KV_OFFLOAD, MORE_SHM, releases="0.35-"
    ),
    Signature("Insufficient space in ...required", Stage.SHM, fix=MORE_SHM, releases="0.30-"),
    *(
        Signature(template, Stage.SHM, fix=MORE_SHM)
        for template in (
            "exceeds memory available in /dev/shm",
            "while creating shared memory segment",
            "/dev/shm...No space left",
            "No space left on device.../dev/shm",
            "unable to ...shared memory",
            "insufficient shared memory",
            "failed to extend /dev/shm",
            "unable to write to file </torch_",
            "Bus error",
            "died unexpectedly (exit code: -7)",
        )
    ),
]
HOST_SIGNATURES = [
    Signature("Too large swap space", Stage.HOST_MEMORY, FailureDetail.SWAP, MORE_RAM, releases="0.8-0.15"),
    *_host(FailureDetail.PINNED, "cudaHostAlloc failed: out of memory", "hipHostMalloc failed: out of memory"),
    # Ninja, GCC, nvcc and Clang, in that order.
    *_host(
        FailureDetail.BUILD,
        "FAILED: [code=137]",
        "Killed signal terminated program",
        "internal compiler error: Killed",
        "cc1plus: out of memory",
        "virtual memory exhausted",
        "' died due to signal 9",
        "catastrophic error: out of memory",
        "unable to execute command: Killed",
        "LLVM ERROR: out of memory",
    ),
    # Ray's message is long, and reports often wrap it or keep only a piece, so each of its sentences is here.
    *_host(
        FailureDetail.RAY,
        "ray.exceptions.OutOfMemoryError",
        "RayOutOfMemoryError",
        "Task was killed due to",
        "worker(s) were killed due to",
        "running low on memory",
        "Workers (tasks / actors) killed",
        "killed due to memory pressure",
        "pressure (OOM)",
        "Memory on the node (IP",
        "exceeds the memory usage threshold",
        "Ray killed this worker",
        "Ray killed {} worker",
        "To adjust the kill threshold",
        "To disable worker killing",
    ),
    *_host(
        FailureDetail.NONE,
        "DefaultCPUAllocator: ",
        "Cannot allocate memory",
        "std::bad_alloc",
        "ut of memory: Kill",
        "oom-kill",
        "oom_kill event",
        "OOMKilled",
        "killed by the OOM killer",
        "sending SIGTERM to process...badness",  # earlyoom
        "sending SIGKILL to process...badness",
    ),
    # SIGKILL, as vLLM, shells, Docker, Kubernetes, Python, torchrun and systemd report it.
    *_host(
        FailureDetail.KILLED,
        "died unexpectedly (exit code: -9)",
        "died, exit code: -9",
        "died with exit code -9",
        "Failed core proc(s): ...: -9",
        "{} Killed ",
        "xited with code 137",
        "xited (137)",
        "xit code 137",
        "xit code: 137",
        "Exit Code: 137",
        "exitCode: 137",
        "xit status 137",
        "died with <Signals.SIGKILL: 9>",
        "Signal 9 (SIGKILL) received",
        "status=137",
    ),
]
# All that a shell says of a process that got SIGKILL.
KILLED = Signature("Killed", Stage.HOST_MEMORY, FailureDetail.KILLED, MORE_RAM)

# Running out of GPU memory, in words that do not say so.
HIDDEN_OOMS = [
    # On a MIG slice or a Jetson, PyTorch's own report of an OOM fails when it asks NVML who holds the memory.
    Signature("NVML_SUCCESS == r INTERNAL ASSERT FAILED"),
    Signature("NVML_SUCCESS == ...CachingAllocator.cpp"),
    # vLLM's own kernels allocate through PyTorch's stable interface, which drops the text of the error.
    Signature('torch_call_dispatcher( "aten::...empty'),
    # Under WSL2, Windows declines to make more memory resident.
    Signature("CUDA driver error: device not ready"),
    Signature("dxgkio_make_resident: Ioctl failed: -12"),
    Signature("!handles_.at(i) INTERNAL ASSERT FAILED"),
]


def _signs(sign: LogFact, *templates: str) -> list[Marker]:
    return [Marker(template, sign=sign) for template in templates]


# Processes and files that appear only where there is more than one rank. A line's prefix counts too.
RANK_NAMES = ("Worker_TP", "Worker_PP", "Worker_DP", "VllmWorker", "RayWorker", "multiproc_executor.py")
# These may be on any line, before or after the error.
CIRCUMSTANCES = [
    *_signs(
        LogFact.VIRTUALIZED, "as WSL is detected", "microsoft-standard", "dxgkio_", "driver error: device not ready"
    ),
    *_signs(LogFact.UNIFIED, "GB10", "DGX Spark", "sm_121", "/121a/", "cuda capability 12.1", "Jetson", "-tegra"),
    *_signs(LogFact.UNIFIED, "gfx1150", "gfx1151", "Strix Halo", "[NV_ERR_NO_MEMORY]..._memdescAllocInternal"),
    # PyTorch calls the driver directly to map expandable segments, and only then words an error in this way.
    *_signs(
        LogFact.SEGMENTS_FAILED,
        "CUDA driver error: device not ready",
        "CUDA driver error: unknown error",
        "CUDA driver error: operation not supported",
        "!handles_.at(i) INTERNAL ASSERT FAILED",
        "custom_all_reduce...invalid argument",
        "incompatible with PYTORCH_CUDA_ALLOC_CONF=expandable_segments",
        "Expandable segments are not compatible",
    ),
    *_signs(
        LogFact.BUILDING, "Ninja build failed", "ninja: build stopped", "Error building extension", "cicc", "cc1plus"
    ),
    *_signs(LogFact.BUILDING, "(nvcc)", "(ptxas)", "Command '['ninja'"),
    *_signs(LogFact.OFFLOADS_CACHE, "'kv_offloading_size'", "OffloadingConnector", "/kv_offload/", "shm/vllm_offload_"),
    *_signs(LogFact.PREFETCHING, "Prefetching checkpoint files"),
    *_signs(LogFact.SAMPLER_FAILED, "when warming up sampler with"),
    *_signs(LogFact.AUTOTUNE_STARTED, "Autotuning process starts"),
    *_signs(LogFact.AUTOTUNE_ENDED, "Autotuning process ends"),
    *_signs(LogFact.OFFLINE, "entrypoints/llm.py", "Processed prompts:", "Adding requests:", "Rendering prompts:"),
]
# CUDA's total on a machine with 128 GB of unified memory. No GPU of its own has a size in this range.
_UNIFIED_TOTAL_BYTES = (115 * GIB, 125 * GIB)


def in_circumstances(found: Diagnosis, shown: Iterable[LogFact] = (), **more: float) -> Diagnosis:
    """The diagnosis with the signs and figures that the rest of the log, or the machine itself, shows."""
    figures, signs, part = {**found.figures, **more}, {*found.signs, *shown}, found.part
    least, most = _UNIFIED_TOTAL_BYTES
    if least < figures.get("total_bytes", 0) < most:
        signs.add(LogFact.UNIFIED)
    if figures.pop("gpu_index", 0):  # A single rank always calls its GPU 0.
        signs.add(LogFact.SEVERAL_RANKS)
    is_gpu_oom = found.stage in (Stage.PROFILE, *OVERRUNS) and found.phase < Phase.ENGINE_READY
    if LogFact.SAMPLER_FAILED in signs and is_gpu_oom and part in (FailureDetail.NONE, FailureDetail.FORWARD):
        is_profiling = found.stage is Stage.PROFILE
        found, part = replace(found, stage=Stage.PROFILE if is_profiling else Stage.WARMUP), FailureDetail.SAMPLER
    unexplained = found.stage is Stage.HOST_MEMORY and part in (FailureDetail.NONE, FailureDetail.KILLED)
    # The offloaded cache is allocated after the profile run, and filled with zeros at once.
    sizing_cache = found.phase is Phase.UNKNOWN or Phase.PROFILED <= found.phase <= Phase.EXTENDING
    if unexplained and LogFact.BUILDING in signs:
        part = FailureDetail.BUILD
    elif LogFact.OFFLOADS_CACHE in signs and (found.stage is Stage.SHM or (unexplained and sizing_cache)):
        part = FailureDetail.KV_OFFLOAD
    elif (
        found.stage is Stage.WEIGHTS
        and part in (FailureDetail.NONE, FailureDetail.REPACK)
        and LogFact.DRAFT_MODEL in signs
    ):
        part = FailureDetail.DRAFT
    elif part is FailureDetail.UNKNOWN_ERROR and signs & {LogFact.VIRTUALIZED, LogFact.SEGMENTS_FAILED}:
        part = FailureDetail.WSL
        signs.add(LogFact.SEGMENTS_FAILED)
    return replace(found, figures=figures, signs=frozenset(signs), part=part, fix=BY_PART.get(part, found.fix))
