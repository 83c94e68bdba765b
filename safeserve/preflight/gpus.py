"""The GPUs that vLLM will use, whoever made them. `nvidia` and `amd` read them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import psutil

from safeserve.budget.setup import Card
from safeserve.units import MIB, size

_Device = TypeVar("_Device")
# In a container the driver may list no process at all, so this much in use also means that the GPU is shared.
_IDLE_BYTES = 700 * MIB


class NoGpuInfo(Exception):
    """The GPUs cannot be known before a launch. The message says why."""


class NoDriver(NoGpuInfo):
    """This maker's driver is absent, so the GPUs may be another's."""


@dataclass(frozen=True)
class Holder:
    pid: int
    used_bytes: int | None
    graphics: bool

    @property
    def visible(self) -> bool:
        """In a container the driver gives the host's process ids, which mean nothing here."""
        return psutil.pid_exists(self.pid)

    def __str__(self) -> str:
        try:
            name = psutil.Process(self.pid).name()
        except psutil.Error:
            name = "not visible from here"
        if self.graphics:
            name += ", a desktop"
        elif "vllm" in name.lower():
            name += ", a vLLM worker, perhaps left over"
        return f"pid {self.pid} ({name}) holds {size(self.used_bytes) if self.used_bytes else 'an unknown amount'}"


@dataclass(frozen=True)
class Gpu:
    name: str
    total_bytes: int
    free_bytes: int
    holders: tuple[Holder, ...] | None  # None when the driver will not list them
    unified: bool
    capability: tuple[int, int] | None = None
    uuid: str = ""  # starts on one GPU take turns by it
    rocm: bool = False

    @property
    def dedicated(self) -> bool | None:
        if self.holders or self.total_bytes - self.free_bytes > _IDLE_BYTES:
            return False
        return None if self.holders is None else True


def select(
    numbered: Sequence[_Device], listed: str, uuid_of: Callable[[_Device], str], unnumbered: Sequence[_Device] = ()
) -> Iterator[_Device]:
    """As CUDA and ROCm do: by index or by a prefix of a UUID, stopping at the first entry that names nothing."""
    for entry in map(str.strip, listed.split(",")):
        if entry.isdecimal():
            matches = [device for at, device in enumerate(numbered) if entry.lstrip("0") == str(at).lstrip("0")]
        else:
            matches = [device for device in (*numbered, *unnumbered) if entry and uuid_of(device).startswith(entry)]
        if len(matches) != 1:
            return
        yield matches[0]


def binding_card(gpus: Sequence[Gpu], ranks: int) -> Card:
    used = gpus[:ranks]
    tightest = min(used, key=lambda gpu: gpu.free_bytes)
    states = {gpu.dedicated for gpu in used}
    # Further ranks would take the next GPUs in order.
    too_full = [at for at, gpu in enumerate(gpus) if gpu.free_bytes < tightest.free_bytes - _IDLE_BYTES]
    # One utilization applies to every GPU, so the smallest free share binds too.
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
        rocm=tightest.rocm,
        count=len(gpus),
    )
