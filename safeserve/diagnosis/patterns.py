"""What vLLM and the libraries under it print. A new wording is a new row; `templates.py` has the notation."""

import re

from safeserve.diagnosis import platforms
from safeserve.diagnosis.fixes import ACCESS, KERNEL, MORE_RAM
from safeserve.diagnosis.stages import FailureDetail, LogFact, Phase, Stage
from safeserve.diagnosis.templates import FatalErrorLine, Marker, Row, Signature

MARKERS = [
    Marker("Using max model len {model_max_len}", releases="0.11-"),
    Marker("max_num_batched_tokens={max_num_batched_tokens}.", releases="0.8-"),
    Marker("Raising max_num_batched_tokens from {} to {max_num_batched_tokens}", releases="0.30-"),
    Marker("Raising max_num_batched_tokens from {} to {least_batched_tokens} to ...accommodate", releases="0.30-"),
    Marker("Defaulting max_num_batched_tokens to {max_num_batched_tokens} for", releases="0.11.1-"),
    Marker("Defaulting max_num_seqs to {max_num_seqs} for", releases="0.11.1-"),
    Marker("Setting max_num_batched_tokens to {max_num_batched_tokens} for", releases="0.11-0.11.0"),
    Marker("Setting max_num_seqs to {max_num_seqs} for", releases="0.11-0.11.0"),
    Marker("max_num_batched_tokens ({max_num_batched_tokens}) exceeds max_num_seqs", releases="0.11-"),
    Marker("LLM engine (v", Phase.STARTING, releases="0.8-"),
    Marker("max_seq_len={model_max_len},", releases="0.8-"),
    Marker("'compile_ranges_endpoints': [{compile_range_end}]"),
    Marker("'compile_ranges_endpoints': [{} {compile_range_end}]"),
    Marker("'compile_ranges_split_points': [{compile_range_end}]"),
    Marker("'max_cudagraph_capture_size': {max_capture_size}"),
    Marker("enable_chunked_prefill=False", sign=LogFact.NO_CHUNKED_PREFILL),
    Marker("chunked_prefill_enabled=False", sign=LogFact.NO_CHUNKED_PREFILL),
    Marker("device_config=cpu", sign=LogFact.CPU),
    Marker("quantization=None,", sign=LogFact.UNQUANTIZED),
    Marker(", quantization=", sign=LogFact.STATES_QUANTIZATION),
    Marker("Disabling the extensible KV cache", sign=LogFact.NOT_EXTENSIBLE, releases="0.34-"),
    Marker("Starting to load model", Phase.LOADING, releases="0.8-0.33"),
    Marker("Loading model from scratch", Phase.LOADING, releases="0.11-"),
    Marker("Loading drafter model", sign=LogFact.DRAFT_MODEL, releases="0.11-0.33"),
    Marker("checkpoint shards", Phase.LOADING, releases="0.8-"),
    Marker("Loading model weights took {weights_bytes}", Phase.PROFILING),
    Marker("Model loading took {weights_bytes}", Phase.PROFILING, releases="0.8-"),
    Marker("Encoder cache will be initialized with a budget of {encoder_tokens}", Phase.PROFILING, releases="0.8-"),
    Marker("tokens, and profiled with {encoder_items} ...items of the maximum", releases="0.11-0.35"),
    Marker("tokens, and profiled with {mixed_encoder_items} ...items.", releases="0.36-"),
    Marker("tokens, and profiled with {} video items", sign=LogFact.PROFILED_VIDEO),
    Marker("Compiling a graph for", sign=LogFact.COMPILED, releases="0.8-"),
    Marker("Directly load ...compil", sign=LogFact.COMPILE_REUSED, releases="0.8-"),
    Marker("and initial profiling/warmup run together took", sign=LogFact.COMPILED_IN_PROFILE, releases="0.30-"),
    Marker("Forcing --disable_chunked_mm_input", sign=LogFact.WHOLE_MEDIA_ITEMS, releases="0.30-"),
    Marker("Dynamo bytecode transform time", Phase.PROFILING, releases="0.8-"),
    Marker("Profiling CUDA graph memory", Phase.CAPTURING, releases="0.21-0.33"),
    Marker("Estimated CUDA graph memory: {estimated_graph_bytes}", releases="0.21-0.33"),
    Marker("Available KV cache memory: {available_kv_bytes}", Phase.PROFILED, releases="0.11-"),
    Marker(
        "Initial free memory {startup_free_bytes}, reserved {available_kv_bytes} memory for KV Cache",
        Phase.PROFILED,
        releases="0.11-",
    ),
    Marker("Explicitly set ({available_kv_gib}/{}) GiB for KV cache", Phase.PROFILED, releases="0.21-"),
    Marker("total_gpu_memory ({total_bytes}) x gpu_memory_utilization ({utilization})", releases="0.8-0.10"),
    Marker(
        "non_torch_memory takes {non_torch_bytes}; PyTorch activation peak memory takes {activation_bytes}; "
        "the rest of the memory reserved for KV Cache is {available_kv_bytes}",
        Phase.PROFILED,
        releases="0.8-0.10",
    ),
    Marker(
        "The current --gpu-memory-utilization={utilization} is equivalent to "
        "--gpu-memory-utilization={equivalent_utilization} without",
        sign=LogFact.NOT_EXTENSIBLE,
        releases="0.21-",
    ),
    Marker("increase --gpu-memory-utilization to {restoring_utilization}", releases="0.21-"),
    Marker("Auto-fit max_model_len: reduced from {} to {fitted_len} to fit in", releases="0.15-"),
    Marker("auto reduced max_model_len from {} to {final_len}", releases="0.34-"),
    Marker("Auto-fit max_model_len: using max_model_len={final_len}", releases="0.34-"),
    Marker("the final length is set after CUDA graph capture", sign=LogFact.EXTENSIBLE, releases="0.34-"),
    Marker("Setting attention block size to {block_tokens} tokens", releases="0.11-"),
    Marker("blocks: {}, # CPU blocks", Phase.PROFILED, sign=LogFact.OLD_ENGINE),
    Marker("blocks: 0, # CPU blocks", sign=LogFact.NO_BLOCKS),
    Marker("KV cache size: {kv_tokens} tokens", Phase.PROFILED, releases="0.8-"),
    Marker("Maximum concurrency for {final_len} tokens per request: {max_concurrency}x", releases="0.8-"),
    Marker("Capturing cudagraphs", Phase.CAPTURING, releases="0.8-0.10"),
    Marker("Capturing ...CUDA graph", Phase.CAPTURING, releases="0.8-"),
    Marker("Capturing CUDA graph...| {graphs_captured}/{graphs_planned} ["),
    Marker("Graph capturing finished", Phase.CAPTURED, releases="0.8-"),
    Marker("Graph capturing finished in {} secs, took {graph_bytes}", releases="0.8-"),
    Marker(
        "Free memory on device ({startup_free_gib}/{total_gib} GiB) on startup. "
        "Desired GPU memory utilization is ({utilization},",
        releases="0.11-",
    ),
    Marker("{activation_bytes} for peak activation", releases="0.11-"),
    Marker("{non_torch_bytes} for non-torch memory", releases="0.11-0.21"),
    Marker("{consumed_bytes} for consumed memory", releases="0.30-"),
    Marker("Memory after warmup:", Phase.EXTENDING, sign=LogFact.EXTENSIBLE, releases="0.34-"),
    Marker("KV cache blocks ({kv_cache_bytes}) fit within the requested", releases="0.34-"),
    Marker("Extended KV cache to {} blocks ({kv_cache_bytes})", Phase.EXTENDING, releases="0.34-"),
    Marker("init engine (profile, create kv cache, warmup model) took", Phase.ENGINE_READY, releases="0.8-"),
    Marker("Starting vLLM ...server", Phase.SERVING, releases="0.8-"),
    Marker("Application startup complete", Phase.SERVING),
    Marker("Server is ready to accept requests", Phase.SERVING, releases="0.21-"),
]

