"""A config for each modelled family. The keys are those of real checkpoints; the dimensions are made up."""

import json
from pathlib import Path

BASE = {
    "torch_dtype": "bfloat16",
    "tie_word_embeddings": False,
    "num_hidden_layers": 12,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 65536,
    "max_position_embeddings": 65536,
    "rms_norm_eps": 1e-6,
}


def model(model_type, architecture, **keys):
    architecture += "" if "For" in architecture or architecture.endswith("Model") else "ForCausalLM"
    config = BASE | {"model_type": model_type, "architectures": [architecture]} | keys
    return {key: value for key, value in config.items() if value is not ...}


def with_vision(model_type, architecture, text, vision, **keys):
    text = {key: value for key, value in text.items() if key != "architectures"}
    outer = {"model_type": model_type, "architectures": [f"{architecture}ForConditionalGeneration"]}
    outer |= {"torch_dtype": "bfloat16", "tie_word_embeddings": text["tie_word_embeddings"]}
    return outer | {"text_config": text, "vision_config": vision} | keys


def repeat(*pattern):
    return list(pattern) * (BASE["num_hidden_layers"] // len(pattern))


FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
# fmt: off
GEMMA = {"head_dim": 256, "tie_word_embeddings": True, "sliding_window": 1024}
QWEN_EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 1024}
MIXTRAL_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 2048}
DEEPSEEK_EXPERTS = {
    "n_routed_experts": 32, "n_shared_experts": 1, "num_experts_per_tok": 4, "moe_intermediate_size": 1024,
    "first_k_dense_replace": 2, "n_group": 1, "topk_group": 1, "norm_topk_prob": True, "routed_scaling_factor": 2.5,
    "topk_method": "noaux_tc", "scoring_func": "sigmoid", "hidden_act": "silu", "num_nextn_predict_layers": 1,
}
MLA = {
    "kv_lora_rank": 512, "q_lora_rank": 1024, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
    "num_attention_heads": 64, "num_key_value_heads": 64,
}
INDEXER = {"index_head_dim": 128, "index_n_heads": 32, "index_topk": 2048}
DELTA_NET = {
    "head_dim": 256, "num_key_value_heads": 2, "layer_types": repeat(LINEAR, LINEAR, LINEAR, FULL),
    "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
MROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
QWEN3_5 = DELTA_NET | {
    "mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1, "attn_output_gate": True,
    "rope_parameters": MROPE | {"mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25},
}
MAMBA = {
    "mamba_n_heads": 64, "mamba_d_head": 64, "mamba_d_state": 128, "mamba_n_groups": 1, "mamba_d_conv": 4,
    "mamba_expand": 2,
}
NEMOTRON = {
    "head_dim": 128, "mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8,
    "conv_kernel": 4, "mlp_hidden_act": "relu2",
}
LFM2 = {"layer_types": repeat("conv", "conv", FULL), "conv_L_cache": 3, "conv_dim": 2048, "tie_word_embeddings": True}
GEMMA4 = GEMMA | {
    "layer_types": repeat(*[SLIDING] * 5, FULL), "global_head_dim": 512, "num_global_key_value_heads": 2,
    "num_key_value_heads": 8, "attention_k_eq_v": True, "hidden_size_per_layer_input": 0,
}
ENCODER = {"max_position_embeddings": 512, "num_key_value_heads": ..., "hidden_size": 1024, "intermediate_size": 4096}
QWEN_TOWER = {
    "depth": 8, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "out_hidden_size": 2048,
    "patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2, "deepstack_visual_indexes": [],
}
TOWER = {"num_hidden_layers": 8, "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
# Nemotron's searched models bring a config class of their own.
SEARCHED = """from types import SimpleNamespace as Keys
from transformers import PretrainedConfig

class Config(PretrainedConfig):
    model_type = "nemotron-nas"

    def __init__(self, block_configs=(), **keys):
        super().__init__(**keys)
        self.block_configs = [Keys(**{name: Keys(**part) for name, part in block.items()}) for block in block_configs]

    def to_dict(self):
        return super().to_dict() | {"block_configs": []}
"""

SHAPES = {
    "llama": model("llama", "Llama"),
    "mistral": model("mistral", "Mistral", sliding_window=4096),
    "ministral3": model(
        "ministral3", "Ministral3", head_dim=128, rope_parameters={"rope_type": "default", "rope_theta": 1e6}
    ),
    "qwen2": model("qwen2", "Qwen2", sliding_window=4096, use_sliding_window=False, tie_word_embeddings=True),
    "qwen3": model("qwen3", "Qwen3", head_dim=128),
    "phi3": model("phi3", "Phi3"),
    "granite": model("granite", "Granite"),
    "glm4": model("glm4", "Glm4", head_dim=128, pad_token_id=0),
    "seed_oss": model("seed_oss", "SeedOss", head_dim=128),
    "smollm3": model("smollm3", "SmolLM3", pad_token_id=0),
    "olmo2": model("olmo2", "Olmo2"),
    "olmo3": model("olmo3", "Olmo3", sliding_window=4096, layer_types=repeat(SLIDING, SLIDING, SLIDING, FULL)),
    "cohere": model("cohere", "Cohere", tie_word_embeddings=True),
    "cohere2": model("cohere2", "Cohere2", tie_word_embeddings=True, sliding_window=4096),
    "gemma": model("gemma", "Gemma", head_dim=256, tie_word_embeddings=True),
    "gemma2": model("gemma2", "Gemma2", **GEMMA),
    "gemma3_text": model("gemma3_text", "Gemma3", **GEMMA),
    "gemma4_text": model("gemma4_text", "Gemma4", **GEMMA4),
    "mixtral": model("mixtral", "Mixtral", **MIXTRAL_EXPERTS),
    "granitemoe": model("granitemoe", "GraniteMoe", **MIXTRAL_EXPERTS),
    "olmoe": model(
        "olmoe", "Olmoe", num_experts=8, num_experts_per_tok=2, intermediate_size=1024, num_key_value_heads=16
    ),
    "qwen2_moe": model("qwen2_moe", "Qwen2Moe", **QWEN_EXPERTS, shared_expert_intermediate_size=4096),
    "qwen3_moe": model("qwen3_moe", "Qwen3Moe", head_dim=128, **QWEN_EXPERTS, mlp_only_layers=[0]),
    "glm4_moe": model("glm4_moe", "Glm4Moe", head_dim=128, **DEEPSEEK_EXPERTS),
    "minimax_m2": model(
        "minimax_m2", "MiniMaxM2", head_dim=128, rotary_dim=64, scoring_func="sigmoid", **MIXTRAL_EXPERTS
    ),
    "gpt_oss": model(
        "gpt_oss", "GptOss", **MIXTRAL_EXPERTS, head_dim=64, sliding_window=128, layer_types=repeat(SLIDING, FULL),
        quantization_config={"quant_method": "mxfp4"},
    ),
    "nemotron-nas": model("nemotron-nas", "DeciLM", num_key_value_heads=None, block_configs=repeat(
        {"attention": {"n_heads_in_group": 4, "no_op": False}, "ffn": {"ffn_mult": 5.25, "no_op": False}},
        {"attention": {"n_heads_in_group": None, "no_op": True}, "ffn": {"ffn_mult": 1.0, "no_op": False}},
    ), hidden_act="silu", rope_theta=1e6, auto_map={"AutoConfig": "searched.Config"}, **{"searched.py": SEARCHED}),
    "llama4_text": model(
        "llama4_text", "Llama4", head_dim=128, attention_chunk_size=8192, num_local_experts=8, num_experts_per_tok=1,
        intermediate_size=2048, intermediate_size_mlp=4096, interleave_moe_layer_step=2,
    ),
    "mimo_v2_flash": model(
        "mimo_v2_flash", "MiMoV2Flash", **DEEPSEEK_EXPERTS | {"n_shared_experts": None, "first_k_dense_replace": ...},
        head_dim=192, v_head_dim=128, swa_head_dim=192, swa_v_head_dim=128, swa_num_attention_heads=16,
        swa_num_key_value_heads=8, sliding_window=128, sliding_window_size=128, partial_rotary_factor=0.334,
        hybrid_layer_pattern=repeat(0, 1, 1, 1, 1, 1), moe_layer_freq=[0] + [1] * 11, layernorm_epsilon=1e-5,
    ),
    "deepseek_v2": model(
        "deepseek_v2", "DeepseekV2",
        **MLA | DEEPSEEK_EXPERTS | {"q_lora_rank": None, "topk_method": "greedy", "num_nextn_predict_layers": ...},
    ),
    "deepseek_v3": model(
        "deepseek_v3", "DeepseekV3", **MLA, **DEEPSEEK_EXPERTS | {"n_routed_experts": 256}, quantization_config=FP8
    ),
    "kimi_k2": model("kimi_k2", "DeepseekV3", **MLA, **DEEPSEEK_EXPERTS),
    "glm4_moe_lite": model("glm4_moe_lite", "Glm4MoeLite", **MLA, **DEEPSEEK_EXPERTS),
    "deepseek_v32": model("deepseek_v32", "DeepseekV32", **MLA, **DEEPSEEK_EXPERTS, **INDEXER),
    "glm_moe_dsa": model("glm_moe_dsa", "GlmMoeDsa", **MLA, **DEEPSEEK_EXPERTS, **INDEXER, index_topk_freq=4),
    "deepseek_v4": model(
        "deepseek_v4", "DeepseekV4",
        **DEEPSEEK_EXPERTS | {"first_k_dense_replace": ..., "scoring_func": "sqrtsoftplus", "n_routed_experts": 384},
        **INDEXER | {"index_topk": 512}, head_dim=512, num_attention_heads=64, num_key_value_heads=1, q_lora_rank=1024,
        o_lora_rank=1024, o_groups=8, qk_rope_head_dim=64, sliding_window=128, compress_ratios=[0, 0, *[4, 128] * 5, 0],
        hc_mult=4, hc_eps=1e-6, hc_sinkhorn_iters=20, num_hash_layers=1, expert_dtype="fp4", swiglu_limit=10.0,
        compress_rope_theta=160000, rope_theta=10000, intermediate_size=...,
        quantization_config=FP8 | {"scale_fmt": "ue8m0"},
        rope_scaling={"type": "yarn", "factor": 16, "original_max_position_embeddings": 4096},
    ),
    "qwen3_next": model("qwen3_next", "Qwen3Next", **DELTA_NET, **QWEN_EXPERTS, shared_expert_intermediate_size=512),
    "nemotron_h": model("nemotron_h", "NemotronH", **NEMOTRON, hybrid_override_pattern="M-M-M*-M-M*-"),
    "nemotron_h, latent experts": model(
        "nemotron_h", "NemotronH", **NEMOTRON, **DEEPSEEK_EXPERTS | {"first_k_dense_replace": ...},
        hybrid_override_pattern="MEMEM*EMEM*E", mtp_hybrid_override_pattern="*E", moe_latent_size=512,
        moe_shared_expert_intermediate_size=2048,
    ),
    "granitemoehybrid": model(
        "granitemoehybrid", "GraniteMoeHybrid", **MAMBA, **MIXTRAL_EXPERTS, shared_intermediate_size=1024,
        layer_types=repeat(*["mamba"] * 5, "attention"), position_embedding_type="nope",
    ),
    "falcon_h1": model("falcon_h1", "FalconH1", **MAMBA, mamba_d_ssm=4096, head_dim=128),
    "mamba2": model(
        "mamba2", "Mamba2", num_heads=64, head_dim=64, state_size=128, n_groups=8, expand=2, conv_kernel=4,
        num_attention_heads=..., num_key_value_heads=..., intermediate_size=...,
    ),
    "lfm2": model("lfm2", "Lfm2", **LFM2, block_dim=2048, block_auto_adjust_ff_dim=True, block_multiple_of=256),
    "lfm2_moe": model("lfm2_moe", "Lfm2Moe", **LFM2, **QWEN_EXPERTS, num_dense_layers=2),
    "kimi_linear": model(
        "kimi_linear", "KimiLinear", **MLA | {"q_lora_rank": None}, mla_use_nope=True, num_experts=32,
        num_experts_per_token=4, num_shared_experts=1, moe_intermediate_size=1024, first_k_dense_replace=1,
        linear_attn_config={
            "full_attn_layers": [4, 8, 12], "kda_layers": [1, 2, 3, 5, 6, 7, 9, 10, 11], "head_dim": 128,
            "num_heads": 32, "short_conv_kernel_size": 4,
        },
    ),
    "qwen2_vl": model(
        "qwen2_vl", "Qwen2VLForConditionalGeneration", rope_scaling=MROPE,
        vision_config={"depth": 8, "embed_dim": 1280, "hidden_size": 2048, "num_heads": 16, "spatial_merge_size": 2},
    ),
    "qwen2_5_vl": model(
        "qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration", rope_scaling=MROPE,
        vision_config=QWEN_TOWER | {"hidden_act": "silu", "fullatt_block_indexes": [7]},
    ),
    "qwen3_vl": with_vision(
        "qwen3_vl", "Qwen3VL", model("qwen3_vl_text", "", head_dim=128, rope_scaling=MROPE), QWEN_TOWER
    ),
    "qwen3_vl_moe": with_vision(
        "qwen3_vl_moe", "Qwen3VLMoe",
        model("qwen3_vl_moe_text", "", head_dim=128, rope_scaling=MROPE, norm_topk_prob=True, **QWEN_EXPERTS),
        QWEN_TOWER,
    ),
    "qwen3_5": with_vision("qwen3_5", "Qwen3_5", model("qwen3_5_text", "", **QWEN3_5), QWEN_TOWER),
    "qwen3_5_moe": with_vision(
        "qwen3_5_moe", "Qwen3_5Moe",
        model("qwen3_5_moe_text", "", **QWEN3_5, **QWEN_EXPERTS, shared_expert_intermediate_size=512), QWEN_TOWER,
    ),
    "gemma3": with_vision(
        "gemma3", "Gemma3", model("gemma3_text", "", **GEMMA, rope_scaling={"rope_type": "linear", "factor": 8.0}),
        TOWER | {"image_size": 896, "patch_size": 14, "vision_use_head": False}, mm_tokens_per_image=256,
    ),
    "gemma4_text, experts": model(
        "gemma4_text", "Gemma4", **GEMMA4, enable_moe_block=True, num_experts=32, top_k_experts=4,
        moe_intermediate_size=512,
    ),
    "gemma4_text, shared cache": model(
        "gemma4_text", "Gemma4",
        **GEMMA4 | {"attention_k_eq_v": False, "num_global_key_value_heads": None, "hidden_size_per_layer_input": 256},
        num_kv_shared_layers=6, vocab_size_per_layer_input=65536, use_double_wide_mlp=True,
    ),
    "qwen3, reranker": model("qwen3", "Qwen3ForSequenceClassification", head_dim=128, num_labels=1),
    "bert": model("bert", "BertModel", **ENCODER),
    "roberta": model("roberta", "RobertaModel", **ENCODER),
    "xlm-roberta": model("xlm-roberta", "XLMRobertaForSequenceClassification", **ENCODER),
    "modernbert": model("modernbert", "ModernBertModel", **ENCODER),
    "whisper": {
        "model_type": "whisper", "architectures": ["WhisperForConditionalGeneration"], "torch_dtype": "float16",
        "d_model": 1024, "vocab_size": 51866, "num_mel_bins": 128, "max_source_positions": 1500,
        "max_target_positions": 448, "encoder_layers": 12, "encoder_attention_heads": 16, "encoder_ffn_dim": 4096,
        "decoder_layers": 4, "decoder_attention_heads": 16, "decoder_ffn_dim": 4096, "is_encoder_decoder": True,
    },
    "llama, AWQ": model("llama", "Llama", quantization_config={
        "quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True,
    }),
    "llama, ignore list": model("llama", "Llama", quantization_config={
        "quant_method": "compressed-tensors", "format": "pack-quantized",
        "ignore": ["lm_head", "re:.*self_attn.*", "model.layers.0.mlp.down_proj"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": {
            "num_bits": 4, "type": "int", "strategy": "group", "group_size": 128, "symmetric": True,
        }}},
    }),
    "llama, ModelOpt": model("llama", "Llama", **{"hf_quant_config.json": {
        "producer": {"name": "modelopt"},
        "quantization": {
            "quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head", "model.layers.1*"],
        },
    }}),
}
# fmt: on


def write_config(folder, config):
    """A key that names a file is written as that file."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    files = {name: content for name, content in config.items() if "." in name}
    files["config.json"] = {key: value for key, value in config.items() if key not in files}
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder
