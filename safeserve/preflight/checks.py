"""Checks besides the memory budget. An error is a certain failure; anything less is a warning."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from safeserve.budget.estimate import estimate, least_weight_bytes, unmodelled
from safeserve.budget.setup import Setup
from safeserve.engine.command import Command
from safeserve.engine.fixed_flags import Address
from safeserve.engine.flags import likely_meant
from safeserve.engine.release import NEWEST_KNOWN, Feature, Sizing
from safeserve.engine.vllm_settings import VllmSettings
from safeserve.preflight import host
from safeserve.preflight.gpus import Gpu
from safeserve.preflight.model_files import ModelFiles
from safeserve.preflight.other_servers import advice_to_cap
from safeserve.units import GIB, counted, size

# One rank's Python, PyTorch and CUDA libraries, before any weights pass through.
_RAM_PER_RANK = 2 * GIB
_SHM_FOR_SEVERAL_RANKS = GIB // 2
_BFLOAT16_CAPABILITY = (8, 0)
# With weights under this share of the GPU, another server would fit beside the model.
_SMALL_MODEL_SHARE = 0.25
# The checks that other flags can pass. vLLM rejects a command that fails one of the first.
REJECTED_BY_VLLM = ("dtype", "gpus", "heads", "length")
FOR_A_FLAG = (*REJECTED_BY_VLLM, "host_memory")


@dataclass(frozen=True)
class Check:
    name: str
    level: Literal["warning", "error"]
    message: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.message}. {self.fix}" if self.fix else self.message


def _level(setup: Setup, proven: bool = True) -> Literal["warning", "error"]:
    """A flag or variable that is not modelled may change what vLLM loads, from where and onto which GPUs."""
    return "error" if proven and not setup.fixed_flags.unmodelled else "warning"


def _allows_long_context(environ: Mapping[str, str]) -> bool:
    return environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").strip().lower() in ("1", "true")


def command_checks(command: Command, environ: Mapping[str, str]) -> Iterator[Check]:
    """Settings that do not do what they seem to."""
    for ignored in command.ignored():
        yield Check("ignored", "warning", ignored)
    for entry in command.entries:
        if not entry.known and (near := likely_meant(entry.name, command.release)):
            yield Check("typo", "warning", f"--{entry.name} is passed on as it is; did you mean {near}?")
    if command.release.newer_than_known:
        newest = ".".join(map(str, NEWEST_KNOWN))
        yield Check(
            "release", "warning", f"vLLM {command.release} is not known to this safeserve; treating it as {newest}"
        )
    misleading = {
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN saves no memory: it only lets a context exceed what the model was trained for": (
            _allows_long_context(environ)
        ),
        "VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS=0 leaves no room for CUDA graphs, moving the OOM to capture": (
            environ.get("VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS") == "0"
        ),
        "--swap-space is host RAM and does not enlarge the GPU's cache; vLLM 0.21 and later reject it": (
            command.given("swap-space")
        ),
        "--skip-mm-profiling leaves no room for the encoder, moving the OOM to the first large image": (
            command.switch("skip-mm-profiling")
        ),
    }
    yield from (Check("misleading", "warning", text) for text, present in misleading.items() if present)


def model_checks(
    setup: Setup, settings: VllmSettings, files: ModelFiles, environ: Mapping[str, str]
) -> Iterator[Check]:
    if files.problem and files.fix:
        yield Check("model", _level(setup), files.problem, files.fix)
    elif not setup.model:
        problem = files.problem or "the model's architecture is not understood"
        yield Check("model", "warning", f"{problem}, so there is no estimate of its memory")
    if not setup.model:
        return
    shape, guesses = setup.shape, unmodelled(setup, settings)
    if guesses:
        yield Check("uncertain", "warning", f"the estimate is uncertain: it does not model {', '.join(guesses)}")
    level = _level(setup, not shape.unmodelled)
    if heads := shape.undivided_heads(settings.tensor_parallel):
        sizes = ", ".join(str(ranks) for ranks in range(1, 17) if shape.splits_over(ranks))
        message = f"{heads} are not divisible by --tensor-parallel-size {settings.tensor_parallel}"
        yield Check("heads", level, message, f"Use one of {sizes}, or --pipeline-parallel-size.")
    limit = setup.length_limit
    if limit and (settings.max_model_len or 0) > limit and not _allows_long_context(environ):
        # Releases read RoPE scaling differently, and other files of a pooling or Mistral model may state a limit.
        doubtful = shape.lengths.scaled or shape.pooling or "istral" in str((files.config or {}).get("model_type"))
        message = f"--max-model-len {settings.max_model_len} is above the model's own limit of {limit}"
        yield Check("length", "warning" if doubtful else level, message, f"Use {limit} or less, or leave it out.")


def dtype_checks(setup: Setup) -> Iterator[Check]:
    """Left to itself, vLLM falls back to float16 on such a GPU."""
    card = setup.card
    if setup.fixed_flags.dtype == "bfloat16" and card and card.capability and card.capability < _BFLOAT16_CAPABILITY:
        has, needs = (".".join(map(str, capability)) for capability in (card.capability, _BFLOAT16_CAPABILITY))
        message = f"--dtype bfloat16 needs compute capability {needs}, and the {card.name} has {has}"
        yield Check("dtype", _level(setup), message, "Use --dtype float16, or leave it out.")


def count_checks(setup: Setup, settings: VllmSettings) -> Iterator[Check]:
    """For GPUs that were named with their count."""
    if setup.card and (count := setup.card.count) and (ranks := setup.ranks(settings)) > count:
        yield Check("gpus", "error", f"the flags need {ranks} GPUs, and --gpu names {count}")


def gpu_checks(setup: Setup, settings: VllmSettings, gpus: Sequence[Gpu]) -> Iterator[Check]:
    ranks = setup.ranks(settings)
    if ranks > len(gpus):
        message = f"the flags need {counted(ranks, 'GPU')}, but only {len(gpus)} can be seen"
        variable = "HIP_VISIBLE_DEVICES" if gpus[0].rocm else "CUDA_VISIBLE_DEVICES"
        fix = f"Lower the parallel sizes, check {variable}, or use --distributed-executor-backend ray."
        # Older releases turn to Ray by themselves.
        yield Check("gpus", _level(setup, setup.release.has(Feature.OPTIMIZATION_LEVEL)), message, fix)
    for index, gpu in enumerate(gpus[:ranks]):
        advice = " ".join(advice_to_cap([gpu]))
        # The host always uses some of a unified memory, so there only another server is worth a warning.
        if advice or (gpu.dedicated is False and not gpu.unified):
            holders = "; ".join(map(str, gpu.holders or ())) or "the processes that hold it are not visible from here"
            in_use = size(gpu.total_bytes - gpu.free_bytes)
            yield Check("neighbours", "warning", f"{in_use} of GPU {index} ({gpu.name}) is in use: {holders}", advice)
    # On unified memory, --safe-host-reserve already leaves room for a desktop.
    desktop = setup.card and setup.card.desktop and not setup.card.unified
    if desktop and setup.sizing(settings) is Sizing.EXTENSIBLE and not settings.utilization:
        message = "this vLLM takes nearly all free GPU memory by default, which may starve the desktop"
        yield Check("headroom", "warning", message, "Set --gpu-memory-utilization 0.85.")


def whole_card_checks(setup: Setup, settings: VllmSettings) -> Iterator[Check]:
    """vLLM fills the GPU with KV cache even for an embedder or a reranker. An encoder such as BERT has no cache."""
    card, capped = setup.card, settings.utilization or settings.kv_cache_bytes or setup.fixed_flags.fixed_blocks
    if not card or capped or not (setup.shape.pooling and setup.shape.caches):
        return
    if (budget := estimate(setup, settings)) and budget.weights_bytes < _SMALL_MODEL_SHARE * card.total_bytes:
        message = f"this small pooling model will fill the {card.name} with a KV cache that it hardly uses"
        yield Check("whole_card", "warning", message, "To leave room for other servers, add --safe-memory needed.")


def port_checks(setup: Setup, address: Address) -> Iterator[Check]:
    if address.protocol == "none" or not host.port_is_taken(address):
        return
    fix = "Stop what holds it, or choose another with --port or --uds."
    exclusive = setup.release.has(Feature.EXCLUSIVE_PORT) and setup.fixed_flags.api_servers == 1
    if exclusive or host.port_is_taken(address, shared=True):
        yield Check("port", "error", f"{address} is already in use", fix)
    else:
        yield Check("port", "warning", f"{address} is already in use, and this vLLM will share its requests", fix)


def host_checks(setup: Setup, settings: VllmSettings, files: ModelFiles) -> Iterator[Check]:
    if files.download:
        folder, needed = files.download
        if (free := host.free_disk_bytes(folder)) is not None and needed > free:
            message = f"the download needs {size(needed)}, and {folder} has {size(free)} free"
            fix = "Free some space, or point HF_HOME or --download-dir elsewhere."
            yield Check("disk", _level(setup, not setup.fixed_flags.ray), message, fix)
    ranks = 1 if setup.fixed_flags.ray or setup.fixed_flags.one_of_several_launchers else setup.ranks(settings)
    limit, offloaded = host.memory_limit_bytes(), ranks * (settings.cpu_offload_gb or 0) * GIB
    if files.weight_bytes:
        offloaded = min(offloaded, files.weight_bytes)
    if (needed_ram := offloaded + ranks * _RAM_PER_RANK) > limit:
        message = f"vLLM needs about {size(needed_ram)} of host RAM, and the machine or its cgroup allows {size(limit)}"
        least_weights = ranks * least_weight_bytes(setup, replace(settings, cpu_offload_gb=None))
        level = _level(setup, min(offloaded, least_weights) > limit)
        fix = "Raise the memory limit, or lower --cpu-offload-gb."
        if setup.card and setup.card.unified:
            no_offload = "Leave out --cpu-offload-gb, which frees nothing where the GPU shares the host's memory."
            fix = no_offload if offloaded else "Raise the cgroup's limit."
        yield Check("host_memory", level, message, fix)
    if ranks > 1 and (shared := host.shared_memory_bytes()) is not None and shared < _SHM_FOR_SEVERAL_RANKS:
        fix = "Use `--shm-size 8g` or `--ipc=host` in Docker, or a memory-backed emptyDir in Kubernetes."
        yield Check("shm", "warning", f"/dev/shm has {size(shared)} free, too little for {ranks} ranks", fix)
