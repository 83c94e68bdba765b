"""The log that vLLM would print for a start of the ledger."""

from .ledger import GIB, MIB

FRAMES = {
    "context": "init_device",
    "free_memory": "init_device request_memory",
    "weights": "load_model create_weights",
    "forward": "determine_available_memory profile_run _dummy_run",
    "encoder": "determine_available_memory profile_run profile_encoder_cache",
    "compile": "determine_available_memory profile_run _dummy_run compile_fx",
    "sampler": "determine_available_memory profile_run _dummy_sampler_run",
    "kv_none": "_initialize_kv_caches get_kv_cache_configs",
    "kv_too_small": "_initialize_kv_caches get_kv_cache_configs",
    "state_blocks": "initialize_kv_cache resolve_cudagraph_mode_and_sizes",
    "kv_alloc": "initialize_from_config initialize_kv_cache",
    "capture": "compile_or_warm_up_model capture_model _dummy_run",
    "warmup": "compile_or_warm_up_model _dummy_sampler_run",
    "extend": "extend_kv_cache commit",
    "serving": "run_busy_loop step execute_model",
}
# The innermost frames: of a layer's own buffers, and of allocations that follow each thing.
SITE_FRAMES = {
    "": "",
    "layer": "forward",
    "tokens": "forward chunk_gated_delta_rule",
    "sequences": "apply_top_k_top_p",
    "context": "forward _continuation_prefill",
    "nothing": "forward _compute_prefill_context",
}


def gib(size):
    return round(size / GIB, 2)


def torch_size(size):
    return f"{size / GIB:.2f} GiB" if size >= GIB else f"{size / MIB:.2f} MiB"


def engine(message, level="INFO"):
    return f"(EngineCore pid=101) {level} 01-02 03:04:05 [core.py:100] {message}"


def api(message, level="INFO"):
    return f"(APIServer pid=100) {level} 01-02 03:04:05 [entry.py:100] {message}"


def progress(start):
    world, passed = start.world, start.passed
    yield api(f"Using max model len {start.first_length}")
    yield api(f"Chunked prefill is enabled with max_num_batched_tokens={start.batched}.")
    yield engine(f"Initializing a V1 LLM engine (v{world.version}) with config: max_seq_len={start.first_length}, ...")
    if world.no_virtual_memory:
        yield engine("Disabling the extensible KV cache: no virtual memory management.", "WARNING")
    if "loading" in passed:
        yield engine("Loading model from scratch...")
    if "loaded" in passed:
        yield engine(f"Model loading took {gib(start.weights)} GiB memory and 0.1 seconds")
    if "loaded" in passed and start.encoder:
        yield engine("Encoder cache will be initialized with a budget of 16384 tokens, and profiled with 1 image.")
    if start.leaves_compiled and world.compile_gib:
        compiling = f"Compiling a graph for compile range (1, {start.batched}) takes 0.1 s"
        yield engine(compiling if start.compiles else "Directly load AOT compilation from path /cache")
    if "profiled" in passed:
        yield from _budget(start)
    if "planned" in passed:
        yield from _planned(start)
    if "captured" in passed:
        yield from _captured(start)
    if "ready" in passed:
        yield engine("init engine (profile, create kv cache, warmup model) took 0.10 s")


def _budget(start):
    if start.flags.cache_bytes:
        reserved = f"reserved {gib(start.available)} GiB memory for KV Cache"
        yield engine(f"Initial free memory {gib(start.startup_free)} GiB, {reserved} and skipped memory profiling.")
    elif start.world.since(9, 1):
        yield engine(f"Available KV cache memory: {gib(start.available)} GiB")
    if start.estimate:
        now, share = start.utilization, start.estimate / start.total
        yield engine(
            f"The current --gpu-memory-utilization={now:.4f} is equivalent to --gpu-memory-utilization="
            f"{now - share:.4f} without CUDA graph memory profiling. To maintain the same effective KV cache size as "
            f"before, increase --gpu-memory-utilization to {min(1, now + share):.4f}."
        )


def _capacity(start):
    concurrency = f"Maximum concurrency for {start.length:,} tokens per request: {start.concurrency:.2f}x"
    return engine(f"GPU KV cache size: {start.cache_tokens:,} tokens, {concurrency}")


def _planned(start):
    if start.tentative_length < start.first_length:
        note = "; the final length is set after CUDA graph capture and warmup" if start.extensible else ""
        reduced = f"reduced from {start.first_length} to {start.tentative_length}"
        yield engine(f"Auto-fit max_model_len: {reduced} to fit in available KV cache memory{note}")
    if not start.extensible:
        yield _capacity(start)
    # vLLM 0.8 draws no progress bar.
    if (
        start.sizes
        and start.world.since(9, 1)
        and not (start.failure and start.failure.stage in ("kv_alloc", "state_blocks"))
    ):
        yield f"\rCapturing CUDA graphs (FULL):  50%|##   | {start.captured}/{len(start.sizes)} [00:01<00:01, 9.00it/s]"


