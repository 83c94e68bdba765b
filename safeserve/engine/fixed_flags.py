"""The flags that safeserve reads and never changes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from safeserve.engine.command import Command, Value
from safeserve.engine.flags import human_int
from safeserve.engine.memory_inputs import unmodelled_inputs
from safeserve.engine.release import Feature
from safeserve.engine.values import first_integer, number, speculation

DEFAULT_PORT = 8000
TLS_FLAGS = ("ssl-keyfile", "ssl-certfile", "ssl-ca-certs")


@dataclass(frozen=True)
class FixedFlags:
    """What bears on memory, or limits a remedy."""

    pipeline_parallel: int = 1
    data_parallel: int = 1
    context_parallel: int = 1
    ray: bool = False
    one_of_several_launchers: bool = False
    dtype: str | None = None
    block_size: int | None = None
    fixed_blocks: int | None = None
    extensible: bool | None = None
    graph_estimate: bool = True
    chunked_prefill: bool | None = None
    prefix_caching: bool | None = None
    async_scheduling: bool | None = None
    sliding_window: bool = True
    hybrid_cache: bool = True
    state_dtype: str | None = None
    throughput_mode: bool = False
    optimization_level: int = 2
    speculative_tokens: int = 0
    lora_slots: int = 0
    lora_rank: int = 16
    whole_media_items: bool = False
    least_seqs: int = 1
    least_length: int = 1
    least_batched_tokens: int = 1
    allocator_is_fixed: bool = False
    unmodelled: tuple[str, ...] = ()  # the flags and variables that make the budget a guess
    api_servers: int = 1
    weights_held_elsewhere: bool = False  # by a process that looks like a neighbour
    expert_parallel: bool = False
    own_draft_layers: bool = False  # speculation uses the checkpoint's multi-token prediction layers
    # The names of saved measurements are a digest of this class's `repr`, so newer fields stay out of it.
    least_draft_tokens: int = field(default=1, repr=False)
    aot_compile: bool = field(default=True, repr=False)
    flashinfer_sampler: bool = field(default=True, repr=False)  # where the GPU has it
    takes_whole_videos: bool = field(default=True, repr=False)  # one a prompt, profiled at its full size


# Speculation that looks tokens up, and loads no weights.
_LOOKUP_METHODS = ("ngram", "[ngram]", "ngram_gpu", "suffix")
_EXTERNAL_RANKS = """headless data-parallel-rank data-parallel-start-rank data-parallel-external-lb
    data-parallel-hybrid-lb"""


def draft_model(command: Command) -> str | None:
    """The name of a separate model that speculation loads."""
    name = speculation(command).get("model")
    return name if isinstance(name, str) and name not in (*_LOOKUP_METHODS, command.model) else None


def _least_draft_tokens(drafting: Mapping[str, object]) -> int:
    """Some DSpark drafts take only the count that they were trained for, and FLy needs more than its window."""
    if "dspark" in f"{drafting.get('method')} {drafting.get('model')}".lower():
        return first_integer(drafting.get("num_speculative_tokens")) or 1
    is_fly = drafting.get("rejection_sample_method") == "fly"
    return 1 + (first_integer(drafting.get("fly_window_size")) or 1) if is_fly else 1


def _uses_lora(command: Command) -> bool:
    implied = command.release.has(Feature.TOWER_LORA) and command.switch("enable-tower-connector-lora")
    return bool(command.switch("enable-lora") or implied)


def _compiles_ahead_of_time(environ: Mapping[str, str]) -> bool:
    by_default = "0" if first_integer(environ.get("VLLM_DISABLE_COMPILE_CACHE")) else "1"
    return environ.get("VLLM_USE_AOT_COMPILE", by_default) == "1"


def wants_pooling(command: Command) -> bool:
    converted = command.text("convert") in ("embed", "classify")
    return converted or command.text("runner") == "pooling" or command.text("task") in ("embed", "classify", "score")


def read_fixed_flags(command: Command, environ: Mapping[str, str]) -> FixedFlags:
    def count(name: str, default: int = 1) -> int:
        return number(command, name, human_int, 0) or default

    ray = "ray" in (command.text("distributed-executor-backend"), command.text("data-parallel-backend"))
    local_ranks = number(command, "data-parallel-size-local", int, 0)
    ranks_elsewhere = not ray and local_ranks is not None and local_ranks < count("data-parallel-size")
    external = any(command.switch(name) for name in _EXTERNAL_RANKS.split())
    drafting = speculation(command)
    looks_up = any(drafting.get(key) in _LOOKUP_METHODS for key in ("method", "model"))
    level = first_integer(command.text("optimization-level"))
    video_limit = command.mapping("limit-mm-per-prompt").get("video", 1)
    offloading = bool(command.given("kv-transfer-config") or command.given("kv-offloading-size"))
    return FixedFlags(
        pipeline_parallel=count("pipeline-parallel-size"),
        data_parallel=count("data-parallel-size"),
        context_parallel=count("decode-context-parallel-size"),
        ray=ray,
        one_of_several_launchers=count("nnodes") > 1 or ranks_elsewhere or external,
        dtype=command.text("dtype"),
        block_size=count("block-size", 0) or None,
        fixed_blocks=count("num-gpu-blocks-override", 0) or None,
        extensible=command.switch("enable-extensible-kv-cache"),
        graph_estimate=environ.get("VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS") != "0",
        chunked_prefill=command.switch("enable-chunked-prefill"),
        prefix_caching=command.switch("enable-prefix-caching"),
        async_scheduling=command.switch("async-scheduling"),
        sliding_window=not command.switch("disable-sliding-window"),
        hybrid_cache=not command.switch("disable-hybrid-kv-cache-manager"),
        state_dtype=command.text("mamba-ssm-cache-dtype"),
        throughput_mode=command.text("performance-mode") == "throughput",
        optimization_level=FixedFlags.optimization_level if level is None else level,
        speculative_tokens=first_integer(drafting.get("num_speculative_tokens")) or 0,
        least_draft_tokens=_least_draft_tokens(drafting),
        lora_slots=count("max-loras") if _uses_lora(command) else 0,
        lora_rank=count("max-lora-rank", FixedFlags.lora_rank),
        whole_media_items=bool(command.switch("disable-chunked-mm-input")),
        least_seqs=count("max-num-active-seqs"),
        least_length=count("long-prefill-token-threshold"),
        least_batched_tokens=count("max-num-scheduled-tokens"),
        # KV connectors and sleep mode need pages that stay where they are.
        allocator_is_fixed=offloading
        or bool(command.switch("enable-sleep-mode"))
        or any("expandable_segments" in environ.get(f"PYTORCH_{maker}_ALLOC_CONF", "") for maker in ("CUDA", "HIP"))
        or "PYTORCH_ALLOC_CONF" in environ,
        unmodelled=tuple(unmodelled_inputs(command, environ)),
        api_servers=count("api-server-count", count("data-parallel-size")),
        weights_held_elsewhere=command.text("load-format") == "ipc_cache",
        expert_parallel=bool(command.switch("enable-expert-parallel")),
        own_draft_layers=bool(drafting) and not (looks_up or draft_model(command)),
        takes_whole_videos=video_limit == 1,
        aot_compile=_compiles_ahead_of_time(environ),
        flashinfer_sampler=first_integer(environ.get("VLLM_USE_FLASHINFER_SAMPLER")) != 0,
    )


def parallel_changes(old: FixedFlags, new: FixedFlags) -> dict[str, Value]:
    sizes = {
        "pipeline-parallel-size": (old.pipeline_parallel, new.pipeline_parallel),
        "data-parallel-size": (old.data_parallel, new.data_parallel),
    }
    return {flag: str(after) for flag, (before, after) in sizes.items() if after != before}


@dataclass(frozen=True)
class Address:
    """Where and how the server will listen."""

    host: str
    port: int
    unix_socket: str | None
    certificate: str | None
    key: str | None
    protocol: str  # "http", "grpc" or "none"

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host or "0.0.0.0"
        return self.unix_socket or f"{host}:{self.port}"


def read_address(command: Command) -> Address:
    tls = command.text("ssl-keyfile") and command.text("ssl-certfile")
    port = number(command, "port", int, 0, 65535)
    no_server = command.switch("headless") or command.text("api-server-count") == "0"
    return Address(
        host=command.text("host") or "",
        port=DEFAULT_PORT if port is None else port,
        unix_socket=command.text("uds"),
        certificate=command.text("ssl-certfile") if tls else None,
        key=command.text("ssl-keyfile") if tls else None,
        protocol="none" if no_server else "grpc" if command.switch("grpc") else "http",
    )


def read_drain_seconds(command: Command) -> float:
    """How long vLLM lets requests in flight go on after it is told to stop."""
    return number(command, "shutdown-timeout", float, 0, 10**9) or 0
