"""vLLM 0.35: the KV cache is extensible, and is sized after warm-up."""

LIBRARIES = ["_C_stable_libtorch", "_moe_C_stable_libtorch"]


def prepare():
    """This release needs nothing beyond the common set-up."""
