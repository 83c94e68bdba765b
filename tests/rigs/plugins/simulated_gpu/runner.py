"""A model runner that builds the real model on the meta device and charges invented costs for running it.

Methods keep vLLM's names, because a diagnosis reads them from tracebacks.
"""

import time

import numpy
from tqdm import tqdm
from vllm.logger import init_logger
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.v1.outputs import LogprobsLists

from .card import CARD, GIB, MIB
from .sampler import Sampler
from .tensors import nothing, on_the_card

log = init_logger("vllm.simulated_gpu")
ANY_TOKEN = 1234
MOST_LOGPROBS = 20  # vLLM's default for --max-logprobs
STEP_SECONDS = 0.005  # A step takes time, so that requests overlap as they do on a real card.


class ShapesOnly(DummyModelLoader):
    load_weights = nothing


def any_logprobs(requests):
    """For each request, the sampled token and then the likeliest ones."""
    tokens = numpy.tile([ANY_TOKEN, *range(ANY_TOKEN, ANY_TOKEN + MOST_LOGPROBS)], (requests, 1))
    return LogprobsLists(tokens, numpy.full(tokens.shape, -1.0), numpy.ones(requests, int))


class Runner:
    """What all releases share. An adapter adds the KV cache and `execute_model`."""

    loaded_line = "Model loading took %.2f GiB memory and %.6f seconds"
    capture_label = "Capturing CUDA graphs (FULL)"
    is_pooling_model = False
    maybe_remove_all_loras = reset_mm_cache = shutdown = take_draft_token_ids = nothing

    def __init__(self, config, device):
        vars(self).update({name: part for name, part in vars(config).items() if name.endswith("_config")})
        self.vllm_config = config
        self.device = device
        self.max_model_len = self.model_config.max_model_len
        self.max_num_reqs = self.scheduler_config.max_num_seqs
        self.max_num_tokens = self.scheduler_config.max_num_batched_tokens
        self.sampler = Sampler(self.model_config.get_vocab_size())
        self.serving = False
        self.prompt_lengths = {}

    def get_model(self):
        return self.model

    def get_supported_tasks(self):
        return ("generate",)

    def load_model(self, **options):
        log.info("Loading model from scratch...")
        began, before = time.monotonic(), CARD.allocated
        self.load_config.device = "meta"
        with on_the_card():
            self.model = ShapesOnly(self.load_config).load_model(self.vllm_config, self.model_config)
        self.model_memory_usage = CARD.allocated - before
        log.info(self.loaded_line, self.model_memory_usage / GIB, time.monotonic() - began)

    def forward_bytes(self, tokens):
        text = self.model_config.hf_text_config
        mlp = 3 * text.intermediate_size / self.parallel_config.tensor_parallel_size
        return 2 * tokens * (mlp + 4 * text.hidden_size) * CARD.spec.forward_factor

    def _dummy_run(self, num_tokens, **options):
        """In place of the hidden states to sample from, this returns how many there are."""
        with CARD.borrow(self.forward_bytes(num_tokens)):
            return None, min(num_tokens, self.max_num_reqs)

    def _dummy_sampler_run(self, hidden_states):
        self.sampler(hidden_states)

    def profile_run(self, **options):
        CARD.reach("profile")
        _, requests = self._dummy_run(self.max_num_tokens)
        self._dummy_sampler_run(requests)
        self.sampler.factor = CARD.spec.warmup_factor

    def capture_sizes(self):
        graphs = self.compilation_config
        return (graphs.cudagraph_capture_sizes or []) if graphs.cudagraph_mode else []

    def capture_model(self):
        CARD.reach("capture")
        before = CARD.allocated
        for _ in tqdm(self.capture_sizes(), desc=self.capture_label, mininterval=0):
            CARD.take(int(CARD.spec.graph_mib * MIB))
        taken = CARD.allocated - before
        log.info("Graph capturing finished in 0 secs, took %.2f GiB", taken / GIB)
        return taken

    def prompt_of(self, new_request):
        return new_request.prompt_token_ids

    def forward(self, step):
        """Run one of the scheduler's steps. Returns each request's new tokens: none while its prompt is being read."""
        for finished in step.finished_req_ids:
            self.prompt_lengths.pop(finished, None)
        running = step.scheduled_cached_reqs
        computed = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        for new in step.scheduled_new_reqs:
            computed[new.req_id] = new.num_computed_tokens
            self.prompt_lengths[new.req_id] = len(self.prompt_of(new))
        if step.total_num_scheduled_tokens == 0:
            return {}
        cost = self.forward_bytes(step.total_num_scheduled_tokens)
        if self.serving:
            CARD.reach("serve")
            cost *= CARD.spec.serving_factor
            time.sleep(STEP_SECONDS)
        with CARD.borrow(cost):
            return {
                request: [ANY_TOKEN] * (computed[request] + tokens >= self.prompt_lengths[request])
                for request, tokens in step.num_scheduled_tokens.items()
            }
