"""A model's dimensions, read from its `config.json`."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

Config = Mapping[str, Any]
MOST_LAYERS = 4096

# Decoder families whose memory follows from the keys read here. Any other is estimated too, but called uncertain.
_FAMILIES = re.compile(
    r"(llama|mistral\d?|ministral\d?|mixtral|qwen[23](_\d)?(_moe|_vl|_vl_moe|_next)?|gemma[23]?|phi3|deepseek_v[23]"
    r"|kimi_k2|gpt_oss|glm4(_moe)?|granite(moe|moehybrid)?|olmo[23e]?|cohere2?|smollm3|nemotron_h|bamba|mamba2|seed_oss)"
    r"(_text)?"
)
_UNMODELLED_KEYS = """num_kv_shared_layers attention_chunk_size index_topk is_encoder_decoder block_configs
    cross_attention_layers global_head_dim dual_chunk_attention_config compress_ratios linear_attn_config"""
_LENGTH_KEYS = """max_position_embeddings n_positions max_seq_len seq_length max_target_positions max_sequence_length
    max_seq_length seq_len"""
_ROPE_KEYS = ("rope_scaling", "rope_parameters")
_EXPERT_PERIOD_KEYS = ("decoder_sparse_step", "interleave_moe_layer_step", "expert_layer_period")
# What the `transformers` config classes fill in when a checkpoint leaves it out.
_CLASS_DEFAULTS: dict[str, Config] = {
    "gemma": {"tie_word_embeddings": True},
    "gemma2": {"tie_word_embeddings": True, "sliding_window_pattern": 2},
    "gemma3_text": {
        "tie_word_embeddings": True,
        "sliding_window_pattern": 6,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "head_dim": 256,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
    },
    "cohere": {"tie_word_embeddings": True},
    "cohere2": {"tie_word_embeddings": True, "sliding_window_pattern": 4},
}


class Layer(Enum):
    FULL = "full attention"
    SLIDING = "sliding-window attention"
    STATE = "Mamba or linear attention"
    NO_CACHE = "feed-forward only"


@dataclass(frozen=True)
class Vision:
    hidden: int
    mlp_width: int
    layers: int
    patches_per_token: int
    fixed_tokens: int | None  # for each image, when every image is scaled to one size


@dataclass(frozen=True)
class Shape:
    layers: tuple[Layer, ...]
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    max_length: int | None = None
    yarn_length: int | None = None  # the limit before vLLM 0.30, for models that use YaRN
    default_length: int | None = None  # where vLLM defaults to less than the limit
    rope_scaled: bool = False  # whether the limit rests on a RoPE factor
    window: int | None = None
    latent: int = 0  # MLA keeps one vector of this size for each token
    attention_parameters: int = 0  # for each layer
    conv_state: int = 0  # elements for each request and state layer
    recurrent_state: int = 0
    state_parameters: int = 0
    state_in_float32: bool = False
    experts: int = 0
    active_experts: int = 0
    expert_mlp: int = 0
    shared_mlp: int = 0
    expert_layers: int = 0
    draft_layers: int = 0  # multi-token prediction layers, which load only for speculation
    gated: bool = True  # whether a feed-forward block has three matrices, not two
    tied: bool = False
    dtype_bytes: int = 2
    weight_bits: float | None = None  # including scales, when the checkpoint is quantized
    only_experts_quantized: bool = False
    fp8_cache: bool = False
    vision: Vision | None = None
    unmodelled: tuple[str, ...] = ()

    def count(self, kind: Layer) -> int:
        return self.layers.count(kind)

    def splits_over(self, ranks: int) -> bool:
        return self.heads % ranks == 0 and (self.kv_heads % ranks == 0 or ranks % self.kv_heads == 0)


def _int(config: Config, *keys: str, default: int = 0) -> int:
    values = (config.get(key) for key in keys)
    return next((int(v) for v in values if isinstance(v, int | float) and 1 <= v < 2**40), default)


def _section(config: Config, *keys: str) -> Config:
    return next((config[key] for key in keys if isinstance(config.get(key), dict)), {})


def _layers(text: Config, count: int, window: int | None) -> tuple[list[Layer], list[str]]:
    attention = Layer.SLIDING if window else Layer.FULL
    names = {
        "full_attention": Layer.FULL,
        "attention": Layer.FULL,
        "*": Layer.FULL,
        "sliding_attention": attention,
        "linear_attention": Layer.STATE,
        "mamba": Layer.STATE,
        "M": Layer.STATE,
        "-": Layer.NO_CACHE,
        "E": Layer.NO_CACHE,
    }
    listed = text.get("layer_types") or text.get("layers_block_type") or text.get("hybrid_override_pattern")
    if isinstance(listed, list | str):
        kinds = [str(kind) for kind in listed[:count]]
        unknown = [f"{kind} layers" for kind in Counter(kinds) if kind not in names]
        return [names.get(kind, Layer.FULL) for kind in kinds], unknown
    if isinstance(indices := text.get("attn_layer_indices"), list):
        return [Layer.FULL if index in indices else Layer.STATE for index in range(count)], []
    for key, others in (("full_attention_interval", Layer.STATE), ("sliding_window_pattern", attention)):
        if period := _int(text, key):
            return [others if (index + 1) % period else Layer.FULL for index in range(count)], []
    return [Layer.STATE if text.get("model_type") == "mamba2" else attention] * count, []


def _lengths(text: Config) -> dict[str, Any]:
    stated = [limit for key in _LENGTH_KEYS.split() if (limit := _int(text, key))]
    length = _int(text, "model_max_length") or min(stated, default=None)
    rope = _section(text, *_ROPE_KEYS)
    kind, factor = rope.get("rope_type") or rope.get("type"), rope.get("factor")
    lengths: dict[str, Any] = {"max_length": length}
    lengths["rope_scaled"] = kind != "llama3" and any("factor" in str(text.get(key)) for key in _ROPE_KEYS)
    if kind in ("longrope", "su"):
        lengths["default_length"] = _int(text, "original_max_position_embeddings") or None
    elif length and isinstance(factor, int | float) and 0 < factor < 1e6 and "gemma3" not in str(text["model_type"]):
        if kind == "yarn":
            lengths["yarn_length"] = int(_int(rope, "original_max_position_embeddings", default=length) * factor)
        elif kind not in ("llama3", "deepseek_yarn", "deepseek_llama_scaling"):
            lengths["max_length"] = int(length * factor)
    return lengths


def _attention(text: Config, hidden: int, heads: int, kv_heads: int, head_dim: int) -> dict[str, Any]:
    if rank := _int(text, "kv_lora_rank"):
        rope, plain, value = (_int(text, key) for key in ("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"))
        query_rank, query = _int(text, "q_lora_rank"), heads * (plain + rope)
        parameters = query_rank * (hidden + query) if query_rank else hidden * query
        parameters += hidden * (rank + rope) + rank * heads * (plain + value) + heads * value * hidden
        return {"latent": rank + rope, "attention_parameters": parameters}
    query_sized = 3 if text.get("attn_output_gate") else 2
    return {"attention_parameters": hidden * head_dim * (query_sized * heads + 2 * kv_heads)}


def _state(text: Config, hidden: int) -> dict[str, Any]:
    if heads := _int(text, "linear_num_value_heads"):  # gated delta net
        state_size = _int(text, "linear_key_head_dim")
        inner = heads * _int(text, "linear_value_head_dim")
        channels = inner + 2 * _int(text, "linear_num_key_heads") * state_size
    else:  # Mamba2
        state_size = _int(text, "ssm_state_size", "mamba_d_state", "state_size")
        inner = _int(text, "mamba_num_heads", "mamba_n_heads") * _int(text, "mamba_head_dim", "mamba_d_head")
        inner = inner or hidden * _int(text, "mamba_expand", "expand", default=2)
        channels = inner + 2 * _int(text, "n_groups", "mamba_n_groups", default=1) * state_size
    kernel = _int(text, "linear_conv_kernel_dim", "conv_kernel", "mamba_d_conv", default=4)
    stated = text.get("mamba_ssm_dtype") or text.get("mamba_ssm_cache_dtype")
    return {
        "conv_state": (kernel - 1) * channels,
        "recurrent_state": inner * state_size,
        "state_parameters": hidden * (channels + 2 * inner),
        "state_in_float32": stated == "float32" or (not stated and text["model_type"] == "nemotron_h"),
    }


def _experts(text: Config, layers: int, mlp: int) -> dict[str, Any]:
    experts = _int(text, "num_experts", "num_local_experts", "n_routed_experts")
    if experts < 2:
        return {}
    width = _int(text, "moe_intermediate_size", default=mlp)
    sparse = (layers - _int(text, "first_k_dense_replace")) // _int(text, *_EXPERT_PERIOD_KEYS, default=1)
    pattern = text.get("hybrid_override_pattern")
    return {
        "experts": experts,
        "active_experts": _int(text, "num_experts_per_tok", default=2),
        "expert_mlp": width,
        "shared_mlp": _int(text, "shared_expert_intermediate_size") or width * _int(text, "n_shared_experts"),
        "expert_layers": pattern.count("E") if isinstance(pattern, str) else max(0, sparse),
    }


def bits_for(method: str, details: Config) -> float | None:
    """Bits for each quantized weight, including its share of the scales."""
    groups = [group for group in _section(details, "config_groups").values() if isinstance(group, dict)]
    weights = _section(groups[0], "weights") if groups else details
    text = f"{method} {details.get('quant_algo', '')}".lower()
    if bits := _int(weights, "bits", "num_bits", "w_bit"):
        group = _int(weights, "group_size")
        return bits + ((16 if group > 16 else 8) + bits) / group if group else bits
    if "fp4" in text or "bitsandbytes" in text:
        return 8 if details.get("load_in_8bit") else 4.25 if "mxfp4" in text else 4.5
    return 8 if "fp8" in text or "int8" in text else None


def _vision(config: Config) -> Vision | None:
    tower = _section(config, "vision_config")
    if not tower:
        return None
    hidden = _int(tower, "embed_dim", "hidden_size", default=1024)
    width = _int(tower, "intermediate_size", default=4 * hidden) * (3 if tower.get("hidden_act") == "silu" else 2)
    layers = _int(tower, "depth", "num_hidden_layers", default=24)
    if merge := _int(tower, "spatial_merge_size"):
        return Vision(hidden, width, layers, merge**2, None)
    patches = max(1, _int(tower, "image_size", default=336) // _int(tower, "patch_size", default=14)) ** 2
    tokens = _int(config, "mm_tokens_per_image", "image_seq_length", default=patches)
    return Vision(hidden, width, layers, max(1, patches // tokens), tokens)


def read_shape(config: Config) -> Shape | None:
    """None when the config does not describe a transformer in terms that are understood here."""
    inner = _section(config, "text_config", "llm_config", "language_config") or config
    family = str(inner.get("model_type", ""))
    text = {**_CLASS_DEFAULTS.get(family, {}), **inner, "model_type": family}
    count = _int(text, "num_hidden_layers", "n_layer", "num_layers")
    hidden = _int(text, "hidden_size", "n_embd", "d_model")
    heads = _int(text, "num_attention_heads", "n_head", "num_heads")
    if not (0 < count <= MOST_LAYERS and hidden >= heads > 0):
        return None
    kv_heads = _int(text, "num_key_value_heads", default=1 if text.get("multi_query") else heads)
    head_dim = _int(text, "head_dim", "attention_head_dim", default=hidden // heads)
    mlp = _int(text, "intermediate_size", "ffn_dim", "n_inner", default=4 * hidden)
    # Qwen's configs state a window that is used only on request.
    windowed = text.get("use_sliding_window", not family.startswith("qwen"))
    window = (_int(text, "sliding_window") if windowed else 0) or None
    layers, unmodelled = _layers(text, count, window)
    unmodelled += [key for key in _UNMODELLED_KEYS.split() if text.get(key)]
    unmodelled += [f"the {key.removesuffix('_config')} encoder" for key in ("audio_config",) if config.get(key)]
    if not _FAMILIES.fullmatch(family):
        unmodelled.append(f"the {family or 'unnamed'} architecture")
    quantization = _section(config, "quantization_config") or _section(text, "quantization_config")
    method = str(quantization.get("quant_method", ""))
    bits = bits_for(method, quantization)
    if quantization and not bits:
        unmodelled.append(f"{method or 'unnamed'} quantization")
    dtype = str(config.get("torch_dtype") or config.get("dtype") or text.get("torch_dtype") or text.get("dtype"))
    if (
        len(
            {
                bits_for(method, {"config_groups": {"": group}})
                for group in _section(quantization, "config_groups").values()
            }
        )
        > 1
    ):
        unmodelled.append("mixed precision")
    return Shape(
        layers=tuple(layers),
        hidden=hidden,
        mlp=mlp,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab=_int(text, "vocab_size") or _int(config, "vocab_size", default=32000),
        window=window,
        draft_layers=_int(text, "num_nextn_predict_layers", "mtp_num_hidden_layers"),
        gated=family != "nemotron_h",
        tied=bool(config.get("tie_word_embeddings", text.get("tie_word_embeddings"))),
        dtype_bytes=4 if dtype == "float32" else 2,
        weight_bits=bits,
        only_experts_quantized=method == "mxfp4",
        fp8_cache=bool(quantization.get("kv_cache_quant_algo") or quantization.get("kv_cache_scheme")),
        vision=_vision(config),
        unmodelled=tuple(unmodelled),
        **_lengths(text),
        **_attention(text, hidden, heads, kv_heads, head_dim),
        **(_state(text, hidden) if Layer.STATE in layers else {}),
        **_experts(text, count, mlp),
    )
