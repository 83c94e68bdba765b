"""A vLLM platform plugin for real inference on a CPU with the official 0.35.0 wheel, which ships no CPU kernels.

It covers plain decoders in eager mode. Without `PLAIN_CPU` it does nothing.
"""

import os


def platform():
    return "plain_cpu.cpu.PlainCpu" if "PLAIN_CPU" in os.environ else None
