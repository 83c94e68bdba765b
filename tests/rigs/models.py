"""The dimensions of public models, for folders that hold a config and no weights."""

import json
from pathlib import Path


def decoder(family, layers, hidden, mlp, heads, kv_heads, head_dim, vocab, length, **extra):
    return {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "torch_dtype": "bfloat16",
        "hidden_act": "silu",
        "tie_word_embeddings": False,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "vocab_size": vocab,
        "max_position_embeddings": length,
        **extra,
    }


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
DELTA_NET = {
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
SHAPES = {
    "qwen3-0.6b": decoder("Qwen3", 28, 1024, 3072, 16, 8, 128, 151936, 40960, tie_word_embeddings=True),
    "qwen3-4b": decoder("Qwen3", 36, 2560, 9728, 32, 8, 128, 151936, 262144, tie_word_embeddings=True),
    "qwen3-8b": decoder("Qwen3", 36, 4096, 12288, 32, 8, 128, 151936, 40960),
    "qwen3-8b-awq": decoder("Qwen3", 36, 4096, 12288, 32, 8, 128, 151936, 40960, quantization_config=AWQ),
    "qwen3-14b": decoder("Qwen3", 40, 5120, 17408, 40, 8, 128, 151936, 40960),
    "qwen3-32b": decoder("Qwen3", 64, 5120, 25600, 64, 8, 128, 151936, 40960),
    "qwen3-32b-awq": decoder("Qwen3", 64, 5120, 25600, 64, 8, 128, 151936, 40960, quantization_config=AWQ),
    "llama-8b": decoder("Llama", 32, 4096, 14336, 32, 8, 128, 128256, 131072),
    "llama-70b": decoder("Llama", 80, 8192, 28672, 64, 8, 128, 128256, 131072),
    "qwen3-30b-moe": decoder(
        "Qwen3Moe", 48, 2048, 6144, 32, 4, 128, 151936, 40960,
        model_type="qwen3_moe", num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768,
    ),
    "gemma2-9b": decoder(
        "Gemma2", 42, 3584, 14336, 16, 8, 256, 256000, 8192,
        sliding_window=4096, tie_word_embeddings=True,
        hidden_act="gelu_pytorch_tanh", hidden_activation="gelu_pytorch_tanh",
    ),
    "hybrid-9b": decoder(
        "Qwen3Next", 32, 4096, 12288, 16, 4, 256, 248320, 262144, model_type="qwen3_next", num_experts=0, **DELTA_NET,
    ),
    "hybrid-80b-moe": decoder(
        "Qwen3Next", 48, 2048, 5120, 16, 2, 256, 151936, 262144, model_type="qwen3_next", **DELTA_NET,
        num_experts=512, num_experts_per_tok=10, moe_intermediate_size=512, shared_expert_intermediate_size=0,
    ),
    "mla-16b-moe": decoder(
        "DeepseekV2", 27, 2048, 10944, 16, 16, 128, 102400, 163840, model_type="deepseek_v2",
        kv_lora_rank=512, q_lora_rank=None, qk_rope_head_dim=64, qk_nope_head_dim=128, v_head_dim=128,
        n_routed_experts=64, num_experts_per_tok=6, moe_intermediate_size=1408, first_k_dense_replace=0,
    ),
    "vision-7b": decoder(
        "Qwen2", 28, 3584, 18944, 28, 4, 128, 152064, 128000,
        architectures=["Qwen2_5_VLForConditionalGeneration"], model_type="qwen2_5_vl",
        vision_config={
            "depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "hidden_act": "silu", "num_heads": 16,
            "out_hidden_size": 3584, "patch_size": 14, "spatial_merge_size": 2,
        },
    ),
}  # fmt: skip


def write_model(parent, shape, name=None, **changes):
    folder = Path(parent) / (name or shape)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SHAPES[shape] | changes))
    return folder


def write_hub_model(cache, name, shape):
    """As the hub's cache would hold it. The commit is made up."""
    repository, commit = Path(cache) / f"models--{name.replace('/', '--')}", "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    return write_model(repository / "snapshots", shape, commit)
