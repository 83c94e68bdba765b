"""The stages at which vLLM can fail, and what a diagnosis holds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum

from safeserve.units import size


class Stage(str, Enum):
    FREE_MEMORY = "free_memory"
    WEIGHTS = "weights"
    PROFILE = "profile"
    KV_NONE = "kv_none"
    KV_TOO_SMALL = "kv_too_small"
    STATE_BLOCKS = "state_blocks"
    KV_ALLOC = "kv_alloc"
    GRAPH_CAPTURE = "graph_capture"
    WARMUP = "warmup"
    SERVING = "serving"
    PROFILING_RACE = "profiling_race"
    HOST_MEMORY = "host_memory"
    SHM = "shm"
    UNKNOWN_OOM = "unknown_oom"
    NOT_MEMORY = "not_memory"
    NONE = "none"

    @property
    def is_memory(self) -> bool:
        return self not in (Stage.NOT_MEMORY, Stage.NONE)


# The cache came out too small, and the opposite: it left too little for what follows it.
SHORTAGES = (Stage.KV_NONE, Stage.KV_TOO_SMALL)
OVERRUNS = (Stage.KV_ALLOC, Stage.GRAPH_CAPTURE, Stage.WARMUP, Stage.SERVING, Stage.UNKNOWN_OOM)
# A larger cache also cures having too few blocks for a hybrid model's states.
NEEDS_MORE_CACHE = (*SHORTAGES, Stage.STATE_BLOCKS)

WHAT_HAPPENED = {
    Stage.FREE_MEMORY: "found too little memory free at startup",
    Stage.WEIGHTS: "ran out of memory loading the weights",
    Stage.PROFILE: "ran out of memory in the profile run",
    Stage.KV_NONE: "had no memory left for the KV cache",
    Stage.KV_TOO_SMALL: "had too small a KV cache for the context",
    Stage.STATE_BLOCKS: "had fewer Mamba state blocks than sequences",
    Stage.KV_ALLOC: "ran out of memory allocating the KV cache",
    Stage.GRAPH_CAPTURE: "ran out of memory capturing CUDA graphs",
    Stage.WARMUP: "ran out of memory warming up",
    Stage.SERVING: "ran out of memory while serving",
    Stage.PROFILING_RACE: "was disturbed by another process freeing memory during profiling",
    Stage.HOST_MEMORY: "ran out of host memory (RAM)",
    Stage.SHM: "ran out of shared memory (/dev/shm)",
    Stage.UNKNOWN_OOM: "ran out of GPU memory at a stage that the log does not show",
    Stage.NOT_MEMORY: "failed for a reason other than memory",
    Stage.NONE: "did not fail",
}


class FailureDetail(str, Enum):
    """Narrows a stage down. The values are stored."""

    NONE = ""
    # Where on the GPU memory ran out.
    CONTEXT = "context"  # making the CUDA context, before anything is loaded
    REPACK = "repack"  # repacking quantized weights for their kernels
    LORA = "lora"
    DRAFT = "draft"  # loading a draft model
    COMPILE = "compile"
    FORWARD = "forward"
    ENCODER = "encoder"
    SAMPLER = "sampler"
    AUTOTUNE = "autotune"  # FlashInfer's
    WORKSPACE = "workspace"  # FlashInfer's has a fixed size, and overflowed
    CUDAGRAPH_PROFILING = "trial"  # the capture from which vLLM estimates its graphs
    DRIVER = "driver"  # mapping more pages for an extensible cache
    WAKE = "wake"  # waking from sleep mode
    TRAINER = "trainer"  # not vLLM, but a trainer in the same process
    # What took the host's RAM, or who noticed.
    CPU = "cpu"  # the KV cache of vLLM's CPU backend
    BUILD = "build"  # building a kernel
    PINNED = "pinned"  # pinning offloaded weights
    BUFFERS = "buffers"  # pinning the model runner's buffers
    SWAP = "swap"
    SLEEP = "sleep"
    KV_OFFLOAD = "kv_offload"
    RAY = "ray"  # its memory monitor ended a worker
    KILLED = "killed"  # only a SIGKILL shows
    # Failures that are not about memory.
    BATCH = "batch"  # the batch limit is below something that one step must hold
    UVA = "uva"  # pinned memory is turned off
    ALL_REDUCE = "all_reduce"
    UNKNOWN_ERROR = "unknown_error"  # in CUDA's own words
    WSL = "wsl"  # the same, under WSL2
    USAGE = "usage"
    SIGNAL = "signal"
    # Nothing failed, but safeserve ended the start.
    REJECTED = "policy"


class LogFact(str, Enum):
    """Something that a log or the machine shows to be so. In JSON each is a figure of that name, with the value 1."""

    # How vLLM ran.
    CPU = "cpu"
    OFFLINE = "offline"  # as `LLM(...)`, and not as a server
    OLD_ENGINE = "old_engine"  # the one before V1
    SEVERAL_RANKS = "several_ranks"
    EXTENSIBLE = "extensible"
    NOT_EXTENSIBLE = "not_extensible"
    NO_CHUNKED_PREFILL = "no_chunked_prefill"
    WHOLE_MEDIA_ITEMS = "whole_media_items"  # A step cannot hold part of an image.
    OFFLOADS_CACHE = "offloads_cache"
    STATES_QUANTIZATION = "states_quantization"  # The log says whether the model is quantized.
    UNQUANTIZED = "unquantized"
    # What the start has done.
    PREFETCHING = "prefetching"  # the checkpoint's files
    DRAFT_MODEL = "draft_model"  # began to load one
    PROFILED_VIDEO = "profiled_video"
    COMPILED = "compiled"
    COMPILED_IN_PROFILE = "compiled_in_profile"  # and not ahead of time
    COMPILE_REUSED = "compile_reused"
    BUILDING = "building"  # a kernel
    SAMPLER_FAILED = "sampler_failed"  # in vLLM's own words, which may stand far from the error
    AUTOTUNE_STARTED = "autotune_started"
    AUTOTUNE_ENDED = "autotune_ended"
    AFTER_CAPTURE = "after_capture"  # The cache was found short once the graphs had been taken off.
    NO_BLOCKS = "no_blocks"
    # The machine.
    UNIFIED = "unified"  # The GPU shares the host's memory.
    VIRTUALIZED = "virtualized"  # WSL2 or a vGPU
    SEGMENTS_FAILED = "segments_failed"  # PyTorch's expandable segments


class Phase(IntEnum):
    """How far a start has come."""

    UNKNOWN = 0
    STARTING = 1
    LOADING = 2
    PROFILING = 3
    PROFILED = 4
    CAPTURING = 5
    CAPTURED = 6
    EXTENDING = 7
    ENGINE_READY = 8
    SERVING = 9


@dataclass(frozen=True)
class Diagnosis:
    stage: Stage
    # Sizes and counts. Sizes are in bytes for each GPU, and their names end in `_bytes`.
    figures: Mapping[str, float] = field(default_factory=dict)
    evidence: tuple[str, ...] = ()
    part: FailureDetail = FailureDetail.NONE
    cause: str = ""  # the error's own words
    fix: str = ""  # what the user can do, in words
    phase: Phase = Phase.UNKNOWN  # how far the start had come
    site: str = ""  # the row of `sites.SITES` that the innermost frames show
    signs: frozenset[LogFact] = frozenset()

    def completed_by(self, other: "Diagnosis") -> "Diagnosis":
        """With the other's signs, and those of its figures that this one lacks."""
        return replace(self, figures={**other.figures, **self.figures}, signs=self.signs | other.signs)

    @property
    def figures_and_signs(self) -> dict[str, float]:
        """As they are printed and stored."""
        return {**self.figures, **{sign.value: 1 for sign in sorted(self.signs)}}

    @property
    def refused_bytes(self) -> float:
        """By how much the request that failed exceeded what was left. Zero where the error does not say."""
        return max(0, self.figures.get("tried_bytes", self.figures.get("requested_bytes", 0)) - self.left_bytes)

    @property
    def left_bytes(self) -> float:
        """What was free, or less where vLLM has capped PyTorch's allocator, as it does with an extensible cache."""
        figures = self.figures
        reserved = figures.get("allocated_bytes", 0) + figures.get("reserved_unallocated_bytes", 0)
        return min(figures.get("free_bytes", 0), max(0, figures.get("allowed_bytes", math.inf) - reserved))

    def summary(self) -> str:
        """What happened, with figures, to follow a subject such as "attempt 1"."""
        known = {
            name: size(value) if name.endswith("_bytes") else f"{value:,.0f}" for name, value in self.figures.items()
        }
        if self.part is FailureDetail.SIGNAL:
            return "was killed"
        if self.part is FailureDetail.REJECTED and self.stage is Stage.NONE:
            return "started, but a second start can give it more context"
        if self.part is FailureDetail.REJECTED:
            return f"started with {self.cause}"
        if self.stage is Stage.KV_NONE and self.figures.get("available_kv_bytes", 0) > 0:
            return f"{WHAT_HAPPENED[self.stage]} once the graphs and vLLM's margin were taken off"
        happened = _IN_PART.get(self.part, WHAT_HAPPENED[self.stage])
        if "tried_bytes" in known and self.left_bytes < self.figures.get("free_bytes", 0):
            return (
                f"{happened} (needed {known['tried_bytes']}, {size(self.left_bytes)} left of what vLLM allows PyTorch)"
            )
        for template in _DETAILS.get(self.stage, ("needed {tried_bytes}, {free_bytes} free", "needed {tried_bytes}")):
            try:
                return f"{happened} ({template.format_map(known)})"
            except KeyError:
                continue
        return happened


