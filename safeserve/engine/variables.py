"""The environment variables that steer vLLM, PyTorch and the GPU's libraries."""

import re
from collections.abc import Mapping

from safeserve.engine.secret_names import is_secret_name
from safeserve.engine.secrets import MASK

_STEERING = re.compile(r"(VLLM|PYTORCH|CUDA|NCCL|HIP|ROCR)_\w+|MAX_JOBS|HF_HUB_OFFLINE")
# What Kubernetes sets for a Service whose name begins with "vllm", and what an image says of itself.
_INCIDENTAL = re.compile(
    r".*_(SERVICE_(HOST|PORT.*)|PORT(_\d+_[A-Z_]+)?|VERSION|HOME|USAGE_SOURCE|BUILD_\w+|IMAGE_TAG)"
)


def engine_variables(environ: Mapping[str, str]) -> list[str]:
    """As `NAME=value`, with the value of a secret masked."""
    names = sorted(name for name in environ if _STEERING.fullmatch(name) and not _INCIDENTAL.fullmatch(name))
    return [f"{name}={MASK if is_secret_name(name) else environ[name]}" for name in names]
