"""What a launch that is not the user's server may keep, of the flags and variables that could reach other servers.

A switch, a number or a choice names no place. Any other value may name a file, an address or a shared store, so it is
kept only if it is listed here. A flag that a new release adds is thus left out until someone has read what it does.
Entries are shell patterns.
"""

import re
from collections.abc import Mapping

from safeserve.engine import flag_names
from safeserve.engine.command import Command, Value
from safeserve.engine.memory_inputs import is_listed

_FREE_FORM = {*flag_names.TEXTS.split(), *flag_names.STRUCTURES.split()}
# These name only what vLLM reads, code that it runs, or where the launch itself listens.
_CONTAINED_FLAGS = """
additional-config allowed-* api-key attention-* chat-template code-revision cohere-format compilation-config config
config-format cpu-offload-params custom-histogram-buckets data-parallel-* default-* device-ids diffusion-config
disable-access-log-for-endpoints distributed-executor-backend download-dir ec-manager-config engram-config eplb-config
fault-tolerance-config fingerprint-value generation-config hf-* host ignore-patterns io-processor-plugin ir-op-priority
kernel-config kv-cache-dtype* limit-mm-per-prompt load-format logits-processors lora-* mamba-* master-addr
media-io-kwargs middleware mm-encoder-attn-backend mm-encoder-fp8-scale-path mm-processor-kwargs model
model-class-overrides model-impl model-loader-extra-config numa-bind-cpus offload-params optimization-level
override-generation-config pooler-config pt-load-map-location quantization* reasoning-* response-role revision root-path
scheduler-cls served-model-name show-hidden-metrics-for-version sleep-* spec* ssl-* structured-outputs-config tokenizer*
tool-call-parser tool-parser-plugin uds watermark-config weight-transfer-config worker-*
"""
# vLLM's parser takes "None" for the others.
_OFF_AS_EMPTY_JSON = ("aux-output-config", "logging-config", "profiler-config", "watchdog-config")

_NAMES_A_PLACE = re.compile(r"_(DIR|PATH|FILE|ROOT|FOLDER|HOME|OUT|ENDPOINT|URL|URI)$", re.IGNORECASE)
# vLLM, and the libraries through which it reports. On a real GPU, every other variable may be needed to start at all.
_REPORTING = re.compile(r"(VLLM|PROMETHEUS|OTEL)_", re.IGNORECASE)
_READ_PLACES = """
PATH LD_* PYTHON* TMPDIR LANG* LC_* TZ* CC CXX CPATH LIBRARY_PATH CONDA_PREFIX VIRTUAL_ENV TIKTOKEN_* NCCL_TOPO_FILE
VLLM_*_SO_PATH VLLM_*INCLUDE_PATH VLLM_CONFIG_ROOT VLLM_CUDA_COMPATIBILITY_PATH VLLM_MODEL_REDIRECT_PATH
VLLM_RPC_BASE_PATH VLLM_RUST_FRONTEND_PATH VLLM_TUNED_CONFIG_FOLDER VLLM_LORA_RESOLVER_CACHE_DIR
"""
# What is compiled or tuned on a real GPU holds for the user's server too.
_REAL_CACHES = "VLLM_*CACHE*"


def _is_on(command: Command, name: str) -> bool:
    return command.text(name) not in (None, "{}" if name in _OFF_AS_EMPTY_JSON else None)


def reaching_flags(command: Command) -> list[str]:
    """Those that safeserve knows, and that may write to a file or a store, or tell other servers of this one."""
    given = (name for name in command.effective() if name in _FREE_FORM and _is_on(command, name))
    return [name for name in given if not is_listed(name, _CONTAINED_FLAGS.split())]


def without_flags(command: Command, names: list[str]) -> Command:
    """A --config file stays as it is, so its flags are turned off from the command line. Its dotted keys cannot be."""
    in_file = {entry.name for entry in command.from_file}
    off: dict[str, Value] = {name: {} if name in _OFF_AS_EMPTY_JSON else "None" for name in names if name in in_file}
    return command.without(names).changed(off)


def contained_variables(environ: Mapping[str, str], *, is_emulated: bool) -> dict[str, str]:
    allowed = _READ_PLACES.split() if is_emulated else [*_READ_PLACES.split(), _REAL_CACHES]

    def may_reach(name: str, value: str) -> bool:
        if is_emulated:
            return (
                bool(_NAMES_A_PLACE.search(name)) or "/" in value or (name.endswith("_CACHE") and not value.isdigit())
            )
        return bool(_REPORTING.match(name) and _NAMES_A_PLACE.search(name))

    return {name: value for name, value in environ.items() if not may_reach(name, value) or is_listed(name, allowed)}