# Read from the line in which vLLM prints its arguments.
TYPED_LIMITS = [
    Marker("'max_num_batched_tokens': {max_num_batched_tokens}"),
    Marker("'max_num_seqs': {max_num_seqs}"),
    Marker("max_num_batched_tokens={max_num_batched_tokens}"),
    Marker("max_num_seqs={max_num_seqs}"),
    Marker("'max_logprobs': {max_logprobs}"),
    Marker("'disable_chunked_mm_input': True", sign=LogFact.WHOLE_MEDIA_ITEMS),
]

_DRIVER = "Update the GPU's driver, or install a vLLM that was built for an older CUDA."
_NO_GPU = "vLLM sees no GPU. Check CUDA_VISIBLE_DEVICES, and in Docker add `--gpus all`."

# The first row that matches names the failure. UNKNOWN_OOM leaves the stage to the frames and the timeline.
SIGNATURES = [
    Signature("on startup is less than desired", Stage.FREE_MEMORY, releases="0.11-"),
    Signature("on startup is less than the engine's budget", Stage.FREE_MEMORY, releases="0.35-"),
    Signature("Externally held weights on device", Stage.KV_NONE, releases="0.35-"),
    Signature("Failed to load model - not enough GPU memory", Stage.WEIGHTS, releases="0.15-0.33"),
    Signature("when warming up sampler with", Stage.WARMUP, FailureDetail.SAMPLER, releases="0.8-0.33"),
    Signature("warming up ...pooler", Stage.WARMUP, FailureDetail.SAMPLER, releases="0.11-"),
    Signature("No available memory for the cache blocks", Stage.KV_NONE, releases="0.8-"),
    Signature("Cannot auto-fit max_model_len", Stage.KV_NONE, releases="0.15-"),
    Signature("frontend multimodal GPU decoding reserves", Stage.KV_NONE, releases="0.30-"),
    Signature("The worker already uses {}", Stage.KV_NONE, FailureDetail.CPU, releases="0.35-"),
    Signature("To serve at least one request with the model", Stage.KV_TOO_SMALL, releases="0.8-"),
    Signature("larger than the available KV cache memory", Stage.KV_TOO_SMALL, releases="0.8-"),
    Signature("larger than the maximum number of tokens that can be", Stage.KV_TOO_SMALL, releases="0.8-0.10"),
    Signature("exceeds available Mamba cache blocks", Stage.STATE_BLOCKS, releases="0.21-"),
    Signature("Error in memory profiling", Stage.PROFILING_RACE, releases="0.8-"),
    Signature(
        "on kv cache allocation is less than requested memory", Stage.KV_ALLOC, FailureDetail.CPU, releases="0.21-"
    ),
    Signature("GPU driver error {}: out of memory", Stage.KV_ALLOC, FailureDetail.DRIVER),
    *platforms.SHM_SIGNATURES,
    *platforms.HOST_SIGNATURES,
    *platforms.HIDDEN_OOMS,
    Signature("Buffer overflow when allocating memory for", part=FailureDetail.WORKSPACE),
    Signature("Failed to allocate memory for ...in AlignedAllocator", part=FailureDetail.WORKSPACE),
    Signature("Increase the workspace buffer size", part=FailureDetail.WORKSPACE),
    Signature("ut of workspace memory", Stage.NOT_MEMORY, FailureDetail.WORKSPACE, is_fatal=True),
    Signature("UVA is not available", Stage.NOT_MEMORY, FailureDetail.UVA, releases="0.14-"),
    Signature("custom_all_reduce...'invalid argument'", Stage.NOT_MEMORY, FailureDetail.ALL_REDUCE, is_fatal=True),
    Signature(
        "custom_all_reduce...'an illegal memory access", Stage.NOT_MEMORY, FailureDetail.ALL_REDUCE, is_fatal=True
    ),
    Signature("Chunked MM input disabled but", Stage.NOT_MEMORY, FailureDetail.BATCH, releases="0.11-"),
    Signature("must be <= max_num_batched_tokens", Stage.NOT_MEMORY, FailureDetail.BATCH),
    Signature("max_num_batched_tokens ({}) is smaller than max_model_len", Stage.NOT_MEMORY, FailureDetail.BATCH),
    Signature("must be greater than or equal to max_num_seqs", Stage.NOT_MEMORY, FailureDetail.BATCH, releases="0.8-"),
    Signature(
        "out of resource: shared memory", Stage.NOT_MEMORY, fix="This limit is on the chip. " + KERNEL, is_fatal=True
    ),
    Signature("Memory access fault by GPU", Stage.NOT_MEMORY, fix=KERNEL, is_fatal=True),
    Signature("illegal memory access", Stage.NOT_MEMORY, fix=KERNEL, is_fatal=True),
    Signature("device-side assert triggered", Stage.NOT_MEMORY, fix=KERNEL, is_fatal=True),
    Signature("Workspace is locked but allocation", Stage.NOT_MEMORY, fix=KERNEL, is_fatal=True, releases="0.15-"),
    *(
        Signature(words)
        for words in (
            "CUDA out of memory",
            "HIP out of memory",
            "PU out of memory",
            "rror: out of memory",
            "]: out of memory",
            "Message: out of memory",
            "'out of memory'",
            "Error...out of memory",
            "OutOfMemoryError",
            "Tried to allocate {tried_bytes}",
            "cudaErrorMemoryAllocation",
            "hipErrorOutOfMemory",
            "_STATUS_ALLOC_FAILED",
            "_ERROR_OUT_OF_MEMORY",
            "_OUT_OF_DEVICE_MEMORY",
            "out of memory at ...cumem_allocator",
            "_ERROR_OUT_OF_RESOURCES",
            "Failed to CUDA calloc",
            "RESOURCE_EXHAUSTED: ...memory",
        )
    ),
    Signature("_OUT_OF_HOST_MEMORY", Stage.HOST_MEMORY, fix=MORE_RAM),
    Signature("MemoryError", Stage.HOST_MEMORY, fix=MORE_RAM),
    Signature("gated repo", Stage.NOT_MEMORY, fix=ACCESS),
    Signature("401 Client Error", Stage.NOT_MEMORY, fix=ACCESS),
    Signature("RepositoryNotFoundError", Stage.NOT_MEMORY, fix=ACCESS),
    Signature("is not a local folder and is not a valid model identifier", Stage.NOT_MEMORY, fix=ACCESS),
    Signature("Invalid repository ID or local directory", Stage.NOT_MEMORY, fix=ACCESS, releases="0.11-"),
    Signature("are not supported for now", Stage.NOT_MEMORY, fix="Try a newer vLLM.", releases="0.8-"),
    Signature("does not recognize this architecture", Stage.NOT_MEMORY, fix="Try a newer vLLM and transformers."),
    Signature("ddress already in use", Stage.NOT_MEMORY, fix="Stop what holds the port, or give another --port."),
    Signature(
        "is greater than the derived max_model_len",
        Stage.NOT_MEMORY,
        fix="Lower --max-model-len to the model's own limit, or leave it out.",
        releases="0.8-",
    ),
    Signature(
        "must be divisible by tensor parallel size",
        Stage.NOT_MEMORY,
        fix="Choose a --tensor-parallel-size that divides the heads, or use --pipeline-parallel-size.",
        releases="0.8-",
    ),
    Signature(
        "`trust_remote_code=True`", Stage.NOT_MEMORY, fix="If you trust the model's code, add --trust-remote-code."
    ),
    Signature("Bfloat16 is only supported on", Stage.NOT_MEMORY, fix="Add --dtype half.", releases="0.8-"),
    Signature("driver on your system is too old", Stage.NOT_MEMORY, fix=_DRIVER),
    Signature("CUDA driver version is insufficient", Stage.NOT_MEMORY, fix=_DRIVER),
    Signature("Failed to infer device type", Stage.NOT_MEMORY, fix=_NO_GPU, releases="0.11-"),
    Signature("No CUDA GPUs are available", Stage.NOT_MEMORY, fix=_NO_GPU),
    Signature("error: unrecognized arguments", Stage.NOT_MEMORY, FailureDetail.USAGE, "See `vllm serve --help=all`."),
    Signature("error: argument ", Stage.NOT_MEMORY, FailureDetail.USAGE, "See `vllm serve --help=all`."),
    Signature("error: ambiguous option", Stage.NOT_MEMORY, FailureDetail.USAGE, "Spell the flag out."),
    Signature("error: unknown error", Stage.NOT_MEMORY, FailureDetail.UNKNOWN_ERROR),
    Signature("Segmentation fault", Stage.NOT_MEMORY),
    Signature("(core dumped)", Stage.NOT_MEMORY),
    Signature("Watchdog caught collective operation timeout", Stage.NOT_MEMORY),
    Signature("vllm: command not found", Stage.NOT_MEMORY),
    Signature("could not select device driver", Stage.NOT_MEMORY, fix="Install NVIDIA's container toolkit."),
    Signature("Segfault encountered", Stage.NOT_MEMORY),
    Signature("Value error, ", Stage.NOT_MEMORY),
]

