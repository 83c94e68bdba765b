"""Whether the GPU is reached through WSL2 or a vGPU, where the driver lacks some of its virtual memory calls."""

import platform
from functools import cache

import pynvml


def _has_vgpu() -> bool:
    try:
        pynvml.nvmlInit()
        try:
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            return pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU in map(pynvml.nvmlDeviceGetVirtualizationMode, handles)
        finally:
            pynvml.nvmlShutdown()
    except (pynvml.NVMLError, OSError):
        return False


@cache
def gpu_is_virtualized() -> bool:
    return "microsoft" in platform.release().lower() or _has_vgpu()
