"""What vLLM calls Model Runner V2, the default on 0.30 and 0.35. It samples in a call of its own."""

from contextlib import nullcontext
from types import SimpleNamespace

from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput
from vllm.v1.worker.gpu.kv_connector import NO_OP_KV_CONNECTOR
from vllm.v1.worker.utils import allocate_kv_cache

from .card import CARD, MIB
from .runner import Runner, any_logprobs
from .tensors import nothing, on_the_card


class RunnerV2(Runner):
    decode_query_len = 1
    is_encoder_decoder = False
    is_last_pp_rank = True
    kv_connector = NO_OP_KV_CONNECTOR
    # What vLLM's worker asks for, and the simulation has no use for.
    attn_groups = ()
    adaptive_verification = intermediate_tensors = kernel_block_sizes = kv_block_zeroer = None
    model_state = rejection_sampler = speculator = None
    _init_kv_zero_meta = get_draft_model = reset_encoder_cache = nothing

    def __init__(self, config, device):
        super().__init__(config, device)
        self.block_tables = SimpleNamespace(redirect_writes_to_null_block=False, clear_input_block_tables=nothing)
        self.eplb = SimpleNamespace(suppress=nullcontext)
        self.unsampled = {}

    def update_max_model_len(self, length):
        self.max_model_len = length

    def needs_cudagraph_capture(self):
        return bool(self.capture_sizes())

    def profile_cudagraph_memory(self):
        return int(len(self.capture_sizes()) * CARD.spec.graph_mib * MIB * CARD.spec.graph_estimate_ratio)

    def initialize_kv_cache(self, kv_cache_config, **options):
        CARD.reach("kv")
        self.kv_cache_config = kv_cache_config
        # Here vLLM checks that a hybrid model has a block of state for each sequence.
        self.compilation_config.resolve_cudagraph_mode_and_sizes(
            AttentionCGSupport.ALWAYS, None, kv_cache_config=kv_cache_config, max_num_reqs=self.max_num_reqs
        )
        layout = self.cache_config.get_resolved_kv_cache_layout()
        self.kv_caches_by_layer = self.allocate_kv_cache(kv_cache_config, self.device, layout)

    def allocate_kv_cache(self, *placement):
        with on_the_card():
            return allocate_kv_cache(*placement)

    def prompt_of(self, new_request):
        return new_request.prefill_token_ids

    def execute_model(self, step, intermediate_tensors=None):
        self.unsampled = self.forward(step)
        return None if self.unsampled else EMPTY_MODEL_RUNNER_OUTPUT

    def sample_tokens(self, grammar_output):
        tokens, self.unsampled = self.unsampled, {}
        if not tokens:  # The step failed, and vLLM goes on to report why.
            return None
        if not self.serving:  # This runner is warmed up with real steps, so an OOM here has the frames of serving.
            self.sampler(len(tokens))
        return self.output(
            req_ids=list(tokens), sampled_token_ids=list(tokens.values()), logprobs=any_logprobs(len(tokens))
        )

    def output(self, **fields):
        return ModelRunnerOutput(**fields)
