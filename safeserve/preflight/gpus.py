"""The GPUs that vLLM will use, read through NVML."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import pynvml

from safeserve.budget.setup import Card
from safeserve.units import MIB, size

# These have no memory of their own, and NVML declines to report any.
_UNIFIED = re.compile(r"GB10|Thor|Orin|Tegra|Spark", re.IGNORECASE)
# In a container NVML may list no process at all, so this much in use also means that the card is shared.
_IDLE_BYTES = 700 * MIB


class NoGpuInfo(Exception):
    """The GPUs cannot be known before a launch. The message says why."""


@dataclass(frozen=True)
class Holder:
    pid: int
    used_bytes: int | None
    graphics: bool

    @property
    def visible(self) -> bool:
        """In a container NVML gives the host's process ids, which mean nothing here."""
        return psutil.pid_exists(self.pid)

    def __str__(self) -> str:
        try:
            name = psutil.Process(self.pid).name()
        except psutil.Error:
            name = "not visible from here"
        kind = (
            ", a desktop" if self.graphics else ", a vLLM worker, perhaps left over" if "vllm" in name.lower() else ""
        )
        return (
            f"pid {self.pid} ({name}{kind}) holds {size(self.used_bytes) if self.used_bytes else 'an unknown amount'}"
        )


@dataclass(frozen=True)
class Gpu:
    name: str
    total_bytes: int
    free_bytes: int
    holders: tuple[Holder, ...] | None  # None when NVML will not list them
    unified: bool
    capability: tuple[int, int] | None = None
    uuid: str = ""  # starts on one GPU take turns by it

    @property
    def dedicated(self) -> bool | None:
        if self.holders or self.total_bytes - self.free_bytes > _IDLE_BYTES:
            return False
        return None if self.holders is None else True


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


def _read(handle: Any) -> Gpu:
    name = str(_ask(pynvml.nvmlDeviceGetName, handle) or "GPU")
    capability = _ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    uuid = str(_ask(pynvml.nvmlDeviceGetUUID, handle) or "")
    # CUDA's total leaves out what the driver reserves, which only the second version of the query shows.
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    memory = memory or _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    if memory and memory.total:
        total = memory.total - getattr(memory, "reserved", 0)
        unified = bool(_UNIFIED.search(name))
        return Gpu(name, total, min(total, memory.free), _holders(handle), unified, capability, uuid)
    if not _UNIFIED.search(name):
        raise NoGpuInfo(f"NVML does not report the memory of the {name}")
    host = psutil.virtual_memory()
    return Gpu(name, host.total, host.available, _holders(handle), True, capability, uuid)


def _mig_slices(handle: Any) -> list[Any]:
    mode = _ask(pynvml.nvmlDeviceGetMigMode, handle)
    count = _ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) if mode and mode[0] else 0
    slices = (_ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, index) for index in range(count or 0))
    return [found for found in slices if found is not None]


def _select(handles: list[Any], wanted: Sequence[str]) -> Iterator[Any]:
    """As CUDA does: by index or by a prefix of a UUID, stopping at the first entry that names nothing."""
    for entry in wanted:
        if entry.isdecimal():
            matches = handles[int(entry) : int(entry) + 1]
        else:
            devices = [*handles, *(found for handle in handles for found in _mig_slices(handle))]
            matches = [one for one in devices if entry and str(_ask(pynvml.nvmlDeviceGetUUID, one)).startswith(entry)]
        if len(matches) != 1:
            return
        yield matches[0]


def visible_gpus(environ: Mapping[str, str], device_ids: str | None = None) -> list[Gpu]:
    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError, OSError) as error:
        raise NoGpuInfo(f"NVML is not available ({error})") from None
    try:
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        names = {_ask(pynvml.nvmlDeviceGetName, handle) for handle in handles}
        listed = environ.get("CUDA_VISIBLE_DEVICES")
        if len(names) > 1 and environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID" and "-" not in (listed or ""):
            raise NoGpuInfo("the GPUs differ, so CUDA may number them otherwise; set CUDA_DEVICE_ORDER=PCI_BUS_ID")
        for selection in (listed, device_ids):
            if selection is not None:
                handles = list(_select(handles, [entry.strip() for entry in selection.split(",")]))
        if not handles:
            raise NoGpuInfo("no NVIDIA GPU is visible")
        # A process sees a partitioned card as its first slice.
        return [_read(next(iter(_mig_slices(handle)), handle)) for handle in handles]
    except pynvml.NVMLError as error:
        raise NoGpuInfo(f"NVML failed ({error})") from None
    finally:
        _ask(pynvml.nvmlShutdown)


def binding_card(gpus: Sequence[Gpu], ranks: int) -> Card:
    used = gpus[:ranks]
    tightest = min(used, key=lambda gpu: gpu.free_bytes)
    states = {gpu.dedicated for gpu in used}
    # Further ranks would take the next cards in order.
    too_full = [at for at, gpu in enumerate(gpus) if gpu.free_bytes < tightest.free_bytes - _IDLE_BYTES]
    # One utilization applies to every card, so the smallest free share binds too.
    share = min(gpu.free_bytes / gpu.total_bytes for gpu in used)
    total = min(gpu.total_bytes for gpu in used)
    return Card(
        name=tightest.name,
        total_bytes=total,
        free_bytes=min(tightest.free_bytes, round(share * total)),
        dedicated=False if False in states else None if None in states else True,
        desktop=any(holder.graphics for gpu in used for holder in gpu.holders or ()),
        unified=tightest.unified,
        usable_count=min(too_full, default=len(gpus)),
        capability=min((gpu.capability for gpu in used if gpu.capability), default=None),
        mixed=max(gpu.total_bytes for gpu in used) - total > _IDLE_BYTES,
    )
