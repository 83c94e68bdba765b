from vllm.utils import jit_monitor
from vllm.v1.worker.gpu import model_runner
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_spec

from ..runner_v2 import RunnerV2
from ..tensors import nothing
from ..worker import SimulatedWorker


class Runner(RunnerV2):
    num_speculative_steps = 0

    def get_kv_cache_spec(self):
        return get_kv_cache_spec(self.vllm_config)

    def output(self, req_ids, **fields):
        rows = {request: row for row, request in enumerate(req_ids)}
        return super().output(req_ids=req_ids, req_id_to_index=rows, **fields)


class Worker(SimulatedWorker):
    def init_device(self):
        model_runner.GPUModelRunner = Runner
        jit_monitor.activate = nothing
        super().init_device()
