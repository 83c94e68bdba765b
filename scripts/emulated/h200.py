"""Starts of vLLM 0.35.0 on a real H200 (139.80 GiB, driver 580), with dummy weights. Each is a single run."""

from typing import NamedTuple

from .launches import Launch

RELEASE, CARD, VARIABLES = "0.35.0", "H200", {"VLLM_USE_FLASHINFER_SAMPLER": "0"}
FREE_AT_STARTUP_GIB = 139.1


class RealStart(NamedTuple):
    model: str
    flags: str
    cache_gib: float  # as it finally was

    def launch(self, model_folder):
        return Launch(RELEASE, CARD, str(model_folder), tuple(self.flags.split()), tuple(VARIABLES.items()))


_EAGER_16K = "--max-model-len 16384 --enforce-eager"
STARTS = {
    "defaults": RealStart("qwen3-8b", "", 120.09),
    "a fifth of the GPU": RealStart("qwen3-8b", "--enforce-eager --gpu-memory-utilization 0.211", 12.30),
    "a large batch": RealStart("qwen3-32b", f"{_EAGER_16K} --max-num-batched-tokens 65536", 53.50),
    "nearly all of the GPU": RealStart(
        "qwen3-14b", f"{_EAGER_16K} --no-enable-extensible-kv-cache --gpu-memory-utilization 0.991", 109.20
    ),
}
