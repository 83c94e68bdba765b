"""The environment variables that steer vLLM, PyTorch and the GPU's libraries."""

import re
from collections.abc import Mapping

from safeserve.engine.secrets import MASK
from safeserve.engine.vllm_settings import VARIABLES as SETTING_VARIABLES

_STEERING = re.compile(r"(VLLM|PYTORCH|CUDA|NCCL|HIP|ROCR)_\w+|MAX_JOBS|HF_HUB_OFFLINE")
# What Kubernetes sets for a Service whose name begins with "vllm", and what an image says of itself.
_INCIDENTAL = re.compile(
    r".*_(SERVICE_(HOST|PORT.*)|PORT(_\d+_[A-Z_]+)?|VERSION|HOME|USAGE_SOURCE|BUILD_\w+|IMAGE_TAG)"
)
# Any other may hold anything, as VLLM_ARGS may hold a whole command line with its key.
_KNOWN = SETTING_VARIABLES | {
    "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "HF_HUB_OFFLINE",
    "PYTORCH_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "NCCL_DEBUG", "NCCL_P2P_DISABLE", "NCCL_CUMEM_ENABLE",
    "VLLM_LOGGING_LEVEL", "VLLM_TARGET_DEVICE", "VLLM_ATTENTION_BACKEND", "VLLM_CPU_KVCACHE_SPACE", "VLLM_USE_V1",
    "VLLM_USE_V2_MODEL_RUNNER", "VLLM_USE_FLASHINFER_SAMPLER", "VLLM_USE_MODELSCOPE", "VLLM_ALLOW_LONG_MAX_MODEL_LEN",
    "VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS", "VLLM_PP_LAYER_PARTITION", "VLLM_BATCH_INVARIANT",
    "VLLM_DISABLE_COMPILE_CACHE", "VLLM_WORKER_MULTIPROC_METHOD",
}  # fmt: skip


def engine_variables(environ: Mapping[str, str]) -> list[str]:
    """As `NAME=value`, with the value masked unless the variable is known."""
    names = sorted(name for name in environ if _STEERING.fullmatch(name) and not _INCIDENTAL.fullmatch(name))
    return [f"{name}={environ[name] if name in _KNOWN else MASK}" for name in names]
