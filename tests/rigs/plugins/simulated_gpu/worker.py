"""vLLM's GPU worker, without what needs a driver or a compiler. An adapter gives it a runner."""

from contextlib import nullcontext

from vllm.compilation import compiler_interface, decorators
from vllm.compilation.counter import compilation_counter
from vllm.v1.worker import gpu_worker

from .tensors import answer_memory_queries, nothing, on_the_card


def never_compile(model_class):
    compilation_counter.num_models_seen += 1  # Otherwise vLLM warns that the model cannot be compiled.
    return True


class SimulatedWorker(gpu_worker.Worker):
    def init_device(self):
        answer_memory_queries()
        gpu_worker.kernel_warmup = compiler_interface.trigger_inductor_lazy_init = nothing
        decorators._should_ignore_torch_compile = never_compile
        with on_the_card():
            super().init_device()

    def _scoped_allocator_max_split(self, **options):
        return nullcontext()

    def compile_or_warm_up_model(self):
        result = super().compile_or_warm_up_model()
        self.model_runner.serving = True
        return result
