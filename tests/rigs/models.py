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
}  # fmt: skip


def write_model(parent, shape, name=None, **changes):
    folder = Path(parent) / (name or shape)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SHAPES[shape] | changes))
    return folder
