# An example: Qwen3-32B for 32 users at once on two H100s, behind an API key. It was worked out with
#   safeserve plan Qwen/Qwen3-32B --gpu H100 -tp 2 --max-model-len 32K --safe-concurrency 32 --safe-typical-len 8K
# and has not run on real cards.
#
# A profile never holds a secret. safeserve reads the next line, and then it and its exports refuse to start without
# the key. Plain `vllm serve --config` would start an open server.
# needs secret: VLLM_API_KEY
model: Qwen/Qwen3-32B
served-model-name: qwen  # what clients send as "model"

# Each card holds half of the weights, 30.5 GiB, and half of every request's cache.
tensor-parallel-size: 2
max-model-len: 32768

# On each card. 32 requests of 8,192 tokens need 32 GiB there.
kv-cache-memory-bytes: 36G
gpu-memory-utilization: 0.84  # only for vLLM's check of free memory at startup
max-num-seqs: 128
max-num-batched-tokens: 8192

# On SIGTERM, requests in flight get this many seconds. Exports allow that much more time for a stop.
shutdown-timeout: 60
