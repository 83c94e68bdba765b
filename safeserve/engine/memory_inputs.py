"""Which flags and `VLLM_*` variables the memory budget can answer for.

The lists name what is understood, so anything that a new release or a plugin adds counts as not modelled. That makes
a plan uncertain and turns a refusal into a warning. Entries are shell patterns.
"""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

from safeserve.engine.command import Command

# The budget reads these, or reads the files that they select.
_MODELLED_FLAGS = """
async-scheduling block-size compilation-config config cpu-offload-gb cuda-graph-sizes cudagraph-capture-sizes
data-parallel-* decode-context-parallel-size device device-ids disable-chunked-mm-input disable-hybrid-kv-cache-manager
disable-sliding-window download-dir dtype enable-chunked-prefill enable-expert-parallel enable-extensible-kv-cache
enable-lora enable-prefix-caching enforce-eager gpu-memory-utilization headless hf-overrides kv-cache-dtype
kv-cache-memory-bytes language-model-only limit-mm-per-prompt long-prefill-token-threshold mamba-ssm-cache-dtype
max-cudagraph-capture-size max-lora-rank max-loras max-model-len max-num-active-seqs max-num-batched-tokens
max-num-scheduled-tokens max-num-seqs model nnodes node-rank num-gpu-blocks-override optimization-level performance-mode
pipeline-parallel-size quantization revision rope-scaling runner spec-method spec-model spec-tokens speculative-config
task tensor-parallel-size
"""

# These move only the overhead, and by less than the width of the estimate's range. No refusal counts that overhead.
_MINOR_FLAGS = """
attention-backend disable-custom-all-reduce enable-cumem-allocator enable-flashinfer-autotune enable-sleep-mode
gdn-prefill-backend logprobs-mode max-logprobs max-seq-len-to-capture mm-encoder-attn-backend model-share-config
profiler-config use-fp64-gumbel
"""

# The HTTP server, logging, text handling, scheduling order and host memory.
_UNRELATED_FLAGS = """
aggregate-engine-logging allow-credentials allow-deprecated-quantization allowed-* anthropic-* api-key api-server-count
cache-aware-admission-* chat-template* code-revision cohere-* collect-detailed-traces *distributed-timeout-seconds
cudagraph-metrics custom-histogram-buckets default-chat-template-kwargs disable-access-log-for-endpoints
disable-fastapi-docs disable-log-stats disable-nccl-for-dp-synchronization disable-uvicorn-access-log dp-supervisor-*
dp-sync-interval enable-auto-tool-choice enable-force-include-usage enable-layerwise-nvtx-tracing enable-log*
enable-mfu-metrics enable-offline-docs enable-per-request-metrics enable-prompt-tokens-details
enable-request-id-headers enable-server-load-tracking enable-ssl-refresh enable-tokenizer-info-endpoint
exclude-tools-when-tool-choice-none fail-on-environ-validation fingerprint-* generation-config grpc grpc-port h11-*
headless-client-handshake-address help hf-token host interleave-mm-strings jit-monitor-* kv-cache-metrics*
kv-events-config log-* logging-config lora-modules master-addr master-port max-cpu-loras max-log-len max-num-queued-*
max-parallel-loading-workers max-tokenize-tokens middleware mm-hasher-algorithm mm-processor-cache-* mm-shm-cache-*
numa-bind* otlp-traces-endpoint override-generation-config per-request-spec-decode-metrics port
prefix-caching-hash-algo reasoning-* renderer-num-workers response-role return-tokens-as-token-ids root-path
safetensors-* scheduling-policy seed served-model-name show-hidden-metrics-for-version shuffle-safetensors-files
shutdown-timeout skip-tokenizer-init sse-keep-alive-interval ssl-* stream-interval structured-outputs-config swap-space
tokenizer tokenizer-mode tokenizer-revision tokens-only tool-* trust-remote-code trust-request-* uds use-tqdm-on-load
uvicorn-log-level watchdog-config
all2all-timeout-seconds ec-events-config enable-prefill-hold enable-prompt-token-ids endpoint-plugin-stop-timeout
mm-encoder-fp8-scale-save-* prefill-hold-* release-weight-page-cache
"""

# Flags that are modelled for some values only. Other loaders quantize, or map weights that another process holds.
_MODELLED_VALUES = {
    "load-format": "auto hf safetensors pt dummy fastsafetensors runai_streamer mistral",
    "config-format": "auto hf mistral",
    "convert": "auto none embed classify",
    "distributed-executor-backend": "mp uni ray",
    "mamba-cache-dtype": "auto",
    "model-impl": "auto vllm",
}

