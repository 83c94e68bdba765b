"""vLLM 0.30: the KV cache is sized before warm-up, from a profile run and an estimate of the CUDA graphs."""

import os

LIBRARIES = ["_C_stable_libtorch", "_moe_C_stable_libtorch"]


def prepare():
    # A real card has Triton, and so gets this runner by default.
    os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "1")
