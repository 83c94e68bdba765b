# An example: Qwen3-8B for chat on one 24 GB card, such as an RTX 4090. It was worked out with `safeserve plan`, and
# has not run on a real card. `safeserve tune` writes a file like this for your own, and proves it under load.
#
#   vllm serve --config qwen3-8b-24gb.yaml
#   safeserve --safe-profile qwen3-8b-24gb.yaml
#
# Each key is a flag of `vllm serve`. vLLM ignores `key: false`, so write `no-key: true`.
model: Qwen/Qwen3-8B

# The longest prompt plus answer. A token takes 144 KiB of cache, so one such request takes 2.25 GiB.
max-model-len: 16384

# The weights take 15.3 GiB. With the cache fixed in bytes, every start gets the same capacity: two full requests, or
# 18 of 2,000 tokens.
kv-cache-memory-bytes: 5G

# With a fixed cache this sizes nothing. vLLM only checks at startup that this share of the card is free.
gpu-memory-utilization: 0.86

# These two bound the memory that one step takes. vLLM's defaults differ between cards, so they are written out.
max-num-seqs: 64
max-num-batched-tokens: 2048
