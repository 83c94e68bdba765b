"""What differs between vLLM releases."""

from dataclasses import dataclass
from enum import Enum

from packaging.version import InvalidVersion, Version

NEWEST_KNOWN = (0, 36, 0)


class Feature(Enum):
    """Each behaviour, with the first release whose wheel has it. `scripts/check-release` tests these."""

    FREE_MEMORY_CHECK = "0.9.1", "the start fails unless utilization x total is free"
    HYBRID_CACHE = "0.9.1", "sliding-window layers keep only their window"
    SIZES_FOLLOW_SEQS = "0.10.0", "capture sizes stop at twice --max-num-seqs"
    GRAPH_MODES = "0.10.1", "cudagraph_mode"
    MEDIA_OPTIONS = "0.10.1", "--media-io-kwargs and --mm-processor-cache-gb"
    KV_CACHE_BYTES = "0.10.2", "--kv-cache-memory-bytes"
    LOAD_STRATEGY = "0.10.2", "--safetensors-load-strategy"
    MAX_CAPTURE_SIZE = "0.11.1", "max_cudagraph_capture_size"
    COMBO_KERNELS = "0.11.1", "a cold compile benchmarks kernels on a copy of the embedding"
    WORKSPACE_SIZE = "0.11.1", "VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE"
    OPTIMIZATION_LEVEL = "0.12.0", "-O means --optimization-level"
    PADDED_GROUPS = "0.12.0", "layer groups within 1.25x are padded to the larger"
    MISTRAL_FORMAT_FIRST = "0.12.0", "Mistral's params.json and consolidated weights are preferred where both exist"
    EXPERT_WORKSPACE = "0.13.0", "the buffers of a mixture of experts stay allocated"
    DECLARED_CACHE_DTYPE = "0.14.0", "a checkpoint can ask for an fp8 cache"
    CHUNKED_HYBRID_CACHE = "0.14.0", "chunked attention keeps only its chunk"
    AUTOTUNE_SWITCH = "0.16.0", "--no-enable-flashinfer-autotune"
    LANGUAGE_MODEL_ONLY = "0.17.0", "--language-model-only"
    TRITON_SAMPLER = "0.17.0", "top-k and top-p need no sort"
    UNPINNED_OFFLOAD = "0.17.0", "variables keep offloaded weights out of pinned memory"
    WIDER_PADDING = "0.18.0", "layer groups within 1.5x are padded to the larger"
    GRAPH_ESTIMATE = "0.20.0", "graphs come out of the budget, and utilization defaults to 0.92"
    STATE_BLOCK_CHECK = "0.20.0", "full CUDA graphs need a Mamba block for each sequence"
    AUTO_LENGTH = "0.20.0", "the result of --max-model-len auto reaches the API server"
    GRPC_HEALTH = "0.20.0", "with --grpc, the server has the standard health service"
    CUDA_13 = "0.20.0", "the usual build is for CUDA 13, which has no code for GPUs before Turing"
    ONLINE_FP8 = "0.20.0", "--quantization fp8_per_tensor quantizes one layer at a time while it loads"
    FP8_CACHE_CHECK = "0.24.0", "Triton's attention rejects an fp8 cache below compute capability 8.9"
    WSL_PINNED_MEMORY = "0.24.0", "VLLM_WSL2_ENABLE_PIN_MEMORY"
    IN_FLIGHT_BATCHES = "0.26.0", "a sliding window also holds every batch in flight"
    EXCLUSIVE_PORT = "0.26.0", "a single API server does not share its port"
    SCHEDULED_TOKENS = "0.26.0", "--max-num-scheduled-tokens"
    HYBRID_PREFIX_CACHING = "0.28.0", "hybrid models cache prefixes by default"
    ONLINE_MXFP4 = "0.28.0", "--quantization mxfp4 quantizes a 16-bit checkpoint while it loads"
    LARGE_BATCH_DEFAULT = "0.28.0", "GPUs of 160 GiB batch 16384 tokens"
    NEW_RUNNER = "0.29.0", "the new model runner, with a leaner sampler, is the usual one"
    KIMI_CHECKPOINTS = "0.29.0", "with prefix caching, Kimi's delta attention holds a third state"
    YARN_PRESCALED = "0.30.0", "max_position_embeddings already includes YaRN's factor"
    UNSPLIT_PROFILE = "0.31.0", "what the profile run frees is not counted as consumed"
    ACTIVE_SEQS = "0.31.0", "--max-num-active-seqs"
    DOWNLOAD_KERNELS = "0.32.0", "`vllm download-kernels` installs FlashInfer's precompiled kernels"
    MAMBA_CHECKPOINTS = "0.32.0", "with prefix caching, Mamba holds a third state"
    DELTA_NET_CHECKPOINTS = "0.33.0", "with prefix caching, a gated delta net holds a third state"
    SAMPLING_PROFILE = "0.33.0", "the profile run samples with top-k, top-p and penalties"
    EXTENSIBLE_CACHE = "0.34.0", "the cache is sized after graph capture, in blocks of 64 tokens"
    SPLIT_CAPTURE_SIZES = "0.34.0", "prefill and decode graphs have their own limits"
    GENERATION_CHECK = "0.35.0", "/health_generate shows an engine that hangs"
    CONVOLUTION_CHECKPOINTS = "0.35.0", "with prefix caching, a short convolution holds a third state"
    ONLINE_NVFP4 = "0.35.0", "--quantization nvfp4_weight_only"
    HOPPER_EXPERT_KERNELS = "0.35.0", "on Hopper, unquantized experts run in FlashInfer, which keeps no buffers"
    UNCOUNTED_COMPILE = "0.36.0", "the peak of an ahead-of-time compile is not taken from the KV cache"
    SORTS_ON_OLD_GPUS = "0.36.0", "top-k and top-p sort again before Ampere, and on ROCm outside CDNA 3 and 4"
    SMALLER_ROCM_MARGIN = "0.36.0", "an extensible cache leaves 2 GiB free on ROCm, not 3"
    HELD_DECODE_STATE = "0.36.0", "with prefix caching and decode context parallelism, a hybrid holds one more state"
    TOWER_LORA = "0.36.0", "--enable-tower-connector-lora turns LoRA on"
    PROPORTIONAL_ROPE = "0.36.0", "the factor of proportional RoPE does not stretch the context"

    def __init__(self, since: str, meaning: str) -> None:
        self.since = tuple(map(int, since.split(".")))
        self.meaning = meaning


class Sizing(str, Enum):
    """How vLLM decides the size of the KV cache, which decides what a remedy does."""

    EXTENSIBLE = "extensible"
    ESTIMATE = "estimate"
    FIXED = "fixed"


@dataclass(frozen=True)
class Release:
    """A vLLM version. One that is unknown, or newer than any known, behaves as the newest known."""

    version: str | None = None
    number: tuple[int, ...] = NEWEST_KNOWN

    @classmethod
    def parse(cls, text: str | None) -> "Release":
        try:
            number = (*Version(text or "").release, 0, 0)[:3]
        except InvalidVersion:
            return cls()
        # A build from a checkout without tags calls itself 0.1.devN, however new it is.
        return cls(text, NEWEST_KNOWN if number < (0, 2) else number)

    def has(self, feature: Feature) -> bool:
        return self.number >= feature.since

    @property
    def newer_than_known(self) -> bool:
        return self.number[:2] > NEWEST_KNOWN[:2]

    def __str__(self) -> str:
        return self.version or ".".join(map(str, self.number))