_IN_PART = {
    FailureDetail.BUILD: "ran out of host memory (RAM) building a kernel",
    FailureDetail.PINNED: "ran out of host memory (RAM) pinning offloaded weights",
    FailureDetail.BUFFERS: "ran out of host memory (RAM) pinning its buffers",
    FailureDetail.RAY: "ran out of host memory (RAM), and Ray ended a worker",
    FailureDetail.TRAINER: "did not fail itself: the trainer beside it ran out of GPU memory",
    FailureDetail.WAKE: "ran out of memory waking from sleep",
    FailureDetail.REPACK: "ran out of memory repacking quantized weights",
    FailureDetail.LORA: "ran out of memory making its LoRA slots",
    FailureDetail.DRAFT: "ran out of memory loading the draft model",
    FailureDetail.AUTOTUNE: "ran out of memory in FlashInfer's autotuning",
    FailureDetail.WORKSPACE: "overflowed FlashInfer's workspace",
    FailureDetail.UVA: "needs pinned memory, which is turned off",
    FailureDetail.BATCH: "needs a larger batch limit",
}
_DETAILS = {
    Stage.FREE_MEMORY: ("asked for {requested_bytes}, {free_bytes} of {total_bytes} free", "{free_bytes} free"),
    Stage.KV_NONE: ("{available_kv_bytes} left",),
    Stage.KV_TOO_SMALL: (
        "{max_model_len} tokens need {needed_kv_bytes}, {available_kv_bytes} available",
        "{max_model_len} tokens wanted, {estimated_max_model_len} fit",
    ),
    Stage.STATE_BLOCKS: ("{state_blocks} blocks for {max_num_seqs} sequences",),
    Stage.SHM: ("needed {shm_required_bytes}, {shm_free_bytes} free",),
    Stage.NOT_MEMORY: (),
    Stage.NONE: (),
}
