"""NVIDIA's GPUs, read through NVML. A Jetson may have none, and is then known by its files."""

import os
import platform
import re
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import pynvml

from safeserve.preflight.gpus import Gpu, Holder, NoDriver, NoGpuInfo, select

# These have no memory of their own.
_UNIFIED = re.compile(r"GB10|Thor|Orin|Tegra|Spark", re.IGNORECASE)
# vLLM knows a Jetson by either of these.
_JETSON_FILES = ("etc/nv_tegra_release", "sys/class/tegra-firmware")
# Stands in for a UUID where NVML gives none. A machine has only one such GPU.
_INTEGRATED = "GPU-integrated"


def _ask(query: Callable[..., Any], *args: Any) -> Any:
    try:
        return query(*args)
    except pynvml.NVMLError:
        return None


def _holders(handle: Any) -> tuple[Holder, ...] | None:
    compute = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    graphics = _ask(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle)
    found = {
        process.pid: Holder(process.pid, process.usedGpuMemory, processes is graphics)
        for processes in (compute, graphics)
        for process in processes or ()
    }
    return tuple(found.values()) if found or compute is not None else None


def _uuid(handle: Any) -> str:
    return str(_ask(pynvml.nvmlDeviceGetUUID, handle) or "")


def _integrated(
    name: str, holders: tuple[Holder, ...] | None = None, capability: tuple[int, int] | None = None, uuid: str = ""
) -> Gpu:
    """vLLM takes MemAvailable for what is free, because the driver's own figure counts page cache as used."""
    host = psutil.virtual_memory()
    return Gpu(name, host.total, host.available, holders, True, capability, uuid or _INTEGRATED)


def _read(handle: Any) -> Gpu:
    name = str(_ask(pynvml.nvmlDeviceGetName, handle) or "GPU")
    capability = _ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    unified = bool(_UNIFIED.search(name))
    # WSL's guest has only a part of the memory that CUDA can use.
    if unified and "microsoft" not in platform.release().lower():
        return _integrated(name, _holders(handle), capability, _uuid(handle))
    # CUDA's total leaves out what the driver reserves, which only the second version of the query shows.
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    memory = memory or _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    if not (memory and memory.total):
        raise NoGpuInfo(f"NVML does not report the memory of the {name}")
    total = memory.total - getattr(memory, "reserved", 0)
    return Gpu(name, total, min(total, memory.free), _holders(handle), unified, capability, _uuid(handle))


def _mig_slices(handle: Any) -> list[Any]:
    mode = _ask(pynvml.nvmlDeviceGetMigMode, handle)
    count = _ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) if mode and mode[0] else 0
    slices = (_ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, index) for index in range(count or 0))
    return [found for found in slices if found is not None]


def _from_nvml(environ: Mapping[str, str], device_ids: str | None) -> list[Gpu]:
    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError, OSError) as error:
        raise NoDriver(f"NVML is not available ({error})") from None
    try:
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        names = {_ask(pynvml.nvmlDeviceGetName, handle) for handle in handles}
        listed = environ.get("CUDA_VISIBLE_DEVICES")
        if len(names) > 1 and environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID" and "-" not in (listed or ""):
            raise NoGpuInfo("the GPUs differ, so CUDA may number them otherwise; set CUDA_DEVICE_ORDER=PCI_BUS_ID")
        for selection in (listed, device_ids):
            if selection is not None:
                slices = [found for handle in handles for found in _mig_slices(handle)]
                handles = list(select(handles, selection, _uuid, slices))
        # A process sees a partitioned GPU as its first slice.
        return [_read(next(iter(_mig_slices(handle)), handle)) for handle in handles]
    except pynvml.NVMLError as error:
        raise NoGpuInfo(f"NVML failed ({error})") from None
    finally:
        _ask(pynvml.nvmlShutdown)


def visible_gpus(environ: Mapping[str, str], device_ids: str | None = None, root: Path = Path("/")) -> list[Gpu]:
    try:
        gpus = _from_nvml(environ, device_ids)
    except NoDriver:
        if not any(os.path.exists(root / name) for name in _JETSON_FILES):
            raise
        gpus = [_integrated("NVIDIA Jetson")]
        for listed in (environ.get("CUDA_VISIBLE_DEVICES"), device_ids):
            if listed is not None:
                gpus = list(select(gpus, listed, lambda gpu: gpu.uuid))
    if not gpus:
        raise NoGpuInfo("no NVIDIA GPU is visible")
    return gpus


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
    """Under WSL2 and on a vGPU, the driver lacks some of its calls for virtual memory."""
    return "microsoft" in platform.release().lower() or _has_vgpu()
