"""A drop-in replacement for `vllm serve` that recovers from running out of memory.

The command line is the public interface; the modules are not.
"""

__version__ = "0.1.0"
# Set for everything that safeserve starts. It marks the tree of one attempt, and stops the shim from calling back.
MARK_VARIABLE = "SAFESERVE_ATTEMPT_ID"
