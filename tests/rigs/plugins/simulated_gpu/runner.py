"""A model runner that builds the real model on the meta device and charges invented costs for running it.

Methods keep vLLM's names, because a diagnosis reads them from tracebacks.
"""

import time
from contextlib import nullcontext
from types import SimpleNamespace

import numpy
from tqdm import tqdm
from vllm.logger import init_logger
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.extensible_kv_cache import ExtensibleKVCache
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.gpu.kv_connector import NO_OP_KV_CONNECTOR
from vllm.v1.worker.utils import allocate_kv_cache

from .card import CARD, GIB, MIB
from .tensors import nothing, on_the_card

log = init_logger("vllm.simulated_gpu")
ANY_TOKEN = 1234
UNUSED_PARTS = """adaptive_verification extensible_kv_cache intermediate_tensors kernel_block_sizes kv_block_zeroer
    model_state rejection_sampler speculator"""
UNUSED_CALLS = """_init_kv_zero_meta get_draft_model maybe_remove_all_loras reset_encoder_cache reset_mm_cache shutdown
    take_draft_token_ids"""


class ShapesOnly(DummyModelLoader):
    load_weights = nothing


class Runner:
    decode_query_len = 1
    is_encoder_decoder = False
    is_last_pp_rank = True
    is_pooling_model = False
    kv_connector = NO_OP_KV_CONNECTOR

    def __init__(self, config, device):
        vars(self).update(dict.fromkeys(UNUSED_PARTS.split()))
        vars(self).update(dict.fromkeys(UNUSED_CALLS.split(), nothing))
        vars(self).update({name: part for name, part in vars(config).items() if name.endswith("_config")})
        self.vllm_config = config
        self.device = device
        self.attn_groups = []
        self.block_tables = SimpleNamespace(redirect_writes_to_null_block=False, clear_input_block_tables=nothing)
        self.eplb = SimpleNamespace(suppress=nullcontext)
        self.max_model_len = self.model_config.max_model_len
        self.max_num_reqs = self.scheduler_config.max_num_seqs
        self.max_num_tokens = self.scheduler_config.max_num_batched_tokens
        self.warm = False
        self.sampler_factor = 1
        self.prompt_lengths = {}
        self.pending = None

    def get_model(self):
        return self.model

    def get_supported_tasks(self):
        return ("generate",)

    def get_kv_cache_layer_configs(self):
        return get_kv_cache_layer_configs(self.vllm_config)

    def update_max_model_len(self, length):
        self.max_model_len = length

    def load_model(self, **options):
        log.info("Loading model from scratch...")
        began, before = time.monotonic(), CARD.allocated
        self.load_config.device = "meta"
        with on_the_card():
            self.model = ShapesOnly(self.load_config).load_model(self.vllm_config, self.model_config)
        self.model_memory_usage = CARD.allocated - before
        seconds = time.monotonic() - began
        log.info("Model loading took %.2f GiB memory and %.6f seconds", self.model_memory_usage / GIB, seconds)

    def forward_bytes(self, tokens):
        text = self.model_config.hf_text_config
        mlp = 3 * text.intermediate_size / self.parallel_config.tensor_parallel_size
        return 2 * tokens * (mlp + 4 * text.hidden_size) * CARD.spec.forward_factor

    def _dummy_run(self, num_tokens, **options):
        with CARD.borrow(self.forward_bytes(num_tokens)):
            return None, min(num_tokens, self.max_num_reqs)

    def _dummy_sampler_run(self, hidden_states):
        with CARD.borrow(16 * hidden_states * self.model_config.get_vocab_size() * self.sampler_factor):
            return

    def profile_run(self, **options):
        CARD.reach("profile")
        _, requests = self._dummy_run(self.max_num_tokens)
        self._dummy_sampler_run(requests)
        self.sampler_factor = CARD.spec.warmup_factor

    def capture_sizes(self):
        graphs = self.compilation_config
        return (graphs.cudagraph_capture_sizes or []) if graphs.cudagraph_mode else []

    def needs_cudagraph_capture(self):
        return bool(self.capture_sizes())

    def profile_cudagraph_memory(self):
        if self.cache_config.enable_extensible_kv_cache:
            return 0
        return int(len(self.capture_sizes()) * CARD.spec.graph_mib * MIB * CARD.spec.graph_estimate_ratio)

    def capture_model(self):
        CARD.reach("capture")
        before = CARD.allocated
        for _ in tqdm(self.capture_sizes(), desc="Capturing CUDA graphs (FULL)", mininterval=0):
            CARD.take(int(CARD.spec.graph_mib * MIB))
        taken = CARD.allocated - before
        log.info("Graph capturing finished in 0 secs, took %.2f GiB", taken / GIB)
        return taken

    def initialize_kv_cache(self, kv_cache_config, extensible=False, **options):
        CARD.reach("kv")
        self.kv_cache_config = kv_cache_config
        placement = (kv_cache_config, self.device, self.cache_config.get_resolved_kv_cache_layout())
        if not extensible:
            with on_the_card():
                self.kv_caches_by_layer = allocate_kv_cache(*placement)
            return
        self.extensible_kv_cache = ExtensibleKVCache(*placement)
        self.extensible_kv_cache.committed_views = nothing
        self.kv_caches_by_layer = allocate_kv_cache(*placement, allocate=self.extensible_kv_cache.allocate)

    def execute_model(self, step, intermediate_tensors=None):
        for finished in step.finished_req_ids:
            self.prompt_lengths.pop(finished, None)
        running = step.scheduled_cached_reqs
        computed = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        for new in step.scheduled_new_reqs:
            computed[new.req_id] = new.num_computed_tokens
            self.prompt_lengths[new.req_id] = len(new.prefill_token_ids)
        if step.total_num_scheduled_tokens == 0:
            return EMPTY_MODEL_RUNNER_OUTPUT
        cost = self.forward_bytes(step.total_num_scheduled_tokens)
        if self.warm:
            CARD.reach("serve")
            cost *= CARD.spec.serving_factor
            time.sleep(0.005)  # A step takes time, so that requests overlap as they do on a real card.
        with CARD.borrow(cost):
            sampled = {
                request: [ANY_TOKEN] * (computed[request] + tokens >= self.prompt_lengths[request])
                for request, tokens in step.num_scheduled_tokens.items()
            }
        # The sampled token, then the twenty likeliest, for any request that asks for logprobs.
        tokens = numpy.tile([ANY_TOKEN, *range(ANY_TOKEN, ANY_TOKEN + 20)], (len(sampled), 1))
        logprobs = LogprobsLists(tokens, numpy.full(tokens.shape, -1.0), numpy.ones(len(sampled), int))
        self.pending = ModelRunnerOutput(
            req_ids=list(sampled), sampled_token_ids=list(sampled.values()), logprobs=logprobs
        )
        return None

    def sample_tokens(self, grammar_output):
        output = self.pending
        self.pending = None
        return output
