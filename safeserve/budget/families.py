"""The families of models whose memory is modelled. The tests check each row against the official vLLM."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from safeserve.budget import attention, feed_forward, layer_kinds, states
from safeserve.budget.config import Config
from safeserve.budget.parts import Block, Kind

Describe = Callable[[Config, Kind, int], Block]


@dataclass(frozen=True)
class Family:
    summary: str  # for the manual
    attention: Describe = attention.grouped
    feed_forward: Describe = feed_forward.dense
    state: Callable[[Config], Block] | None = None
    kinds: Callable[[Config, int], list[Kind]] = layer_kinds.usual
    state_beside_attention: bool = False  # every layer has both
    # What the family's config class fills in when a checkpoint leaves it out.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # Where the family's checkpoints name a module otherwise.
    renames: Mapping[str, str] = field(default_factory=dict)
    # Other names under which it runs: of a multimodal wrapper, or of another family's class.
    aliases: tuple[str, ...] = ()


def _with_defaults(family: Family, **defaults: Any) -> Family:
    return replace(family, defaults={**family.defaults, **defaults})


_DENSE = Family("Full or sliding-window attention")
_TIED = _with_defaults(_DENSE, tie_word_embeddings=True)
_MISTRAL = replace(_DENSE, aliases=("mistral3", "pixtral"))
_QWEN = _with_defaults(_DENSE, use_sliding_window=False)
_MOE = Family("Full or sliding-window attention, with experts", feed_forward=feed_forward.experts)
_QWEN_MOE = replace(_MOE, defaults=_QWEN.defaults, renames={"shared_experts": "shared_expert"})
_MIXTRAL = replace(_MOE, renames={"mlp": "block_sparse_moe"})
_MIMO = Family(
    "Sliding and global layers with different heads", attention.mimo, feed_forward.experts, kinds=layer_kinds.mimo
)
_MLA = Family("MLA", attention.latent, feed_forward.experts)
_SPARSE = Family("Sparse MLA with an indexer's cache", attention.sparse_latent, feed_forward.experts)
_DELTA_NET = Family(
    "Gated delta net with attention",
    attention.gated,
    feed_forward.experts,
    states.delta_net,
    defaults={"full_attention_interval": 4},
    renames=_QWEN_MOE.renames,
)
_LFM2 = Family(
    "Short convolutions with attention",
    feed_forward=feed_forward.lfm2,
    state=states.short_convolution,
    defaults={"tie_word_embeddings": True},
    renames={"mlp": "feed_forward", "o_proj": "out_proj"},
)
_ENCODER = Family("An encoder, which has no cache", attention.bidirectional, feed_forward.ungated)

# By the `model_type` of the config, or of its `text_config`.
FAMILIES = {
    **dict.fromkeys(["llama", "phi3", "granite", "glm4", "seed_oss", "olmo2", "olmo3"], _DENSE),
    "mistral": _with_defaults(_MISTRAL, sliding_window=4096),
    "ministral3": _MISTRAL,
    **dict.fromkeys(["qwen2", "qwen2_vl", "qwen2_5_vl"], _QWEN),
    **dict.fromkeys(["qwen3", "qwen3_vl"], _with_defaults(_QWEN, head_dim=128)),
    **dict.fromkeys(["cohere", "smollm3"], _TIED),
    "gemma": _with_defaults(_TIED, head_dim=256),
    "cohere2": _with_defaults(_TIED, sliding_window_pattern=4, sliding_window=4096),
    "gemma2": _with_defaults(_TIED, sliding_window_pattern=2, sliding_window=4096, head_dim=256),
    "gemma3": _with_defaults(
        _TIED,
        sliding_window_pattern=6,
        sliding_window=4096,
        vocab_size=262208,
        max_position_embeddings=131072,
        head_dim=256,
        num_attention_heads=8,
        num_key_value_heads=4,
    ),
    **dict.fromkeys(["glm4_moe", "olmoe", "gpt_oss"], _MOE),
    **dict.fromkeys(["qwen2_moe", "qwen3_moe", "qwen3_vl_moe"], _QWEN_MOE),
    **dict.fromkeys(["mixtral", "granitemoe", "minimax_m2"], _MIXTRAL),
    "gemma4": Family(
        "Sliding and global layers with different heads; shared caches; per-layer embeddings",
        attention.gemma4,
        feed_forward.gemma4,
        defaults={
            "tie_word_embeddings": True,
            "sliding_window_pattern": 6,
            "sliding_window": 512,
            "global_head_dim": 512,
        },
        renames={"mlp.experts": "experts"},
    ),
    **dict.fromkeys(["mimo_v2_flash", "mimo_v2"], _MIMO),
    "nemotron-nas": Family(
        "Layers of different sizes, some without attention",
        attention.searched,
        feed_forward.searched,
        aliases=("decilm",),
    ),
    "llama4": Family(
        "Chunked attention",
        feed_forward=feed_forward.llama4,
        kinds=layer_kinds.llama4,
        defaults={"attention_chunk_size": 8192},
        renames={"mlp": "feed_forward", "shared_experts": "shared_expert"},
    ),
    **dict.fromkeys(["deepseek_v2", "deepseek_v3"], _MLA),
    "glm4_moe_lite": _with_defaults(_MLA, num_nextn_predict_layers=1),
    "kimi_k2": replace(_MLA, aliases=("deepseek_v3", "kimi_k25")),
    **dict.fromkeys(["deepseek_v32", "glm_moe_dsa"], _SPARSE),
    "deepseek_v4": Family("Compressed attention, in packed pages", attention.compressed, feed_forward.experts),
    "qwen3_next": _with_defaults(_DELTA_NET, num_nextn_predict_layers=1),
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe"], _DELTA_NET),
    "nemotron_h": Family(
        "Mamba with attention; latent experts",
        feed_forward=feed_forward.nemotron,
        state=states.mamba,
        defaults={"mamba_ssm_cache_dtype": "float32", "position_embedding_type": "nope"},
        renames=dict.fromkeys(["self_attn", "mamba", "mlp"], "mixer"),
    ),
    "granitemoehybrid": Family(
        "Mamba with attention",
        feed_forward=feed_forward.granite,
        state=states.mamba,
        renames={"mlp.shared_experts": "shared_mlp", "mlp.experts": "block_sparse_moe.experts"},
    ),
    "falcon_h1": Family(
        "Mamba with attention", state=states.mamba, state_beside_attention=True, renames={"mlp": "feed_forward"}
    ),
    "mamba2": Family(
        "Mamba alone", feed_forward=feed_forward.nothing, state=states.mamba, kinds=layer_kinds.all_states
    ),
    "lfm2": _with_defaults(_LFM2, block_auto_adjust_ff_dim=True),
    "lfm2_moe": replace(_LFM2, feed_forward=feed_forward.experts),
    "kimi_linear": Family(
        "Kimi delta attention with MLA; latent experts",
        attention.latent,
        feed_forward.experts,
        states.kimi_delta,
        layer_kinds.kimi,
        renames={"mlp.experts": "block_sparse_moe.experts", "mlp.shared": "block_sparse_moe.shared"},
        aliases=("kimi_k3",),
    ),
    **dict.fromkeys(["bert", "roberta", "xlm-roberta"], _ENCODER),
    "modernbert": replace(_ENCODER, feed_forward=feed_forward.dense),
    "whisper": Family(
        "An audio encoder, and a cache of its output",
        attention.with_cross_attention,
        feed_forward.ungated,
        defaults={"tie_word_embeddings": True},
    ),
}


def nearest_family(text: Config) -> Family:
    """A guess for a model that has no row, from the keys that it has."""
    state = states.delta_net if text.values.get("linear_num_value_heads") else states.mamba
    return replace(_MLA if text.values.get("kv_lora_rank") else _MOE, state=state)
