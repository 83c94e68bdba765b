"""The situations on which the search may be tuned. No cost is injected: each command fails by itself."""

from .situation import Situation

FOR_TUNING = [
    Situation(
        "first-compile-takes-the-cache", "qwen3-8b", "RTX 3090",
        typed="",
        answer="",
        stage="kv_too_small",
    ),
    Situation(
        "context-of-256k-on-an-l4", "qwen3-4b", "L4",
        typed="--enforce-eager",
        answer="--max-model-len auto", too_little="",
        stage="kv_too_small", release="0.30.0",
    ),
    Situation(
        "typed-context-that-cannot-fit", "qwen3-32b-awq", "RTX 4090",
        typed="--max-model-len 32768 --enforce-eager",
        answer="--max-model-len auto", too_little="",
        stage="kv_too_small",
    ),
    Situation(
        "cautious-utilization", "qwen3-8b", "RTX 4090",
        typed="--gpu-memory-utilization 0.85 --max-model-len 32768 --enforce-eager",
        answer="--max-model-len auto", too_little="",
        stage="kv_too_small", release="0.30.0",
    ),
    Situation(
        "desktop", "qwen3-8b", "RTX 4090",
        typed="--gpu-memory-utilization 0.95 --no-enable-extensible-kv-cache --max-model-len 16384",
        answer="--gpu-memory-utilization 0.91", too_little="--gpu-memory-utilization 0.92",
        stage="free_memory", neighbour_gib=1.5, desktop=True,
    ),
    Situation(
        "weights-that-need-the-second-card", "qwen3-14b", "L4",
        typed="--max-model-len 16384 --enforce-eager",
        answer="--tensor-parallel-size 2", too_little="",
        stage="weights", count=2, allow="more-gpus",
    ),
    Situation(
        "batch-as-long-as-a-context", "qwen3-8b", "RTX 4090",
        typed="--max-model-len 8192 --max-num-batched-tokens 131072 --enforce-eager",
        answer="--max-num-batched-tokens 32768", too_little="--max-num-batched-tokens 65536",
        stage="profile",
    ),
    Situation(
        "tight-card", "qwen3-4b", "RTX 3080",
        typed="--max-model-len 2048 --max-num-seqs 2048 --enforce-eager",
        answer="--no-enable-extensible-kv-cache --max-num-seqs 256",
        too_little="--no-enable-extensible-kv-cache --max-num-seqs 512",
        stage="profile", load="many_requests",
    ),
    Situation(
        "all-logprobs-allowed", "qwen3-8b", "RTX 3090",
        typed="--max-model-len 8192 --max-num-batched-tokens 8192 --max-logprobs -1 --enforce-eager",
        answer="--max-num-batched-tokens 512", too_little="--max-num-batched-tokens 1024",
        stage="warmup",
    ),
    Situation(
        "cache-pinned-for-a-larger-card", "qwen3-8b", "RTX 4090",
        typed="--kv-cache-memory-bytes 10000000000 --max-model-len 16384 --enforce-eager",
        answer="--kv-cache-memory-bytes 7500000000", too_little="--kv-cache-memory-bytes 7600000000",
        stage="kv_alloc",
    ),
    Situation(
        "large-graphs-beside-a-pinned-cache", "qwen3-8b", "RTX 3090",
        typed="--kv-cache-memory-bytes 7500000000 --max-model-len 32768 --max-num-batched-tokens 8192 "
        "--cudagraph-capture-sizes 1 4 16 64 256 1024 4096 8192",
        answer="--kv-cache-memory-bytes 6300000000", too_little="--kv-cache-memory-bytes 6400000000",
        stage="graph_capture", warm=True,
    ),
    Situation(
        "evaluation", "qwen3-8b", "RTX 3090",
        typed="--max-model-len 8192 --enforce-eager --no-enable-extensible-kv-cache "
        "--gpu-memory-utilization 0.98 --max-num-seqs 32",
        answer="--gpu-memory-utilization 0.97", too_little="",
        stage="serving", load="prompt_logprobs",
    ),
    Situation(
        "neighbour-that-arrives-later", "qwen3-8b-fp8", "L4",
        typed="--max-model-len 16384 --enforce-eager",
        answer="",
        stage="serving", load="prompt_logprobs", arriving_gib=1.5,
    ),
    Situation(
        "utilization-below-the-weights", "qwen3-8b", "RTX 4090",
        typed="--gpu-memory-utilization 0.6 --max-model-len 8192 --enforce-eager",
        answer="--gpu-memory-utilization 0.72", too_little="--gpu-memory-utilization 0.71",
        stage="kv_none", release="0.30.0", allow="more-memory",
    ),
    Situation(
        "evaluation-of-experts", "qwen3-30b-moe-fp8", "A100 40GB",
        typed="--gpu-memory-utilization 0.98 --max-model-len 16384 --enforce-eager",
        answer="--gpu-memory-utilization 0.96", too_little="--gpu-memory-utilization 0.97",
        stage="warmup", load="prompt_logprobs", release="0.30.0",
    ),
    Situation(
        "experts-on-a-shared-h100", "qwen3-30b-moe", "H100",
        typed="--enforce-eager",
        answer="--gpu-memory-utilization 0.81", too_little="--gpu-memory-utilization 0.82",
        stage="free_memory", release="0.30.0", neighbour_gib=12,
    ),
    Situation(
        "more-sequences-than-states", "qwen3.5-9b", "L4",
        typed="--max-model-len 8192",
        answer="--max-num-seqs 210", too_little="",
        stage="state_blocks",
    ),
    Situation(
        "hybrid-reads-a-long-prompt-in-one-step", "qwen3.5-4b", "RTX 4090",
        typed="--max-model-len 32768 --max-num-batched-tokens 32768 --enforce-eager "
        "--no-enable-extensible-kv-cache --gpu-memory-utilization 0.97",
        answer="--max-num-batched-tokens 8192", too_little="--max-num-batched-tokens 16384",
        stage="serving",
    ),
    Situation(
        "whole-context-of-a-hybrid", "qwen3.5-9b", "L4",
        typed="--enforce-eager",
        answer="--max-model-len auto", too_little="",
        stage="kv_too_small",
    ),
    Situation(
        "batch-as-long-as-mla-context", "deepseek-v2-lite", "A100 40GB",
        typed="--max-num-batched-tokens 163840 --enforce-eager",
        answer="--max-num-batched-tokens 10240", too_little="--max-num-batched-tokens 20480",
        stage="profile",
    ),
    Situation(
        "longest-video", "qwen2.5-vl-7b", "RTX 4090",
        typed="--enforce-eager",
        answer="--no-enable-extensible-kv-cache --max-model-len 32000", too_little="--max-model-len 32000",
        stage="profile", load="photograph",
    ),
    Situation(
        "draft-tokens", "qwen3.5-4b", "RTX 4080",
        typed="--max-model-len 8192 --enforce-eager --kv-cache-memory-bytes 6000000000 "
        """--speculative-config '{"method":"mtp","num_speculative_tokens":3}' """,
        answer="--max-num-seqs 128", too_little="",
        stage="warmup", load="many_requests",
    ),
]  # fmt: skip
