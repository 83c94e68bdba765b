"""The situations on which whole recoveries are checked. The search may be tuned on these too."""

from .situation import Situation

FOR_CHECKING = [
    Situation(
        "whole-context-of-llama", "llama-8b", "RTX 4090",
        typed="",
        answer="--max-model-len auto", too_little="",
        stage="kv_too_small", warm=True,
    ),
    Situation(
        "neighbour", "qwen3-8b-awq", "RTX 3090",
        typed="--enforce-eager",
        answer="--gpu-memory-utilization 0.71", too_little="--gpu-memory-utilization 0.72",
        stage="free_memory", release="0.30.0", neighbour_gib=6,
    ),
    Situation(
        "many-lora-slots", "qwen3-8b", "RTX 4090",
        typed="--enable-lora --max-loras 8 --max-lora-rank 256 --max-model-len 8192 --enforce-eager",
        answer="--max-loras 2", too_little="--max-loras 4",
        stage="weights", allow="fewer-loras",
    ),
    Situation(
        "many-sequences-of-a-large-vocabulary", "gemma2-9b", "RTX 4090",
        typed="--max-num-seqs 2048 --enforce-eager",
        answer="--max-num-seqs 256", too_little="--max-num-seqs 512",
        stage="profile", load="many_requests",
    ),
    Situation(
        "pinned-cache-that-leaves-the-sampler-nothing", "qwen3-8b", "RTX 3090",
        typed="--kv-cache-memory-bytes 7900000000 --max-model-len 32768 --enforce-eager",
        answer="--kv-cache-memory-bytes 7700000000", too_little="--kv-cache-memory-bytes 7800000000",
        stage="warmup", load="many_requests",
    ),
    Situation(
        "evaluation-after-a-restart", "qwen3-4b", "RTX 4080",
        typed="--max-model-len 16384 --gpu-memory-utilization 0.97",
        answer="--gpu-memory-utilization 0.93", too_little="--gpu-memory-utilization 0.94",
        stage="serving", load="prompt_logprobs", release="0.30.0", warm=True,
    ),
    Situation(
        "huge-batch-of-experts", "qwen3-30b-moe", "A100 80GB",
        typed="--max-num-batched-tokens 262144 --enforce-eager",
        answer="--max-num-batched-tokens 131072", too_little="",
        stage="profile",
    ),
    Situation(
        "quantized-experts-on-20-gb", "qwen3-30b-moe-awq", "RTX A4500",
        typed="",
        answer="--max-model-len auto", too_little="",
        stage="kv_too_small",
    ),
    Situation(
        "hybrid-trial-cache", "qwen3.5-9b", "L4",
        typed="--max-model-len 8192 --no-enable-extensible-kv-cache --max-num-seqs 512",
        answer="--max-num-seqs 128", too_little="--max-num-seqs 256",
        stage="graph_capture",
    ),
    Situation(
        "mla-expands-a-long-prompt", "deepseek-v2-lite", "A100 40GB",
        typed="--max-model-len 65536 --kv-cache-memory-bytes 8000000000 --enforce-eager",
        answer="--kv-cache-memory-bytes 7500000000", too_little="--kv-cache-memory-bytes 7600000000",
        stage="serving",
    ),
    Situation(
        "photograph-that-was-not-profiled", "qwen2.5-vl-7b", "RTX 4090",
        typed="--max-model-len 32768 --skip-mm-profiling --no-enable-extensible-kv-cache "
        "--gpu-memory-utilization 0.95 --enforce-eager",
        answer="--gpu-memory-utilization 0.91", too_little="--gpu-memory-utilization 0.92",
        stage="serving", load="photograph",
    ),
]  # fmt: skip
