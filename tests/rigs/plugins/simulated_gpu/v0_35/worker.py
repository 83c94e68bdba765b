import torch
from vllm.utils import extensible_tensor, torch_utils
from vllm.utils.vmm_driver import VmmDriver
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.extensible_kv_cache import ExtensibleKVCache
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.utils import allocate_kv_cache

from ..card import CARD, MIB
from ..runner_v2 import RunnerV2
from ..tensors import nothing
from ..worker import SimulatedWorker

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
        if not CARD.map(size):
            self._check(CUDA_ERROR_OUT_OF_MEMORY)
        self.sizes.append(size)
        return len(self.sizes) - 1

    def release(self, handle):
        CARD.map(-self.sizes[handle])


def unbacked_bytes(pointer, size, device):
    return torch.empty(size, dtype=torch.uint8, device="meta")


class Runner(RunnerV2):
    extensible_kv_cache = None

    def get_kv_cache_layer_configs(self):
        return get_kv_cache_layer_configs(self.vllm_config)

    def profile_cudagraph_memory(self):
        return 0 if self.cache_config.enable_extensible_kv_cache else super().profile_cudagraph_memory()

    def allocate_kv_cache(self, *placement):
        if not self.cache_config.enable_extensible_kv_cache:
            return super().allocate_kv_cache(*placement)
        self.extensible_kv_cache = ExtensibleKVCache(*placement)
        self.extensible_kv_cache.committed_views = nothing
        return allocate_kv_cache(*placement, allocate=self.extensible_kv_cache.allocate)


class Worker(SimulatedWorker):
    _maybe_activate_jit_monitor = _validate_triton = nothing

    def init_device(self):
        driver = Driver()
        vars(extensible_tensor).update(get_vmm_driver=lambda: driver, uint8_tensor_from_ptr=unbacked_bytes)
        torch_utils._aux_stream = object()  # Gated delta net layers ask for a second CUDA stream when they are built.
        gpu_worker.vmm_unavailable_reason = nothing
        super().init_device()

    def _make_model_runner(self):
        return Runner(self.vllm_config, self.device)

    def extend_kv_cache(self, *args, **kwargs):
        CARD.reach("extend")
        return super().extend_kv_cache(*args, **kwargs)
