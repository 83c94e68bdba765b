"""The questions that the oracle is asked: a fixed set whose answers are frozen, and random siblings of it."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

from .shapes import SHAPES

ANSWERS = Path(__file__).with_name("answers.json")
MTP = '--speculative-config {"method":"mtp","num_speculative_tokens":2}'
PER_LAYER = ("layer", "pattern", "ratios", "block_configs")  # Words in the keys that describe each layer.
# Beside each shape with no flags.
VARIATIONS = {
    "qwen3": [
        "-tp 8 --kv-cache-dtype fp8",
        "--dtype float32 --block-size 32",
        "--runner pooling",
        "--enable-lora --max-loras 4 --max-lora-rank 64 -tp 2",
    ],
    "qwen3_moe": ["--enable-lora --max-loras 2 --max-lora-rank 32 -tp 2"],
    "gemma2": [
        "--disable-hybrid-kv-cache-manager",
        "--no-async-scheduling",
        '--speculative-config {"method":"ngram","num_speculative_tokens":3}',
    ],
    "gemma4_text": ["-tp 4", "--kv-cache-dtype fp8"],
    "gpt_oss": ["--gpu L4"],
    "mimo_v2_flash": ["-tp 8"],
    "glm4_moe": [MTP],
    "deepseek_v3": [f"-tp 4 {MTP}", "--kv-cache-dtype fp8"],
    "deepseek_v32": ["--kv-cache-dtype fp8", "--kv-cache-dtype fp8 --gpu B200"],
    "glm_moe_dsa": [MTP],
    "deepseek_v4": [f"-tp 4 {MTP}"],
    "qwen3_5": ["--no-enable-prefix-caching", "--language-model-only -tp 4", "--kv-cache-dtype fp8 --gpu B200"],
    "qwen3_5_moe": [MTP],
    "qwen3_next": ["--mamba-ssm-cache-dtype float32 --gpu L4", MTP],
    "nemotron_h, latent experts": [f"-tp 2 {MTP}"],
    "granitemoehybrid": ["-tp 4"],
    "kimi_linear": ["-tp 4 --kv-cache-dtype fp8"],
    "lfm2": ["--no-enable-prefix-caching"],
    "mamba2": ["--enable-prefix-caching"],
    "whisper": ["--max-num-batched-tokens 2048 -tp 2"],
}


@dataclass(frozen=True)
class Case:
    shape: str
    name: str
    config: dict
    flags: list
    card: str

    def plan_words(self, folder, version):
        return ["plan", str(folder), *self.flags, "--gpu", self.card, "--vram", "2000", "--vllm-version", version]


def _text(config):
    return config.get("text_config", config)


def _case(shape, variation, config, length=32768):
    length = min(length, _text(config).get("max_position_embeddings") or config["max_target_positions"])
    flags, _, card = variation.partition("--gpu ")
    usual = f"--max-model-len {length} --max-num-batched-tokens 8192 --kv-cache-memory-bytes 64G"
    usual += " --trust-remote-code" if "auto_map" in config else ""
    return Case(shape, f"{shape} {variation}".strip(), config, f"{usual} {flags}".split(), card or "H100")


CASES = [_case(shape, flags, config) for shape, config in SHAPES.items() for flags in ["", *VARIATIONS.get(shape, ())]]


def _resized(config, choose):
    """The same family with other dimensions. Lists that describe each layer grow with the model."""
    text, times = dict(_text(config)), choose([2, 3, 4])
    layers = text.get("num_hidden_layers", 0)
    sizes = {
        "hidden_size": [text.get("hidden_size", 0) * 2],
        "intermediate_size": [3072, 4096, 8192],
        "moe_intermediate_size": [1024, 2048],
        "vocab_size": [65536, 131072, 200704],
        "num_key_value_heads": [2, 4, 8],
        "num_experts": [64, 128, 256],
        "n_routed_experts": [64, 128, 256],
        "linear_num_value_heads": [16, 48, 64],
        "sliding_window": [512, 2048],
    }
    if "qk_rope_head_dim" in text or "swa_head_dim" in text:  # Their kernels fix these.
        del sizes["num_key_value_heads"], sizes["sliding_window"]
    if any("mamba" in key or "conv_dim" in key or key == "expand" for key in text) or "vision_config" in config:
        del sizes["hidden_size"]  # Other keys would have to follow it.
    text |= {key: choose(values) for key, values in sizes.items() if text.get(key)}
    if layers and "linear_attn_config" not in text:
        per_layer = [key for key, value in text.items() if isinstance(value, list | str) and len(value) >= layers]
        text |= {key: text[key][:layers] * times for key in per_layer if any(word in key for word in PER_LAYER)}
        text["num_hidden_layers"] = layers * times
    return config | {"text_config": text} if "text_config" in config else text


def siblings(count, seed):
    """Cases that nothing was tuned on. vLLM rejects some of the combinations."""
    chance = random.Random(seed)
    for shape in chance.sample(sorted(SHAPES) * (count // len(SHAPES) + 1), count):
        config = _resized(SHAPES[shape], chance.choice)
        drafts = _text(config).keys() & {"num_nextn_predict_layers", "mtp_num_hidden_layers"}
        choices = [
            ["", "-tp 2", "-tp 4", "-tp 8"],
            ["", "", "--kv-cache-dtype fp8"],
            ["", "", "--no-enable-prefix-caching"],
            ["", "--max-num-batched-tokens 4096"],
            ["", MTP.replace("2", chance.choice("13"))] if drafts else [""],
            ["", "", "--gpu B200"],
        ]
        variation = " ".join(filter(None, map(chance.choice, choices)))
        yield _case(shape, variation, config, chance.choice([4096, 20000, 65536]))


def frozen():
    return json.loads(ANSWERS.read_text())


def is_exact(plan, answer):
    """Weights within 5% of vLLM's, and concurrency within 2%. A model with no cache has no concurrency."""

    def within(got, real, share):
        return real is None or abs((got or 0) / real - 1) <= share

    weights = within(plan["budget"]["weights_bytes"], answer["weights_bytes"], 0.05)
    return weights and within(plan["max_concurrency"], answer["max_concurrency"], 0.02)
