"""The situations that only report. Do not tune the search on them, and do not make tests of their logs."""

from .situation import Situation

KEPT_APART = [
    Situation(
        "cache-pinned-for-a-4090-on-an-l4", "llama-8b", "L4",
        typed="--kv-cache-memory-bytes 8000000000 --max-model-len 16384 --enforce-eager",
        answer="--kv-cache-memory-bytes 6600000000", too_little="--kv-cache-memory-bytes 6700000000",
        stage="kv_alloc", release="0.36.0",
    ),
    Situation(
        "pinned-cache-that-the-graphs-fill-up", "qwen3-4b", "RTX 4080",
        typed="--kv-cache-memory-bytes 7800000000 --max-model-len 16384 --max-num-seqs 64",
        answer="--kv-cache-memory-bytes 7500000000", too_little="--kv-cache-memory-bytes 7600000000",
        stage="warmup", release="0.36.0",
    ),
    Situation(
        "pinned-cache-on-a-full-h100", "qwen3-14b", "H100",
        typed="--kv-cache-memory-bytes 53500000000 --enforce-eager",
        answer="--kv-cache-memory-bytes 51400000000", too_little="--kv-cache-memory-bytes 51500000000",
        stage="warmup", load="many_requests", release="0.36.0",
    ),
    Situation(
        "evaluation-beside-a-pinned-cache", "gemma2-9b", "A100 40GB",
        typed="--kv-cache-memory-bytes 22400000000 --max-num-seqs 16 --enforce-eager",
        answer="--kv-cache-memory-bytes 22300000000", too_little="",
        stage="serving", load="prompt_logprobs", release="0.36.0",
    ),
    Situation(
        "hybrid-on-a-full-l40s", "qwen3.5-9b", "L40S",
        typed="--max-model-len 40960 --max-num-batched-tokens 40960 --enforce-eager --language-model-only "
        "--no-enable-extensible-kv-cache --gpu-memory-utilization 0.985",
        answer="--gpu-memory-utilization 0.97", too_little="--gpu-memory-utilization 0.98",
        stage="serving", release="0.36.0",
    ),
    Situation(
        "graphs-for-whole-prompts", "llama-8b", "RTX 3090",
        typed="--max-model-len 16384 --max-num-batched-tokens 16384 --cudagraph-capture-sizes 1 8 64 256 4096 16384 "
        "--kv-cache-memory-bytes 6700000000",
        answer="--kv-cache-memory-bytes 5700000000", too_little="--kv-cache-memory-bytes 5800000000",
        stage="graph_capture", release="0.36.0",
    ),
    Situation(
        "batch-for-an-offline-job", "qwen3-14b", "A100 40GB",
        typed="--max-model-len 16384 --max-num-batched-tokens 262144 --enforce-eager",
        answer="--max-num-batched-tokens 32768", too_little="--max-num-batched-tokens 65536",
        stage="profile", release="0.36.0",
    ),
    Situation(
        "second-model-on-a-3090", "qwen3-4b", "RTX 3090",
        typed="--max-model-len 32768 --no-enable-extensible-kv-cache --enforce-eager",
        answer="--gpu-memory-utilization 0.60", too_little="--gpu-memory-utilization 0.61",
        stage="free_memory", release="0.36.0", neighbour_gib=9,
    ),
]  # fmt: skip