def _captured(start):
    if start.sizes:
        yield engine(f"Graph capturing finished in 1 secs, took {gib(start.all_graph_bytes)} GiB")
    if start.world.since(30) and not start.flags.cache_bytes:
        yield engine(
            f"Free memory on device ({gib(start.startup_free)}/{gib(start.total)} GiB) on startup. Desired GPU memory "
            f"utilization is ({start.utilization}, {gib(start.utilization * start.total)} GiB). Actual usage is "
            f"{gib(start.consumed)} GiB for consumed memory (weights + non-torch), "
            f"{gib(start.activation + start.estimate)} GiB for peak activation."
        )
    if "measured" in start.passed:
        blocks = start.block_count
        yield engine(f"Memory after warmup: {blocks} KV cache blocks ({gib(start.cache)} GiB) fit within the requested")
        if not start.failure or start.failure.stage == "extend":
            yield _capacity(start)
        if not start.failure:
            yield engine(f"Extended KV cache to {blocks} blocks ({gib(start.cache)} GiB).")


def error(start, failure):
    hint = "Try increasing `gpu_memory_utilization` when initializing the engine."
    if start.extensible:
        hint = "The KV cache gets what is left after the model and its activations."
        hint += " CUDA graphs take less with fewer or smaller capture sizes." * ("measured" in start.passed)
    if failure.stage == "free_memory":
        return (
            f"ValueError: Free memory on device cuda:0 ({gib(start.free)}/{gib(start.total)} GiB) on startup is less "
            f"than desired GPU memory utilization ({start.utilization}, {gib(start.utilization * start.total)} GiB)."
        )
    if failure.stage == "kv_none":
        return f"ValueError: No available memory for the cache blocks. {hint}"
    if failure.stage == "kv_too_small":
        needed, longest = start.blocks.for_request(start.length) * start.blocks.bytes, start.longest(start.cache)
        estimate = f"Based on the available memory, the estimated maximum model length is {longest}. " * (longest > 0)
        return (
            f"ValueError: To serve at least one request with the model's max seq len ({start.length}), ({gib(needed)} "
            f"GiB KV cache is needed, which is larger than the available KV cache memory ({gib(start.cache)} GiB). "
            f"{estimate}{hint}"
        )
    if failure.stage == "state_blocks":
        return f"ValueError: max_num_seqs ({start.seqs}) exceeds available Mamba cache blocks ({start.block_count})."
    if failure.stage == "extend":
        return "RuntimeError: GPU driver error 2: out of memory"
    if failure.stage == "context":
        return "RuntimeError: CUDA error: out of memory"
    late = start.world.arrivals.get("serve", 0) * GIB if failure.stage == "serving" else 0
    free = failure.free + failure.beyond_cap
    own = max(0, start.total - start.foreign - late - free)
    cap = (
        f" {torch_size(own + failure.free)} allowed; Of the allocated memory {torch_size(own)} is allocated by PyTorch"
    )
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {torch_size(failure.tried)}. GPU 0 has a total "
        f"capacity of {torch_size(start.total)} of which {torch_size(free)} is free. Including non-PyTorch "
        f"memory, this process has {torch_size(own)} memory in use.{cap if failure.beyond_cap else ''}"
    )


def too_few_gpus(world, flags):
    return (
        f"ValueError: World size ({flags.tensor_parallel}) is larger than the number of available GPUs ({world.count})"
    )


def traceback(frames, message, heading="EngineCore failed to start."):
    lines = [heading, "Traceback (most recent call last):"]
    for name in ["run_engine_core", *frames.split()]:
        file = "compile_fx.py" if name == "compile_fx" else "gpu_worker.py"
        lines += [f'  File "/venv/vllm/{file}", line 10, in {name}', "    result = call(*args)"]
    return [engine(line, "ERROR") for line in [*lines, message]]


def failure_lines(start, failure):
    heading = "EngineCore encountered a fatal error." if failure.stage == "serving" else "EngineCore failed to start."
    outer = FRAMES[failure.stage]
    if failure.stage == "warmup" and failure.site != "sequences":
        outer = outer.replace("_dummy_sampler_run", "_dummy_run")
    return [*_dump(start, failure), *traceback(f"{outer} {SITE_FRAMES[failure.site]}", error(start, failure), heading)]


def _dump(start, failure):
    if failure.step and start.world.since(9):
        tokens, requests = failure.step
        step = f"num_scheduled_tokens={{}}, total_num_scheduled_tokens={tokens}, scheduled_spec_decode_tokens={{}}"
        yield engine(f"Dumping scheduler output for model execution: SchedulerOutput({step})", "ERROR")
        yield engine(
            f"Dumping scheduler stats: SchedulerStats(num_running_reqs={requests}, num_waiting_reqs=0)", "ERROR"
        )
