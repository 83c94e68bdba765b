"""Sends PyTorch's CUDA allocations to the meta device and books them on the simulated card."""

import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .card import CAPABILITY, CARD

BOOKED = {}


def nothing(*args, **kwargs):
    return None


def names_cuda(value):
    if type(value) is int:  # A bare number is the index of a GPU.
        return True
    return isinstance(value, str | torch.device) and str(value).split(":")[0] == "cuda"


class Redirect(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if names_cuda(kwargs.get("device")):
            kwargs["device"] = "meta"
        if function is torch.Tensor.to:
            args = ["meta" if names_cuda(arg) else arg for arg in args]
        return function(*args, **kwargs)


class Book(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if torch.is_tensor(leaf) and leaf.is_meta:
                book(leaf.untyped_storage())
        return result


def book(storage):
    if storage._cdata not in BOOKED:
        CARD.take(storage.nbytes())
        BOOKED[storage._cdata] = storage.nbytes()
        weakref.finalize(storage, unbook, storage._cdata)


def unbook(address):
    CARD.give_back(BOOKED.pop(address))


@contextmanager
def on_the_card():
    with Redirect(), Book():
        yield


def memory_stats(device=None):
    stats = {}
    for pool in ("allocated_bytes", "reserved_bytes"):
        stats[f"{pool}.all.current"] = CARD.allocated
        stats[f"{pool}.all.peak"] = CARD.peak
    return stats


def select(device):
    CARD.select(device if isinstance(device, int) else device.index)


def reset_peak(device=None):
    CARD.peak = CARD.allocated


def limit_allocator(fraction, device=None):
    CARD.allocator_limit = int(fraction * CARD.total)


def memory_info(device=None):
    return CARD.free, CARD.total


def answer_memory_queries():
    """Older releases of vLLM ask `torch.cuda`, and newer ones `torch.accelerator`."""
    for module in (torch.cuda, torch.accelerator):
        vars(module).update(
            device_count=lambda: CARD.spec.count,
            empty_cache=nothing,
            max_memory_allocated=lambda device=None: CARD.peak,
            memory_allocated=lambda device=None: CARD.allocated,
            memory_reserved=lambda device=None: CARD.allocated,
            memory_stats=memory_stats,
            reset_peak_memory_stats=reset_peak,
            synchronize=nothing,
        )
    vars(torch.accelerator).update(
        current_device_index=lambda: CARD.index, get_memory_info=memory_info, set_device_index=select
    )
    major, minor = CAPABILITY
    properties = SimpleNamespace(major=major, minor=minor, multi_processor_count=128, total_memory=CARD.total)
    vars(torch.cuda).update(
        current_device=lambda: CARD.index,
        get_device_properties=lambda device=None: properties,
        mem_get_info=memory_info,
        set_per_process_memory_fraction=limit_allocator,
    )
