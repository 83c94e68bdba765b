"""A vLLM platform plugin that puts a simulated GPU under an official wheel.

vLLM's command line, server, engine, KV planner and worker accounting run unchanged. The memory counters, the driver
and the model runner are imitations, and so are PyTorch's OOM text and the runner's own log lines.
`SIMULATED_GPU` holds the fields of `card.Spec` as JSON; without it the plugin does nothing.

The plugin overrides private parts of vLLM, so each release has an adapter, such as `v0_35`. Its `prepare` runs before
vLLM's CUDA platform is imported, and its `worker` module fits the common runner and worker to that release.
"""

import os


def platform():
    return "simulated_gpu.cuda.SimulatedCuda" if "SIMULATED_GPU" in os.environ else None