# Without the VLLM_ prefix, in the same three classes as the flags.
_MODELLED_VARIABLES = """
ALLOW_LONG_MAX_MODEL_LEN DISABLE_COMPILE_CACHE MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS TARGET_DEVICE USE_AOT_COMPILE
USE_FLASHINFER_SAMPLER
"""
_MINOR_VARIABLES = """
ALLREDUCE_USE_* ATTENTION_BACKEND CUDAGRAPH_WARMUP_ONCE_PER_REGIME DEEP_GEMM_WARMUP FLASH_ATTN_VERSION
MARLIN_USE_ATOMIC_ADD SKIP_DEEP_GEMM_WARMUP SKIP_P2P_CHECK USE_DEEP_GEMM USE_STANDALONE_COMPILE
"""
# The last line is what Kubernetes sets for each Service whose name begins with "vllm".
_UNRELATED_VARIABLES = """
ALLOW_INSECURE_SERIALIZATION ALLOW_RUNTIME_LORA_UPDATING API_KEY ASSETS_CACHE* BUILD_* CACHE_ROOT CHAT_TEMPLATE_*
COMPILE_CACHE_SAVE_FORMAT CONFIGURE_LOGGING CONFIG_ROOT CPU_NUM_OF_RESERVED_CPU CPU_OMP_THREADS_BIND CUDART_SO_PATH
*CUDA_COMPATIBILITY* DEBUG_* DISABLE_LOG_LOGO DISABLE_REQUEST_ID_RANDOMIZATION DOCKER_BUILD_CONTEXT DO_NOT_TRACK
DP_MASTER_IP ENABLE_COHERE_API ENABLE_RESPONSES_API_STORE ENABLE_V1_MULTIPROCESSING ENFORCE_STRICT_TOOL_CALLING
FLASHINFER_AUTOTUNE_CACHE_DIR GC_DEBUG GPT_OSS_* HAS_FLASHINFER_CUBIN HOST_IP HTTP_* IMAGE_TAG
KEEP_ALIVE_ON_ENGINE_DEATH KV_EVENTS_* LOGGING_* LOG_* LOOPBACK_IP LORA_RESOLVER_* MAIN_CUDA_VERSION MAX_AUDIO_*
MAX_*BAD_WORDS* MAX_COMPLETION_PROMPTS MAX_MEDIA_* MAX_N_SEQUENCES MAX_STOP_* MAX_TOKENIZE_TOKENS MEDIA_*
MM_INPUT_CACHE_GIB MQ_MAX_CHUNK_BYTES_MB MSGPACK_* NCCL_INCLUDE_PATH NCCL_SO_PATH NO_USAGE_STATS PROCESS_NAME_PREFIX
REQUEST_BODY_LOG_LEVEL RINGBUFFER_WARNING_INTERVAL RPC_BASE_PATH RUST_FRONTEND_PATH *SCOPES_FOR_PROFILING
SERVER_DEV_MODE *SIDE_CHANNEL_HOST SKIP_MODEL_NAME_VALIDATION SKIP_*VERSION_SUFFIX SLEEP_WHEN_IDLE SYSTEM_START_DATE
*TIMEOUT* TOOL_* TORCH_PROFILER_* TRACE_FUNCTION TUNED_CONFIG_FOLDER USAGE_* USE_FASTOKENS USE_MODELSCOPE
USE_PRECOMPILED* USE_RUST_* V[01]_USE_OUTLINES_CACHE V1_OUTPUT_PROC_CHUNK_SIZE WORKER_MULTIPROC_METHOD XGRAMMAR_CACHE_MB
PORT *_PORT *PORT_[0-9]*_TCP* *SERVICE_HOST *SERVICE_PORT_*
"""


_FLAGS = f"{_MODELLED_FLAGS} {_MINOR_FLAGS} {_UNRELATED_FLAGS}".split()
_VARIABLES = f"{_MODELLED_VARIABLES} {_MINOR_VARIABLES} {_UNRELATED_VARIABLES}".split()


def is_listed(name: str, patterns: list[str]) -> bool:
    """Plain names come first, since compiling every pattern would add 30 ms to each start."""
    return name in patterns or any(fnmatchcase(name, pattern) for pattern in patterns if "*" in pattern)


def is_unrelated_to_memory(flag: str) -> bool:
    return is_listed(flag, _UNRELATED_FLAGS.split())


def unmodelled_inputs(command: Command, environ: Mapping[str, str]) -> Iterator[str]:
    """The names of the flags and variables that may move memory in ways that the budget does not follow."""
    for name, entries in command.effective().items():
        if name in _MODELLED_VALUES:
            understood = command.text(name) in (None, *_MODELLED_VALUES[name].split())
        else:
            understood = entries[-1].known and is_listed(name, _FLAGS)
        if not understood:
            yield f"--{name}"
    for variable, value in sorted(environ.items()):
        may_matter = variable.startswith("VLLM_") and value and (variable, value) != ("VLLM_USE_V1", "1")
        if may_matter and not is_listed(variable.removeprefix("VLLM_"), _VARIABLES):
            yield variable