# Read from the text of a failure.
FIGURES = [
    Row("Tried to allocate {tried_bytes}"),
    Row("total capac...of {total_bytes}"),
    Row("{total_bytes} total capacity"),
    Row("has total {total_bytes}"),
    Row("{free_bytes} is free"),
    Row("{free_bytes} free"),
    Row("this process has {process_bytes} memory in use"),
    Row("Process {other_pid} has {other_process_bytes} memory in use"),
    Row("{allowed_bytes} allowed;"),
    Row("{allocated_bytes} is allocated by PyTorch"),
    Row("GPU {gpu_index} has a total"),
    Row("(GPU {gpu_index};"),
    Row("{private_pool_bytes} allocated in private pools"),
    Row("{reserved_unallocated_bytes} is reserved by PyTorch but unallocated"),
    Row("({free_gib}/{total_gib} GiB) on startup is less than", releases="0.11-"),
    Row("memory utilization ({utilization}, {requested_bytes})", releases="0.11-"),
    Row("({free_gib}/{total_gib} GiB) on kv cache allocation", releases="0.21-"),
    Row("requested memory for kv ({requested_gib}", releases="0.21-"),
    Row("max seq len ({max_model_len})", releases="0.8-"),
    Row("{needed_kv_bytes} KV cache is needed", releases="0.8-"),
    Row("available KV cache memory ({available_kv_bytes}", releases="0.8-"),
    Row("estimated maximum model length is {estimated_max_model_len}", releases="0.8-"),
    Row("stored in KV cache ({estimated_max_model_len})", releases="0.8-0.10"),
    Row("max_num_seqs ({max_num_seqs}) exceeds available Mamba cache blocks ({state_blocks})", releases="0.21-"),
    Row("max_tokens_per_mm_item ({least_batched_tokens}) is larger than", releases="0.11-"),
    Row("is larger than max_num_batched_tokens ({max_num_batched_tokens})"),
    Row("block_size ({least_batched_tokens}) must be <= max_num_batched_tokens ({max_num_batched_tokens})"),
    Row("max_num_batched_tokens ({max_num_batched_tokens}) is smaller than max_model_len ({least_batched_tokens})"),
    Row("({max_num_batched_tokens}) must be greater than or equal to max_num_seqs ({least_batched_tokens})"),
    Row("with size {workspace_size} and alignment"),
    Row("GPU driver error {driver_error}:", releases="0.34-"),
    Row("with {dummy_requests} dummy requests", releases="0.8-"),
    Row("Initial free memory {initial_free_bytes}, current free memory {current_free_bytes}", releases="0.11-"),
    Row("{shm_required_bytes} required, {shm_free_bytes} free", releases="0.30-"),
    Row("request is for {shm_required_bytes}, and the amount available is {shm_free_bytes}"),
    Row("The worker already uses {consumed_bytes}...more than the {requested_bytes}", releases="0.35-"),
]
# The wording of a KV shortage tells whether graphs and the margin have been deducted yet.
HINTS = [
    Marker("The extensible KV cache already takes all device memory", sign=LogFact.EXTENSIBLE, releases="0.34-"),
    Marker("The KV cache gets what is left after", sign=LogFact.EXTENSIBLE, releases="0.34-"),
    Marker("CUDA graphs take less with fewer", sign=LogFact.AFTER_CAPTURE, releases="0.34-"),
    Marker("CUDA graph capture and warmup left no memory", sign=LogFact.AFTER_CAPTURE, releases="0.34-"),
    Marker("Try increasing `VLLM_CPU_KVCACHE_SPACE`", sign=LogFact.CPU),
    Marker("Try increasing `gpu_memory_utilization`", sign=LogFact.NOT_EXTENSIBLE, releases="0.8-"),
]

