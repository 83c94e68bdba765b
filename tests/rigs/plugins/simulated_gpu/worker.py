"""vLLM's GPU worker, given the simulated runner and driver."""

from contextlib import nullcontext

import torch
from vllm.compilation import decorators
from vllm.compilation.counter import compilation_counter
from vllm.utils import extensible_tensor
from vllm.utils.vmm_driver import VmmDriver
from vllm.v1.worker import gpu_worker

from .card import CARD, MIB
from .runner import Runner
from .tensors import answer_memory_queries, nothing, on_the_card

CUDA_ERROR_OUT_OF_MEMORY = 2


class Driver(VmmDriver):
    """The virtual-memory calls under the extensible KV cache."""

    ensure_context = free_reserved = map = set_access = unmap = nothing

    def __init__(self):
        self.sizes = [None]  # A handle is an index, and zero is not a handle.

    def granularity(self, *args):
        return 2 * MIB

    def reserve(self, *args):
        return self.granularity()

    def error_string(self, code):
        return "out of memory"

    def create(self, size, *args):
        if size > CARD.free:
            self._check(CUDA_ERROR_OUT_OF_MEMORY)
        CARD.mapped += size
        self.sizes.append(size)
        return len(self.sizes) - 1

    def release(self, handle):
        CARD.mapped -= self.sizes[handle]


def never_compile(model_class):
    compilation_counter.num_models_seen += 1  # Otherwise vLLM warns that the model cannot be compiled.
    return True


def unbacked_bytes(pointer, size, device):
    return torch.empty(size, dtype=torch.uint8, device="meta")


class Worker(gpu_worker.Worker):
    _maybe_activate_jit_monitor = nothing
    _validate_triton = nothing

    def init_device(self):
        driver = Driver()
        answer_memory_queries()
        vars(extensible_tensor).update(get_vmm_driver=lambda: driver, uint8_tensor_from_ptr=unbacked_bytes)
        vars(gpu_worker).update(kernel_warmup=nothing, vmm_unavailable_reason=nothing)
        decorators._should_ignore_torch_compile = never_compile
        with on_the_card():
            super().init_device()

    def _make_model_runner(self):
        return Runner(self.vllm_config, self.device)

    def _scoped_allocator_max_split(self, **options):
        return nullcontext()

    def compile_or_warm_up_model(self):
        result = super().compile_or_warm_up_model()
        self.model_runner.warm = True
        return result

    def extend_kv_cache(self, *args, **kwargs):
        CARD.reach("extend")
        return super().extend_kv_cache(*args, **kwargs)
