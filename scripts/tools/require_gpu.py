"""Stops `scripts/test --gpu` before its large download, on a machine where the scenarios cannot run."""

import os
import sys

from safeserve.preflight.gpus import NoGpuInfo
from safeserve.preflight.nvidia import visible_gpus
from safeserve.units import GIB, size

LEAST_FREE_BYTES = 7 * GIB  # the most that a scenario leaves to vLLM

try:
    gpu = visible_gpus(os.environ)[0]
except NoGpuInfo as error:
    sys.exit(f"scripts/test --gpu needs an NVIDIA GPU, and {error}.")
if gpu.unified:
    sys.exit(f"The {gpu.name} shares the host's memory, so filling it on purpose could freeze the machine.")
if gpu.free_bytes < LEAST_FREE_BYTES:
    sys.exit(f"The scenarios need {size(LEAST_FREE_BYTES)} free, and the {gpu.name} has {size(gpu.free_bytes)}.")
if not gpu.dedicated and sys.stdin.isatty():
    input(f"Other programs use the {gpu.name}, and may crash when it is filled. Enter goes on, and Ctrl-C stops. ")
elif gpu.dedicated is False:
    sys.exit(f"Other programs use the {gpu.name}, and may crash when it is filled. Run this in a terminal to go on.")
