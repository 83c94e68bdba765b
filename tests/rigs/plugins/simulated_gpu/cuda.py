"""vLLM's CUDA platform with the driver taken out. Any other base class would turn the extensible cache off."""

import sys
from importlib import import_module
from importlib.metadata import version
from types import ModuleType

import torch

from .card import CAPABILITY, CARD
from .tensors import select

ADAPTER = import_module(".v{}_{}".format(*version("vllm").split(".")), __package__)
LINKED_TO_THE_DRIVER = [*ADAPTER.LIBRARIES, "vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C"]
CUTLASS_QUERIES = ["group_gemm_supported"] + [f"scaled_mm_supports_{kind}" for kind in ("fp4", "fp8", "block_fp8")]
ACTIVATIONS = ["silu_and_mul", "mul_and_silu"] + [
    f"gelu_{kind}" for kind in ("and_mul", "tanh_and_mul", "new", "fast", "quick")
]


def load_base():
    for library in LINKED_TO_THE_DRIVER:
        sys.modules[f"vllm.{library}"] = ModuleType(library)
    # Absent is tolerated; a failure to link would add a misleading traceback at shutdown.
    sys.modules["vllm.cumem_allocator"] = None
    for operator in ACTIVATIONS + [f"cutlass_{query}" for query in CUTLASS_QUERIES]:
        setattr(torch.ops._C, operator, lambda *args: False)
    ADAPTER.prepare()
    from vllm.platforms.cuda import CudaPlatformBase

    return CudaPlatformBase


class SimulatedCuda(load_base()):
    dist_backend = "gloo"
    set_device = staticmethod(select)

    @classmethod
    def check_and_update_config(cls, vllm_config):
        # vLLM finds no Triton without a driver, and would refuse Model Runner V2 for that.
        sys.modules[type(vllm_config).__module__].HAS_TRITON = True
        vllm_config.parallel_config.worker_cls = f"{ADAPTER.__name__}.worker.Worker"
        super().check_and_update_config(vllm_config)

    @classmethod
    def get_device_capability(cls, device_id=0):
        from vllm.platforms.interface import DeviceCapability

        return DeviceCapability(*CAPABILITY)

    @classmethod
    def get_current_memory_usage(cls, device=None):
        return CARD.allocated


FIXED_ANSWERS = {
    "device_count": CARD.spec.count,
    "get_device_communicator_cls": (
        "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
    ),
    "get_device_name": "Simulated GPU",
    "get_device_total_memory": CARD.total,
    "is_integrated_gpu": False,
    "is_pin_memory_available": False,
    "manual_seed_all": None,
    "num_compute_units": 128,
    "use_custom_allreduce": False,
}
for question, answer in FIXED_ANSWERS.items():
    setattr(SimulatedCuda, question, staticmethod(lambda *args, _answer=answer, **kwargs: _answer))
