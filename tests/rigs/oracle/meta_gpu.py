"""Extends the simulated GPU until vLLM can build any model on PyTorch's meta device. Import it before vLLM."""

import ctypes
import os
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class IdleStream:
    """A CUDA stream or event with nothing to wait for."""

    cuda_stream = 0
    priority_range = staticmethod(lambda: (0, -1))

    def __init__(self, *args, **kwargs):
        pass

    wait_stream = wait_event = record = wait = synchronize = __enter__ = __exit__ = __init__


class ScalesReadAsOne(TorchDispatchMode):
    """A meta tensor has no values, but repacking quantized weights reads their scales."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return torch.ones((), dtype=args[0].dtype, device="cpu").item()
        return function(*args, **(kwargs or {}))


def _load_real_operators():
    """Quantized layers choose their kernels, and so their padding, by the operators that exist."""
    ctypes.CDLL(os.environ["ORACLE_LIBCUDA"], ctypes.RTLD_GLOBAL)
    for library in ("_C_stable_libtorch", "_moe_C_stable_libtorch"):
        torch.ops.load_library(Path(torch.__file__).parents[1] / "vllm" / f"{library}.abi3.so")
    from vllm.platforms import current_platform  # noqa: F401, I001  (this loads the plugin, which hides some operators)
    from simulated_gpu import cuda

    for name in cuda.ACTIVATIONS + [f"cutlass_{query}" for query in cuda.CUTLASS_QUERIES]:
        delattr(torch.ops._C, name)


def set_capability(major, minor):
    from simulated_gpu.cuda import SimulatedCuda
    from vllm.platforms.interface import DeviceCapability

    vars(torch.cuda.get_device_properties()).update(major=major, minor=minor, name="Simulated GPU")
    vars(torch.cuda).update(get_device_capability=lambda *args, **kwargs: (major, minor), current_device=lambda: 0)
    SimulatedCuda.get_device_capability = staticmethod(lambda *args, **kwargs: DeviceCapability(major, minor))


def quiet_streams():
    vars(torch.cuda).update(Stream=IdleStream, Event=IdleStream, current_stream=IdleStream, stream=IdleStream)


_load_real_operators()
from simulated_gpu import tensors  # noqa: E402

_names_cuda = tensors.names_cuda
tensors.names_cuda = lambda value: _names_cuda(value) or type(value) is int  # Some models name a device by its index.
tensors.answer_memory_queries()
set_capability(9, 0)
