import os

from vllm.platforms import CpuArchEnum
from vllm.platforms.cpu import CpuPlatform


class PlainCpu(CpuPlatform):
    import_kernels = staticmethod(lambda: None)
    # On x86 vLLM insists on triton-cpu; elsewhere it has a runner that does without.
    get_cpu_architecture = staticmethod(lambda: CpuArchEnum.OTHER)

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.parallel_config.worker_cls = "plain_cpu.kernels.CPUWorker"
        os.environ.update(VLLM_CPU_OMP_THREADS_BIND="nobind")
        super().check_and_update_config(vllm_config)
