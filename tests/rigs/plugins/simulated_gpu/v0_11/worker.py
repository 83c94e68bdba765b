import torch
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, LogprobsLists, ModelRunnerOutput
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu_model_runner import GPUModelRunner

from .. import runner
from ..card import CARD
from ..tensors import nothing, on_the_card
from ..worker import SimulatedWorker


class Runner(runner.Runner):
    loaded_line = "Model loading took %.4f GiB and %.6f seconds"
    capture_label = "Capturing CUDA graphs (mixed prefill-decode, PIECEWISE)"
    get_kv_cache_spec = GPUModelRunner.get_kv_cache_spec
    _allocate_kv_cache_tensors = GPUModelRunner._allocate_kv_cache_tensors
    # What those two methods and vLLM's worker ask for, and the simulation has no use for.
    attention_chunk_size = None
    runner_only_attn_layers = ()
    _get_num_input_tokens = ensure_kv_transfer_shutdown = nothing

    @property
    def kv_cache_dtype(self):
        return self.model_config.dtype if self.cache_config.cache_dtype == "auto" else torch.uint8

    def load_model(self, **options):
        runner.log.info("Starting to load model %s...", self.model_config.model)
        super().load_model()

    def _dummy_sampler_run(self, hidden_states):
        try:
            self.sampler(hidden_states)
        except torch.OutOfMemoryError as error:
            raise RuntimeError(  # This release's own words.
                f"CUDA out of memory occurred when warming up sampler with {hidden_states} dummy requests. Please try "
                "lowering `max_num_seqs` or `gpu_memory_utilization` when initializing the engine."
            ) from error

    def initialize_kv_cache(self, kv_cache_config):
        CARD.reach("kv")
        with on_the_card():
            self.kv_caches = self._allocate_kv_cache_tensors(kv_cache_config)

    def execute_model(self, step, intermediate_tensors=None):
        if not (tokens := self.forward(step)):
            return EMPTY_MODEL_RUNNER_OUTPUT
        return ModelRunnerOutput(
            req_ids=list(tokens),
            req_id_to_index={request: row for row, request in enumerate(tokens)},
            sampled_token_ids=list(tokens.values()),
            logprobs=LogprobsLists(*(array.tolist() for array in runner.any_logprobs(len(tokens)))),
            prompt_logprobs_dict={},
            pooler_output=[],
        )


class Worker(SimulatedWorker):
    def init_device(self):
        gpu_worker.GPUModelRunner = Runner
        super().init_device()