_CHILD_HEADING = r"[\w-]{0,40}:$"  # multiprocessing prints `Process NAME:` above an exception that ends a child.
FATAL_ERROR_LINES = [
    FatalErrorLine("EngineCore failed to start", releases="0.11-"),
    FatalErrorLine("EngineCore encountered a fatal error", releases="0.8-"),
    FatalErrorLine("EngineCore hit an exception", r":|\.?$"),
    FatalErrorLine("WorkerProc failed to start", releases="0.8-"),
    FatalErrorLine("WorkerProc hit an exception", r":|\.?$", releases="0.8-"),
    FatalErrorLine("Exception in worker", r" \S{1,60} while processing method", releases="0.8-0.10"),
    FatalErrorLine("Error executing method", r" \S{1,80}\. This might cause deadlock", releases="0.8-0.15"),
    FatalErrorLine("Worker proc", r" \S{1,60} died unexpectedly", releases="0.11-"),
    *(
        FatalErrorLine(f"Process {name}", _CHILD_HEADING)
        for name in ("EngineCore", "VllmWorker", "Worker_", "WorkerProc")
    ),
    FatalErrorLine("Process SpawnProcess", _CHILD_HEADING, ends_start=False),
]
KERNEL_BUILD = "flashinfer.jit: Building JIT module"
# vLLM has been asked to stop. The API server may then report its engine as dead.
STOPS = (
    "[shutdown] API server: shutdown triggered",
    "[shutdown] EngineCore: trigger received",
    "Shutting down FastAPI HTTP server",
)
# Only vLLM's own banner and its engine's first line state the release. A plugin may speak of some other server's.
VERSION = re.compile(
    r"(?:vLLM (?:API )?server version |[█▀▄][█▀▄ ]{0,60} version |Initializing an? (?:V\d )?LLM engine \(v)"
    r"(\d{1,3}\.\d[\w.+]{0,40})"
)
ARGUMENTS = re.compile(r"(?:non-default args: |(?:(?:vLLM )?API server |server )?args: (?=Namespace\())(.*)")
# The engine dumps its last step when it dies. The dump holds clients' text too, so only these numbers are taken.
LAST_STEP = {
    "step_tokens": re.compile(r", total_num_scheduled_tokens=(\d{1,9}), scheduled_spec_decode_tokens="),
    "step_requests": re.compile(r"^Dumping scheduler stats: SchedulerStats\(num_running_reqs=(\d{1,9}),"),
}
# Errors that only report another process's failure, or a stop.
WRAPPERS = (
    "Engine core initialization failed",
    "Engine process failed to start",
    "EngineCore encountered an issue",
    "EngineDeadError",
    "AsyncEngineDeadError",
    "WorkerProc initialization failed",
    "Worker failed with error",
    "died unexpectedly",
    "died with exit code",
    "Connection closed by peer",
    "Connection reset by peer",
    "RuntimeError: cancelled",
    "CancelledError",
    "BrokenPipeError",
    "KeyboardInterrupt",
    "SystemExit",
)
# Errors that their author goes on to survive.
RECOVERIES = ("Ignoring this choice", "Skipping tactic", "during autotuning", "falling back", "Falling back")
# Signs that the server was taking requests, for a fragment that lacks its start.
TRAFFIC = (
    "Received request",
    "Added request",
    "Avg prompt throughput",
    "Processed prompts",
    "Dumping scheduler",
    "EngineCore encountered a fatal error",
    "Engine background task failed",
    '"POST /',
)
# Lines that quote a request or an answer, whose text proves nothing.
QUOTATIONS = re.compile(
    r"Received request|Added request|Generated response|Error with model|Request \S{1,120} details"
    r"|\bprompt(?:: |=)['\"]|['\"](?:content|prompt|input)['\"]: ?['\"]|Dumping (?:input|scheduler)|\"(?:GET|POST) /"
)
